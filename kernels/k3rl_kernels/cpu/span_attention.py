"""Attention over packed sequences, windows and prefix trees in one call, with its gradient."""

import ctypes
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from k3rl_kernels.cpu.build import Kernel, is_plain, kernel
from k3rl_kernels.overhead import call

_WIDTHS = range(17, 257)  # of a head. A narrower one's model is not worth compiling for.
_STEP = 32  # a head is padded to a multiple of it
_MOST_PARTS = 8  # each of which has its own gradients of the keys and values


def _parts(key_heads: int) -> int:
    """The number of parts that each key head's queries are split into, so that the threads get equal work."""
    threads = torch.get_num_threads()
    return min(threads // math.gcd(threads, key_heads), _MOST_PARTS)


def _launch(run: Kernel, scale: float, tensors: tuple[Tensor, ...], gradients: tuple[Tensor, ...] = ()) -> None:
    q, k, v, *_ = tensors
    factor = ctypes.c_float(scale)
    addresses = [x.data_ptr() for x in tensors] + ([x.data_ptr() for x in gradients] or [0, 0, 0])
    sizes = len(q), *k.shape[:2], *k.stride()[:2], *v.stride()[:2]
    if run(*addresses, *sizes, ctypes.addressof(factor), _parts(k.shape[1]), torch.get_num_threads()):
        raise MemoryError


class _SpanAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, spans: Tensor, scale: float, run: Kernel) -> Tensor:
        out = torch.empty_like(q)
        tensors = q, k, v, spans, out, q.new_empty(q.shape[:2])
        _launch(run, scale, tensors)
        ctx.run, ctx.scale = run, scale
        ctx.save_for_backward(*tensors)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, *_ = tensors = ctx.saved_tensors
        keys, heads, width = k.shape
        d_q = torch.empty_like(q)
        by_part = k.new_zeros(_parts(heads), heads, keys, 2 * width)
        _launch(ctx.run, ctx.scale, tensors, (d_out.contiguous(), d_q, by_part))
        d_k, d_v = by_part.sum(0).transpose(0, 1).chunk(2, -1)
        return d_q, d_k, d_v, None, None, None


def _kernel(q: Tensor, key_heads: int) -> Kernel | None:
    if not is_plain(q) or q.shape[2] not in _WIDTHS:
        return None
    return kernel("span_attention", 19, GROUP=q.shape[1] // key_heads, WIDTH=q.shape[2] + -q.shape[2] % _STEP)


def has_span_attention(q: Tensor, key_heads: int) -> bool:
    """Whether `span_attention` serves such queries: on a CPU, in FP32, and with heads of a usual width."""
    return _kernel(q, key_heads) is not None


def span_attention(q: Tensor, k: Tensor, v: Tensor, spans: Tensor, scale: float) -> Tensor:
    """Attention of q [tokens, heads, d] over k and v [keys, key heads, d], if `has_span_attention`.

    spans: int64 [keys, 2]. A key is seen by the tokens from its first number up to its second. Each token must see one.
    """
    run = _kernel(q, k.shape[1])
    if not (run and is_plain(k) and is_plain(v)):
        raise ValueError("There is no span attention for these tensors")
    if k.shape != v.shape or k.shape[2] != q.shape[2] or q.shape[1] % k.shape[1]:
        raise ValueError("Keys and values must be as wide as the queries, and their heads must divide the queries'")
    if spans.shape != (len(k), 2) or spans.dtype != torch.long or not spans.is_cpu:
        raise ValueError("Each key needs a span of two int64 on the CPU")
    width = q.shape[2]
    if width % _STEP:
        q, k, v = (F.pad(x, (0, -width % _STEP)) for x in (q, k, v))
    k, v = (x if x.stride(2) == 1 else x.contiguous() for x in (k, v))
    return call(_SpanAttention, q.contiguous(), k, v, spans.contiguous(), scale, run)[..., :width]
