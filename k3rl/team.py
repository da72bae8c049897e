"""The workers that share one job, and the messages between them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Item = TypeVar("Item")
_MESSAGE_ELEMENTS = 2**26


def _messages(tensors: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
    first = size = 0
    for last, x in enumerate(tensors, 1):
        if (size := size + x.numel()) >= _MESSAGE_ELEMENTS or last == len(tensors):
            yield tensors[first:last]
            first, size = last, 0


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, team: "Team", send: list[int], receive: list[int]) -> Tensor:
        ctx.way_back, sent = (team, receive, send), team.sendable(x)
        out = sent.new_empty(sum(receive), *x.shape[1:])
        dist.all_to_all_single(out, sent, receive, send, team.group)
        return out.to(x.device)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchange.apply(d_out, *ctx.way_back), None, None, None


@dataclass(frozen=True)
class Team:
    """A team larger than one is torch.distributed's default group, or a `split` of it.

    Every member makes the same calls.
    """

    rank: int = 0
    size: int = 1
    group: Any = field(default=None, compare=False, repr=False)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.size]

    def split(self, size: int) -> "Team":
        """This member's run of `size` consecutive members."""
        if size in (1, self.size):
            return SOLO if size == 1 else self
        return Team(self.rank % size, size, dist.new_subgroups(size)[0])

    def sendable(self, x: Tensor) -> Tensor:
        """NCCL reads only device memory."""
        return (x.cuda() if "nccl" in dist.get_backend(self.group) else x).contiguous()

    def gather(self, items: list[Item]) -> list[Item]:
        """Every member's items, in rank order."""
        if self.size == 1:
            return items
        parts: list[Any] = [None] * self.size
        dist.all_gather_object(parts, items, self.group)
        return [item for part in parts for item in part]

    def stack(self, x: Tensor) -> Tensor:
        """Every member's tensor of one shape, [members, ...]. No gradient."""
        if self.size == 1:
            return x[None]
        sent = self.sendable(x)
        out = sent.new_empty(self.size, *x.shape)
        dist.all_gather(list(out), sent, self.group)
        return out.to(x.device)

    def reduce(self, tensors: Sequence[Tensor], op: Any = dist.ReduceOp.SUM) -> None:
        """Combine tensors of one dtype across the team, in place and in few messages."""
        for together in _messages(tensors if self.size > 1 else []):
            flat = torch.cat([self.sendable(x).flatten() for x in together])
            dist.all_reduce(flat, op, self.group)
            for x, part in zip(together, flat.split([x.numel() for x in together])):
                x.copy_(part.view_as(x))

    def exchange(self, x: Tensor, send: list[int], receive: list[int]) -> Tensor:
        """All-to-all: member i gets the next `send[i]` rows of x, and gives `receive[i]` rows of the result.

        The gradient goes the other way, so every member's loss must depend on its result, even an empty one.
        """
        return x if self.size == 1 else _Exchange.apply(x, self, send, receive)


SOLO = Team()
