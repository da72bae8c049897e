"""What a recipe holds. Each section is defined beside the code that it configures."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from k3rl.engine import EngineConfig
from k3rl.evaluation import EvalConfig
from k3rl.model.k3 import K3Config
from k3rl.parallel.config import ParallelConfig
from k3rl.rollout import RolloutConfig
from k3rl.settings import Settings
from k3rl.synthesis import SynthesisConfig
from k3rl.tracking import TrackingConfig
from k3rl.train.checkpoint import CheckpointConfig
from k3rl.train.sft import SftConfig
from k3rl_envs.registry import DataConfig, DomainConfig, Name
from k3rl_sandbox import SandboxConfig
from k3rl_teachers.budgets import BudgetConfig
from k3rl_teachers.distill import DistillConfig
from k3rl_teachers.experts import RlConfig


class LoraConfig(Settings):
    rank: int = Field(default=16, ge=1)
    alpha: float = Field(default=32, gt=0)


class ModelConfig(Settings):
    """`path` is a folder or a Hub name. Without it, a K3 model of the sizes in `k3` starts from random weights."""

    path: str | None = None
    k3: K3Config | None = None  # its vocab_size is a limit; the trained tokenizer sets the real size
    qat: bool = True  # for routed experts, so a dense model ignores it
    lora: LoraConfig | None = None
    dtype: Literal["float32", "bfloat16"] = "float32"
    trust_remote_code: bool = False

    @model_validator(mode="after")
    def _has_a_model(self) -> Self:
        if self.path is None and self.k3 is None:
            raise ValueError("needs path (a model to start from) or k3 (the sizes of a new one)")
        if self.path is None and self.k3 and self.k3.vocab_size < 260:
            raise ValueError("k3.vocab_size must be at least 260: every byte, and XTML's four special tokens")
        return self


class PlacementConfig(Settings):
    workers: int = Field(default=1, ge=1)  # trainer ranks in all, each with one device
    expert_workers: int = Field(default=1, ge=1)  # of one expert's RL, budget or evaluation; such jobs run side by side
    threads: int | None = Field(default=None, ge=1)  # of each worker; by default the cores are shared out
    device: Literal["cpu", "cuda"] = "cpu"
    gpu_gib: float | None = Field(default=None, gt=0)  # of one GPU, for --plan on a machine that has none


class Recipe(Settings):
    seed: int = 0
    deterministic: bool = False
    model: ModelConfig
    data: DataConfig = DataConfig()
    domains: dict[Name, DomainConfig] = Field(min_length=1)
    sandbox: SandboxConfig = SandboxConfig()
    rollout: RolloutConfig = RolloutConfig()
    engine: EngineConfig = EngineConfig()
    synth: SynthesisConfig = SynthesisConfig()
    sft: SftConfig = SftConfig()
    budgets: BudgetConfig = BudgetConfig()
    rl: RlConfig = RlConfig()
    distill: DistillConfig = DistillConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    placement: PlacementConfig = PlacementConfig()
    parallel: ParallelConfig = ParallelConfig()
    tracking: TrackingConfig = TrackingConfig()

    def flat(self) -> dict[str, Any]:
        """Every setting under its dotted key."""
        return flatten(self.model_dump(mode="json"))


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
