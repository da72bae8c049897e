"""One optimiser step over packed segments, for any loss on their tokens' log-probabilities."""

from collections.abc import Callable, Sequence

import torch
from pydantic import Field
from torch import Tensor

from k3rl.errors import RunError
from k3rl.model.base import LanguageModel
from k3rl.model.store import has_adapter
from k3rl.optim.optimizer import Optimizer, OptimizerConfig, cosine_schedule
from k3rl.settings import Settings
from k3rl.team import SOLO, Team
from k3rl.train import scoring
from k3rl.train.stabilizers import Stabilizers
from k3rl.trajectory import Segment

Metrics = dict[str, float]
#: From a micro-batch's log-probabilities, and its place among all loss tokens, to each token's loss.
TokenLoss = Callable[[Tensor, slice], Tensor]


class TrainerConfig(Settings):
    optimizer: OptimizerConfig = OptimizerConfig()
    micro_batch_tokens: int = Field(default=2048, ge=1)
    balance_experts: bool = True  # Quantile Balancing
    qk_clip: float | None = Field(default=100.0, gt=0)


class Trainer:
    def __init__(self, model: LanguageModel, config: TrainerConfig, steps: int, team: Team = SOLO) -> None:
        self.model, self.config, self.steps, self.team = model, config, steps, team
        self._optimizer = Optimizer(model, config.optimizer)
        full = not has_adapter(model)  # the stabilisers would change a base that adapters share
        self._stabilizers = Stabilizers(model, config.balance_experts and full, config.qk_clip if full else None, team)

    def update(
        self, step: int, segments: Sequence[Segment], loss: TokenLoss, tokens: int, temperature: float = 1.0
    ) -> tuple[Tensor, Metrics]:
        """Descend on the team's summed token losses divided by `tokens`.

        Returns this member's log-probabilities from before the update, and the step's metrics.
        """
        total = torch.zeros((), device=self.model.device)
        seen, first = [torch.empty(0)], 0
        with self._stabilizers.watching():
            for part in scoring.micro_batches(segments, self.config.micro_batch_tokens):
                logprobs = scoring.logprobs(self.model, segments[part], temperature)
                share = loss(logprobs, slice(first, first := first + len(logprobs))).sum() / tokens
                share.backward()
                total += share.detach()
                seen.append(logprobs.detach().cpu())

        weights = self._optimizer.weights
        for weight in weights:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        self.team.reduce([total, *(weight.grad for weight in weights if weight.grad is not None)])
        norm = torch.nn.utils.clip_grad_norm_(weights, self.config.optimizer.clip_norm, foreach=True)
        if not (total + norm).isfinite():
            raise RunError(f"Step {step + 1} has a non-finite loss or gradient. Try a lower learning rate.")
        lr = cosine_schedule(step, self.steps, self.config.optimizer)
        self._optimizer.step(lr)
        self._stabilizers.apply()
        for weight in weights:
            weight.grad = None
        return torch.cat(seen), {"loss": total.item(), "grad_norm": norm.item(), "lr": lr}
