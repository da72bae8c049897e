"""The built-in engine over a whole copy of the model."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from k3rl.engine.builtin import BuiltinEngine
from k3rl.engine.remote.backend import Spec, write_adapter
from k3rl.model.base import LanguageModel
from k3rl.model.k3 import K3Model
from k3rl.model.store import load_model


def _model(spec: Spec) -> LanguageModel:
    if not spec.k3:
        assert spec.folder
        return load_model(spec.folder, spec.dtype, device=spec.device, trust_remote_code=spec.trust_remote_code)
    with torch.device("meta"):
        model = K3Model(spec.k3, spec.dtype, spec.packed)
    model.to_empty(device=spec.device).set_qat(spec.mxfp8)
    return model


class BuiltinCopy:
    """Whatever does not concern the weights goes to the engine inside."""

    def __init__(self, spec: Spec) -> None:
        self._spec, self._copy = spec, _model(spec)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_engine"], name)

    def load(self, buckets: Iterable[bytes]) -> None:
        targets = dict(self._copy.stored_tensors())
        for bucket in buckets:
            for name, x in safetensors.torch.load(bucket).items():
                # A checkpoint may hold A_log without the release's padding.
                (targets[name][: len(x)] if name.endswith("A_log") else targets[name]).copy_(x)

    def load_adapter(self, settings: dict[str, Any], factors: bytes) -> None:
        from k3rl.model import lora

        with tempfile.TemporaryDirectory() as folder:
            write_adapter(Path(folder), settings, factors)
            lora.load_adapter(self._copy, Path(folder))

    def sleep(self) -> None:
        vars(self).pop("_engine", None)
        self._copy.to("cpu")
        torch.cuda.empty_cache()  # the trainer is another process

    close = sleep

    def weights_changed(self, version: int) -> None:
        self._engine = BuiltinEngine(self._copy.to(self._spec.device), self._spec.config)
        self._engine.weights_changed(version)
