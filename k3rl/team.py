"""The data-parallel workers that share one job, each with a copy of the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Item = TypeVar("Item")


@dataclass(frozen=True)
class Team:
    """A team larger than one is torch.distributed's default group. Every member makes the same calls."""

    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.size]

    def gather(self, items: list[Item]) -> list[Item]:
        """Every member's items, in rank order."""
        if self.size == 1:
            return items
        parts: list[Any] = [None] * self.size
        dist.all_gather_object(parts, items)
        return [item for part in parts for item in part]

    def reduce(self, tensors: Sequence[Tensor], op: Any = dist.ReduceOp.SUM) -> None:
        """Combine tensors of one dtype across the team, in place and in one message."""
        if self.size == 1 or not tensors:
            return
        flat = torch.cat([x.flatten() for x in tensors])
        dist.all_reduce(flat, op)
        for x, part in zip(tensors, flat.split([x.numel() for x in tensors])):
            x.copy_(part.view_as(x))


SOLO = Team()
