"""The policy objective of RL and distillation: a named loss, and the terms that may be added to any."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from pydantic import Field, field_validator
from torch import Tensor

from k3rl.algorithms import losses
from k3rl.algorithms.losses import LossBatch
from k3rl.errors import RunError, suggest
from k3rl.settings import Settings
from k3rl.user_files import is_named_part, load_function

Loss = Callable[[LossBatch], Tensor]


class Variant(NamedTuple):
    """The settings that go with a loss."""

    ratio_low: float
    ratio_high: float
    tau: float
    scale: str
    average: str


_BUILT_IN: dict[str, tuple[Loss, Variant]] = {
    "k3": (losses.k3_loss, Variant(0.5, 2.0, tau=0.01, scale="none", average="token")),
    "grpo": (losses.ppo_loss, Variant(0.8, 1.2, tau=0.0, scale="std", average="episode")),
    "dapo": (losses.ppo_loss, Variant(0.8, 1.28, tau=0.0, scale="std", average="token")),
    "cispo": (losses.cispo_loss, Variant(0.0, 5.0, tau=0.0, scale="std", average="token")),
    "gspo": (losses.gspo_loss, Variant(1 - 3e-4, 1 + 4e-4, tau=0.0, scale="std", average="episode")),
    "reinforce": (losses.reinforce_loss, Variant(0.0, math.inf, tau=0.0, scale="none", average="token")),
}
_USERS_VARIANT = Variant(0.5, 2.0, tau=0.0, scale="none", average="token")


class ObjectiveConfig(Settings):
    name: str = "k3"
    """k3, grpo, dapo, cispo, gspo, reinforce, or your own loss as FILE.py:NAME. It decides the unset keys here."""
    ratio_low: float | None = Field(default=None, ge=0, le=1)
    """The lower end of the probability ratio's range."""
    ratio_high: float | None = Field(default=None, ge=1)
    """The upper end of the probability ratio's range."""
    tau: float | None = Field(default=None, ge=0)
    """The weight of the squared log ratio."""
    entropy: float = Field(default=0, ge=0)
    """The weight of an entropy bonus."""
    scale: Literal["none", "std"] | None = None
    """Whether advantages are divided by their group's standard deviation."""
    average: Literal["token", "episode"] | None = None
    """Whether each token or each episode counts equally in the loss."""

    @field_validator("name")
    @classmethod
    def _names_a_loss(cls, name: str) -> str:
        if name not in _BUILT_IN and not is_named_part(name):
            raise ValueError(f"must be built in, or FILE.py:NAME, not '{name}'. {suggest(name, _BUILT_IN)}")
        return name

    @property
    def variant(self) -> Variant:
        usual = _BUILT_IN[self.name][1] if self.name in _BUILT_IN else _USERS_VARIANT
        return usual._replace(**self.model_dump(include=set(Variant._fields), exclude_none=True))


class Objective:
    """Each token's whole loss. `kl` is the weight of the KL from the reference."""

    def __init__(self, config: ObjectiveConfig, kl: float = 0.0) -> None:
        self.variant = config.variant
        self._config, self._kl = config, kl
        self._is_built_in = config.name in _BUILT_IN
        self._loss: Loss = _BUILT_IN[config.name][0] if self._is_built_in else load_function(config.name)

    @property
    def needs_advantage(self) -> bool:
        """Whether a freshly sampled token with no advantage has no gradient, apart from the KL's."""
        return self._is_built_in and not self._config.entropy

    def __call__(self, batch: LossBatch) -> Tensor:
        loss = self._loss(batch)
        if not self._is_built_in:
            self._check(loss, batch)
        if self.variant.tau:
            loss = loss + self.variant.tau * losses.squared_log_ratio(batch)
        if self._kl:
            loss = loss + self._kl * losses.reference_kl(batch)
        if self._config.entropy:
            loss = loss - self._config.entropy * losses.entropy(batch)
        return loss

    def is_clipped(self, batch: LossBatch) -> Tensor:
        ratio = losses.gspo_ratio(batch) if self._loss is losses.gspo_loss else batch.ratio
        return ratio != batch.clip(ratio)

    def _check(self, loss: object, batch: LossBatch) -> None:
        name = self._config.name
        if not isinstance(loss, Tensor) or loss.shape != batch.logprobs.shape:
            given = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise RunError(
                f"{name} must return each token's loss, a tensor shaped as batch.logprobs, not {given}. "
                "Leave out any sum or mean: k3rl averages over the whole step."
            )
        if not loss.requires_grad:
            raise RunError(f"The result of {name} has no gradient. Compute it from batch.logprobs or batch.ratio.")
