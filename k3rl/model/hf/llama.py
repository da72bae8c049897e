"""The forward pass of Llama-style models over transformers' own modules, on flat tokens and with few operations."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import k3rl_kernels as kernels
from k3rl.model.base import DecodingStep
from k3rl.model.hf.modules import Linear, Replacement
from k3rl.model.layout import Layout, split_keys_and_values


def _plain_adapter(layer: Any) -> kernels.LowRank | None:
    """A peft layer's active adapter, if that only adds a low-rank product in the base's precision."""
    parts = layer._modules  # a decoding step asks this of every layer, and a module's attributes are slow to find
    if "lora_A" not in parts or "forward" in vars(layer) or layer.lora_variant or layer.merged:
        return None
    names = layer.active_adapters
    if len(names) != 1 or layer.disable_adapters or names[0] not in parts["lora_A"] or layer.lora_bias[names[0]]:
        return None
    (name,) = names
    down, up = parts["lora_A"][name].weight, parts["lora_B"][name].weight
    has_dropout = not isinstance(parts["lora_dropout"][name], nn.Identity)
    if has_dropout or down.dtype != parts["base_layer"].weight.dtype:
        return None
    return kernels.LowRank(down, up, layer.scaling[name])


def _projections(*layers: Any) -> list[kernels.Projection] | None:
    """Each linear layer's weight, bias and adapter. None if any has an unusual adapter."""
    projections = []
    for layer in layers:
        adapter = _plain_adapter(layer)
        base = layer.base_layer if adapter else layer
        if type(base) is not Linear:
            return None
        projections.append(kernels.Projection(base.weight, base.bias, adapter))
    return projections


def _project(x: Tensor, *layers: Any) -> Sequence[Tensor]:
    """Each layer's output for x [tokens, in], with fewer calls and passes over memory than its own forward makes."""
    projections = _projections(*layers)
    if not projections:
        return [layer(x) for layer in layers]
    weights, biases, adapters = zip(*projections)
    products = kernels.adapted_linears(x, weights, adapters)
    return [product if bias is None else product + bias for product, bias in zip(products, biases)]


class _Layer(Replacement):
    def __init__(self, original: nn.Module, is_silu: bool) -> None:
        super().__init__(original)
        self.is_silu = is_silu

    def forward(self: Any, x: Tensor, layout: Layout, cos: Tensor, sin: Tensor) -> Tensor:
        attention, mlp = self.self_attn, self.mlp
        projected = _project(self.input_layernorm(x), attention.q_proj, attention.k_proj, attention.v_proj)
        q, k, v = (part.view(x.shape[0], -1, attention.head_dim) for part in projected)
        if "q_norm" in attention._modules:
            q, k = attention.q_norm(q), attention.k_norm(k)
        entries = torch.cat([kernels.rotate(k, cos, sin), v], -1)
        q = kernels.rotate(q, cos, sin)
        out = layout.attend(attention.layer_idx, q, entries, split_keys_and_values, attention.scaling)
        x = x + _project(out.flatten(1), attention.o_proj)[0]
        gate, up = _project(self.post_attention_layernorm(x), mlp.gate_proj, mlp.up_proj)
        hidden = kernels.swiglu(gate, up) if self.is_silu else mlp.act_fn(gate) * up
        return x + _project(hidden, mlp.down_proj)[0]

    def for_kernel(self: Any, cache: Tensor) -> kernels.LlamaLayer | None:
        attention, mlp = self.self_attn, self.mlp
        qkv = attention.q_proj, attention.k_proj, attention.v_proj
        projections = _projections(*qkv, attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj)
        if not (projections and self.is_silu):
            return None
        has_head_norms = "q_norm" in attention._modules
        head_norms = (attention.q_norm.weight, attention.k_norm.weight) if has_head_norms else (None, None)
        norms = self.input_layernorm.weight, self.post_attention_layernorm.weight, *head_norms
        return kernels.LlamaLayer(cache, norms, projections)


def replace_layers(stack: Any) -> None:
    for number, layer in enumerate(stack.layers):
        stack.layers[number] = _Layer(layer, stack.config.hidden_act == "silu")


def _angles(stack: Any, x: Tensor, positions: Tensor) -> list[Tensor]:
    """The cosines and sines of the rotary positions, each [tokens, head / 2]."""
    return [wave[0].chunk(2, -1)[0].contiguous() for wave in stack.rotary_emb(x, positions[None])]


def features(stack: Any, tokens: Tensor, layout: Layout) -> Tensor:
    x = stack.embed_tokens(tokens)
    cos, sin = _angles(stack, x, layout.positions)
    for layer in stack.layers:
        x = layer(x, layout, cos, sin)
    return stack.norm(x)


def fused_decoding(stack: Any, caches: Mapping[int, Tensor]) -> DecodingStep | None:
    layers = [layer.for_kernel(caches[number]) for number, layer in enumerate(stack.layers)]
    if None in layers:
        return None
    through_layers = kernels.llama_step(layers, stack.config.rms_norm_eps, stack.layers[0].self_attn.scaling)
    if not through_layers:
        return None

    def step(tokens: Tensor, positions: Tensor, table: Tensor) -> Tensor:
        x = stack.embed_tokens(tokens)
        cos, sin = _angles(stack, x, positions)
        return stack.norm(through_layers(x, cos, sin, table, positions + 1))

    return step
