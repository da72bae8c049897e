"""The process group of one job, and its collectives."""

import os
import pickle
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Item = TypeVar("Item")
_MESSAGE_ELEMENTS = 2**26


@contextmanager
def starting_batch_threads() -> Iterator[None]:
    """Threads that this one starts meanwhile get Linux's SCHED_BATCH, so they do not preempt others on waking.

    gloo's polling thread otherwise preempts the one that holds its lock, and then spins for a whole time slice.
    On busy cores that makes each small collective take 2 ms instead of 0.5.
    """
    with ExitStack() as stack:
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with suppress(OSError):  # some container runtimes have only one policy
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _messages(tensors: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
    """Runs of tensors that are worth one collective."""
    first = size = 0
    for last, x in enumerate(tensors, 1):
        size += x.numel()
        if size >= _MESSAGE_ELEMENTS or last == len(tensors):
            yield tensors[first:last]
            first, size = last, 0


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, team: "Team", send: list[int], receive: list[int]) -> Tensor:
        ctx.way_back = team, receive, send
        sent = team.sendable(x)
        out = sent.new_empty(sum(receive), *x.shape[1:])
        dist.all_to_all_single(out, sent, receive, send, team.group)
        return out.to(x.device)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchange.apply(d_out, *ctx.way_back), None, None, None


class PendingSum:
    """A sum over the ranks that goes on in the background."""

    def __init__(self, counts: Sequence[int], team: "Team") -> None:
        self._total = torch.tensor(counts, device="cpu")
        self._work = dist.all_reduce(self._total, group=team.group, async_op=True) if team.size > 1 else None

    @property
    def is_done(self) -> bool:
        return self._work is None or self._work.is_completed()

    def result(self) -> list[int]:
        if self._work is not None:
            self._work.wait()
        return self._total.tolist()


@dataclass(frozen=True)
class Team:
    """A process group: one process alone, torch.distributed's default group, or a `split` of that.

    Its methods are collectives, so every rank makes the same calls.
    """

    rank: int = 0
    size: int = 1
    group: Any = field(default=None, compare=False, repr=False)

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.size]

    def split(self, size: int) -> "Team":
        """This rank's run of `size` consecutive ranks."""
        if size in (1, self.size):
            return SOLO if size == 1 else self
        with starting_batch_threads():
            return Team(self.rank % size, size, dist.new_subgroups(size)[0])

    def sendable(self, x: Tensor) -> Tensor:
        """NCCL reads only device memory."""
        return (x.cuda() if "nccl" in dist.get_backend(self.group) else x).contiguous()

    def gather(self, items: list[Item]) -> list[Item]:
        """Every rank's items, in rank order."""
        if self.size == 1:
            return items
        parts: list[Any] = [None] * self.size
        dist.all_gather_object(parts, items, self.group)
        return [item for part in parts for item in part]

    def barrier(self) -> None:
        self.gather([None])

    def any(self, flag: bool) -> bool:
        """Whether any rank's flag is set."""
        return any(self.gather([flag]))

    def sum(self, *numbers: Any) -> list[Any]:
        """Each number, summed over the ranks."""
        return [sum(column) for column in zip(*self.gather([numbers]))]

    def send(self, items: list[list[Item]]) -> list[Item]:
        """All-to-all of objects: rank i gets `items[i]`. Returns what this rank got, in the order of its senders."""
        if self.size == 1:
            return items[0]
        messages = [pickle.dumps([] if rank == self.rank else own) for rank, own in enumerate(items)]
        sizes = [len(message) for message in messages]
        incoming_sizes = [row[self.rank] for row in self.gather([sizes])]
        outgoing = torch.frombuffer(bytearray(b"".join(messages)), dtype=torch.uint8)
        incoming = self.exchange(outgoing, sizes, incoming_sizes).split(incoming_sizes)
        parts = [pickle.loads(message.numpy().data) for message in incoming]
        parts[self.rank] = items[self.rank]
        return [item for part in parts for item in part]

    def send_to_rank_zero(self, items: list[Item]) -> list[Item]:
        """On rank 0, every rank's items in rank order. The others get none."""
        return self.send([items if rank == 0 else [] for rank in range(self.size)])

    def stack(self, x: Tensor) -> Tensor:
        """Every rank's tensor of one shape, [ranks, ...]. No gradient."""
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
        """All-to-all: rank i gets the next `send[i]` rows of x, and gives `receive[i]` rows of the result.

        The gradient goes the other way, so every rank's loss must depend on its result, even an empty one.
        """
        return x if self.size == 1 else _Exchange.apply(x, self, send, receive)


SOLO = Team()
