"""Grouped expert products: rows sorted by expert, one product for each expert that has rows."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from k3rl_kernels.eager import mx
from k3rl_kernels.eager.glu import situ_glu
from k3rl_kernels.formats import MXFP8, Quantized


def _groups(counts: list[int]) -> Iterator[tuple[int, slice]]:
    first = 0
    for expert, count in enumerate(counts):
        if count:
            yield expert, slice(first, first + count)
        first += count


def _matrix(weight: Tensor | Quantized, expert: int, dtype: torch.dtype) -> Tensor:
    if isinstance(weight, Tensor):
        return weight[expert]
    return mx.dequantize(Quantized(weight.data[expert], weight.scale[expert]), dtype)


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, master: Tensor | None, weight: Tensor | Quantized, counts: list[int], mxfp8: bool
    ) -> Tensor:
        if mxfp8:
            x = mx.fake_quantize(x, MXFP8)
        out = x.new_empty(len(x), weight.data.shape[1])
        for expert, rows in _groups(counts):
            torch.mm(x[rows], _matrix(weight, expert, x.dtype).T, out=out[rows])
        ctx.weight, ctx.counts, ctx.width = weight, counts, x.shape[1]
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        d_x = d_out.new_empty(len(d_out), ctx.width)
        d_master = None if x is None else d_out.new_zeros(len(ctx.counts), d_out.shape[1], ctx.width)
        for expert, rows in _groups(ctx.counts):
            torch.mm(d_out[rows], _matrix(ctx.weight, expert, d_out.dtype), out=d_x[rows])
            if d_master is not None:
                torch.mm(d_out[rows].T, x[rows], out=d_master[expert])
        return d_x, d_master, None, None, None


def grouped_matmul(
    x: Tensor,
    counts: Tensor,
    weight: Tensor | Quantized,
    master: Tensor | None,
    mxfp8: bool,
    limits: tuple[float, float] | None,
) -> Tensor:
    out = _Grouped.apply(x, master, weight, counts.tolist(), mxfp8)
    if limits is None:
        return out
    gate, up = out.chunk(2, -1)
    return situ_glu(gate, up, limits)
