"""The teachers, waiting in host memory. One at a time visits the accelerator."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from k3rl.model.base import LanguageModel
from k3rl.model.locate import adapter_base
from k3rl.train import scoring
from k3rl.trajectory import Segment


class TeacherPool:
    """`folders` maps "DOMAIN/EFFORT" to a model or an adapter. Adapters of one base share one copy of it."""

    def __init__(
        self, folders: Mapping[str, Path], load: Callable[[str | Path], LanguageModel], device: torch.device
    ) -> None:
        self._device = device
        self._teachers: dict[str, tuple[LanguageModel, str | None]] = {}
        bases: dict[str | Path, LanguageModel] = {}
        for number, (name, folder) in enumerate(folders.items()):
            if base := adapter_base(folder):
                from k3rl.model import lora

                base = base.resolve() if isinstance(base, Path) else base
                bases[base] = bases.get(base) or load(base)
                lora.load_adapter(bases[base], folder, f"teacher{number}")
                self._teachers[name] = bases[base], f"teacher{number}"
            else:
                self._teachers[name] = load(folder), None

    def score(self, name: str, segments: Sequence[Segment], temperature: float, limit: int) -> list[Tensor]:
        """The teacher's log-probabilities of the student's own token ids, `limit` tokens at a time."""
        model, adapter = self._teachers[name]
        segments = [replace(segment, routes=[]) for segment in segments]  # a teacher chooses its own experts
        if adapter:
            from k3rl.model import lora

            lora.select_adapter(model, adapter)
        try:
            return scoring.score(model.to(self._device), segments, temperature, limit)
        finally:
            model.to("cpu")
