"""Muon whose matrices may be cut into row blocks (heads, experts) that are orthogonalised apart.

torch.optim.Muon takes only whole 2-D matrices, and works in BF16, which is slow on most CPUs.
"""

from collections import defaultdict
from collections.abc import Set
from typing import Any, cast

import torch
from torch import Tensor

import k3rl_kernels as kernels
from k3rl.model import sharding
from k3rl.model.sharding import local
from k3rl.team import SOLO, Team

_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315


def orthogonalize(x: Tensor, steps: int = 5) -> Tensor:
    """Push the singular values of each matrix in [batch, rows, columns] towards 1."""
    if x.shape[1] > x.shape[2]:
        return orthogonalize(x.mT, steps).mT
    a, b, c = _NEWTON_SCHULZ
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-12)
    x = x.bfloat16() if x.is_cuda else x
    for _ in range(steps):
        gram = kernels.bmm(x, x.mT)
        polynomial = kernels.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = kernels.baddbmm(x, polynomial, x, beta=a)
    return x


def _orthogonalize_across(rows: Tensor, weights: list[Tensor], block: tuple[int, int]) -> Tensor:
    """`rows` are this rank's of the sharded `weights`. Each block is put together, and orthogonalised, on one rank."""
    team = sharding.holders(weights[0])
    # For each row of all the weights: the rank that holds it, and the one that will orthogonalise its block.
    holder = torch.cat([torch.arange(len(weight)) // sharding.rows_each(weight) for weight in weights])
    block_of_row = torch.arange(len(holder)) // block[0]
    worker = block_of_row * team.size // (len(holder) // block[0])
    sources = holder[worker == team.rank]
    send = worker[holder == team.rank].bincount(minlength=team.size).tolist()
    receive = sources.bincount(minlength=team.size).tolist()
    places = sources.argsort(stable=True)
    blocks = team.exchange(rows, send, receive)[places.argsort()].view(-1, *block)
    return team.exchange(orthogonalize(blocks).flatten(0, 1)[places].to(rows.dtype), receive, send)


def _owners(shapes: dict[Tensor, tuple[int, int]], ranks: int) -> dict[Tensor, int]:
    """A rank for each weight with blocks of that shape, so that all ranks have about as much to orthogonalise."""
    costs = {weight: weight.numel() * min(block) for weight, block in shapes.items()}
    loads = [0] * ranks
    owners = {}
    for weight in sorted(costs, key=costs.__getitem__, reverse=True):
        owners[weight] = loads.index(min(loads))
        loads[owners[weight]] += costs[weight]
    return owners


class Muon:
    """Updates have an RMS of about 0.2 * lr, like AdamW's, so the two can share a learning rate.

    `blocks` gives each weight's number of row blocks. They are orthogonalised on `device`.
    A weight that every rank of `team` holds whole is updated by one of them, which sends it to the others.
    """

    def __init__(
        self, blocks: dict[Tensor, int], momentum: float, weight_decay: float, device: torch.device, team: Team = SOLO
    ) -> None:
        self._momentum, self._weight_decay, self._device, self._team = momentum, weight_decay, device, team
        self.momenta = {weight: torch.zeros_like(weight) for weight in blocks}
        shapes = {weight: (weight.shape[:-1].numel() // count, weight.shape[-1]) for weight, count in blocks.items()}
        self._owners = _owners({x: block for x, block in shapes.items() if not sharding.is_sharded(x)}, team.size)
        self._alike: dict[tuple[tuple[int, int], bool], list[Tensor]] = defaultdict(list)
        for weight in filter(self._is_updated_here, blocks):
            cut = sharding.is_sharded(weight) and weight.ndim == 2  # a shard of experts holds whole blocks
            self._alike[shapes[weight], cut].append(weight)

    def _is_updated_here(self, weight: Tensor) -> bool:
        return weight not in self._owners or self._owners[weight] == self._team.rank

    @torch.no_grad()
    def step(self, lr: float, skipped: Set[Tensor] = frozenset()) -> None:
        for weight, momentum in self.momenta.items():
            if weight not in skipped:
                local(momentum).lerp_(local(cast(Tensor, weight.grad)), 1 - self._momentum)
        for (block, cut), alike in self._alike.items():
            weights = [weight for weight in alike if weight not in skipped]
            if not weights:
                continue
            # Small matrices go together, to save calls; of large ones each rank takes one, to save memory.
            together = max(1, 2**22 // max(weight.numel() for weight in weights))
            together *= sharding.holders(weights[0]).size if cut else 1
            for first in range(0, len(weights), together):
                self._update(weights[first : first + together], block, cut, lr)
        self._send_from_owners([weight for weight in self._owners if weight not in skipped])

    def _send_from_owners(self, weights: list[Tensor]) -> None:
        """As a sum with the other ranks' zeros, which is exact and takes few messages."""
        for weight in weights:
            if not self._is_updated_here(weight):
                weight.zero_()
        self._team.reduce(weights)

    def _update(self, weights: list[Any], block: tuple[int, int], cut: bool, lr: float) -> None:
        directions = [local(x.grad).lerp(local(self.momenta[x]), self._momentum).flatten(0, -2) for x in weights]
        rows = torch.cat(directions).to(self._device)
        rows = _orthogonalize_across(rows, weights, block) if cut else orthogonalize(rows.view(-1, *block))
        for weight, update in zip(map(local, weights), rows.flatten(0, -2).split([len(d) for d in directions])):
            weight.mul_(1 - lr * self._weight_decay)
            weight.add_(update.reshape_as(weight).to(weight.device), alpha=-0.2 * lr * max(block) ** 0.5)
