import torch

from k3rl.model.k3.router import margin_histogram, quantile_balancing


def skewed_scores(tokens=4000, experts=8):
    return torch.sigmoid(torch.randn(tokens, experts) + torch.linspace(-1.5, 1.5, experts))


def loads(scores, bias, k):
    return torch.bincount((scores + bias).topk(k).indices.flatten(), minlength=len(bias))


def test_the_histogram_gives_the_exact_quantile_to_within_a_bin():
    scores, bias = skewed_scores(), 0.1 * torch.randn(8)
    cutoff = (scores + bias).sort(descending=True).values[:, 2:3]
    exact = torch.quantile(cutoff - scores, 2 / 8, dim=0)
    found = quantile_balancing(margin_histogram(scores, bias, 2), bias, 2)
    torch.testing.assert_close(found, exact - exact.mean(), rtol=0, atol=2.5e-3)


def test_balancing_evens_the_loads():
    scores, bias = skewed_scores(), torch.zeros(8)
    assert loads(scores, bias, 2).max() > 2500
    for _ in range(8):
        bias = quantile_balancing(margin_histogram(scores, bias, 2), bias, 2)
    # A bias is only known to within a bin, which leaves an expert up to a tenth off its share.
    assert (loads(scores, bias, 2) - 1000).abs().max() < 100
