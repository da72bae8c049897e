"""The cache's storage: pages that each hold a few tokens of every layer, and the states of the running rows."""

import contextlib
import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from k3rl.errors import InputError
from k3rl.model.base import KeepsOwnCache, LanguageModel
from k3rl.model.layout import Key, Packed

PAGE = 16  # tokens
States = dict[Key, Tensor]
Slot = tuple[int, int]  # a page, and a token's place in it


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class _Probe(Packed):
    routed = 0

    def route(self, layer: int, chosen: Tensor) -> Tensor:
        self.routed += chosen.shape[1]
        return chosen


@dataclass(frozen=True)
class CacheShape:
    """What a model keeps of a sequence, found by giving it one token."""

    entries: dict[int, Tensor]  # [heads, width], of one token in each attention layer
    states: States  # of a sequence that has no tokens yet
    routes: int  # experts that one token chooses in all layers; 0 if they are not kept
    device: torch.device
    unpaged_bytes: int = 0  # of a token in transformers' own cache, for which pages only keep the count

    @classmethod
    @torch.inference_mode()
    def of(cls, model: LanguageModel, routes: bool) -> "CacheShape":
        if routes:
            model.check_routing_replay()
        if isinstance(model, KeepsOwnCache):
            return cls({}, {}, 0, model.device, model.cache_bytes_per_token())
        probe = _Probe([1], model.device, remember=True)
        model.features(torch.zeros(1, dtype=torch.long, device=model.device), probe)
        (memory,) = probe.memories
        entries = {layer: x[0] for (layer, _), x in memory.entries.items()}
        states = {key: torch.zeros_like(x) for key, x in memory.states.items()}
        return cls(entries, states, probe.routed if routes else 0, model.device)

    def with_fp16_entries(self) -> "CacheShape":
        entries = {layer: x.half() if x.dtype is torch.float32 else x for layer, x in self.entries.items()}
        return replace(self, entries=entries)

    @property
    def page_bytes(self) -> int:
        token_bytes = sum(entry.nbytes for entry in self.entries.values()) + 2 * self.routes + self.unpaged_bytes
        return max(1, PAGE * token_bytes)

    @property
    def state_bytes(self) -> int:
        return sum(state.nbytes for state in self.states.values())


@dataclass(frozen=True)
class Capacity:
    pages: int
    rows: int  # decoded together
    checkpoints: int  # of KDA states, beside the rows' own

    @classmethod
    def within(cls, gib: float, shape: CacheShape, rows: int) -> "Capacity":
        """States get at most half of the memory: first the rows', then two checkpoints for each row."""
        size = int(gib * 2**30)
        slots = 0  # for states
        if shape.state_bytes:
            slots = min(3 * rows, size // 2 // shape.state_bytes)
            rows = min(rows, slots - slots // 3)
        # Python's lists of pages would outweigh a very small model's cache.
        pages = min((size - slots * shape.state_bytes) // shape.page_bytes, 2**24)
        if not rows or pages < 4:
            least = 2 * max(shape.state_bytes, 4 * shape.page_bytes) / 2**30
            raise InputError(f"engine.cache_gib is {gib}, but this model needs at least {least:.2g}.")
        return cls(pages, rows, max(0, slots - rows))


def _zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On a CPU, only the part that is written takes memory, and all of it returns to the system when freed."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or not size:
        return torch.zeros(*shape, dtype=dtype, device=device)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(*shape)


class Pages:
    """A page is free once nobody holds it. Only a page with one holder is written to."""

    def __init__(self, shape: CacheShape, capacity: Capacity) -> None:
        self.shape, self.capacity, self.device = shape, capacity, shape.device
        count = capacity.pages
        alike: dict[tuple[torch.Size, torch.dtype], list[int]] = {}
        for layer, entry in shape.entries.items():
            alike.setdefault((entry.shape, entry.dtype), []).append(layer)
        # Layers with entries of one shape share a store, so that a page is copied in a call or two.
        self._stores: list[Tensor] = []
        self.layers: dict[int, Tensor] = {}  # each [pages, heads, PAGE, width]
        for ((heads, width), dtype), layers in alike.items():
            store = _zeros([count, len(layers), heads, PAGE, width], dtype, self.device)
            self._stores.append(store)
            self.layers |= zip(layers, store.unbind(1))
        self.routes = _zeros([count, PAGE, shape.routes], torch.int16, self.device)
        self.states = {key: _zeros([capacity.rows, *x.shape], x.dtype, self.device) for key, x in shape.states.items()}
        self._holders: dict[int, int] = {}
        self._returned: list[int] = []

    @property
    def free(self) -> int:
        return self.capacity.pages - len(self._holders)

    def take(self, content: Sequence[Tensor] = ()) -> int:
        if not self.free:
            raise RuntimeError("A page was taken from a full cache.")
        page = self._returned.pop() if self._returned else len(self._holders)
        self._holders[page] = 1
        for place, part in zip(self.content(page), content):
            place.copy_(part)
        return page

    def content(self, page: int) -> list[Tensor]:
        return [store[page] for store in (*self._stores, self.routes)]

    def copy_tokens(self, moves: Sequence[tuple[Slot, Slot]]) -> None:
        """Copy what every layer keeps of a token, from each pair's first slot to its second."""
        if moves:
            (from_page, from_place), (to_page, to_place) = torch.tensor(moves, device=self.device).permute(1, 2, 0)
            for store in self._stores:
                store[to_page, :, :, to_place] = store[from_page, :, :, from_place]
            self.routes[to_page, to_place] = self.routes[from_page, from_place]

    def hold(self, page: int) -> int:
        self._holders[page] += 1
        return page

    def let_go(self, page: int) -> None:
        self._holders[page] -= 1
        if not self._holders[page]:
            del self._holders[page]
            self._returned.append(page)
