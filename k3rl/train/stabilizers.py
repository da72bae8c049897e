"""What K3 adjusts after each update without a gradient: the routers' biases and attention's largest logits."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from k3rl.model.base import LanguageModel
from k3rl.model.k3.mla import MLA
from k3rl.model.k3.router import BINS, Router, quantile_balancing
from k3rl.team import Team


class Stabilizers:
    def __init__(self, model: LanguageModel, balance: bool, qk_clip: float | None, team: Team) -> None:
        parts, self._team, self._threshold = list(model.modules()), team, qk_clip or 0.0
        self._histograms = {
            part: torch.zeros(len(part.weight), BINS, dtype=torch.long, device=model.device)
            for part in parts
            if balance and isinstance(part, Router) and part.k < len(part.weight)
        }
        self._largest = {
            part: torch.zeros(part.config.mla_heads, device=model.device)
            for part in parts
            if qk_clip and isinstance(part, MLA)
        }

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Gather statistics from the forward passes of one step, and from no others."""
        for router, histogram in self._histograms.items():
            router.histogram = histogram.zero_()
        for attention, largest in self._largest.items():
            attention.watch = self._threshold, largest.zero_()
        try:
            yield
        finally:
            for router in self._histograms:
                router.histogram = None
            for attention in self._largest:
                attention.watch = None

    def apply(self) -> None:
        self._team.reduce(list(self._histograms.values()))
        self._team.reduce(list(self._largest.values()), dist.ReduceOp.MAX)
        for router, histogram in self._histograms.items():
            bias = router.e_score_correction_bias
            bias.copy_(quantile_balancing(histogram, bias, router.k))
        for attention, largest in self._largest.items():
            if largest.max() > self._threshold:
                attention.qk_clip((self._threshold / largest).clamp(max=1))
