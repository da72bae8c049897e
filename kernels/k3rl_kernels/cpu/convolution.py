"""The short convolution before linear attention, in one pass each way."""

from typing import Any

import torch
from torch import Tensor

from k3rl_kernels.cpu.build import LEAST_WIDTH, Kernel, is_plain, kernel
from k3rl_kernels.overhead import call


def _launch(run: Kernel, x: Tensor, taps: Tensor, firsts: Tensor, *addresses: int) -> None:
    run(x.data_ptr(), taps.data_ptr(), firsts.data_ptr(), len(firsts), x.shape[1], torch.get_num_threads(), *addresses)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, firsts: Tensor, run: Kernel) -> Tensor:
        out = x.new_empty(len(firsts), x.shape[1])
        ctx.run = run
        ctx.save_for_backward(x, taps, firsts)
        _launch(run, x, taps, firsts, out.data_ptr(), 0, 0)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, taps, firsts = ctx.saved_tensors
        d_out = d_out.contiguous()
        d_x, d_taps = torch.zeros_like(x), torch.zeros_like(taps)
        _launch(ctx.run, x, taps, firsts, d_x.data_ptr(), d_out.data_ptr(), d_taps.data_ptr())
        return d_x, d_taps, None, None


def convolve(x: Tensor, taps: Tensor, firsts: Tensor) -> Tensor | None:
    channels = x.shape[1]
    if not (is_plain(x) and is_plain(taps) and len(firsts)) or channels < LEAST_WIDTH or channels % 16:
        return None
    run = kernel("convolution", 9, TAPS=len(taps))
    if not run:
        return None
    lowest, highest = firsts.aminmax()
    if taps.shape[1] != channels or firsts.dtype != torch.long or lowest < 0 or highest > len(x) - len(taps):
        raise ValueError("The taps must be as wide as x, and `firsts` must be int64 rows whose windows lie within x")
    return call(_Convolution, x.contiguous(), taps.contiguous(), firsts.contiguous(), run)
