"""Gated multi-head latent attention, with no positional encoding."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from k3rl.model.attention import largest_logits
from k3rl.model.k3.blocks import Linear, RMSNorm
from k3rl.model.k3.config import K3Config
from k3rl.model.layout import ALL_HEADS, ByHead, Layout, Packed

_LATENT_EPS = 1e-6


class MLA(nn.Module):
    def __init__(self, config: K3Config, layer: int) -> None:
        super().__init__()
        self.config, self.layer = config, layer
        hidden, heads = config.hidden, config.mla_heads
        query_dim = config.key_dim + config.shared_key_dim
        self.scale = query_dim**-0.5
        if config.q_rank is None:
            self.q_proj = Linear(hidden, heads * query_dim)
        else:
            self.q_a_proj = Linear(hidden, config.q_rank)
            self.q_a_layernorm = RMSNorm(config.q_rank, _LATENT_EPS)
            self.q_b_proj = Linear(config.q_rank, heads * query_dim)
        self.kv_a_proj_with_mqa = Linear(hidden, config.kv_rank + config.shared_key_dim)
        self.kv_a_layernorm = RMSNorm(config.kv_rank, _LATENT_EPS)
        self.kv_b_proj = Linear(config.kv_rank, heads * (config.key_dim + config.value_dim))
        if config.mla_gate:
            self.g_proj = Linear(hidden, heads * config.value_dim)
        self.o_proj = Linear(heads * config.value_dim, hidden)
        #: While QK-clip watches: its threshold, and each head's largest logit if that may be above it.
        self.watch: tuple[float, Tensor] | None = None

    @property
    def _query_proj(self) -> Linear:
        return self.q_proj if self.config.q_rank is None else self.q_b_proj

    def entries(self, x: Tensor) -> Tensor:
        """[tokens, hidden] -> what the cache keeps, [tokens, 1, rank + shared]."""
        latent, shared_key = self.kv_a_proj_with_mqa(x).split([self.config.kv_rank, self.config.shared_key_dim], -1)
        return torch.cat([self.kv_a_layernorm(latent), shared_key], -1)[:, None]

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        config = self.config
        q = self._query_proj(x if config.q_rank is None else self.q_a_layernorm(self.q_a_proj(x)))
        q = q.unflatten(-1, (config.mla_heads, -1))
        entries = self.entries(x)
        if layout.absorbs:
            out = self._attend_absorbed(q, entries, layout).flatten(1)
        else:
            width = 2 * max(q.shape[-1], config.value_dim)
            expand = ByHead(self._keys_and_values, width, self._note_largest_logits)
            out = layout.attend(self.layer, q, entries, expand, self.scale).flatten(1)
        return self.o_proj(out * self.g_proj(x).sigmoid() if config.mla_gate else out)

    def _keys_and_values(self, entries: Tensor, heads: slice) -> tuple[Tensor, Tensor]:
        """[tokens, 1, rank + shared] -> keys and values, [tokens, heads, d]."""
        config = self.config
        latent, shared_key = entries.split([config.kv_rank, config.shared_key_dim], -1)
        if heads == ALL_HEADS:
            both = self.kv_b_proj(latent.squeeze(1))
        else:
            rows = self.kv_b_proj.weight.unflatten(0, (config.mla_heads, -1))[heads]
            both = F.linear(latent.squeeze(1), rows.flatten(0, 1))
        widths = [config.key_dim, config.value_dim]
        k, v = both.unflatten(-1, (-1, sum(widths))).split(widths, -1)
        return torch.cat([k, shared_key.expand(-1, k.shape[1], -1)], -1), v

    def _attend_absorbed(self, q: Tensor, entries: Tensor, layout: Layout) -> Tensor:
        """Move `kv_b_proj` onto the query and the output, so that a step reads only the cached latents."""
        config = self.config
        per_head = self.kv_b_proj.weight.unflatten(0, (config.mla_heads, -1))
        to_key, to_value = per_head.split([config.key_dim, config.value_dim], 1)
        own, shared = q.split([config.key_dim, config.shared_key_dim], -1)
        q = torch.cat([(own.transpose(0, 1) @ to_key).transpose(0, 1), shared], -1)
        latents = layout.attend(self.layer, q, entries, lambda kept: (kept, kept[..., : config.kv_rank]), self.scale)
        return (latents.transpose(0, 1) @ to_value.mT).transpose(0, 1)

    def _note_largest_logits(self, q: Tensor, k: Tensor, layout: Packed, heads: slice) -> None:
        if not self.watch:
            return
        q, k, threshold, largest = q.detach(), k.detach(), self.watch[0], self.watch[1][heads]
        # |q||k| bounds every logit, and usually shows at once that no head needs clipping.
        if (q.norm(dim=-1).amax(0) * k.norm(dim=-1).amax(0) * self.scale).max() > threshold:
            for queries, keys in zip(q.split(layout.lengths), k.split(layout.totals)):
                torch.maximum(largest, largest_logits(queries, keys) * self.scale, out=largest)

    def head_blocks(self) -> dict[Tensor, int]:
        return {proj.weight: self.config.mla_heads for proj in (self._query_proj, self.kv_b_proj)}
