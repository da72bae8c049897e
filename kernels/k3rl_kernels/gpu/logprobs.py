"""The head and the log-softmax in one kernel. Logits live in registers; their gradient, a slice at a time."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3rl_kernels.eager.logprobs import gradients
from k3rl_kernels.gpu.tiles import descriptor, dot, product_tiles, span, store

SLICE = 8192  # of the vocabulary


@triton.jit(do_not_specialize=["count", "first"])
def _logits(
    hidden: tl.tensor_descriptor,
    words: tl.tensor_descriptor,
    targets: tl.tensor,
    chosen: tl.tensor,
    partial: tl.tensor,
    log_totals: tl.tensor,
    d_out: tl.tensor,
    d_logits: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    D: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """One tile of the logits of WIDTH `words`, which start at `first` in the vocabulary, times `scale`.

    Writes the tile's log-sum-exp and any target's logit; or, given `d_logits`, the logits' gradient.
    """
    ACROSS: tl.constexpr = (WIDTH + BN - 1) // BN
    i, j = tl.swizzle2d(tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS, tl.cdiv(count, BM), ACROSS, 16)
    rows, columns, logits = span(i, BM), j * BN + tl.arange(0, BN), tl.zeros((BM, BN), tl.float32)
    valid = rows < count
    target = (tl.load(targets + rows, valid, other=-1) - first).to(tl.int32)
    for at in range(0, D, BK):
        logits = dot(hidden.load([i * BM, at]), words.load([j * BN, at]).T, logits)
    logits *= scale
    if WIDTH % BN:
        logits = tl.where(columns[None, :] < WIDTH, logits, -float("inf"))
    is_target = target[:, None] == columns[None, :]
    if d_logits is None:
        here = (target >= 0) & (target < WIDTH) & (target // BN == j)
        tl.store(chosen + rows, tl.sum(tl.where(is_target, logits, 0.0), 1), here)
        best = tl.max(logits, 1)
        log_total = best + tl.log(tl.sum(tl.exp(logits - best[:, None]), 1))
        tl.store(partial + j.to(tl.int64) * count + rows, log_total, valid)
    else:
        probabilities = tl.exp(logits - tl.load(log_totals + rows, valid, other=0)[:, None])
        upstream = tl.load(d_out + rows, valid, other=0)[:, None] * scale
        store(d_logits, rows, valid, columns, WIDTH, upstream * tl.where(is_target, 1 - probabilities, -probabilities))


def _run(hidden: Tensor, words: Tensor, pointers: tuple[Tensor | None, ...], first: int, temperature: float) -> None:
    (count, d), width = hidden.shape, len(words)
    if count:  # a descriptor cannot be empty
        bm, bn, bk, launch = product_tiles(count, width, hidden.dtype)
        operands = descriptor(hidden, bm, bk), descriptor(words, bn, bk)
        grid = (triton.cdiv(count, bm) * triton.cdiv(width, bn),)
        _logits[grid](*operands, *pointers, count, first, 1 / temperature, width, d, bm, bn, bk, **launch)


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, temperature: float) -> Tensor:
        targets, (_, columns, _, _) = targets.contiguous(), product_tiles(len(hidden), len(head), hidden.dtype)
        chosen = hidden.new_zeros(len(hidden), dtype=torch.float32)
        partial = chosen.new_empty(triton.cdiv(len(head), columns), len(hidden))
        _run(hidden, head, (targets, chosen, partial, None, None, None), 0, temperature)
        ctx.temperature, log_totals = temperature, partial.logsumexp(0)
        ctx.save_for_backward(hidden, head, targets, log_totals)
        return chosen - log_totals

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        hidden, head, targets, log_totals = ctx.saved_tensors
        d_out = d_out.contiguous()

        def d_logits_of(first: int, words: Tensor) -> Tensor:
            d_logits = hidden.new_empty(len(hidden), len(words))
            _run(hidden, words, (targets, None, None, log_totals, d_out, d_logits), first, ctx.temperature)
            return d_logits

        return *gradients(hidden, head.contiguous(), ctx.needs_input_grad[1], SLICE, d_logits_of), None, None


def token_logprobs(hidden: Tensor, head: Tensor, targets: Tensor, temperature: float) -> Tensor:
    return _Logprobs.apply(hidden, head, targets, temperature)
