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
def _score(value: tl.tensor, query: tl.tensor, eps: tl.tensor, D: tl.constexpr) -> tl.tensor:
    inverse_rms = tl.rsqrt(tl.sum(value * value, 1) / D + eps)
    return tl.sum(value * query, 1) * inverse_rms, inverse_rms


@triton.jit
def _forward(
    values: tl.tensor,
    query: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    rows, columns = span(tl.program_id(0), ROWS), tl.arange(0, BD)
    valid, direction = rows < count, tl.load(query + columns, columns < D, other=0)[None, :]
    best, total = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, BD), tl.float32)
    for n in tl.static_range(len(values)):
        value = load(values[n], rows, valid, columns, D).to(tl.float32)
        score, _ = _score(value, direction, eps, D)
        new_best = tl.maximum(best, score)
        fade, weight = tl.exp(best - new_best), tl.exp(score - new_best)
        mixed, total, best = mixed * fade[:, None] + value * weight[:, None], total * fade + weight, new_best
    store(out, rows, valid, columns, D, mixed / total[:, None])
    tl.store(log_totals + rows, best + tl.log(total), valid)


@triton.jit
def _backward(
    values: tl.tensor,
    query: tl.tensor,
    log_totals: tl.tensor,
    d_out: tl.tensor,
    d_values: tl.tensor,
    d_queries: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    columns, d_query = tl.arange(0, BD), tl.zeros((BD,), tl.float32)
    direction = tl.load(query + columns, columns < D, other=0)[None, :]
    for part in range(tl.program_id(0), tl.cdiv(count, ROWS), tl.num_programs(0)):
        rows = span(part, ROWS)
        valid = rows < count
        d, log_total = load(d_out, rows, valid, columns, D).to(tl.float32), tl.load(log_totals + rows, valid, other=0)
        mean = tl.zeros((ROWS,), tl.float32)
        for n in tl.static_range(len(values)):
            value = load(values[n], rows, valid, columns, D).to(tl.float32)
            score, _ = _score(value, direction, eps, D)
            mean += tl.exp(score - log_total) * tl.sum(d * value, 1)
        for n in tl.static_range(len(values)):
            value = load(values[n], rows, valid, columns, D).to(tl.float32)
            score, inverse_rms = _score(value, direction, eps, D)
            weight = tl.exp(score - log_total)
            d_dot = (weight * (tl.sum(d * value, 1) - mean) * inverse_rms)[:, None]
            d_value = weight[:, None] * d + d_dot * (direction - value * (score * inverse_rms / D)[:, None])
            store(d_values[n], rows, valid, columns, D, d_value)
            d_query += tl.sum(d_dot * value, 0)
    tl.store(d_queries + tl.program_id(0) * D + columns, d_query, columns < D)


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, eps: float, *values: Tensor) -> Tensor:
        query, values, (count, width) = query.contiguous(), tuple(v.contiguous() for v in values), values[0].shape
        rows = max(1, 4096 // block(width))
        ctx.parts, ctx.arguments = triton.cdiv(count, rows), (count, eps, width, rows, block(width))
        out, log_totals = torch.empty_like(values[0]), query.new_empty(count)
        _forward[(ctx.parts,)](values, query, out, log_totals, *ctx.arguments, num_warps=8)
        ctx.save_for_backward(query, log_totals, *values)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        query, log_totals, *values = ctx.saved_tensors
        d_values = tuple(torch.empty_like(value) for value in values)
        d_queries = query.new_empty(min(ctx.parts, _PROGRAMS), len(query))
        _backward[(len(d_queries),)](
            tuple(values), query, log_totals, d_out.contiguous(), d_values, d_queries, *ctx.arguments, num_warps=16
        )
        return d_queries.sum(0), None, *d_values


def attn_res_mix(values: Sequence[Tensor], query: Tensor, eps: float) -> Tensor:
    return _Mix.apply(query, eps, *values)
