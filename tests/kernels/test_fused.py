import pytest
import torch
import torch.nn.functional as F
from fla.ops.attnres.naive import naive_attnres
from torch.utils._python_dispatch import TorchDispatchMode

import k3rl_kernels as kernels
from support import assert_same_function


@pytest.mark.parametrize(("blocks", "tokens", "width"), [(2, 1, 16), (5, 70, 96), (9, 3, 7168)])
def test_attn_res_mix_matches_fla(device, blocks, tokens, width):
    values = torch.randn(blocks, tokens, width) * torch.logspace(-1, 1, blocks)[:, None, None]
    assert_same_function(
        lambda query, *v: kernels.attn_res_mix(v, query, 1e-5),
        lambda query, *v: naive_attnres(query, v, torch.ones(width), rms_eps=1e-5),
        [2 * width**-0.5 * torch.randn(width), *values],
    )


def test_rms_norm_matches_pytorch(device):
    assert_same_function(
        lambda x, w: kernels.rms_norm(x, w, 1e-5),
        lambda x, w: F.rms_norm(x, w.shape, w, 1e-5),
        [torch.randn(7, 3, 20), torch.randn(20)],
    )


@pytest.mark.parametrize(("vocab", "temperature"), [(50, 1.0), (8300, 0.7)])
def test_logprobs_match_cross_entropy(device, monkeypatch, vocab, temperature):
    monkeypatch.setattr("k3rl_kernels.eager.logprobs.MOST_KEPT", 100_000)  # two slices of five
    targets = torch.cat([torch.tensor([0, vocab - 1, min(8192, vocab - 2)]), torch.randint(vocab, (20,))])
    assert_same_function(
        lambda hidden, head: kernels.token_logprobs(hidden, head, targets, temperature),
        lambda hidden, head: -F.cross_entropy(hidden @ head.T / temperature, targets, reduction="none"),
        [torch.randn(len(targets), 40), torch.randn(vocab, 40)],
    )


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        if isinstance(out, torch.Tensor) and out.is_floating_point():
            self.elements = max(self.elements, out.numel())
        return out


def test_logprobs_never_hold_tokens_by_vocabulary(device):
    tokens, vocab = 64, 20_000
    hidden, head = (torch.randn(rows, 8, requires_grad=True) for rows in (tokens, vocab))
    with LargestTensor() as watch:
        kernels.token_logprobs(hidden, head, torch.randint(vocab, (tokens,))).sum().backward()
    assert head.numel() <= watch.elements < tokens * vocab / 2
