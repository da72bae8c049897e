import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import k3rl_kernels as kernels
from k3rl_kernels.cpu import build
from support import assert_close, assert_same_function

pytestmark = pytest.mark.skipif(not build.compiler_works(), reason="needs a C compiler")


def dense(q, k, v, spans, scale):
    k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    tokens = torch.arange(len(q))[:, None]
    is_seen = (spans[:, 0] <= tokens) & (tokens < spans[:, 1])
    logits = (scale * torch.einsum("qhd,khd->hqk", q.double(), k)).masked_fill(~is_seen, -torch.inf)
    return torch.einsum("hqk,khd->qhd", logits.softmax(-1), v).float()


@given(
    st.integers(2, 90),
    st.integers(0, 200),
    st.sampled_from([(1, 1, 64), (9, 3, 64), (4, 2, 96), (1, 1, 24)]),
    st.sampled_from([3, 90]),
    st.integers(1, 3),
)
def test_any_spans_give_the_definition_and_its_gradients(tokens, more_keys, heads, longest, threads):
    query_heads, key_heads, width = heads
    firsts = torch.cat([torch.arange(tokens), torch.arange(tokens), torch.randint(tokens, [more_keys])])
    lengths = torch.cat([torch.randint(1, longest, [2 * tokens]), torch.randint(longest, [more_keys])])
    spans = torch.stack([firsts, (firsts + lengths).clamp(max=tokens)], 1)[firsts.argsort()]
    inputs = torch.randn(tokens, query_heads, width), torch.randn(len(spans), key_heads, 2 * width)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_same_function(
            lambda q, entries: kernels.span_attention(q, *entries.chunk(2, -1), spans, 0.2),
            lambda q, entries: dense(q, *entries.chunk(2, -1), spans, 0.2),
            inputs,
        )
    finally:
        torch.set_num_threads(before)


def test_logits_in_the_thousands_do_not_overflow():
    q, k, v = 30 * torch.randn(3, 150, 1, 64)
    spans = torch.stack([torch.arange(150), torch.full([150], 150)], 1)
    assert_close(kernels.span_attention(q, k, v, spans, 0.5), dense(q, k, v, spans, 0.5), 1e-2)


@pytest.mark.parametrize(
    ("keys", "spans"),
    [((5, 2, 32), (5, 2)), ((5, 3, 64), (5, 2)), ((5, 2, 64), (4, 2))],
    ids=["width", "heads", "spans"],
)
def test_shapes_that_would_be_read_out_of_bounds_are_refused(keys, spans):
    with pytest.raises(ValueError, match=r"must|needs"):
        kernels.span_attention(torch.ones(5, 4, 64), torch.ones(keys), torch.ones(keys), torch.ones(spans).long(), 1)
