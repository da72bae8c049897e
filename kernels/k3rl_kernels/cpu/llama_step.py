"""A decoding step through all of a Llama's layers in one call, with 16-bit products. No gradient."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from k3rl_kernels.cpu import int16
from k3rl_kernels.cpu.build import Kernel, addresses, is_plain, kernel
from k3rl_kernels.cpu.decoding import attention_kernel, is_cache


class Projection(NamedTuple):
    weight: Tensor  # [out, in]
    bias: Tensor | None
    change: int16.LowRank | None


class LlamaLayer(NamedTuple):
    """In the order of `Layer` in llama_step.c."""

    cache: Tensor  # [pages, key heads, page size, 2 * head]: each token's key, and then its value
    norms: tuple[Tensor, Tensor, Tensor | None, Tensor | None]  # before attention, before the MLP, of q, and of k
    projections: Sequence[Projection]  # q, k, v, o, gate, up and down


class LlamaStep:
    """It holds the packed weights, so it must be dropped when a weight changes."""

    def __init__(
        self, run: Kernel, parts: Sequence[Kernel], layers: list[list[Tensor | None]], eps: float, scale: float
    ) -> None:
        self._run, self._layers = run, layers
        self._parts = (ctypes.c_void_p * len(parts))(*(ctypes.cast(part, ctypes.c_void_p) for part in parts))  # type: ignore[arg-type]
        self._addresses = addresses([x for layer in layers for x in layer])
        self._numbers = ctypes.c_float(eps), ctypes.c_float(scale)
        cache = layers[0][0]
        assert cache is not None
        self._page_stride = cache.stride(0)

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
        """x [rows, hidden] after the last layer. Each row's key and value join the cache, as its last.

        cos and sin are as for `rotate`, and table and lengths as for `paged_attention`. All are contiguous.
        """
        x = x.clone()
        model = ctypes.addressof(self._parts), ctypes.addressof(self._addresses), len(self._layers), self._page_stride
        rows = x.data_ptr(), cos.data_ptr(), sin.data_ptr(), table.data_ptr(), table.stride(0), lengths.data_ptr()
        if self._run(*model, *map(ctypes.addressof, self._numbers), *rows, len(x), torch.get_num_threads()):
            raise MemoryError
        return x


def _tensors(layer: LlamaLayer) -> list[Tensor | None] | None:
    """What the kernel reads of a layer, if it can."""
    vectors = *layer.norms, *(projection.bias for projection in layer.projections)
    if not (is_cache(layer.cache) and all(x is None or (is_plain(x) and x.is_contiguous()) for x in vectors)):
        return None
    tensors: list[Tensor | None] = [layer.cache, *layer.norms]
    for weight, bias, change in layer.projections:
        packed = int16.kept_weight(weight, change)
        if packed is None:
            return None
        tensors += packed.data, bias
    return tensors


def llama_step(layers: Sequence[LlamaLayer], eps: float, scale: float) -> LlamaStep | None:
    """For layers of one shape, whose caches are slices of one store. None unless their weights are kept packed."""
    tensors = [own for own in map(_tensors, layers) if own]
    if len(tensors) < len(layers):
        return None
    cache = layers[0].cache
    _, key_heads, page, entry = cache.shape
    q, *_, down = layers[0].projections
    head = entry // 2
    heads = len(q.weight) // head
    hidden, inner = down.weight.shape
    if head < 16 or head % 2 or inner % 16:
        return None
    parts = [
        kernel("int16_pack", 7),
        kernel("int16_multiply", 9),
        kernel("norm", 8, WIDTH=hidden),
        kernel("norm", 8, WIDTH=head),
        kernel("rotate", 9, HALF=head // 2),
        attention_kernel(cache[..., :head], head, heads // key_heads, is_windowed=False, has_sinks=False),
        kernel("swiglu", 9, WIDTH=inner),
    ]
    sizes = {"HIDDEN": hidden, "INNER": inner, "HEADS": heads, "KEY_HEADS": key_heads, "HEAD": head, "PAGE": page}
    run = kernel("llama_step", 14, **sizes, HALVES=int(cache.dtype is torch.float16))
    built = [part for part in parts if part]
    return LlamaStep(run, built, tensors, eps, scale) if run and len(built) == len(parts) else None
