"""Policy losses. Each takes a `LossBatch` and returns every token's loss, as a user's own does."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

_MAX_LOG_RATIO = 20  # beyond it, an overflow would turn a zero gradient into NaN


@dataclass(frozen=True)
class LossBatch:
    """The sampled tokens of one micro-batch, end to end. Each tensor is [tokens], and holds whole sequences."""

    logprobs: Tensor
    """Under the weights that are being trained. Only this has a gradient."""
    sampler_logprobs: Tensor
    """As recorded when each token was sampled."""
    advantages: Tensor
    sequences: Tensor
    """The number of each token's sequence: one context of an episode."""
    reference_logprobs: Tensor | None = None
    """Under the reference model, if the stage has a `kl`."""
    ratio_low: float = 0.5
    ratio_high: float = 2.0

    @cached_property
    def log_ratio(self) -> Tensor:
        return self.logprobs - self.sampler_logprobs

    @cached_property
    def ratio(self) -> Tensor:
        """p_current / p_sampler."""
        return self.log_ratio.clamp(max=_MAX_LOG_RATIO).exp()

    def clip(self, ratio: Tensor) -> Tensor:
        return ratio.clamp(self.ratio_low, self.ratio_high)

    def sequence_mean(self, values: Tensor) -> Tensor:
        """For each token, the mean of `values` over its sequence."""
        _, sequence, lengths = self.sequences.unique(return_inverse=True, return_counts=True)
        sums = values.new_zeros(len(lengths)).index_add(0, sequence, values)
        return (sums / lengths)[sequence]


def k3_loss(batch: LossBatch) -> Tensor:
    """-Clip(ratio) * A. Outside the range there is no gradient, whatever the sign of A."""
    return -(batch.clip(batch.ratio) * batch.advantages)


def ppo_loss(batch: LossBatch) -> Tensor:
    """That of GRPO and DAPO. Outside the range, a token has a gradient where that leads back into it."""
    return -torch.minimum(batch.clip(batch.ratio) * batch.advantages, batch.ratio * batch.advantages)


def cispo_loss(batch: LossBatch) -> Tensor:
    """Every token has a gradient, weighted by its clipped ratio."""
    return -((batch.clip(batch.ratio) * batch.advantages).detach() * batch.logprobs)


def reinforce_loss(batch: LossBatch) -> Tensor:
    """Cross-entropy weighted by the advantage, with no ratio: that of rejection-sampling fine-tuning."""
    return -(batch.advantages * batch.logprobs)


def gspo_ratio(batch: LossBatch) -> Tensor:
    """The geometric mean of a sequence's ratios. Its gradient reaches each token through that token's own term."""
    log_ratio = batch.sequence_mean(batch.log_ratio.detach()) + batch.log_ratio - batch.log_ratio.detach()
    return log_ratio.clamp(max=_MAX_LOG_RATIO).exp()


def gspo_loss(batch: LossBatch) -> Tensor:
    """PPO's, with one ratio for a whole sequence."""
    ratio = gspo_ratio(batch)
    return -torch.minimum(batch.clip(ratio) * batch.advantages, ratio * batch.advantages)


def squared_log_ratio(batch: LossBatch) -> Tensor:
    """The term that K3 weights by tau, which holds the policy near its sampler."""
    return batch.log_ratio.square()


def reference_kl(batch: LossBatch) -> Tensor:
    """An estimate of KL(policy || reference). The importance ratio keeps its gradient unbiased too."""
    assert batch.reference_logprobs is not None
    gap = (batch.reference_logprobs - batch.logprobs).clamp(max=_MAX_LOG_RATIO)
    return batch.ratio * (gap.exp() - 1 - gap)


def entropy(batch: LossBatch) -> Tensor:
    """An estimate of the policy's entropy, and of its gradient, that needs no logits but the sampled token's.

    Both are unbiased while the ratio is inside its range.
    """
    return -batch.clip(batch.ratio) * batch.logprobs.detach()
