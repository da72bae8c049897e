import math
import random

import pytest
import torch

import k3rl_kernels as kernels
from k3rl_kernels.cpu import build

pytestmark = pytest.mark.skipif(not build.compiler_works(), reason="there is no C compiler with OpenMP")


@pytest.mark.parametrize("vocab", [1, 15, 256, 257, 5000])
def test_each_draw_inverts_its_rows_tempered_distribution(vocab):
    torch.set_num_threads(2)
    rng = random.Random(vocab)
    logits, draws = 4 * torch.randn(20, vocab), torch.rand(100, dtype=torch.float64)
    temperatures = rng.choices([0, 0.3, 1, 2], k=20)
    rows = rng.choices(range(20), k=100)
    tokens, logprobs = kernels.sample(logits, temperatures, draws, rows)
    for row, draw, token, logprob in zip(rows, draws, tokens, logprobs, strict=True):
        exact = (logits[row].double() / (temperatures[row] or 1)).log_softmax(0)
        assert token == (torch.searchsorted(exact.exp().cumsum(0), draw) if temperatures[row] else exact.argmax())
        assert logprob == pytest.approx(exact[token].item(), abs=1e-5)


def test_the_extreme_draws_take_no_impossible_token():
    logits = torch.full((1, 1000), -torch.inf)
    logits[0, [300, 700]] = 5.0
    assert kernels.sample(logits, [1], torch.tensor([0, 1 - 2**-53], dtype=torch.float64), [0, 0])[0] == [300, 700]


@pytest.mark.parametrize("place", [0, 17, 299, slice(None)])
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_with_a_non_finite_logit_gives_nan(place, value, temperature):
    logits = torch.randn(2, 300)
    logits[1, place] = value
    _, logprobs = kernels.sample(logits, [temperature] * 2, torch.rand(2), [0, 1])
    assert list(map(math.isnan, logprobs)) == [False, True]


def test_a_draw_from_a_missing_row_is_refused():
    with pytest.raises(ValueError, match="one of the rows"):
        kernels.sample(torch.zeros(2, 4), [1, 1], torch.rand(1), [2])
