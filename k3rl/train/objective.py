"""The policy objective, for RL and distillation alike: K3's, or a baseline's variant of it."""

from statistics import stdev
from typing import Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from k3rl.settings import Settings


class Variant(NamedTuple):
    ratio_low: float
    ratio_high: float
    tau: float
    scale: str
    average: str


_VARIANTS = {
    "k3": Variant(0.5, 2.0, 0.01, "none", "token"),
    "grpo": Variant(0.8, 1.2, 0.0, "std", "episode"),
    "dapo": Variant(0.8, 1.28, 0.0, "std", "token"),
    "cispo": Variant(0.0, 5.0, 0.0, "std", "token"),
}


class ObjectiveConfig(Settings):
    """What is left unset is as the named variant has it."""

    name: Literal["k3", "grpo", "dapo", "cispo"] = "k3"
    ratio_low: float | None = Field(default=None, ge=0, le=1)
    ratio_high: float | None = Field(default=None, ge=1)
    tau: float | None = Field(default=None, ge=0)
    scale: Literal["none", "std"] | None = None  # what a group's advantages are divided by
    average: Literal["token", "episode"] | None = None  # what counts equally in the mean

    @property
    def variant(self) -> Variant:
        return _VARIANTS[self.name]._replace(**self.model_dump(exclude={"name"}, exclude_none=True))


def _exp(x: Tensor) -> Tensor:
    return x.clamp(max=20).exp()  # an overflow would turn a zero gradient into NaN


def policy_objective(logprobs: Tensor, sampler: Tensor, advantages: Tensor, config: ObjectiveConfig) -> Tensor:
    """Clip(ratio, low, high) * A - tau * (log ratio)^2 for each token, to be maximised.

    Outside [low, high], K3's first term has no gradient. That of GRPO and DAPO has one where it leads back into the
    range, and CISPO's always has one, weighted by the clipped ratio.
    """
    variant, log_ratio = config.variant, logprobs - sampler
    ratio = _exp(log_ratio)
    gain = ratio.clamp(variant.ratio_low, variant.ratio_high) * advantages
    if config.name in ("grpo", "dapo"):
        gain = torch.minimum(gain, ratio * advantages)
    elif config.name == "cispo":
        gain = gain.detach() * logprobs
    return gain - variant.tau * log_ratio.square()


def reference_kl(logprobs: Tensor, sampler: Tensor, reference: Tensor) -> Tensor:
    """Each token's estimate of KL(policy || reference). The importance ratio keeps its gradient unbiased too."""
    gap = reference - logprobs
    return _exp(logprobs - sampler) * (_exp(gap) - 1 - gap.clamp(max=20))


def group_advantages(rewards: list[float], scale: str = "none") -> list[float]:
    """Each reward less its group's mean, and with "std" over their deviation; exactly zero if all are equal."""
    if min(rewards) == max(rewards):
        return [0.0] * len(rewards)
    mean, spread = sum(rewards) / len(rewards), stdev(rewards) + 1e-4 if scale == "std" else 1.0
    return [(reward - mean) / spread for reward in rewards]
