"""Grouped expert products: rows sorted by expert, one product for each expert that has rows."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from k3rl_kernels.cpu.build import is_plain
from k3rl_kernels.cpu.products import has_narrow_shape, is_narrow, narrow_product
from k3rl_kernels.eager import mx
from k3rl_kernels.eager.glu import situ_glu
from k3rl_kernels.formats import MXFP4, MXFP8, Quantized
from k3rl_kernels.overhead import call


def _busy(counts: list[int], a: Tensor, b: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each expert that has rows, with its rows of `a` and `b`."""
    experts, sizes = [n for n, count in enumerate(counts) if count], [count for count in counts if count]
    return zip(experts, a.split_with_sizes(sizes), b.split_with_sizes(sizes))


def _matrix(weight: Tensor | Quantized, expert: int, dtype: torch.dtype) -> Tensor:
    if isinstance(weight, Tensor):
        return weight[expert]
    return mx.dequantize(Quantized(weight.data[expert], weight.scale[expert]), dtype)


def _products(x: Tensor, counts: list[int], weight: Tensor | Quantized, columns: int, transposed: bool) -> Tensor:
    """Each expert's rows of x by its matrix. -> [rows, columns]."""
    if is_plain(x) and has_narrow_shape((x.shape[1], columns)):
        matrices = weight if isinstance(weight, Tensor) else mx.dequantize(weight, x.dtype)
        return narrow_product(x, matrices.mT if transposed else matrices, counts)
    out = x.new_empty(len(x), columns)
    for expert, rows, products in _busy(counts, x, out):
        matrix = _matrix(weight, expert, x.dtype)
        torch.mm(rows, matrix.t() if transposed else matrix, out=products)
    return out


def _weight_gradients(x: Tensor, counts: list[int], d_out: Tensor) -> Tensor:
    """-> [experts, out, in]."""
    gradients = d_out.new_zeros(len(counts), d_out.shape[1], x.shape[1])
    is_small = is_narrow(gradients)
    for expert, upstream, rows in _busy(counts, d_out, x):
        if is_small:
            gradients[expert] = narrow_product(upstream.t(), rows)
        else:
            torch.mm(upstream.t(), rows, out=gradients[expert])
    return gradients


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, master: Tensor | None, weight: Tensor | Quantized, counts: list[int], mxfp8: bool
    ) -> Tensor:
        if mxfp8:
            x = mx.fake_quantize(x, MXFP8)
        out = _products(x, counts, weight, weight.data.shape[1], transposed=True)
        ctx.weight, ctx.counts, ctx.width = weight, counts, x.shape[1]
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        d_x = _products(d_out, ctx.counts, ctx.weight, ctx.width, transposed=False)
        d_master = None if x is None else _weight_gradients(x, ctx.counts, d_out)
        return d_x, d_master, None, None, None


def grouped_matmul(
    x: Tensor,
    counts: Tensor,
    weight: Tensor | Quantized,
    master: Tensor | None,
    mxfp8: bool,
    limits: tuple[float, float] | None,
) -> Tensor:
    out = call(_Grouped, x, master, weight, counts.tolist(), mxfp8)
    if limits is None:
        return out
    gate, up = out.chunk(2, -1)
    return situ_glu(gate, up, limits)


def expert_weight(master: Tensor) -> Tensor | Quantized:
    return mx.fake_quantize(master, MXFP4)
