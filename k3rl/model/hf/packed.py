"""A Hugging Face model that reads flat tokens, so that it trains packed and decodes from the engine's paged cache."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from k3rl.model.base import DecodingStep
from k3rl.model.hf import llama, moe
from k3rl.model.hf.architectures import Architecture
from k3rl.model.hf.attention import attend_through_layout
from k3rl.model.hf.model import HuggingFaceModel, logprobs_in_parts
from k3rl.model.hf.modules import Linear, RMSNorm
from k3rl.model.layout import Layout


def _replacement(module: nn.Module, architecture: Architecture, packed_experts: bool) -> nn.Module:
    """What takes the module's place, which may be itself."""
    kind = type(module).__name__
    if type(module) is nn.Linear:
        return Linear(module)
    if kind.endswith("RMSNorm"):
        return RMSNorm(module, architecture.centred_norms)
    if moe.is_experts(module):
        return moe.GatedExperts(module, packed_experts)
    mixer = dict(architecture.mixers).get(kind)
    return mixer(module) if mixer else module


def _replace_within(module: nn.Module, architecture: Architecture, packed_experts: bool) -> None:
    for name, child in list(module.named_children()):
        _replace_within(child, architecture, packed_experts)
        module.add_module(name, _replacement(child, architecture, packed_experts))


class PackedModel(HuggingFaceModel):
    """`inner`'s weights are still on the meta device, since its experts are laid out anew."""

    def __init__(self, inner: Any, architecture: Architecture, packed_experts: bool = False) -> None:
        super().__init__(inner)
        text = self.decoder.config
        self.packing = architecture.packing
        # Gemma 3's class for images ignores this setting.
        self._softcap = None if self.model_type == "gemma3" else getattr(text, "final_logit_softcapping", None)
        self.has_plain_head = not self._softcap
        self._is_llama = architecture.is_llama and getattr(text, "sliding_window", None) is None

        _replace_within(self.decoder, architecture, packed_experts)
        if self._is_llama:
            llama.replace_layers(self.decoder)
        else:
            attend_through_layout(self.decoder)
            moe.route_through_layout(self.layers(), architecture.weigh)
        self.eval()

    def layers(self) -> list[nn.Module]:
        return list(self.decoder.layers)

    def routers(self) -> list[nn.Module]:
        routers = filter(None, map(moe.router_of, self.layers()))
        return [router for router in routers if getattr(router, "weight", self.head).dtype != self.head.dtype]

    def features(self, tokens: Tensor, layout: Layout) -> Tensor:
        if self._is_llama:
            return llama.features(self.decoder, tokens, layout)
        output = self.decoder(tokens[None], position_ids=layout.positions[None], use_cache=False, layout=layout)
        return output.last_hidden_state[0]

    def fused_decoding(self, caches: Mapping[int, Tensor]) -> DecodingStep | None:
        return llama.fused_decoding(self.decoder, caches) if self._is_llama else None

    def logits(self, features: Tensor) -> Tensor:
        logits = super().logits(features)
        return torch.tanh(logits / self._softcap) * self._softcap if self._softcap else logits

    def logprobs(self, features: Tensor, targets: Tensor, temperature: float) -> Tensor:
        if self._softcap:
            return logprobs_in_parts(self.logits, len(self.head), features, targets, temperature)
        return super().logprobs(features, targets, temperature)
