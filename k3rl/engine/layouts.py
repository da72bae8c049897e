"""The layouts through which a model reads and writes the paged cache."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

import k3rl_kernels as kernels
from k3rl.engine.pages import PAGE, Pages, pages_for
from k3rl.images import Image
from k3rl.model.layout import Expand, Memory, Packed

_FEW_QUERIES = 128  # for each cached token, below which it is cheaper to absorb MLA's projections than to expand


class _Paged:
    """Token n of a sequence is in its page n // PAGE."""

    positions: Tensor
    sequence_of_token: Tensor
    images: Sequence[Image] = ()
    encoded: dict[Image, Tensor] | None = None

    def _place(self, pages: Pages, tables: Sequence[list[int]], totals: list[int]) -> None:
        widest = max(map(len, tables))
        self._pages, self._totals = pages, totals
        self.table = torch.tensor([table + [0] * (widest - len(table)) for table in tables], device=pages.device)
        self._page = self.table[self.sequence_of_token, self.positions // PAGE]
        self._slot = self.positions % PAGE

    def append(self, layer: int, entries: Tensor) -> Tensor:
        store = self._pages.layers[layer]
        store[self._page, :, self._slot] = entries.to(store.dtype)
        return store

    def recall(self, layer: int, entries: Tensor) -> list[Tensor]:
        store = self.append(layer, entries)
        pages = store.index_select(0, self._filled_pages).transpose(1, 2)
        tokens = pages.to(entries.dtype, memory_format=torch.contiguous_format).flatten(0, 1)
        sequences = tokens.split([PAGE * pages_for(total) for total in self._totals])
        return [own[:total] for own, total in zip(sequences, self._totals)]

    @cached_property
    def _filled_pages(self) -> Tensor:
        return torch.cat([table[: pages_for(total)] for table, total in zip(self.table, self._totals)])

    def route(self, layer: int, chosen: Tensor) -> Tensor:
        if self._pages.shape.routes:
            routes = self._pages.routes.unflatten(2, (-1, chosen.shape[1]))
            routes[self._page, self._slot, layer] = chosen.to(routes.dtype)
        return chosen


class Prefill(_Paged, Packed):
    """Several tokens of each sequence. `past` gives lengths and states, and `memories` gets the new states."""

    def __init__(self, pages: Pages, tables: Sequence[list[int]], past: Sequence[Memory], lengths: list[int]) -> None:
        super().__init__(lengths, pages.device, past, remember=True)
        self._place(pages, tables, [memory.length for memory in self.memories])
        pairs = sum(new * total for new, total in zip(lengths, self._totals))
        self.absorbs = pairs < _FEW_QUERIES * sum(memory.length for memory in past) and max(lengths) < _FEW_QUERIES


class Decoding(_Paged):
    """One token of each sequence. The nth has the nth row of `Pages.states`, which is updated in place."""

    absorbs = True

    def __init__(self, pages: Pages, tables: Sequence[list[int]], positions: list[int]) -> None:
        self.positions = torch.tensor(positions, device=pages.device)
        self.sequence_of_token = torch.arange(len(positions), device=pages.device)
        self._lengths = self.positions + 1
        self._windowed: dict[int, tuple[Tensor, Tensor]] = {}
        self._place(pages, tables, [position + 1 for position in positions])

    def convolve(self, layer: int, x: Tensor, taps: Tensor) -> Tensor:
        recent = self._pages.states[layer, "conv"][: len(x)]
        window = torch.cat([recent, x[:, None]], 1)
        recent.copy_(window[:, 1:])
        return kernels.sum_taps(window.unbind(1), taps)

    def delta_rule(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, bounded: bool = True
    ) -> Tensor:
        return kernels.recurrent_kda(q, k, v, g, beta, self._pages.states[layer, "kda"][: len(q)])

    def attend(
        self,
        layer: int,
        q: Tensor,
        entries: Tensor,
        expand: Expand,
        scale: float,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """`expand` sees the whole store here, so it may only slice the last dimension."""
        k, v = expand(self.append(layer, entries))
        table, lengths = self._in_reach(window) if window else (self.table, self._lengths)
        return kernels.paged_attention(q, k, v, table, lengths, scale, window, sinks)

    def _in_reach(self, window: int) -> tuple[Tensor, Tensor]:
        """The table and the lengths without the pages before the window, so that a step's cost has a bound."""
        if window not in self._windowed:
            skipped = (self._lengths - window).clamp(min=0) // PAGE
            width = self.table.shape[1]
            columns = skipped[:, None] + torch.arange(min(width, window // PAGE + 2), device=skipped.device)
            self._windowed[window] = self.table.gather(1, columns.clamp(max=width - 1)), self._lengths - skipped * PAGE
        return self._windowed[window]


class Verifying(Decoding):
    """`widths` tokens of the sequences, of which only the first few of each may prove right.

    The states stay as they were until `keep`, which replays those few from the projections that the pass left.
    """

    def __init__(self, pages: Pages, tables: Sequence[list[int]], positions: list[int], widths: list[int]) -> None:
        # Attention takes each token as a row of its own. Wrong ones' entries lie beyond the row's end, and do no harm.
        owners = [row for row, width in enumerate(widths) for _ in range(width)]
        places = [first + n for first, width in zip(positions, widths) for n in range(width)]
        super().__init__(pages, [tables[row] for row in owners], places)
        self._owners = torch.tensor(owners, device=pages.device)
        self._widths = widths
        self._starts = [0, *accumulate(widths[:-1])]
        self._windows: dict[int, Tensor] = {}
        self._projections: dict[int, tuple[Tensor, ...]] = {}

    def convolve(self, layer: int, x: Tensor, taps: Tensor) -> Tensor:
        recent = self._pages.states[layer, "conv"][: len(self._widths)]
        pairs = zip(recent.unbind(), x.split(self._widths))
        window = self._windows[layer] = torch.cat([part for pair in pairs for part in pair])
        firsts = (len(taps) - 1) * self._owners + torch.arange(len(x), device=x.device)
        return kernels.convolve(window, taps, firsts)

    def delta_rule(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, bounded: bool = True
    ) -> Tensor:
        self._projections[layer] = q, k, v, g, beta
        state = self._pages.states[layer, "kda"][: len(self._widths)].clone()
        return kernels.recurrent_kda(q, k, v, g, beta, state, self._widths)

    def keep(self, counts: list[int]) -> None:
        """Advance each sequence's states over so many of its tokens."""
        device, states = self._pages.device, self._pages.states
        for layer, window in self._windows.items():
            recent = states[layer, "conv"][: len(counts)]
            reach = recent.shape[1]
            firsts = [row * reach + start + count for row, (start, count) in enumerate(zip(self._starts, counts))]
            recent.copy_(window[torch.tensor(firsts, device=device)[:, None] + torch.arange(reach, device=device)])
        kept = torch.tensor(
            [start + n for start, count in zip(self._starts, counts) for n in range(count)], device=device
        )
        for layer, projections in self._projections.items():
            q, k, v, g, beta = (x.index_select(0, kept) for x in projections)
            kernels.recurrent_kda(q, k, v, g, beta, states[layer, "kda"][: len(counts)], counts)
