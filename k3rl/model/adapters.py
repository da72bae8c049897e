"""Several LoRA adapters in one batch: the base reads every token once, and each adapter only its own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from k3rl.errors import InputError
from k3rl.model.base import LanguageModel


def _forward(layer: Any, units: int, rows: dict[str, Tensor], x: Tensor) -> Tensor:
    """x is so many `units`, tokens or padded sequences, and `rows` are the units of each adapter."""
    out = layer.base_layer(x)
    inputs = x.reshape(units, -1, x.shape[-1])
    outputs = out.view(units, -1, out.shape[-1])
    for name, own in rows.items():
        if name in layer.lora_A:
            down, up = layer.lora_A[name], layer.lora_B[name]
            change = up(down(inputs[own].to(down.weight.dtype))) * layer.scaling[name]
            outputs.index_copy_(0, own, (outputs[own] + change).to(out.dtype))
    return out


class Adapters:
    """The adapters that `lora.load_adapter` has given a model. None names the active one, and "" the bare base."""

    def __init__(self, model: LanguageModel) -> None:
        layers: dict[str, Any] = {path: part for path, part in model.named_modules() if hasattr(part, "lora_A")}
        self._model, self._layers = model, list(layers.values())
        self._names = {name for layer in self._layers for name in layer.lora_A}
        # Decoding reads kv_b_proj's weight itself, and the head is read as a matrix.
        self._unmixable = {
            name
            for path, layer in layers.items()
            for name in layer.lora_A
            if name in layer.lora_variant or path.endswith(("kv_b_proj", "lm_head"))
        }

    @property
    def active(self) -> str:
        return self._layers[0].active_adapters[0] if self._layers else ""

    def check(self, name: str | None) -> None:
        if name and name not in self._names:
            raise InputError(f"The model has no adapter '{name}'.")
        if name in self._unmixable:
            raise InputError(f"The adapter '{name}' is not plain LoRA on the usual layers. Merge it into its base.")

    @contextmanager
    def mixed(self, names: Sequence[str | None], lengths: Sequence[int]) -> Iterator[None]:
        """For one forward pass, without gradients, over sequences of these `lengths` and adapters."""
        if not self._layers or all(name is None for name in names):
            yield
            return
        active = self.active
        counts = [1] * len(names) if self._model.pads else lengths
        units = [active if name is None else name for name, count in zip(names, counts) for _ in range(count)]
        places = {name: [n for n, own in enumerate(units) if own == name] for name in dict.fromkeys(units)}
        rows = {name: torch.tensor(own, device=self._model.device) for name, own in places.items()}
        for layer in self._layers:
            layer.forward = partial(_forward, layer, len(units), rows)
        try:
            yield
        finally:
            for layer in self._layers:
                del layer.forward
