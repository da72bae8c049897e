"""The release format: which stored tensor is which part of the model, in both directions."""

import copy
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from k3rl.errors import InputError
from k3rl.files import read_json
from k3rl.model import shards
from k3rl.model.k3.config import QUANTIZATION, K3Config
from k3rl.model.k3.kda import KDA
from k3rl.model.k3.moe import ExpertMatrices, Experts

PREFIX = "language_model."
#: The experts' high-precision weights, which QAT needs to go on from where it stopped. The name does not
#: end in .safetensors because some loaders read every such file.
MASTERS = "expert-masters.v1"


@dataclass
class Origin:
    """What a checkpoint held beyond the model's weights, kept so that saving loses nothing."""

    document: dict[str, Any]  # config.json
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    untouched: dict[str, Tensor] = field(default_factory=dict)  # the vision tower, for one
    shard_bytes: int | None = None  # of its largest shard


def _expert_tensors(experts: Experts) -> Iterator[tuple[str, Tensor]]:
    """The release stores each expert's gate (w1), down (w2) and up (w3) matrices apart."""
    for number in range(experts.count):
        for names, matrices in (("w1", "w3"), experts.gate_up), (("w2",), experts.down):
            if matrices.quantized:
                stored = dict(zip(["weight_packed", "weight_scale"], matrices.as_packed(number)))
            else:
                assert matrices.master is not None
                stored = {"weight": matrices.master.detach()[number]}
            for suffix, stacked in stored.items():
                for name, rows in zip(names, stacked.chunk(len(names))):
                    yield f"{number}.{name}.{suffix}", rows


def named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The model's tensors under their stored names. They are views, except what QAT packs on the way."""
    for path, part in model.named_modules():
        if isinstance(part, Experts):
            own = _expert_tensors(part)
        elif isinstance(part, ExpertMatrices):
            continue
        else:
            own = iter([*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)])
        for name, tensor in own:
            yield f"{PREFIX}{path}.{name}", tensor.detach()


def read_config(path: Path) -> tuple[K3Config, dict[str, Any]]:
    document = read_json(path)
    try:
        return K3Config.from_release(document), document
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config, self.document = read_config(folder / "config.json")
        self.shards = shards.Shards(folder)
        self.packed = any(name.endswith(".weight_packed") for name in self.shards.shapes)

    def _check(self, model: nn.Module) -> dict[str, Tensor]:
        for path, part in model.named_modules():
            # Other tools store A_log without the release's padding.
            if isinstance(part, KDA) and self.shards.shapes.get(f"{PREFIX}{path}.A_log") == (part.heads,):
                part.A_log = nn.Parameter(part.A_log.new_empty(part.heads))
        targets = dict(named_tensors(model))
        for name, target in targets.items():
            if name not in self.shards.shapes:
                raise InputError(f"{self.shards.listing} lacks {name}, which config.json calls for.")
            if self.shards.shapes[name] != target.shape:
                raise InputError(
                    f"{self.shards.files[name]}: {name} has shape {list(self.shards.shapes[name])}, but "
                    f"config.json calls for {list(target.shape)}. Do the two come from one checkpoint?"
                )
        # Layers past the last one (a draft layer) are kept; a stray tensor in a layer would be ignored silently.
        layers = tuple(f"{PREFIX}model.layers.{n}." for n in range(self.config.layers))
        for name, file in self.shards.files.items():
            if name not in targets and name.startswith(layers):
                raise InputError(f"{file} holds {name}, for which config.json has no place.")
        return targets

    def read_into(self, model: nn.Module) -> Origin:
        targets, origin = self._check(model), Origin(self.document, shard_bytes=self.shards.largest_bytes)
        for name, stored in self.shards.tensors():
            if name not in targets:
                origin.untouched[name] = stored.clone()
                continue
            target = targets[name]
            if target.is_floating_point():
                right, origin.dtypes[name] = stored.is_floating_point() and stored.itemsize > 1, stored.dtype
            else:
                right = stored.dtype == target.dtype
            if not right:
                raise InputError(f"{self.shards.files[name]}: {name} cannot be {stored.dtype}.")
            target.copy_(stored)
        return origin

    def read_masters_into(self, model: nn.Module, dtype: torch.dtype) -> None:
        if not (self.folder / MASTERS).exists():
            return
        with shards.open_shard(self.folder / MASTERS) as file, torch.no_grad():
            for name, part in model.named_modules():
                if isinstance(part, ExpertMatrices):
                    part.unpack(dtype)
                    assert part.master is not None
                    part.master.copy_(file.get_tensor(name))


def write(model: nn.Module, origin: Origin, folder: Path, training_state: bool) -> None:
    """With `training_state`, nothing is rounded: tensors keep the model's precision, and masters are saved."""
    matrices = {name: part for name, part in model.named_modules() if isinstance(part, ExpertMatrices)}
    dtypes = {} if training_state else origin.dtypes

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in named_tensors(model):
            yield name, tensor.to(dtypes.get(name, tensor.dtype))
        yield from origin.untouched.items()

    shards.write_shards(tensors(), folder, origin.shard_bytes or shards.SHARD_BYTES)
    masters = {name: m.master.detach() for name, m in matrices.items() if m.quantized and m.master is not None}
    if training_state and masters:
        save_file(masters, folder / MASTERS)

    document = copy.deepcopy(origin.document)
    text = document["text_config"]
    if any(part.quantized for part in matrices.values()):
        text.setdefault("quantization_config", QUANTIZATION)
    elif matrices:
        text.pop("quantization_config", None)
    if not dtypes:
        head = model.get_parameter("lm_head.weight")
        document["dtype"] = text["dtype"] = str(head.dtype).removeprefix("torch.")
    (folder / "config.json").write_text(json.dumps(document, indent=1))
