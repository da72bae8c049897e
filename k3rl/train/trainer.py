"""One optimiser step over packed segments, for any loss on their tokens' log-probabilities."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from pydantic import Field
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from k3rl.errors import InputError, RunError
from k3rl.files import atomic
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


def _changing(model: LanguageModel) -> dict[str, Tensor]:
    """What training changes: the trainable weights, and buffers such as a router's bias."""
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return {name: buffer for name, buffer in model.named_buffers() if buffer.is_floating_point()} | weights


def _read(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is damaged ({error}). Delete {path.parent} to train from the start.") from None


@torch.no_grad()
def load_weights(model: LanguageModel, checkpoint: Path) -> None:
    stored = _read(checkpoint / "weights.safetensors")
    for name, tensor in _changing(model).items():
        tensor.copy_(stored[name])


class Trainer:
    def __init__(self, model: LanguageModel, config: TrainerConfig, steps: int, team: Team = SOLO) -> None:
        self.model, self.config, self.steps, self.team = model, config, steps, team
        self._optimizer = Optimizer(model, config.optimizer)
        full = not has_adapter(model)  # the stabilisers would change a base that adapters share
        self._stabilizers = Stabilizers(model, config.balance_experts and full, config.qk_clip if full else None, team)

    def save(self, checkpoint: Path) -> None:
        if self.team.leads:
            for name, tensors in ("weights", _changing(self.model)), ("optimizer", self._optimizer.state()):
                with atomic(checkpoint / f"{name}.safetensors") as scratch:
                    try:
                        save_file({key: x.detach().contiguous() for key, x in tensors.items()}, scratch)
                    except SafetensorError as error:
                        raise OSError(str(error)) from error

    def load(self, checkpoint: Path) -> None:
        load_weights(self.model, checkpoint)
        self._optimizer.load_state(_read(checkpoint / "optimizer.safetensors"))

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
