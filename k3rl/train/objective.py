"""K3's policy objective, for RL and distillation alike."""

import torch
from pydantic import Field
from torch import Tensor

from k3rl.settings import Settings


class ObjectiveConfig(Settings):
    ratio_low: float = Field(default=0.5, gt=0, le=1)
    ratio_high: float = Field(default=2.0, ge=1)
    tau: float = Field(default=0.01, ge=0)


def policy_objective(logprobs: Tensor, sampler: Tensor, advantages: Tensor, config: ObjectiveConfig) -> Tensor:
    """Clip(ratio, low, high) * A - tau * (log ratio)^2 for each token, to be maximised.

    Unlike PPO's, the first term has no gradient outside [low, high] whatever the sign of A.
    """
    log_ratio = logprobs - sampler
    ratio = log_ratio.clamp(max=20).exp()  # an overflow would turn the zero gradient into NaN
    return ratio.clamp(config.ratio_low, config.ratio_high) * advantages - config.tau * log_ratio.square()


def group_advantages(rewards: list[float]) -> list[float]:
    """Each reward less its group's mean; exactly zero if all are equal."""
    if min(rewards) == max(rewards):
        return [0.0] * len(rewards)
    return (torch.tensor(rewards, dtype=torch.float64) - sum(rewards) / len(rewards)).tolist()
