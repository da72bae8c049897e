"""The recipe's `engine` section."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from k3rl.engine.vllm.config import VllmConfig
from k3rl.settings import Settings


class EngineConfig(Settings):
    backend: Literal["builtin", "vllm"] = "builtin"
    separate: bool = False  # on devices of their own, instead of taking turns with the trainer
    replicas: int = Field(default=1, ge=1)  # of a separate engine, for each job that is running
    max_sequences: int = Field(default=64, ge=1)  # decoded together
    prefill_tokens: int = Field(default=2048, ge=1)  # in one forward pass
    cache_gib: float = Field(default=2.0, gt=0)  # the built-in engine's cache, on its device
    host_cache_gib: float = Field(default=1.0, ge=0)  # for what that cache evicts
    prefix_cache: bool = True
    #: The part of the batch and of the cache that each class of request may take. In a run, a class is a domain.
    shares: dict[str, Annotated[float, Field(gt=0, le=1)]] = Field(default_factory=dict)
    routing_replay: bool = False  # the trainer uses the experts that the sampler chose
    draft_path: Path | None = None  # a draft model's folder, for speculative decoding
    draft_tokens: int = Field(default=7, ge=1, le=15)  # that it proposes in a step
    vllm: VllmConfig = VllmConfig()

    @model_validator(mode="after")
    def _can_use_its_draft(self) -> Self:
        if self.draft_path and self.backend != "builtin":
            raise ValueError("only the built-in engine can use draft_path. Leave it out, or set backend=builtin")
        return self
