"""K3's optimiser: Muon for matrices and AdamW for the rest, on a cosine schedule."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.optim.adamw import adamw

from k3rl.model import sharding
from k3rl.model.base import LanguageModel
from k3rl.model.sharding import local
from k3rl.optim.muon import Muon
from k3rl.settings import Settings
from k3rl.team import Team


class OptimizerConfig(Settings):
    name: Literal["muon", "adamw"] = "muon"
    """Muon for matrices and AdamW for the rest, or AdamW for all. K3's adapters always use AdamW."""
    lr: float = Field(default=1e-5, gt=0)
    """The peak learning rate. For SFT, RL and distillation, auto picks one for LoRA or for full training."""
    final_lr: float = Field(default=0.1, ge=0, le=1)
    """The last learning rate, as a share of the peak."""
    warmup: float = Field(default=0.01, ge=0, le=1)
    """The share of the steps over which the rate rises."""
    weight_decay: float = Field(default=0.1, ge=0)
    """The weight decay of matrices."""
    momentum: float = Field(default=0.95, ge=0, lt=1)
    """Muon's momentum."""
    clip_norm: float = Field(default=1.0, gt=0)
    """The largest norm of a gradient."""


def cosine_schedule(step: int, steps: int, config: OptimizerConfig) -> float:
    """The learning rate of update `step`, counted from 0."""
    warmup = math.ceil(config.warmup * steps)
    if step < warmup:
        return config.lr * (step + 1) / warmup
    cosine = (1 + math.cos(math.pi * min(1, (step - warmup) / max(1, steps - warmup)))) / 2
    return config.lr * (config.final_lr + (1 - config.final_lr) * cosine)


def _master(weight: Tensor, offload: bool) -> Tensor:
    """What the optimiser updates: the weight itself, if that is FP32 and in the right place."""
    device = torch.device("cpu") if offload else weight.device
    in_place = weight.dtype == torch.float32 and weight.device == device
    return weight if in_place else weight.detach().to(device, torch.float32)


def _move_gradient(master: Any, weight: Any) -> None:
    local(master.grad).add_(local(weight.grad).to(master.device))
    weight.grad = None


class Optimizer:
    """Masters, gradients and moments are FP32 whatever the model's precision, and sharded as its weights are."""

    def __init__(self, model: LanguageModel, config: OptimizerConfig, team: Team, offload: bool) -> None:
        self._config, self._team = config, team
        self._names: dict[Tensor, str] = {x: name for name, x in model.named_parameters() if x.requires_grad}
        self._masters: dict[Tensor, Any] = {weight: _master(weight, offload) for weight in self._names}
        blocks = model.muon_blocks() if config.name == "muon" else {}
        blocks = {self._masters[weight]: count for weight, count in blocks.items() if weight.requires_grad}
        self._muon = Muon(blocks, config.momentum, config.weight_decay, sharding.working_device(model.head), team)
        rest = [master for master in self._masters.values() if master not in blocks]
        self._moments = {master: (torch.zeros_like(master), torch.zeros_like(master)) for master in rest}
        self._updates = torch.zeros((), device="cpu")

    def state(self) -> dict[str, Tensor]:
        """The live tensors: each master under its weight's name, and its moments as "NAME/what"."""
        state = {"updates": self._updates}
        for weight, master in self._masters.items():
            name = self._names[weight]
            state[name] = master
            if master in self._moments:
                state[f"{name}/mean"], state[f"{name}/square"] = self._moments[master]
            else:
                state[f"{name}/momentum"] = self._muon.momenta[master]
        return state

    def restore_masters(self, read: Callable[[dict[str, Tensor]], None]) -> None:
        """Start from the FP32 master weights of an earlier job, which `read` fills in by name.

        An element that does not round to the model's present weight is from another model, and is discarded.
        """
        rounded = {weight: master for weight, master in self._masters.items() if weight.dtype != master.dtype}
        read({self._names[weight]: master for weight, master in rounded.items()})
        for weight, master in rounded.items():
            own, present = local(master), local(weight).detach().to(master.device)
            own.copy_(own.where(own.to(weight.dtype) == present, present))

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Inside, backward passes add to the masters' gradients. None is left afterwards."""
        try:
            with ExitStack() as hooks:
                for weight, master in self._masters.items():
                    if master is not weight:
                        master.grad = torch.zeros_like(master)
                        hooks.enter_context(weight.register_post_accumulate_grad_hook(partial(_move_gradient, master)))
                yield
        finally:
            for weight, master in self._masters.items():
                weight.grad = master.grad = None

    def sum_gradients(self) -> float:
        """Sum the gradients of whole weights over the team, as those of shards already are. Returns the norm of all."""
        whole: list[Tensor] = []
        shards: list[Tensor] = []
        for master in self._masters.values():
            if master.grad is None:
                master.grad = torch.zeros_like(master)
            (shards if sharding.is_sharded(master) else whole).append(local(master.grad))
        self._team.reduce(whole)
        squares = torch.nn.utils.get_total_norm(shards).square()
        self._team.reduce([squares] if shards else [])
        return math.sqrt(squares.item() + torch.nn.utils.get_total_norm(whole).item() ** 2)

    @torch.no_grad()
    def step(self, lr: float, norm: float, row_factors: dict[Tensor, Tensor], unused: Sequence[Tensor] = ()) -> None:
        """Clip gradients of that `norm`, update, and multiply some weights' rows by their factors.

        `unused` weights took no part in the step, and neither decay nor momentum moves them.
        """
        skipped = {self._masters[weight] for weight in unused if weight in self._masters}
        moving = [x for x in self._moments if x not in skipped]
        if norm > self._config.clip_norm:
            for master in self._masters.values():
                local(master.grad).mul_(self._config.clip_norm / norm)
        self._adamw([x for x in moving if x.ndim > 1], lr, self._config.weight_decay)
        self._adamw([x for x in moving if x.ndim <= 1], lr, 0.0)
        self._updates += 1
        self._muon.step(lr, skipped)
        for weight, factors in row_factors.items():
            master = self._masters[weight]
            local(master).mul_(factors[sharding.own_rows(master), None].to(master.device))
        self.publish()

    def _adamw(self, masters: list[Any], lr: float, decay: float) -> None:
        masters = [master for master in masters if local(master).numel()]  # a rank may hold no row of one
        if not masters:
            return
        weights = [local(master) for master in masters]
        gradients = [local(master.grad) for master in masters]
        means = [local(self._moments[master][0]) for master in masters]
        squares = [local(self._moments[master][1]) for master in masters]
        steps = list(self._updates.to(weights[0].device).repeat(len(masters)))
        settings: dict[str, Any] = {"beta1": 0.9, "beta2": 0.95, "eps": 1e-8, "amsgrad": False, "maximize": False}
        adamw(weights, gradients, means, squares, [], steps, fused=True, lr=lr, weight_decay=decay, **settings)

    def publish(self) -> None:
        """Round the masters into the model."""
        for weight, master in self._masters.items():
            if master is not weight:
                local(weight).copy_(local(master))
        # Neither fused AdamW nor a shard's view marks a weight as changed, and QAT's rounded copies depend on that.
        torch.autograd.graph.increment_version(list(self._masters))
