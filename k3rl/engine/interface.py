"""What a rollout asks of any engine."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Protocol

from pydantic import Field

from k3rl.settings import Settings


class EngineConfig(Settings):
    max_sequences: int = Field(default=64, ge=1)  # decoded together
    prefill_tokens: int = Field(default=2048, ge=1)  # in one forward pass


@dataclass(frozen=True)
class Request:
    """`key` names a conversation: a later request with that key may reuse what the engine remembers of it."""

    key: int
    tokens: Sequence[int]
    max_tokens: int
    stop_tokens: frozenset[int] = frozenset()
    temperature: float = 1.0  # 0 is greedy
    seed: int = 0


class Finish(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    ABORTED = "aborted"


@dataclass
class Completion:
    """`logprobs` are those of the distribution that was sampled, so temperature is in them."""

    key: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish: Finish = Finish.LENGTH


class Engine(Protocol):
    @property
    def busy(self) -> bool:
        """Whether any request is unfinished."""

    def submit(self, request: Request) -> None: ...

    def step(self) -> list[Completion]:
        """Do a little work, and return the requests that it finished."""

    def abort(self) -> list[Completion]:
        """End every request, and return what each has so far. A request for its tokens and those goes on with it."""

    def release(self, key: int) -> None:
        """Forget a conversation that has ended."""

    def weights_changed(self, version: int) -> None:
        """Drop what earlier weights computed, and mark new tokens with `version`."""
