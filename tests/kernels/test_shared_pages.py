import random

import pytest
import torch

import k3rl_kernels as kernels

CACHES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16])


def check_against_dense(q, k, v, table, lengths, window=None, sinks=None):
    found = kernels.paged_attention(q, k, v, table, lengths, 0.2, window, sinks)
    heads = k.shape[1]
    sinks = torch.full([q.shape[1]], -torch.inf) if sinks is None else sinks
    for row, length in enumerate(lengths.tolist()):
        seen = slice(max(0, length - (window or length)), length)
        keys, values = (x[table[row]].transpose(0, 1).flatten(1, 2)[:, seen].double() for x in (k, v))
        scores = 0.2 * q[row].unflatten(0, (heads, -1)).double() @ keys.mT
        weights = torch.cat([scores, sinks.view(heads, -1, 1).double()], -1).softmax(-1)[..., :-1]
        torch.testing.assert_close(found[row], (weights @ values).flatten(0, 1).float(), atol=2e-5, rtol=1e-4)


@CACHES
@pytest.mark.parametrize(("group", "width"), [(3, 64), (1, 20), (8, 16), (7, 88), (2, 8)])
@torch.no_grad()
def test_rows_that_begin_with_the_same_pages_attend_as_they_would_alone(group, width, dtype):
    rows, heads = 23, 2
    k, v = (3 * torch.randn(200, heads, 16, 2 * width)).to(dtype).chunk(2, -1)
    q, table = torch.randn(rows, heads * group, width), torch.randperm(200)[: rows * 6].view(rows, 6)
    table[:, :2], table[:17, 2:4] = table[0, :2].clone(), table[0, 2:4].clone()
    lengths = torch.randint(64, 97, (rows,))
    lengths[0], lengths[7], lengths[22] = 64, 20, 1  # at the end of the shared pages, and inside them
    check_against_dense(q, k, v, table, lengths)


@CACHES
@pytest.mark.parametrize(("window", "has_sinks"), [(None, False), (19, True), (270, True)])
@torch.no_grad()
def test_a_few_long_rows_attend_alike_however_many_threads_divide_them(window, has_sinks, dtype):
    rng, heads, group, width = random.Random(0), 3, 3, 64
    k, v = (3 * torch.randn(200, heads, 16, 2 * width)).to(dtype).chunk(2, -1)
    for _ in range(30):
        torch.set_num_threads(rng.choice([2, 4, 5]))
        rows, shared = rng.randint(1, 4), rng.choice([0, 1, 7, 30])
        q, table = torch.randn(rows, heads * group, width), torch.randperm(200)[: rows * 50].view(rows, 50)
        table[:, :shared] = table[0, :shared].clone()
        lengths = torch.tensor([rng.choice([1, 16 * shared or 16, rng.randint(256, 800), 800]) for _ in range(rows)])
        check_against_dense(q, k, v, table, lengths, window, 5 * torch.randn(heads * group) if has_sinks else None)
