import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import k3rl_kernels as kernels
from k3rl_kernels.cpu import build, products
from support import assert_same_function

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="PyTorch has no oneDNN here")


@pytest.fixture(autouse=True)
def _as_on_amd(monkeypatch):
    monkeypatch.setattr(products, "_mkl_is_slow", lambda: True)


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


compiled = pytest.mark.skipif(not build.compiler_works(), reason="there is no C compiler with OpenMP")
LAYOUTS = [lambda x: x, lambda x: x.mT.contiguous().mT, lambda x: torch.stack([x, x + torch.nan], -1)[..., 0]]


@compiled
@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=4),
    st.sampled_from([0, 1, 16, 37, 900]),
    st.integers(1, 100),
    st.tuples(*[st.sampled_from(LAYOUTS)] * 2),
    st.integers(1, 3),
)
def test_narrow_products_of_any_groups_shapes_and_strides_are_those_of_fp64(counts, depth, columns, layouts, threads):
    torch.set_num_threads(threads)
    a, b = torch.randn(sum(counts), depth), torch.randn(len(counts), depth, columns)
    exact = torch.cat([rows.double() @ own.double() for rows, own in zip(a.split(counts), b)])
    found = products.narrow_product(layouts[0](a), layouts[1](b), counts)
    torch.testing.assert_close(found.double(), exact, rtol=0, atol=3e-4)


@compiled
def test_a_narrow_layer_has_the_gradients_of_fp64_and_rounds_a_row_alike_in_any_batch():
    x, weight = torch.randn(131, 96), torch.randn(50, 96)
    assert kernels.is_narrow(weight)
    assert_same_function(kernels.linear, lambda x, w: F.linear(x.double(), w.double()).float(), [x, weight], 1e-5)
    in_parts = [kernels.linear(part, weight) for part in x.split([1, 3, 5, 12, 110])]
    assert torch.equal(torch.cat(in_parts), kernels.linear(x, weight))


@compiled
def test_narrow_experts_have_the_gradients_of_a_product_for_each():
    counts = [5, 0, 31]
    assert_same_function(
        lambda x, w: kernels.grouped_matmul(x, torch.tensor(counts), w.detach(), master=w),
        lambda x, w: torch.cat([rows @ own.T for rows, own in zip(x.split(counts), w)]),
        [torch.randn(36, 64), torch.randn(3, 128, 64)],
        1e-5,
    )


@compiled
@pytest.mark.parametrize(("shape", "counts"), [((2, 9, 4), [3, 2]), ((2, 8, 4), [3, 3]), ((1, 8, 4), [3, 2])])
def test_narrow_factors_that_do_not_fit_are_refused(shape, counts):
    with pytest.raises(ValueError, match="Cannot multiply"):
        products.narrow_product(torch.ones(5, 8), torch.ones(shape), counts)


@compiled
def test_narrow_experts_give_the_same_bits_whether_or_not_they_are_packed():
    x, master, counts = torch.randn(36, 64), torch.randn(3, 128, 64), torch.tensor([5, 0, 31])
    rounded = kernels.grouped_matmul(x, counts, kernels.fake_quantize(master, kernels.MXFP4))
    assert torch.equal(kernels.grouped_matmul(x, counts, kernels.quantize(master, kernels.MXFP4)), rounded)


@compiled
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 96, 1), (24, 96, 24), (64, 64, 200), (130, 140, 150)])
def test_batched_products_are_those_of_fp64(rows, depth, columns, transposed):
    x, a, b = torch.randn(3, rows, columns), torch.randn(3, rows, depth), torch.randn(3, depth, columns)
    if transposed:
        a, b = map(LAYOUTS[1], (a, b))
    assert products.batched_product(a, b) is not None
    exact = 2 * x + 0.5 * a.double() @ b.double()
    torch.testing.assert_close(kernels.baddbmm(x, a, b, beta=2, alpha=0.5).double(), exact, rtol=0, atol=1e-4)
