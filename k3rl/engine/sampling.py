"""Sampling whose random draws depend only on a request's seed and the token's position."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import k3rl_kernels as kernels
from k3rl.errors import RunError

_BLOCK = 256  # a running sum is slow, so a block of tokens is drawn first, and then a token in it
_NOT_FINITE = (
    "The model gave non-finite logits. Its weights have diverged or are damaged. "
    "If it runs on a CPU, its keys or values may instead exceed FP16's range: try model.int16_products=false."
)


def uniforms(seeds: Sequence[int], positions: Sequence[int]) -> Tensor:
    """Output number `position` of SplitMix64 started at `seed`, as float64 in [0, 1)."""
    x = np.array(seeds, np.uint64) + np.array(positions, np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(multiplier)
    return torch.from_numpy(((x ^ (x >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53)


def _is_cut(cut: tuple[int, float]) -> bool:
    top_k, top_p = cut
    return top_k > 0 or top_p < 1


def _narrow(logits: Tensor, top_k: int, top_p: float) -> None:
    """Keep the `top_k` likeliest tokens of one row, and of those the fewest whose probability reaches `top_p`."""
    values, tokens = logits.topk(min(top_k or len(logits), len(logits)))
    probabilities = values.softmax(0)
    kept = max(1, int((probabilities.cumsum(0) - probabilities < top_p).sum()))
    logits.fill_(-torch.inf)[tokens[:kept]] = values[:kept]


def _invert(weights: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """The column that each row's draw in [0, 1) falls in, and how far into it as another such draw."""
    below = F.pad(weights.cumsum(-1, dtype=torch.float64), (1, 0))
    wanted = draws.clamp(max=1 - 2**-50) * below[:, -1:]
    after = torch.searchsorted(below, wanted, right=True)
    low, high = below.gather(1, after - 1), below.gather(1, after)
    return after - 1, (wanted - low) / (high - low)


def tempered(logits: Tensor, temperatures: Sequence[float], cuts: Sequence[tuple[int, float]] = ()) -> Tensor:
    """FP32 [rows, vocab], whose largest in each row is 0. Temperature 0 counts as 1; `cuts` are top-k and top-p."""
    logits = logits.float() / torch.tensor([t or 1.0 for t in temperatures], device=logits.device)[:, None]
    largest = logits.amax(-1, keepdim=True)
    if not largest.isfinite().all():
        raise RunError(_NOT_FINITE)
    for row, cut in enumerate(cuts):
        if _is_cut(cut):
            _narrow(logits[row], *cut)
    return logits.sub_(largest)


def draw(weights: Tensor, draws: Tensor, rows: Tensor | None = None) -> Tensor:
    """For each draw, a column in proportion to its row of `weights`, by inverting the distribution function.

    `rows` gives each draw's row; by default the nth has the nth.
    """
    rows = torch.arange(len(weights), device=weights.device) if rows is None else rows
    padding = -weights.shape[1] % _BLOCK
    if padding:
        weights = F.pad(weights, (0, padding))
    weights = weights.unflatten(1, (-1, _BLOCK))
    blocks, draws = _invert(weights.sum(-1)[rows], draws.to(weights.device)[:, None])
    return (blocks * _BLOCK + _invert(weights[rows, blocks[:, 0]], draws)[0])[:, 0]


def sample(
    logits: Tensor,
    temperatures: Sequence[float],
    draws: Tensor,
    cuts: Sequence[tuple[int, float]] = (),
    rows: Sequence[int] | None = None,
) -> tuple[list[int], list[float]]:
    """One token and its log-probability for each draw, from its row of `logits` [rows, vocab].

    A row at temperature 0 takes the likeliest token, and reports its log-probability at temperature 1.
    """
    rows = range(len(logits)) if rows is None else rows
    sampled = None if any(map(_is_cut, cuts)) else kernels.sample(logits, temperatures, draws, rows)
    tokens, logprobs = sampled or _sample_in_torch(logits, temperatures, draws, cuts, rows)
    if any(map(math.isnan, logprobs)):
        raise RunError(_NOT_FINITE)
    return tokens, logprobs


def _sample_in_torch(
    logits: Tensor, temperatures: Sequence[float], draws: Tensor, cuts: Sequence[tuple[int, float]], rows: Sequence[int]
) -> tuple[list[int], list[float]]:
    row_of_draw = torch.tensor(rows, device=logits.device)
    shifted = tempered(logits, temperatures, cuts)
    weights = shifted.exp()
    tokens = draw(weights, draws, row_of_draw)
    if 0 in temperatures:
        greedy = torch.tensor([t == 0 for t in temperatures], device=logits.device)
        tokens = torch.where(greedy[row_of_draw], shifted.argmax(-1)[row_of_draw], tokens)
    logprobs = shifted[row_of_draw, tokens] - weights.sum(-1).log()[row_of_draw]
    return tokens.tolist(), logprobs.tolist()
