"""Operations on rows that take PyTorch several passes, in one pass each way."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from k3rl_kernels.cpu.build import LEAST_WIDTH, Kernel, is_plain, kernel
from k3rl_kernels.overhead import call

_LEAST_NORM_WIDTH = 96  # narrower ones gain little, and PyTorch rounds them as in the reference logits


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, run: Kernel) -> Tensor:
        out = torch.empty_like(x)
        ctx.run = run
        ctx.eps = ctypes.c_float(eps)  # kept alive, since the kernel reads it by its address
        ctx.sizes = ctypes.addressof(ctx.eps), x.numel() // x.shape[-1], torch.get_num_threads()
        ctx.save_for_backward(x, weight)
        run(x.data_ptr(), weight.data_ptr(), *ctx.sizes, out.data_ptr(), 0, 0)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, weight = ctx.saved_tensors
        d_out = d_out.contiguous()
        d_x = torch.empty_like(x)
        d_weight = x.new_zeros(ctx.sizes[-1], x.shape[-1])  # a row for each thread
        ctx.run(x.data_ptr(), weight.data_ptr(), *ctx.sizes, d_x.data_ptr(), d_out.data_ptr(), d_weight.data_ptr())
        return d_x, d_weight.sum(0), None, None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor | None:
    width = x.shape[-1]
    if width < _LEAST_NORM_WIDTH or weight.shape != (width,) or not (is_plain(x) and is_plain(weight)):
        return None
    run = kernel("norm", 8, WIDTH=width)
    return call(_RmsNorm, x.contiguous(), weight.contiguous(), eps, run) if run else None


class _Glu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, limits: tuple[float, ...], run: Kernel) -> Tensor:
        out = gate.new_empty(gate.shape)
        ctx.run = run
        ctx.limits = (ctypes.c_float * 2)(*limits)  # kept alive, since the kernel reads them by their address
        ctx.sizes = ctypes.addressof(ctx.limits), gate.stride(0), gate.shape[0], torch.get_num_threads()
        ctx.save_for_backward(gate, up)
        run(gate.data_ptr(), up.data_ptr(), *ctx.sizes, out.data_ptr(), 0, 0)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, None, None]:
        gate, up = ctx.saved_tensors
        d_out = d_out.contiguous()
        d_gate, d_up = d_out.new_empty(d_out.shape), d_out.new_empty(d_out.shape)
        ctx.run(gate.data_ptr(), up.data_ptr(), *ctx.sizes, d_gate.data_ptr(), d_out.data_ptr(), d_up.data_ptr())
        return d_gate, d_up, None, None


def glu(name: str, gate: Tensor, up: Tensor, least_width: int, limits: tuple[float, ...] = ()) -> Tensor | None:
    """The gated linear unit of `name`.c, for gate and up [tokens, width]."""
    if not (is_plain(gate) and is_plain(up) and gate.ndim == 2):
        return None
    alike = gate.shape == up.shape and gate.stride() == up.stride() and gate.stride(1) == 1
    width = gate.shape[1]
    if not (alike and width >= least_width and width % 16 == 0):
        return None
    run = kernel(name, 9, WIDTH=width)
    return call(_Glu, gate, up, limits, run) if run else None


def swiglu(gate: Tensor, up: Tensor) -> Tensor | None:
    return glu("swiglu", gate, up, LEAST_WIDTH)


def _turn(x: Tensor, cos: Tensor, sin: Tensor, run: Kernel, direction: int) -> Tensor:
    tokens, heads, width = x.shape
    if x.stride()[1:] != (width, 1):
        x = x.contiguous()
    out = x.new_empty(tokens, heads, width)
    sizes = tokens, heads, direction, torch.get_num_threads()
    run(x.data_ptr(), x.stride(0), cos.data_ptr(), sin.data_ptr(), out.data_ptr(), *sizes)
    return out


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, run: Kernel) -> Tensor:
        ctx.angles = cos, sin, run
        return _turn(x, cos, sin, run, 1)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin, run = ctx.angles
        return _turn(d_out, cos, sin, run, -1), None, None, None


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor | None:
    tokens, _, width = x.shape
    fits = width >= 32 and width % 2 == 0 and cos.shape == sin.shape == (tokens, width // 2)
    if not (fits and is_plain(x) and is_plain(cos) and is_plain(sin)):
        return None
    run = kernel("rotate", 9, HALF=width // 2)
    return call(_Rotation, x, cos.contiguous(), sin.contiguous(), run) if run else None
