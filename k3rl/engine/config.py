"""The recipe's `engine` section."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from k3rl.settings import Settings


class VllmConfig(Settings):
    python: str | None = None
    """The interpreter of an environment that has vLLM; by default, k3rl's own."""
    tensor_parallel: int = Field(default=1, ge=1)
    """GPUs of one engine."""
    nodes: int = Field(default=1, ge=1)
    """The nodes over which those GPUs are spread, evenly."""
    expert_parallel: bool = False
    """Spread whole experts over those GPUs."""
    memory_fraction: float = Field(default=0.85, gt=0, le=1)
    """The part of each GPU that an awake engine takes. If unset, a run lowers it to what the plan leaves."""
    expert_inputs: Literal["mxfp8", "bf16"] = "mxfp8"
    """The precision of routed experts' inputs, in engine and trainer alike. vLLM has MXFP8 only on Blackwell."""
    eager: bool | None = None
    """Skip compilation and CUDA graphs; by default, only on a CPU."""
    gpu_transfer: bool = True
    """Send weights from GPU to GPU, by CUDA IPC or NCCL. If false, they go through host memory."""
    unsent_parameters: tuple[str, ...] = ()
    """Patterns for those of vLLM's parameters that no checkpoint holds. An update must reach all others."""

    @model_validator(mode="after")
    def _divides_among_its_nodes(self) -> Self:
        if self.tensor_parallel % self.nodes:
            raise ValueError(f"needs a tensor_parallel that {self.nodes} nodes divide, not {self.tensor_parallel}")
        return self


class EngineConfig(Settings):
    backend: Literal["auto", "builtin", "vllm"] = "auto"
    """The built-in engine, or vLLM. In a run, auto is vLLM on GPUs if it is installed and can do what is asked."""
    separate: bool = False
    """Generate on devices of their own, instead of taking turns with the trainer."""
    replicas: int = Field(default=1, ge=1)
    """Separate engines for each running job."""
    max_sequences: int = Field(default=64, ge=1)
    """Sequences decoded together."""
    prefill_tokens: int = Field(default=2048, ge=1)
    """Prompt tokens in one forward pass."""
    cache_gib: float = Field(default=2.0, gt=0)
    """The built-in engine's cache on its device, in GiB. If unset, a run on GPUs raises it as the plan allows."""
    host_cache_gib: float = Field(default=1.0, ge=0)
    """Host memory for what that cache evicts, in GiB."""
    prefix_cache: bool = True
    """Reuse the work on prompts that begin alike."""
    shares: dict[str, Annotated[float, Field(gt=0, le=1)]] = Field(default_factory=dict)
    """The part of the batch and the cache that each domain may take."""
    routing_replay: bool = False
    """Make the trainer use the routed experts that the sampler chose."""
    draft_path: Path | None = None
    """The folder of model.path's draft model, with which the built-in engine decodes speculatively."""
    draft_tokens: int = Field(default=7, ge=1, le=15)
    """The tokens that the draft proposes in a step."""
    lookup_tokens: int = Field(default=0, ge=0, le=31)
    """The most tokens that the built-in engine guesses from earlier replies (n-gram speculative decoding)."""
    vllm: VllmConfig = VllmConfig()
    """Settings of the vLLM back end."""

    @model_validator(mode="after")
    def _can_use_its_draft(self) -> Self:
        if self.draft_path and self.backend == "vllm":
            raise ValueError("only the built-in engine can use draft_path. Leave it out, or set backend=builtin")
        return self


def uses_gpu_transport(config: EngineConfig, device: str, sends_only_adapter: bool) -> bool:
    """Whether weight updates go by vLLM's `ipc` or `nccl` transport instead of through host memory.

    Those need vLLM in the trainer's own environment. An adapter is too small to gain by them.
    """
    is_possible = device == "cuda" and config.backend == "vllm" and not config.vllm.python
    return is_possible and config.vllm.gpu_transfer and not sends_only_adapter
