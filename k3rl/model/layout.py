"""How a flat run of tokens divides into sequences, and what those sequences remember.

A model sees tokens as [tokens, ...] and asks its layout for the three operations that cross tokens.
`Packed` serves training, and the engine has layouts over its paged cache. So the trainer and the engine
run one model definition.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import k3rl_kernels as kernels
from k3rl.images import Image
from k3rl.model.attention import PackedAttention

Key = tuple[int, str]  # layer index, and what is kept
Expand = Callable[[Tensor], tuple[Tensor, Tensor]]  # cache entries [..., heads, width] -> keys, values
#: The most numbers in the keys and values that are expanded at once from earlier tokens' entries, by kind of device.
MOST_EXPANDED = {"cpu": 2**26, "cuda": 2**31}
ALL_HEADS = slice(None)
Watch = Callable[[Tensor, Tensor, "Packed", slice], None]  # is shown some heads' queries and keys
_LEAST_LOG_DECAY = -10.0  # that `chunk_kda` takes


@dataclass(frozen=True)
class ByHead:
    """An `Expand` from entries that all heads share, which can make a few heads' keys and values at a time."""

    expand: Callable[[Tensor, slice], tuple[Tensor, Tensor]]
    width: int  # of a head's key and value together
    watch: Watch | None = None

    def __call__(self, entries: Tensor) -> tuple[Tensor, Tensor]:
        return self.expand(entries, ALL_HEADS)


def heads_at_once(heads: int, width: int, earlier: int, device: str) -> int:
    """Those of a `ByHead` that attend together, when `earlier` tokens precede the ones in hand."""
    return min(heads, max(1, MOST_EXPANDED.get(device, MOST_EXPANDED["cpu"]) // max(1, earlier * width)))


@dataclass
class Memory:
    """What a model remembers of one sequence. Never changed once made, so it can be shared."""

    length: int = 0
    states: dict[Key, Tensor] = field(default_factory=dict)  # fixed in size
    entries: dict[Key, Tensor] = field(default_factory=dict)  # [length, heads, width]


class Layout(Protocol):
    #: Whether queries are so few that MLA should attend to its latents instead of expanding them.
    absorbs: bool
    #: Those that its negative tokens stand for; and where their features are kept between passes, if anywhere.
    images: Sequence[Image]
    encoded: dict[Image, Tensor] | None

    @property
    def positions(self) -> Tensor:
        """[tokens]: each token's position in its sequence."""

    @property
    def sequence_of_token(self) -> Tensor:
        """[tokens]: the index of each token's sequence."""

    def convolve(self, layer: int, x: Tensor, taps: Tensor) -> Tensor:
        """Causal depthwise convolution of x [tokens, channels]; taps [width, channels], newest last."""

    def delta_rule(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, bounded: bool = True
    ) -> Tensor:
        """The gated delta rule, as for `chunked_delta_rule`."""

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
        """Causal attention of q [tokens, heads, d] over remembered and new `entries`. See `k3rl.model.attention`."""

    def recall(self, layer: int, entries: Tensor) -> list[Tensor]:
        """Remember `entries` [tokens, heads, width]; return all of each sequence's, old and new."""

    def route(self, layer: int, chosen: Tensor) -> Tensor:
        """The experts [tokens, k] to use, given the router's choice. `layer` counts only routed layers."""


def split_keys_and_values(entries: Tensor) -> tuple[Tensor, Tensor]:
    """The `Expand` of plain attention, whose entries are a key and a value side by side."""
    k, v = entries.chunk(2, -1)
    return k, v


def chunked_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, lengths: list[int], start: Tensor | None, bounded: bool
) -> tuple[Tensor, Tensor]:
    """`k3rl_kernels.chunk_kda`, also for log-decays g that are not `bounded` by the kernel's limit, as K3's are.

    Each token is then preceded by one that writes nothing and bears half of its decay. What is left of a state
    after both have decayed it at the limit is below FP32's precision.
    """
    if bounded:
        return kernels.chunk_kda(q, k, v, g, beta, lengths, start)
    half = (g / 2).clamp(min=_LEAST_LOG_DECAY).repeat_interleave(2, 0)
    q, k, v, beta = (torch.stack([torch.zeros_like(x), x], 1).flatten(0, 1) for x in (q, k, v, beta))
    out, final = kernels.chunk_kda(q, k, v, half, beta, [2 * length for length in lengths], start)
    return out[1::2], final


class Packed:
    """Sequences end to end with no padding. Each may continue from a `Memory`, and gradients flow into it.

    With `remember`, `memories` holds each sequence's memory after the forward pass.
    `routes` [tokens, routed layers * k] are experts to use instead of the routers' choice, except where negative.
    """

    absorbs = False
    images: Sequence[Image] = ()
    encoded: dict[Image, Tensor] | None = None

    def __init__(
        self,
        lengths: Sequence[int],
        device: torch.device,
        past: Sequence[Memory] | None = None,
        remember: bool = False,
        routes: Tensor | None = None,
    ) -> None:
        self.lengths, self.device, self.routes = list(lengths), device, routes
        self.past = list(past or [Memory()] * len(lengths))
        self.memories = [Memory(p.length + n) for p, n in zip(self.past, lengths)] if remember else []

    @cached_property
    def _attention(self) -> PackedAttention:
        return PackedAttention(self.lengths, self.totals, self.device)

    @cached_property
    def positions(self) -> Tensor:
        runs = [torch.arange(p.length, p.length + n) for p, n in zip(self.past, self.lengths)]
        return torch.cat(runs).to(self.device)

    @cached_property
    def totals(self) -> list[int]:
        """Each sequence's tokens, with those of its past."""
        return [past.length + new for past, new in zip(self.past, self.lengths)]

    @cached_property
    def sequence_of_token(self) -> Tensor:
        return torch.repeat_interleave(torch.tensor(self.lengths)).to(self.device)

    def route(self, layer: int, chosen: Tensor) -> Tensor:
        if self.routes is None:
            return chosen
        replayed = self.routes.unflatten(1, (-1, chosen.shape[1]))[:, layer]
        return torch.where(replayed < 0, chosen, replayed)

    def convolve(self, layer: int, x: Tensor, taps: Tensor) -> Tensor:
        key = layer, "conv"
        reach = len(taps) - 1
        silence = x.new_zeros(reach, x.shape[1])
        pairs = [(p.states.get(key, silence), new) for p, new in zip(self.past, x.split(self.lengths))]
        for memory, (old, new) in zip(self.memories, pairs):
            memory.states[key] = torch.cat([old, new[-reach:]])[-reach:]
        return self._convolve_padded(torch.cat([part for pair in pairs for part in pair]), taps)

    def _convolve_padded(self, padded: Tensor, taps: Tensor) -> Tensor:
        """In `padded`, each sequence is preceded by the earlier rows that its first token reads."""
        firsts = (len(taps) - 1) * self.sequence_of_token
        return kernels.convolve(padded, taps, firsts + torch.arange(len(firsts), device=firsts.device))

    def delta_rule(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, bounded: bool = True
    ) -> Tensor:
        key = layer, "kda"
        start = None
        if any(p.length for p in self.past):
            zero = q.new_zeros(*q.shape[1:], v.shape[-1], dtype=torch.float32)
            start = torch.stack([p.states.get(key, zero) for p in self.past])
        out, final = chunked_delta_rule(q, k, v, g, beta, self.lengths, start, bounded)
        for memory, state in zip(self.memories, final.unbind()):
            memory.states[key] = state
        return out

    def recall(self, layer: int, entries: Tensor) -> list[Tensor]:
        key = (layer, "attention")
        whole = [
            torch.cat([p.entries[key], new]) if p.length else new
            for p, new in zip(self.past, entries.split(self.lengths))
        ]
        for memory, kept in zip(self.memories, whole):
            memory.entries[key] = kept
        return whole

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
        recalled = self.recall(layer, entries)
        whole = torch.cat(recalled) if len(recalled) > 1 else recalled[0]
        if not isinstance(expand, ByHead):
            return self._attention(q, *expand(whole), scale, window, sinks)
        step = heads_at_once(q.shape[1], expand.width, len(whole) - len(q), q.device.type)
        if step == q.shape[1]:
            return self._attend_by_head(q, whole, expand, scale, ALL_HEADS)
        attend: Callable[..., Tensor] = self._attend_by_head
        if torch.is_grad_enabled():  # a long past is kept only as its entries, and expanded again for the gradient
            attend = partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False)
        parts = enumerate(q.split(step, 1))
        return torch.cat([attend(own, whole, expand, scale, slice(n * step, (n + 1) * step)) for n, own in parts], 1)

    def _attend_by_head(self, q: Tensor, whole: Tensor, expand: ByHead, scale: float, heads: slice) -> Tensor:
        k, v = expand.expand(whole, heads)
        if expand.watch:
            expand.watch(q, k, self, heads)
        return self._attention(q, k, v, scale)
