"""The products and the attention of a decoding step. No gradients."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from k3rl_kernels.cpu.build import LEAST_WIDTH, Kernel, has_instructions, is_plain, kernel

_MOST_ROWS = 96  # beyond which repacking the weights pays
_MOST_WEIGHTS = 3


def linear(x: Tensor, weights: Sequence[Tensor]) -> Tensor | None:
    """x [..., in] by each of up to three weights [out, in], with the results side by side."""
    width = x.shape[-1]
    if torch.is_grad_enabled() or width < LEAST_WIDTH or width % 2 or len(weights) > _MOST_WEIGHTS:
        return None
    rows = x.numel() // width
    if not (0 < rows <= _MOST_ROWS and is_plain(x)):
        return None
    addresses_and_outputs = [0, 0] * _MOST_WEIGHTS
    for number, weight in enumerate(weights):
        if not (is_plain(weight) and weight.stride() == (width, 1) and weight.shape[1] == width):
            return None
        addresses_and_outputs[2 * number : 2 * number + 2] = weight.data_ptr(), weight.shape[0]
    run = kernel("linear", 10, K=width)
    if not run:
        return None
    x = x.contiguous()
    out = x.new_empty(*x.shape[:-1], sum(addresses_and_outputs[1::2]))
    if run(x.data_ptr(), out.data_ptr(), rows, torch.get_num_threads(), *addresses_and_outputs):
        raise MemoryError
    return out


def is_cache(x: Tensor) -> bool:
    """Whether the kernels can read it as keys and values. See cache.h."""
    return is_plain(x) or (x.is_cpu and x.dtype is torch.float16 and has_instructions("F16C"))


def attention_kernel(k: Tensor, value_width: int, group: int, is_windowed: bool, has_sinks: bool) -> Kernel | None:
    """For keys [pages, key heads, page size, d], each of which `group` query heads share."""
    _, _, page, key_width = k.shape
    if min(key_width, value_width) < 16 or not is_cache(k):
        return None
    sizes = {"GROUP": group, "DK": key_width, "DV": value_width, "PAGE": page, "WIDTH": k.stride(2)}
    flags = {"WINDOWED": is_windowed, "SINKS": has_sinks, "HALVES": k.dtype is torch.float16}
    return kernel("attention", 15, **sizes, **{name: int(flag) for name, flag in flags.items()})


def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    lengths: Tensor,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor | None:
    heads, d_v = k.shape[1], v.shape[-1]
    page_stride, head_stride, *_ = k.stride()
    if not is_plain(q) or k.dtype != v.dtype:
        return None
    run = attention_kernel(k, d_v, q.shape[1] // heads, bool(window), sinks is not None)
    if not run:
        return None
    q, factor = q.contiguous(), ctypes.c_float(scale)
    sinks = None if sinks is None else sinks.float().contiguous()
    out = q.new_empty(*q.shape[:2], d_v)
    addresses = (x.data_ptr() for x in (q, k, v, table, lengths, out))
    sizes = len(q), heads, page_stride, head_stride, table.stride(0)
    options = ctypes.addressof(factor), window or 0, 0 if sinks is None else sinks.data_ptr()
    if run(*addresses, *sizes, *options, torch.get_num_threads()):
        raise MemoryError
    return out
