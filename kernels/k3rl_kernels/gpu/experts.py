"""Grouped expert products: the choice of kernel and tiles, and the backward pass.

BF16 holds every MX value exactly, so decoding an operand to it loses nothing.
"""

from typing import Any

import torch
import triton
from torch import Tensor

from k3rl_kernels.formats import MXFP4, MXFP8, Quantized
from k3rl_kernels.gpu import grouped
from k3rl_kernels.gpu.glu import run_glu
from k3rl_kernels.gpu.mx import dequantize, fake_quantize, quantize
from k3rl_kernels.gpu.tiles import block, descriptor, product_tiles

Limits = tuple[float, float] | None
#: For each expert. Decoding in every tile costs about twice decoding all once, so it pays only while most are idle.
_FEW_ROWS = 0.5


def _architecture() -> int:
    """NVIDIA's number for the GPU, or 0 for another maker's. The interpreter counts as Blackwell if it can be one."""
    if triton.knobs.runtime.interpret:
        from triton.runtime.interpreter import InterpreterBuilder

        return 100 if hasattr(InterpreterBuilder, "create_dot_scaled") else 0
    target = triton.runtime.driver.active.get_current_target()
    return target.arch if target.backend == "cuda" else 0


def _values(operand: Tensor | Quantized, dtype: torch.dtype) -> Tensor:
    return operand if isinstance(operand, Tensor) else dequantize(operand, dtype)


def _plan(counts: Tensor, rows: int, height: int) -> Tensor:
    """Sized for the worst case, so that the host need not wait for `counts`."""
    tiles = counts.new_empty(rows // height + min(rows, len(counts)), 4, dtype=torch.int32)
    grouped.plan[(len(tiles),)](counts, tiles, len(counts), block(len(counts)), height, num_warps=1)
    return tiles


def _plain_product(
    x: Tensor, counts: Tensor, w: Tensor, out: Tensor, before_glu: Tensor | None, limits: Limits, transposed: bool
) -> None:
    (rows, k), n, parts = x.shape, w.shape[2 if transposed else 1], 2 if limits else 1
    bm, bn, bk, launch = product_tiles(rows // len(counts), n, x.dtype)
    right = descriptor(w, 1, bk, bn) if transposed else descriptor(w.reshape(-1, n // parts, k), parts, bn // parts, bk)
    tiles, (a, b) = _plan(counts, rows, bm), limits or (None, None)
    grouped.plain_product[(len(tiles) * triton.cdiv(n, bn),)](
        descriptor(x, bm, bk), right, out, before_glu, tiles, n, k, a, b, bm, bn, bk, transposed, **launch
    )


def _packed_product(
    x: Tensor | Quantized, counts: Tensor, w: Quantized, out: Tensor, before_glu: Tensor | None, limits: Limits
) -> None:
    left, n, k = (x.contiguous(), None) if isinstance(x, Tensor) else x, w.data.shape[1], 2 * w.data.shape[2]
    bm, right = block(len(out) * 3 // (2 * len(counts)), 128), (part.contiguous() for part in w)
    tiles, (a, b) = _plan(counts, len(out), bm), limits or (None, None)
    grouped.packed_product[(len(tiles) * triton.cdiv(n, 128),)](
        *left, *right, out, before_glu, tiles, n, k, a, b, bm, 128, 128, num_warps=8 if bm == 128 else 4
    )


def _weight_gradient(d_out: Tensor, x: Tensor, counts: Tensor) -> Tensor:
    experts, n, k = len(counts), d_out.shape[1], x.shape[1]
    d_w, (bn, bk, bm, launch) = x.new_empty(experts, n, k), product_tiles(n, k, x.dtype)
    grouped.weight_gradient[triton.cdiv(k, bk), triton.cdiv(n, bn), experts](
        d_out, x.contiguous(), d_w, counts.cumsum(0), n, k, bm, bn, bk, **launch
    )
    return d_w


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        master: Tensor | None,
        weight: Tensor | Quantized,
        counts: Tensor,
        mxfp8: bool,
        limits: Limits,
    ) -> Tensor:
        rows, n, architecture = len(x), weight.data.shape[1], _architecture()
        out = x.new_empty(rows, n // 2 if limits else n)
        before_glu = x.new_empty(rows, n) if limits and any(ctx.needs_input_grad) else None
        native = isinstance(weight, Quantized) and mxfp8 and architecture >= 100
        left = quantize(x, MXFP8) if native else fake_quantize(x, MXFP8) if mxfp8 else x
        few = architecture >= 90 and x.dtype == torch.bfloat16 and rows <= _FEW_ROWS * len(counts)
        if isinstance(weight, Quantized) and (native or few):
            _packed_product(left, counts, weight, out, before_glu, limits)
        elif rows:
            _plain_product(_values(left, x.dtype), counts, _values(weight, x.dtype), out, before_glu, limits, False)
        ctx.weight, ctx.limits, ctx.shape = weight, limits, x.shape
        kept = (left,) if isinstance(left, Tensor) else left
        ctx.save_for_backward(counts, before_glu, *(kept if ctx.needs_input_grad[1] else ()))
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        counts, before_glu, *kept = ctx.saved_tensors
        d_out, d_x, d_master = d_out.contiguous(), d_out.new_empty(ctx.shape), None
        if ctx.limits:
            (gate, up), d_both = before_glu.chunk(2, 1), torch.empty_like(before_glu)
            run_glu(gate, up, d_out, d_both[:, : gate.shape[1]], d_both[:, gate.shape[1] :], ctx.limits)
            d_out = d_both
        if len(d_x):
            _plain_product(d_out, counts, _values(ctx.weight, d_out.dtype), d_x, None, None, True)
        if kept:
            x = kept[0] if len(kept) == 1 else dequantize(Quantized(*kept), d_out.dtype)
            d_master = _weight_gradient(d_out, x, counts)
        return d_x, d_master, None, None, None, None


def grouped_matmul(
    x: Tensor, counts: Tensor, weight: Tensor | Quantized, master: Tensor | None, mxfp8: bool, limits: Limits
) -> Tensor:
    return _Grouped.apply(x, master, weight, counts.contiguous(), mxfp8, limits)


def expert_weight(master: Tensor) -> Tensor | Quantized:
    return quantize(master, MXFP4)
