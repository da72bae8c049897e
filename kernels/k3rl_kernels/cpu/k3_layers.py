"""K3's activation, its attention residuals and QAT's rounding, in one pass each way."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from k3rl_kernels.cpu.build import Kernel, addresses, is_plain, kernel
from k3rl_kernels.cpu.fused import glu
from k3rl_kernels.formats import BLOCK, Format
from k3rl_kernels.overhead import call

LEAST_WIDTH = 64  # less than other kernels ask, since each of these stands for a dozen of PyTorch's operations


def situ_glu(gate: Tensor, up: Tensor, limits: tuple[float, float]) -> Tensor | None:
    return glu("situ", gate, up, LEAST_WIDTH, limits)


def fake_quantize(x: Tensor, fmt: Format) -> Tensor | None:
    run = kernel("fake_quantize", 8) if is_plain(x) else None
    if not run:
        return None
    x = x.contiguous()
    out = x.new_empty(x.shape)
    described = fmt.scale_rounding - (fmt.max_exponent << 23), fmt.mantissa, fmt.min_exponent, int(fmt.largest)
    run(x.data_ptr(), out.data_ptr(), x.numel() // BLOCK, *described, torch.get_num_threads())
    return out


def _mix(
    run: Kernel,
    query: Tensor,
    eps: float,
    values: Sequence[Tensor],
    outs: Sequence[Tensor],
    d_out_address: int = 0,
    d_query_address: int = 0,
) -> None:
    """`outs` gets the mix, or with a d_out, each value's gradient."""
    read, written = addresses(values), addresses(outs)
    epsilon = ctypes.c_float(eps)
    sizes = len(values[0]), torch.get_num_threads()
    inputs = ctypes.addressof(read), len(values), query.data_ptr(), ctypes.addressof(epsilon)
    run(*inputs, *sizes, ctypes.addressof(written), d_out_address, d_query_address)


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Kernel, query: Tensor, eps: float, *values: Tensor) -> Tensor:
        out = values[0].new_empty(values[0].shape)
        ctx.run, ctx.eps = run, eps
        ctx.save_for_backward(query, *values)
        _mix(run, query, eps, values, [out])
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        query, *values = ctx.saved_tensors
        d_out = d_out.contiguous()
        d_values = [d_out.new_empty(d_out.shape) for _ in values]
        d_query = query.new_zeros(torch.get_num_threads(), len(query))
        _mix(ctx.run, query, ctx.eps, values, d_values, d_out.data_ptr(), d_query.data_ptr())
        return None, d_query.sum(0), None, *d_values


def attn_res_mix(values: Sequence[Tensor], query: Tensor, eps: float) -> Tensor | None:
    shape = values[0].shape
    if not (is_plain(query) and shape[1:] == query.shape and all(is_plain(x) and x.shape == shape for x in values)):
        return None
    run = kernel("attn_res", 9, WIDTH=len(query)) if len(query) >= LEAST_WIDTH else None
    return call(_Mix, run, query.contiguous(), eps, *(x.contiguous() for x in values)) if run else None
