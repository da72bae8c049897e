"""The operations that PyTorch does slowly on a CPU, in C. Each returns None where PyTorch's version must serve."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from k3rl_kernels.cpu.build import Kernel, kernel
from k3rl_kernels.eager.overhead import call

_PLAIN = Tensor, torch.nn.Parameter
_MOST_ROWS = 96  # beyond which repacking the weights pays
_LEAST_WIDTH = 128  # below which a model stays in the processor's cache, and is not worth compiling for


def _is_plain(x: Tensor) -> bool:
    return type(x) in _PLAIN and x.is_cpu and x.dtype is torch.float32


def _few_rows(x: Tensor) -> int:
    """The rows of x if it is a decoding step's, or else 0."""
    if torch.is_grad_enabled() or (width := x.shape[-1]) < _LEAST_WIDTH or not _is_plain(x):
        return 0
    return rows if (rows := x.numel() // width) <= _MOST_ROWS else 0


def linear(x: Tensor, weights: Sequence[Tensor]) -> Tensor | None:
    rows, width, places = _few_rows(x), x.shape[-1], [0] * 6
    if rows < 2 or width % 2 or len(weights) > 3:  # for one row, the library repacks nothing
        return None
    for number, weight in enumerate(weights):
        if not (_is_plain(weight) and weight.stride() == (width, 1) and weight.shape[1] == width):
            return None
        places[2 * number : 2 * number + 2] = weight.data_ptr(), weight.shape[0]
    if not (run := kernel("linear", 10, K=width)):
        return None
    x, out = x.contiguous(), x.new_empty(*x.shape[:-1], sum(places[1::2]))
    if run(x.data_ptr(), out.data_ptr(), rows, torch.get_num_threads(), *places):
        raise MemoryError
    return out


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor | None:
    fits = (rows := _few_rows(x)) and _is_plain(weight) and weight.shape == x.shape[-1:] and weight.is_contiguous()
    if not (fits and (run := kernel("norm", 5, WIDTH=len(weight)))):
        return None
    out, small = torch.empty_like(x := x.contiguous()), ctypes.c_float(eps)
    run(x.data_ptr(), weight.data_ptr(), out.data_ptr(), rows, ctypes.addressof(small))
    return out


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, run: Kernel) -> Tensor:
        ctx.run, out = run, gate.new_empty(gate.shape)
        ctx.save_for_backward(gate, up)
        run(gate.data_ptr(), up.data_ptr(), gate.stride(0), len(out), torch.get_num_threads(), out.data_ptr(), 0, 0)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, None]:
        (gate, up), d_out = ctx.saved_tensors, d_out.contiguous()
        d_gate, d_up = torch.empty_like(d_out), torch.empty_like(d_out)
        addresses = (x.data_ptr() for x in (d_gate, d_out, d_up))
        ctx.run(gate.data_ptr(), up.data_ptr(), gate.stride(0), len(gate), torch.get_num_threads(), *addresses)
        return d_gate, d_up, None


def swiglu(gate: Tensor, up: Tensor) -> Tensor | None:
    alike = gate.shape == up.shape and gate.stride() == up.stride() and gate.stride(1) == 1
    if not (alike and (width := gate.shape[1]) >= _LEAST_WIDTH and width % 16 == 0):
        return None
    run = kernel("swiglu", 8, WIDTH=width) if _is_plain(gate) and _is_plain(up) else None
    return call(_SwiGlu, gate, up, run) if run else None


def paged_attention(q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, scale: float) -> Tensor | None:
    (_, heads, page, d_k), d_v, (page_stride, head_stride, width, _) = k.shape, v.shape[-1], k.stride()
    sizes = {"GROUP": q.shape[1] // heads, "DK": d_k, "DV": d_v, "PAGE": page, "WIDTH": width}
    if not (min(d_k, d_v) >= 16 and all(map(_is_plain, (q, k, v))) and (run := kernel("attention", 13, **sizes))):
        return None
    q, out, factor = q.contiguous(), q.new_empty(*q.shape[:2], d_v), ctypes.c_float(scale)
    addresses, strides = (x.data_ptr() for x in (q, k, v, table, lengths, out)), (page_stride, head_stride)
    run(*addresses, len(q), heads, *strides, table.stride(0), ctypes.addressof(factor), torch.get_num_threads())
    return out
