"""Sampling whose random draws depend only on a request's seed and the token's position."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from k3rl.errors import RunError


def uniforms(seeds: Sequence[int], positions: Sequence[int]) -> Tensor:
    """Output number `position` of SplitMix64 started at `seed`, as float64 in [0, 1)."""
    x = np.array(seeds, np.uint64) + np.array(positions, np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(multiplier)
    return torch.from_numpy(((x ^ (x >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53)


def _narrow(logits: Tensor, top_k: int, top_p: float) -> None:
    """Keep the `top_k` likeliest tokens of one row, and of those the fewest whose probability reaches `top_p`."""
    values, tokens = logits.topk(min(top_k or len(logits), len(logits)))
    probabilities = values.softmax(0)
    kept = max(1, int((probabilities.cumsum(0) - probabilities < top_p).sum()))
    logits.fill_(-torch.inf)[tokens[:kept]] = values[:kept]


def sample(
    logits: Tensor, temperatures: Sequence[float], draws: Tensor, cuts: Sequence[tuple[int, float]] = ()
) -> tuple[list[int], list[float]]:
    """One token and its log-probability for each row of [rows, vocab], by inverting the distribution function.

    A row at temperature 0 takes the likeliest token, and reports its log-probability at temperature 1.
    `cuts` are the rows' top-k and top-p.
    """
    logits = logits.float() / torch.tensor([t or 1.0 for t in temperatures], device=logits.device)[:, None]
    for row, (top_k, top_p) in enumerate(cuts):
        if top_k or top_p < 1:
            _narrow(logits[row], top_k, top_p)
    logprobs = logits.log_softmax(-1)
    below = logprobs.exp().cumsum(-1, dtype=torch.float64)
    if not below[:, -1].isfinite().all():
        raise RunError("The model gave non-finite logits. Its weights have diverged or are damaged.")
    tokens = torch.searchsorted(below, draws.to(below.device)[:, None] * below[:, -1:], right=True)
    if 0 in temperatures:
        greedy = torch.tensor([t == 0 for t in temperatures], device=logits.device)[:, None]
        tokens = torch.where(greedy, logits.argmax(-1, keepdim=True), tokens)
    return tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist()
