"""Muon whose matrices may be cut into row blocks (heads, experts) that are orthogonalised apart.

torch.optim.Muon takes only whole 2-D matrices, and works in BF16, which is slow on most CPUs.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315


def orthogonalize(x: Tensor, steps: int = 5) -> Tensor:
    """Push the singular values of each matrix in [batch, rows, columns] towards 1."""
    if x.shape[1] > x.shape[2]:
        return orthogonalize(x.mT, steps).mT
    a, b, c = _NEWTON_SCHULZ
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-12)
    x = x.bfloat16() if x.is_cuda else x
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """Updates have an RMS of about 0.2 * lr, like AdamW's, so the two can share a learning rate."""

    def __init__(self, blocks: dict[Tensor, int], lr: float, momentum: float, weight_decay: float) -> None:
        by_shape = defaultdict(list)
        for weight, count in blocks.items():
            columns = weight.shape[-1]
            by_shape[weight.numel() // columns // count, columns].append(weight)
        groups = [{"params": weights, "block": shape} for shape, weights in by_shape.items()]
        super().__init__(groups, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            # Small matrices of one shape go together, to save calls; large ones alone, to save memory.
            weights = [weight for weight in group["params"] if weight.grad is not None]
            together = max(1, 2**22 // max((weight.numel() for weight in weights), default=1))
            for first in range(0, len(weights), together):
                self._update(weights[first : first + together], group)

    def _update(self, weights: list[Any], group: dict[str, Any]) -> None:
        directions = []
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
            momentum = self.state[weight]["momentum"].lerp_(weight.grad, 1 - group["momentum"])
            directions.append(weight.grad.lerp(momentum, group["momentum"]).reshape(-1, *group["block"]))
        updates = orthogonalize(torch.cat(directions)).split([len(d) for d in directions])
        for weight, update in zip(weights, updates):
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.add_(update.reshape_as(weight), alpha=-0.2 * group["lr"] * max(group["block"]) ** 0.5)
