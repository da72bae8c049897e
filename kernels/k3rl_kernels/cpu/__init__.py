"""The two operations that bound decoding on a CPU, in C. Each returns None where PyTorch's version must serve."""

import ctypes

import torch
from torch import Tensor

from k3rl_kernels.cpu.build import kernel

_PLAIN = Tensor, torch.nn.Parameter
_MOST_ROWS = 96  # beyond which repacking the weights pays
_LEAST_WEIGHTS = 2**16  # below which they stay in the processor's cache anyway


def _is_plain(x: Tensor) -> bool:
    return type(x) in _PLAIN and x.is_cpu and x.dtype is torch.float32


def linear(x: Tensor, weight: Tensor) -> Tensor | None:
    outputs, width = weight.shape
    if torch.is_grad_enabled() or outputs * width < _LEAST_WEIGHTS or x.shape[-1] != width:
        return None
    rows = x.numel() // width
    if not (1 < rows <= _MOST_ROWS and _is_plain(x) and _is_plain(weight) and weight.is_contiguous()):
        return None
    if not (run := kernel("linear", 6, K=width)):
        return None
    x, out = x.contiguous(), x.new_empty(*x.shape[:-1], outputs)
    if run(x.data_ptr(), weight.data_ptr(), out.data_ptr(), rows, outputs, torch.get_num_threads()):
        raise MemoryError
    return out


def paged_attention(q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, scale: float) -> Tensor | None:
    (_, heads, page, d_k), d_v, (page_stride, head_stride, width, _) = k.shape, v.shape[-1], k.stride()
    sizes = {"GROUP": q.shape[1] // heads, "DK": d_k, "DV": d_v, "PAGE": page, "WIDTH": width}
    if not (min(d_k, d_v) >= 16 and all(map(_is_plain, (q, k, v))) and (run := kernel("attention", 13, **sizes))):
        return None
    q, out, factor = q.contiguous(), q.new_empty(*q.shape[:2], d_v), ctypes.c_float(scale)
    addresses = (x.data_ptr() for x in (q, k, v, table, lengths, out))
    strides = page_stride, head_stride, table.stride(0)
    run(*addresses, len(q), heads, *strides, ctypes.addressof(factor), torch.get_num_threads())
    return out
