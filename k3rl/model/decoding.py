"""The decoding cache: the memories of a changing set of sequences, stored so that one step reads them all."""

import torch
from torch import Tensor

import k3rl_kernels as kernels
from k3rl.model.layout import Expand, Key, Memory, sum_taps


def _with_room(store: Tensor, dim: int, size: int) -> Tensor:
    """`store`, or a larger copy if `dim` is shorter than `size`."""
    if store.shape[dim] >= size:
        return store
    shape = list(store.shape)
    shape[dim] = size + size // 2
    larger = store.new_zeros(shape)
    larger.narrow(dim, 0, store.shape[dim]).copy_(store)
    return larger


class Decoding:
    """A `Layout` with one new token for each row. Live rows are always the first ones.

    Call `advance` before each forward pass.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.lengths: list[int] = []
        self.positions = self.sequence_of_token = self._mask = torch.empty(0)
        self._states: dict[Key, Tensor] = {}  # [rows, ...]
        self._entries: dict[Key, Tensor] = {}  # [rows, heads, length, width]

    def add(self, memory: Memory, copies: int = 1) -> None:
        """Append `copies` rows that continue from `memory`."""
        rows = slice(len(self.lengths), len(self.lengths) + copies)
        self.lengths += [memory.length] * copies
        for key, state in memory.states.items():
            store = self._states.get(key, state[None][:0])
            self._states[key] = store = _with_room(store, 0, rows.stop)
            store[rows] = state
        for key, entries in memory.entries.items():
            entries = entries.transpose(0, 1)
            store = self._entries.get(key, entries[None][:0])
            self._entries[key] = store = _with_room(_with_room(store, 2, memory.length), 0, rows.stop)
            store[rows, :, : memory.length] = entries

    def memory(self, row: int) -> Memory:
        length = self.lengths[row]
        return Memory(
            length,
            {key: store[row].clone() for key, store in self._states.items()},
            {key: store[row, :, :length].transpose(0, 1).clone() for key, store in self._entries.items()},
        )

    def remove(self, row: int) -> None:
        """Drop `row`; the last row takes its place."""
        length = self.lengths.pop()
        last = len(self.lengths)
        if row != last:
            self.lengths[row] = length
            for store in self._states.values():
                store[row] = store[last]
            for store in self._entries.values():
                store[row, :, :length] = store[last, :, :length]

    def advance(self) -> None:
        self.positions = torch.tensor(self.lengths, device=self.device)
        self.lengths = [length + 1 for length in self.lengths]
        self.sequence_of_token = torch.arange(len(self.lengths), device=self.device)
        beyond = torch.arange(max(self.lengths), device=self.device) > self.positions.view(-1, 1, 1, 1)
        self._mask = torch.where(beyond, -torch.inf, 0.0)

    def route(self, layer: int, chosen: Tensor) -> Tensor:
        return chosen

    def convolve(self, layer: int, x: Tensor, taps: Tensor) -> Tensor:
        recent = self._states[layer, "conv"][: len(x)]
        window = torch.cat([recent, x[:, None]], 1)
        recent.copy_(window[:, 1:])
        return sum_taps(window.unbind(1), taps)

    def delta_rule(self, layer: int, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        return kernels.recurrent_kda(q, k, v, g, beta, self._states[layer, "kda"][: len(q)])

    def _append(self, layer: int, entries: Tensor) -> Tensor:
        key, longest = (layer, "attention"), self._mask.shape[-1]
        self._entries[key] = store = _with_room(self._entries[key], 2, longest)
        store[self.sequence_of_token, :, self.positions] = entries
        return store[: len(entries), :, :longest]

    def recall(self, layer: int, entries: Tensor) -> list[Tensor]:
        return [row[:, :n].transpose(0, 1) for row, n in zip(self._append(layer, entries), self.lengths)]

    def attend(self, layer: int, q: Tensor, entries: Tensor, expand: Expand, scale: float) -> Tensor:
        """`expand` sees [rows, heads, length, width] here, so it may only slice the last dimension."""
        k, v = expand(self._append(layer, entries))
        # Query heads that share a key head pose as successive queries, so the cache is read once.
        grouped = q.unflatten(1, (k.shape[1], -1))
        weights = torch.add(self._mask, grouped @ k.mT, alpha=scale).softmax(-1)
        return (weights.to(v.dtype) @ v).flatten(1, 2)
