"""The sigmoid router, and Quantile Balancing, which sets its bias without an auxiliary loss."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from k3rl.model.k3.config import K3Config

BINS = 1000


def _bin_edges(bias: Tensor) -> tuple[Tensor, Tensor]:
    """The histogram's lower end and its bins' width. Every margin lies within 1 of some bias."""
    low = bias.min() - 1
    return low, (bias.max() + 1 - low) / BINS


def margin_histogram(scores: Tensor, bias: Tensor, k: int, repeats: Tensor | int = 1) -> Tensor:
    """Count, for each expert, the bias that each token would need to choose it. -> int64 [experts, BINS].

    A token counts `repeats` [tokens] times: a shared prompt's for each of its sequences, and a filler's not at all.
    """
    cutoff = (scores + bias).topk(k + 1).values[:, -1:]
    low, width = _bin_edges(bias)
    bins = ((cutoff - scores - low) / width).long().clamp_(0, BINS - 1)
    counts = torch.as_tensor(repeats, device=bins.device).expand_as(bins.T)
    return bins.new_zeros(len(bias), BINS).scatter_add_(1, bins.T, counts)


def quantile_balancing(histogram: Tensor, bias: Tensor, k: int) -> Tensor:
    """The next bias: each expert's (k/n)-quantile of margins, centred on the mean over experts."""
    below = histogram.cumsum(1)
    wanted = below[:, -1:].double() * k / len(bias)
    holder = (below < wanted).sum(1, keepdim=True)
    beyond = (below.gather(1, holder) - wanted) / histogram.gather(1, holder)
    low, width = _bin_edges(bias)
    quantile = (low + width * (holder + 1 - beyond))[:, 0].float()
    return quantile - quantile.mean()


class Router(nn.Module):
    e_score_correction_bias: Tensor

    def __init__(self, config: K3Config) -> None:
        super().__init__()
        self.k, self.renormalize, self.scale = config.experts_per_token, config.renormalize, config.routed_scale
        self.weight = nn.Parameter(torch.empty(config.experts, config.hidden))
        self.register_buffer("e_score_correction_bias", torch.zeros(config.experts))
        #: While the trainer balances: the step's margin histogram so far, and each token's repeats.
        self.watch: tuple[Tensor, Tensor] | None = None

    def forward(self, x: Tensor, route: Callable[[Tensor], Tensor] = lambda chosen: chosen) -> tuple[Tensor, Tensor]:
        """[tokens, hidden] -> the chosen experts and their weights, both [tokens, k]. `route` has the last word."""
        scores = torch.sigmoid(x.float() @ self.weight.T)
        chosen = route((scores.detach() + self.e_score_correction_bias).topk(self.k).indices)
        if self.watch:
            histogram, repeats = self.watch
            histogram += margin_histogram(scores.detach(), self.e_score_correction_bias, self.k, repeats)
        weights = scores.gather(1, chosen)
        if self.renormalize and self.k > 1:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return chosen, weights * self.scale
