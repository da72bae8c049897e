"""The products and the attention of a decoding step. No gradients."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from k3rl_kernels.cpu.build import LEAST_WIDTH, is_plain, kernel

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
    _, heads, page, d_k = k.shape
    d_v = v.shape[-1]
    page_stride, head_stride, width, _ = k.stride()
    if min(d_k, d_v) < 16 or not all(map(is_plain, (q, k, v))):
        return None
    constants = {"GROUP": q.shape[1] // heads, "DK": d_k, "DV": d_v, "PAGE": page, "WIDTH": width}
    run = kernel("attention", 15, **constants, WINDOWED=int(bool(window)), SINKS=int(sinks is not None))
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
