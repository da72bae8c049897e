"""What an engine server runs, and the description from which it starts one."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, Self, cast

import torch
from safetensors.torch import save_file
from torch import Tensor

import k3rl_kernels as kernels
from k3rl.engine.buckets import Bucket
from k3rl.engine.config import EngineConfig, uses_gpu_transport
from k3rl.engine.interface import Completion, Request
from k3rl.errors import InputError, RunError
from k3rl.model.base import LanguageModel
from k3rl.model.experts import ExpertMatrices, Experts
from k3rl.model.k3 import K3Model
from k3rl.model.k3.config import K3Config
from k3rl.model.store import has_adapter

#: How an update travels: through host memory, or from GPU to GPU by one of vLLM's transports.
Transport = Literal["host", "ipc", "nccl"]


class EngineDied(RunError):
    """An engine has lost its requests. Another can take them."""


class Backend(Protocol):
    """An engine over weights of its own. `weights_changed` follows each change of them."""

    #: The folder whose weights it started with, if any.
    started_from: Path | None

    def submit(self, request: Request) -> None: ...

    def step(self) -> list[Completion]: ...

    def cancel(self, keys: Sequence[int]) -> list[Completion]:
        """End these requests, and return what each has so far. The others go on undisturbed."""

    def release(self, key: int) -> None: ...

    def sleep(self) -> None: ...

    def weights_changed(self, version: int) -> None: ...

    def load(self, buckets: Iterable[Bucket], with_experts: bool) -> None:
        """Raises RunError unless every weight was reached, or every one but the routed experts."""

    def load_folder(self, folder: Path) -> None: ...

    def load_adapter(self, settings: dict[str, Any], factors: Mapping[str, Tensor]) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Spec:
    """An engine can take the weights of any model whose spec equals its own."""

    config: EngineConfig
    context: int
    dtype: torch.dtype
    device: str
    adapter: dict[str, Any] | None  # peft's settings
    k3: K3Config | None
    architecture: dict[str, Any] | None  # a Hugging Face model's configuration
    routed_layers: tuple[int, ...]  # those with routed experts
    packed: bool  # the routed experts have MXFP4 weights
    mxfp8: bool  # and MXFP8 inputs
    threads: int
    int16_products: bool  # the job's setting, which an engine in another process must be told
    trust_remote_code: bool
    folder: Path | None = field(compare=False)
    log_folder: Path | None = field(default=None, compare=False)  # for vLLM's logs

    @classmethod
    def of(
        cls,
        model: LanguageModel,
        config: EngineConfig,
        context: int,
        device: str,
        trust_remote_code: bool,
        log_folder: Path | None = None,
    ) -> Self:
        k3 = model.config if isinstance(model, K3Model) else None
        if model.folder is None and (config.backend == "vllm" or not k3):
            raise InputError("This engine starts from the model's folder. Save the model and load it again.")
        is_builtin_on_cpu = device == "cpu" and config.backend != "vllm"
        return cls(
            config=config,
            context=min(context, model.context_length),
            dtype=model.head.dtype,
            device=device,
            adapter=adapter_settings(model) if has_adapter(model) else None,
            k3=k3,
            architecture=None if k3 else cast(Any, model).inner.config.to_dict() | {"_name_or_path": ""},
            routed_layers=tuple(number for number, layer in enumerate(model.layers()) if _has_experts(layer)),
            packed=any(part.quantized for part in model.modules() if isinstance(part, ExpertMatrices)),
            mxfp8=any(part.mxfp8 for part in model.modules() if isinstance(part, Experts)),
            threads=torch.get_num_threads(),
            int16_products=is_builtin_on_cpu and kernels.allows_int16_products(),
            trust_remote_code=trust_remote_code,
            folder=model.folder and model.folder.resolve(),
            log_folder=log_folder,
        )

    @property
    def is_vllm(self) -> bool:
        return self.config.backend == "vllm"

    @property
    def merges_adapter(self) -> bool:
        """vLLM's K3 takes no LoRA adapters."""
        return bool(self.k3) and self.is_vllm

    @property
    def sleep_drops_weights(self) -> bool:
        """A whole model's weights are about to be outdated, so they are not worth saving to host memory."""
        return self.device == "cuda" and self.is_vllm and not self.adapter

    @property
    def transport(self) -> Transport:
        sends_only_adapter = bool(self.adapter) and not self.merges_adapter
        if uses_gpu_transport(self.config, self.device, sends_only_adapter):
            return "nccl" if self.config.separate else "ipc"
        return "host"


def _has_experts(layer: torch.nn.Module) -> bool:
    return any(isinstance(part, Experts) for part in layer.modules())


def adapter_settings(model: LanguageModel) -> dict[str, Any]:
    config = next(vars(part)["peft_config"] for part in model.modules() if "peft_config" in vars(part))["default"]
    targets = sorted(config.target_modules)
    return {"peft_type": "LORA", "r": config.r, "lora_alpha": config.lora_alpha, "target_modules": targets}


def write_adapter(folder: Path, settings: dict[str, Any], factors: Mapping[str, Tensor]) -> None:
    """In peft's format."""
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    save_file({name: x.clone() for name, x in factors.items()}, folder / "adapter_model.safetensors")
