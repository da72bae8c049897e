"""The attention-residual mix: one pass over the values, with a running softmax."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3rl_kernels.gpu.tiles import block, load, span, store

_PROGRAMS = 1024  # of the backward pass, each with its own sum of the query's gradient


@triton.jit
def _forward(
    values: tl.tensor,
    query: tl.tensor,
    out: tl.tensor,
    statistics: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    """A token's `statistics` are each value's score and inverse RMS, then the scores' log-sum-exp."""
    rows, columns = span(tl.program_id(0), ROWS), tl.arange(0, BD)
    valid, direction = rows < count, tl.load(query + columns, columns < D, other=0)[None, :]
    best, total = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    mixed, own = tl.zeros((ROWS, BD), tl.float32), statistics + rows * (2 * len(values) + 1)
    ahead = load(values[0], rows, valid, columns, D)
    for n in tl.static_range(len(values)):
        value = ahead.to(tl.float32)
        if n + 1 < len(values):  # on its way during the sums
            ahead = load(values[n + 1], rows, valid, columns, D)
        inverse_rms = tl.rsqrt(tl.sum(value * value, 1) / D + eps)
        score = tl.sum(value * direction, 1) * inverse_rms
        tl.store(own + 2 * n, score, valid)
        tl.store(own + 2 * n + 1, inverse_rms, valid)
        new_best = tl.maximum(best, score)
        fade, weight = tl.exp(best - new_best), tl.exp(score - new_best)
        mixed, total, best = mixed * fade[:, None] + value * weight[:, None], total * fade + weight, new_best
    store(out, rows, valid, columns, D, mixed * (1 / total)[:, None])
    tl.store(own + 2 * len(values), best + tl.log(total), valid)


@triton.jit
def _backward(
    values: tl.tensor,
    query: tl.tensor,
    out: tl.tensor,
    statistics: tl.tensor,
    d_out: tl.tensor,
    d_values: tl.tensor,
    d_queries: tl.tensor,
    count: tl.tensor,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    columns, d_query = tl.arange(0, BD), tl.zeros((ROWS, BD), tl.float32)
    direction = tl.load(query + columns, columns < D, other=0)[None, :]
    for part in range(tl.program_id(0), tl.cdiv(count, ROWS), tl.num_programs(0)):
        rows = span(part, ROWS)
        valid, own = rows < count, statistics + rows * (2 * len(values) + 1)
        d, mixed = load(d_out, rows, valid, columns, D).to(tl.float32), load(out, rows, valid, columns, D)
        ahead, log_total = load(values[0], rows, valid, columns, D), tl.load(own + 2 * len(values), valid, other=0)
        mean = tl.sum(d * mixed, 1)
        for n in tl.static_range(len(values)):
            value = ahead.to(tl.float32)
            if n + 1 < len(values):
                ahead = load(values[n + 1], rows, valid, columns, D)
            score, inverse_rms = tl.load(own + 2 * n, valid, other=0), tl.load(own + 2 * n + 1, valid, other=0)
            weight = tl.exp(score - log_total)
            d_dot = (weight * (tl.sum(d * value, 1) - mean) * inverse_rms)[:, None]
            d_value = weight[:, None] * d + d_dot * (direction - value * (score * inverse_rms / D)[:, None])
            store(d_values[n], rows, valid, columns, D, d_value)
            d_query += d_dot * value
    tl.store(d_queries + tl.program_id(0) * D + columns, tl.sum(d_query, 0), columns < D)


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, eps: float, *values: Tensor) -> Tensor:
        query, values, (count, width) = query.contiguous(), tuple(v.contiguous() for v in values), values[0].shape
        rows = max(1, 4096 // block(width))
        ctx.parts, ctx.sizes = triton.cdiv(count, rows), (width, rows, block(width))
        out, statistics = torch.empty_like(values[0]), query.new_empty(count, 2 * len(values) + 1)
        _forward[(ctx.parts,)](values, query, out, statistics, count, eps, *ctx.sizes, num_warps=8)
        ctx.save_for_backward(query, out, statistics, *values)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        query, out, statistics, *values = ctx.saved_tensors
        d_values, d_out = tuple(torch.empty_like(value) for value in values), d_out.contiguous()
        d_queries = query.new_empty(min(ctx.parts, _PROGRAMS), len(query))
        _backward[(len(d_queries),)](
            tuple(values), query, out, statistics, d_out, d_values, d_queries, len(out), *ctx.sizes, num_warps=16
        )
        return d_queries.sum(0), None, *d_values


def attn_res_mix(values: Sequence[Tensor], query: Tensor, eps: float) -> Tensor:
    return _Mix.apply(query, eps, *values)
