"""The forward pass of Llama-style models over transformers' own modules, on flat tokens and with few operations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import k3rl_kernels as kernels
from k3rl.model.layout import Layout

#: Families whose only cross-token operation is full causal attention, and whose head is a plain matrix.
FAMILIES = {"llama", "mistral", "qwen2", "qwen3"}


def _halves(entries: Tensor) -> tuple[Tensor, Tensor]:
    k, v = entries.chunk(2, -1)
    return k, v


class _Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        product = kernels.linear(x, self.weight)
        return product if self.bias is None else product + self.bias


def _project(x: Tensor, *layers: Any) -> Sequence[Tensor]:
    if all(type(layer) is _Linear and layer.bias is None for layer in layers):  # and so without adapters
        return kernels.linears(x, [layer.weight for layer in layers])
    return [layer(x) for layer in layers]


class _Norm(nn.Module):
    weight: Tensor
    variance_epsilon: float

    def forward(self, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, self.weight.float(), self.variance_epsilon)


class _Layer(nn.Module):
    def forward(self: Any, x: Tensor, layout: Layout, cos: Tensor, sin: Tensor) -> Tensor:
        attention, mlp = self.self_attn, self.mlp
        projected = _project(self.input_layernorm(x), attention.q_proj, attention.k_proj, attention.v_proj)
        q, k, v = (part.view(x.shape[0], -1, attention.head_dim) for part in projected)
        if "q_norm" in attention._modules:
            q, k = attention.q_norm(q), attention.k_norm(k)
        entries = torch.cat([kernels.rotate(k, cos, sin), v], -1)
        out = layout.attend(attention.layer_idx, kernels.rotate(q, cos, sin), entries, _halves, attention.scaling)
        x = x + attention.o_proj(out.flatten(1))
        gate, up = _project(self.post_attention_layernorm(x), mlp.gate_proj, mlp.up_proj)
        return x + mlp.down_proj(kernels.swiglu(gate, up) if self.is_silu else mlp.act_fn(gate) * up)


def adopt(inner: Any) -> None:
    """Give a transformers model's modules the forward passes of this file. Their weights and names stay."""
    norm = type(inner.model.norm)
    for part in inner.modules():
        if type(part) in (nn.Linear, norm):
            part.__class__ = _Linear if type(part) is nn.Linear else _Norm
    for layer in inner.model.layers:
        layer.__class__, layer.is_silu = _Layer, inner.config.hidden_act == "silu"


def features(stack: Any, tokens: Tensor, layout: Layout) -> Tensor:
    x = stack.embed_tokens(tokens)
    cos, sin = (wave[0].chunk(2, -1)[0].contiguous() for wave in stack.rotary_emb(x, layout.positions[None]))
    for layer in stack.layers:
        x = layer(x, layout, cos, sin)
    return stack.norm(x)
