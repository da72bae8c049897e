"""K3's optimiser: Muon for matrices and AdamW for the rest, on a cosine schedule."""

import math
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from k3rl.model.base import LanguageModel
from k3rl.optim.muon import Muon
from k3rl.settings import Settings


class OptimizerConfig(Settings):
    name: Literal["muon", "adamw"] = "muon"  # adapters always use AdamW
    lr: float = Field(default=1e-5, gt=0)
    final_lr: float = Field(default=0.1, ge=0, le=1)  # as a share of lr
    warmup: float = Field(default=0.01, ge=0, le=1)  # as a share of the steps
    weight_decay: float = Field(default=0.1, ge=0)
    momentum: float = Field(default=0.95, ge=0, lt=1)  # Muon's
    clip_norm: float = Field(default=1.0, gt=0)


def cosine_schedule(step: int, steps: int, config: OptimizerConfig) -> float:
    """The learning rate of update `step`, counted from 0."""
    warmup = math.ceil(config.warmup * steps)
    if step < warmup:
        return config.lr * (step + 1) / warmup
    cosine = (1 + math.cos(math.pi * min(1, (step - warmup) / max(1, steps - warmup)))) / 2
    return config.lr * (config.final_lr + (1 - config.final_lr) * cosine)


class Optimizer:
    def __init__(self, model: LanguageModel, config: OptimizerConfig) -> None:
        self._named: dict[str, Tensor] = {
            name: weight for name, weight in model.named_parameters() if weight.requires_grad
        }
        self.weights = list(self._named.values())
        blocks = model.muon_blocks() if config.name == "muon" else {}
        blocks = {weight: count for weight, count in blocks.items() if weight.requires_grad}
        rest = [weight for weight in self.weights if weight not in blocks]
        groups = [
            {"params": [weight for weight in rest if weight.ndim > 1], "weight_decay": config.weight_decay},
            {"params": [weight for weight in rest if weight.ndim == 1], "weight_decay": 0.0},
        ]
        self._parts: list[torch.optim.Optimizer] = [torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)]
        if blocks:
            self._parts.append(Muon(blocks, config.lr, config.momentum, config.weight_decay))

    def state(self) -> dict[str, Tensor]:
        """Each weight's moments and step count, as "WEIGHT'S NAME/what"."""
        names = {weight: name for name, weight in self._named.items()}
        return {f"{names[w]}/{what}": x for p in self._parts for w, own in p.state.items() for what, x in own.items()}

    def load_state(self, state: dict[str, Tensor]) -> None:
        owners = {weight: part for part in self._parts for group in part.param_groups for weight in group["params"]}
        for key, value in state.items():
            name, _, what = key.rpartition("/")
            weight = self._named[name]
            owners[weight].state[weight][what] = value.to(weight.device, copy=True)

    def step(self, lr: float) -> None:
        for part in self._parts:
            for group in part.param_groups:
                group["lr"] = lr
            part.step()
        # Fused AdamW does not mark weights as changed, and QAT's rounded copies depend on that mark.
        torch.autograd.graph.increment_version(self.weights)
