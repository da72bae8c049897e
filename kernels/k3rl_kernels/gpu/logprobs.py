"""The head and the log-softmax in one kernel. Logits live in registers; their gradient, a slice at a time."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3rl_kernels.gpu.tiles import block, load, span, store

SLICE = 8192  # of the vocabulary


@triton.jit
def _logits(
    hidden: tl.tensor,
    head: tl.tensor,
    targets: tl.tensor,
    chosen: tl.tensor,
    partial: tl.tensor,
    log_totals: tl.tensor,
    d_out: tl.tensor,
    d_logits: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    temperature: tl.tensor,
    WIDTH: tl.constexpr,
    D: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """One tile of the WIDTH words from `first` on.

    Writes the tile's log-sum-exp and any target's logit; or, given `d_logits`, the logits' gradient.
    """
    rows, columns = span(tl.program_id(0), BM), span(tl.program_id(1), BN)
    valid, logits = rows < count, tl.zeros((BM, BN), tl.float32)
    for step in range((D + BK - 1) // BK):
        words = load(head, first + columns, columns < WIDTH, span(step, BK), D)
        logits = tl.dot(load(hidden, rows, valid, span(step, BK), D), tl.trans(words), logits, input_precision="ieee")
    logits = tl.where(columns[None, :] < WIDTH, logits / temperature, -float("inf"))
    target = tl.load(targets + rows, valid, other=-1) - first
    is_target = target[:, None] == columns[None, :]
    if d_logits is None:
        best = tl.max(logits, 1)
        log_total = best + tl.log(tl.sum(tl.exp(logits - best[:, None]), 1))
        tl.store(partial + tl.program_id(1).to(tl.int64) * count + rows, log_total, valid)
        here = (target >= 0) & (target < WIDTH) & (target // BN == tl.program_id(1))
        tl.store(chosen + rows, tl.sum(tl.where(is_target, logits, 0.0), 1), here)
    else:
        probabilities = tl.exp(logits - tl.load(log_totals + rows, valid, other=0)[:, None])
        upstream = tl.load(d_out + rows, valid, other=0)[:, None] / temperature
        store(d_logits, rows, valid, columns, WIDTH, upstream * (tl.where(is_target, 1.0, 0.0) - probabilities))


def _tile_edge(hidden: Tensor) -> int:
    return 256 // hidden.itemsize


def _run(hidden: Tensor, pointers: tuple[Tensor | None, ...], first: int, width: int, temperature: float) -> None:
    (count, d), edge = hidden.shape, _tile_edge(hidden)
    rows = block(count, edge)
    grid = triton.cdiv(count, rows), triton.cdiv(width, edge)
    _logits[grid](hidden, *pointers, count, first, float(temperature), width, d, rows, edge, edge // 2, num_warps=8)


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, temperature: float) -> Tensor:
        hidden, head, targets = hidden.contiguous(), head.contiguous(), targets.contiguous()
        chosen = hidden.new_zeros(len(hidden), dtype=torch.float32)
        partial = chosen.new_empty(triton.cdiv(len(head), _tile_edge(hidden)), len(hidden))
        _run(hidden, (head, targets, chosen, partial, None, None, None), 0, len(head), temperature)
        ctx.temperature, log_totals = temperature, partial.logsumexp(0)
        ctx.save_for_backward(hidden, head, targets, log_totals)
        return chosen - log_totals

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        hidden, head, targets, log_totals = ctx.saved_tensors
        d_hidden, d_out = torch.zeros_like(hidden, dtype=torch.float32), d_out.contiguous()
        d_head = torch.empty_like(head) if ctx.needs_input_grad[1] else None
        for first in range(0, len(head), SLICE):
            words = head[first : first + SLICE]
            d_logits = hidden.new_empty(len(hidden), len(words))
            _run(hidden, (head, targets, None, None, log_totals, d_out, d_logits), first, len(words), ctx.temperature)
            d_hidden += d_logits @ words
            if d_head is not None:
                torch.mm(d_logits.T, hidden, out=d_head[first : first + SLICE])
        return d_hidden, d_head, None, None


def token_logprobs(hidden: Tensor, head: Tensor, targets: Tensor, temperature: float) -> Tensor:
    return _Logprobs.apply(hidden, head, targets, temperature)
