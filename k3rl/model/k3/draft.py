"""The draft model: one EAGLE-3 style layer that guesses a K3 model's next tokens from that model's own features.

At position t it reads the features of position t - 1 and the embedding of token t, and predicts token t + 1 through
the target's head. So it is causal, and its cache is one more layer of the target's pages. For tokens that the target
has not read yet, its own outputs stand in for the features.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from k3rl.model.k3.blocks import Linear, RMSNorm
from k3rl.model.k3.config import K3Config
from k3rl.model.k3.mla import MLA
from k3rl.model.k3.model import K3Model, Layer
from k3rl.model.k3.module import K3Module
from k3rl.model.layout import Layout


def taps(blocks: int) -> tuple[int, int, int]:
    """The first, fourth and last block, counted from 1. Of fewer than five, the last but one stands for the fourth."""
    return 1, max(1, min(4, blocks - 1)), blocks


@contextmanager
def tapping(target: K3Model) -> Iterator[list[Tensor]]:
    """After a pass of the target, the list holds its embeddings, the three taps side by side, and its features.

    These are hooks, because a sharded model can be called only through its root.
    """
    seen: list[Tensor] = []

    def note(layer: Any, arguments: Any, partial: Tensor) -> None:
        stream = [*(arguments[0] if layer.starts_block else arguments[0][:-1]), partial]
        seen[:] = stream[0], torch.cat([stream[block] for block in taps(len(stream) - 1)], -1)

    last, norm = target.model.layers[-1], target.model.norm
    with last.register_forward_hook(note), norm.register_forward_hook(lambda _, __, out: seen.append(out)):
        yield seen


class Draft(K3Module):
    """Gated MLA and LatentMoE of the target's sizes, except that it may have fewer `experts`."""

    def __init__(self, target: K3Config, experts: int, dtype: torch.dtype, packed: bool = False) -> None:
        super().__init__()
        hidden, eps, count = target.hidden, target.norm_eps, target.layers + 1
        # As the layer after the target's last, in a block so long that it has a plain residual stream.
        place: dict[str, Any] = {"layers": count, "mla_layers": (count,), "res_block": count, "moe_every": 1}
        chosen = min(experts, target.experts_per_token)
        self.config = replace(target, **place, dense_layers=0, experts=experts, experts_per_token=chosen, vision=None)
        self.index = target.layers
        self.fusion = Linear(3 * hidden, hidden)
        self.hnorm, self.enorm, self.eh_proj = RMSNorm(hidden, eps), RMSNorm(hidden, eps), Linear(2 * hidden, hidden)
        self.layer = Layer(self.config, self.index, packed)
        self.norm = RMSNorm(hidden, eps)
        self._set_precision(dtype, packed)

    @classmethod
    @torch.no_grad()
    def new(cls, target: K3Model, experts: int | None, seed: int) -> "Draft":
        """Random weights on the CPU, but for the target's final norm and a fusion of [0 0 I]."""
        draft = cls(target.config, experts or target.config.experts, target.head.dtype).randomize(seed)
        draft.fusion.weight.zero_()[:, -target.config.hidden :].fill_diagonal_(1)
        draft.norm.weight.copy_(target.model.norm.weight)
        return draft

    @property
    def head(self) -> Tensor:
        return self.fusion.weight

    def previous(self, tapped: Tensor, layout: Layout) -> Tensor:
        """Each token's predecessor's fused features. The delay is a convolution, so any layout can keep its state."""
        fused = self.fusion(tapped)
        return layout.convolve(self.index, fused, torch.stack([torch.ones_like(fused[0]), torch.zeros_like(fused[0])]))

    def _joined(self, previous: Tensor, embeddings: Tensor) -> Tensor:
        return self.eh_proj(torch.cat([self.hnorm(previous), self.enorm(embeddings)], -1))

    def entries(self, previous: Tensor, embeddings: Tensor) -> Tensor:
        """What `forward` would cache, which is all that is wanted of tokens that are already known."""
        attention = self.layer.self_attn
        assert isinstance(attention, MLA)
        return attention.entries(self.layer.input_layernorm(self._joined(previous, embeddings)))

    def forward(self, previous: Tensor, embeddings: Tensor, layout: Layout) -> Tensor:
        """All are [tokens, hidden]. The result is the next step's `previous`, and after `norm` the head's input."""
        return self.layer([self._joined(previous, embeddings)], layout)
