"""LoRA adapters over a frozen base, through peft and in its file format."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from k3rl.errors import InputError
from k3rl.model.base import LanguageModel
from k3rl.model.shards import open_shard

_WEIGHTS, _PREFIX = "adapter_model.safetensors", "base_model.model."


def _host(model: LanguageModel) -> Any:
    """The module whose names peft's files use."""
    return getattr(model, "inner", model)


def _layers(model: nn.Module) -> dict[str, Any]:
    return {name: part for name, part in model.named_modules() if isinstance(part, peft.tuners.lora.LoraLayer)}


def add_adapter(model: LanguageModel, rank: int, alpha: float, seed: int) -> None:
    """Freeze the model and give it a trainable adapter that starts as no change."""
    targets = [name.removeprefix("inner.") for name in model.adapter_targets()]
    config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets, task_type="CAUSAL_LM")
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        _inject(model, config, "default")


def _inject(model: LanguageModel, config: Any, name: str) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Already found a `peft_config`")  # the teachers share a base on purpose
        peft.inject_adapter_in_model(config, _host(model), name)
    for layer in _layers(model).values():  # small updates would vanish in BF16
        for factors in layer.lora_A, layer.lora_B:
            factors.float()


def load_adapter(model: LanguageModel, folder: Path, name: str = "default") -> None:
    """Add a saved adapter under `name` and make it the active one."""
    _inject(model, peft.LoraConfig.from_pretrained(str(folder)), name)
    with open_shard(folder / _WEIGHTS) as file:
        state = {key.removeprefix(_PREFIX): file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    wanted = peft.get_peft_model_state_dict(_host(model), adapter_name=name, save_embedding_layers=False)
    for key in sorted(wanted.keys() | state.keys()):
        if key not in state or key not in wanted or state[key].shape != wanted[key].shape:
            raise InputError(f"{folder / _WEIGHTS}: {key} is missing or does not fit the base model.")
    peft.set_peft_model_state_dict(_host(model), state, name)
    select_adapter(model, name)


def select_adapter(model: LanguageModel, name: str) -> None:
    for layer in _layers(model).values():
        layer.set_adapter(name)


def adapter_tensors(model: LanguageModel) -> dict[str, Tensor]:
    """The trainable adapter's whole factors, under the names of peft's files."""
    state = peft.get_peft_model_state_dict(_host(model), save_embedding_layers=False)
    return {_PREFIX + key: x.contiguous() for key, x in state.items()}


def save_adapter(model: LanguageModel, folder: Path, base: str) -> None:
    """`base` is the base model's Hub name or folder; a relative one is relative to the adapter."""
    save_file(adapter_tensors(model), folder / _WEIGHTS, {"format": "pt"})
    config = replace(_host(model).peft_config["default"], base_model_name_or_path=base, inference_mode=True)
    config.save_pretrained(str(folder))


def merge_adapter(model: LanguageModel) -> None:
    """Add the active adapter into the base weights and remove it."""
    for name, layer in _layers(model).items():
        layer.merge()
        torch.autograd.graph.increment_version(layer.get_base_layer().weight)  # peft changes it unnoticed
        model.set_submodule(name, layer.get_base_layer())
    del _host(model).peft_config
    model.requires_grad_(True)
