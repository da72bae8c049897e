"""What a K3 model and its draft do alike with their weights."""

from abc import ABC, abstractmethod
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from k3rl.errors import InputError
from k3rl.model.k3 import release, vision
from k3rl.model.k3.blocks import Linear
from k3rl.model.k3.config import K3Config
from k3rl.model.k3.kda import KDA
from k3rl.model.k3.mla import MLA
from k3rl.model.k3.moe import ExpertMatrices, Experts

Part = TypeVar("Part", bound=nn.Module)


class K3Module(nn.Module, ABC):
    config: K3Config

    @property
    @abstractmethod
    def head(self) -> Tensor:
        """A projection's weight, which tells its device and precision."""

    def _set_precision(self, dtype: torch.dtype, packed: bool) -> None:
        """Projections and embeddings take `dtype`; norms, gates, convolutions and the router stay in FP32."""
        if packed:
            self._check_block_sizes()
        for name, part in self.named_modules():
            if isinstance(part, Linear | nn.Embedding | ExpertMatrices | vision.Table) and "_res_proj" not in name:
                part.to(dtype)

    @torch.no_grad()
    def randomize(self, seed: int) -> Self:
        """Draw starting weights: projections keep their input's variance, and AttnRes starts as a mean."""
        random: dict[str, Any] = {"generator": torch.Generator(self.head.device).manual_seed(seed)}
        for name, weight in self.named_parameters():
            if name.endswith("_res_proj.weight"):
                weight.zero_()
            elif name.endswith("dt_bias"):  # memories from about one token to a few hundred
                weight.uniform_(-7.0, -1.5, **random)
            elif name.endswith(("embed_tokens.weight", "pos_emb.weight")):
                weight.normal_(0, 0.3, **random)
            elif name.endswith("patch_embed.proj.weight"):
                weight.normal_(0, weight[0].numel() ** -0.5, **random)
            elif weight.ndim > 1:
                weight.normal_(0, 0.5 * weight.shape[-1] ** -0.5, **random)
        return self

    def parts(self, kind: type[Part]) -> list[Part]:
        return [part for part in self.modules() if isinstance(part, kind)]

    @property
    def is_packed(self) -> bool:
        return any(matrices.master is None for matrices in self.parts(ExpertMatrices))

    def vision_parameters(self) -> list[nn.Parameter]:
        return [x for name, x in self.named_parameters() if name.startswith(release.VISION)]

    def set_qat(self, on: bool) -> None:
        """Give the routed experts MXFP4 weights and MXFP8 inputs, or neither. Packed weights stay packed."""
        if on:
            self._check_block_sizes()
        for experts in self.parts(Experts):
            experts.mxfp8 = on
        for matrices in self.parts(ExpertMatrices):
            matrices.quantized = on or matrices.master is None

    def unpack_experts(self) -> None:
        """Give packed experts master weights, so that they can be trained."""
        for matrices in self.parts(ExpertMatrices):
            matrices.unpack(self.head.dtype)

    def muon_blocks(self) -> dict[Tensor, int]:
        blocks: dict[Tensor, int] = {}
        for name, part in self.named_modules():
            if isinstance(part, Linear) and part.out_features > 1 and name != "lm_head":
                blocks.setdefault(part.weight, 1)
            elif isinstance(part, vision.Block):
                blocks[part.wqkv.weight] = 3 * part.heads
            elif isinstance(part, KDA | MLA):
                blocks |= part.head_blocks()
            elif isinstance(part, Experts):
                halves = (part.gate_up.master, 2), (part.down.master, 1)
                blocks |= {master: n * part.count for master, n in halves if master is not None}
        return blocks

    def _check_block_sizes(self) -> None:
        if self.parts(Experts) and (self.config.latent % 32 or self.config.expert_width % 32):
            raise InputError(
                "MXFP4 needs routed_expert_hidden_size and moe_intermediate_size to be multiples of 32, "
                f"not {self.config.latent} and {self.config.expert_width}."
            )
