"""The short depthwise convolution before linear attention."""

from collections.abc import Sequence

import torch
from torch import Tensor


def sum_taps(inputs: Sequence[Tensor], taps: Tensor) -> Tensor:
    """sum_i inputs[i] * taps[i], in one order for every layout."""
    first, *rest = taps.unbind()
    out = inputs[0] * first
    for x, tap in zip(inputs[1:], rest):
        out.addcmul_(x, tap)
    return out.to(inputs[0].dtype)


class _Convolution(torch.autograd.Function):
    """out[t] = sum_i taps[i] * x[t + i]. Written out because slicing is slow to differentiate."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, x: Tensor, taps: Tensor) -> Tensor:
        ctx.save_for_backward(x, taps)
        return sum_taps([x[i : i + len(x) - len(taps) + 1] for i in range(len(taps))], taps)

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, d_out: Tensor) -> tuple[Tensor, Tensor]:
        x, taps = ctx.saved_tensors  # type: ignore[attr-defined]
        d_x, d_taps = torch.zeros_like(x), torch.empty_like(taps)
        for i in range(len(taps)):
            d_x[i : i + len(d_out)].addcmul_(d_out, taps[i])
            d_taps[i] = (d_out * x[i : i + len(d_out)]).sum(0, dtype=taps.dtype)
        return d_x, d_taps


def convolve(x: Tensor, taps: Tensor, firsts: Tensor) -> Tensor:
    return _Convolution.apply(x, taps).index_select(0, firsts)
