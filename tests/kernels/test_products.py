import pytest
import torch
import torch.nn.functional as F

import k3rl_kernels as kernels
from k3rl_kernels.cpu import products
from support import assert_same_function

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="PyTorch has no oneDNN here")


@pytest.fixture(autouse=True)
def _as_on_amd(monkeypatch):
    monkeypatch.setattr(products, "_onednn_is_faster", lambda: True)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_large_linear_layer_has_the_values_and_gradients_of_fp64(frozen):
    x, weight = torch.randn(131, 400), torch.randn(150, 200)
    assert products.large_linear(x[:, ::2], weight) is not None

    def through(linear):
        return lambda x, weight=weight: (y := linear(x[:, ::2], weight), y.sum())  # strided both ways

    exact = through(lambda x, weight: F.linear(x.double(), weight.double()).float())
    assert_same_function(through(kernels.linear), exact, [x] if frozen else [x, weight], 1e-5)


def test_log_probabilities_have_the_values_and_gradients_of_a_whole_softmax():
    targets = torch.randint(2500, (140,))
    assert_same_function(
        lambda hidden, head: kernels.token_logprobs(hidden, head, targets),
        lambda hidden, head: -F.cross_entropy(hidden @ head.T, targets, reduction="none"),
        [torch.randn(140, 128), torch.randn(2500, 128) / 8],
    )
