import pytest
import torch
import torch.nn.functional as F
from fla.ops.kda.naive import naive_recurrent_kda

import k3rl_kernels as kernels
from k3rl_kernels.cpu import build, kda
from support import assert_close, assert_same_function


def kda_inputs(lengths, heads=2, key=16, value=16, gates="mixed"):
    tokens = sum(lengths)
    q, k = F.normalize(torch.randn(2, tokens, heads, key), dim=-1)
    g = -5 * torch.sigmoid(4 * torch.randn(tokens, heads, key))
    beta = torch.rand(tokens, heads)
    if gates == "at the bound":
        g[..., ::2] = -5
    elif gates == "repeated keys":
        g, k, beta = g * 1e-4, F.normalize(k[:1] + 0.01 * k, dim=-1), 1 - 0.01 * beta
    return q, k, torch.randn(tokens, heads, value), g, beta, torch.randn(len(lengths), heads, key, value)


def naive(lengths, *inputs):
    *per_token, states = inputs
    runs = [
        naive_recurrent_kda(*(x[None] for x in parts), 1.0, state[None], output_final_state=True)
        for *parts, state in zip(*(x.split(lengths) for x in per_token), states)
    ]
    return torch.cat([out[0] for out, _ in runs]), torch.cat([final for _, final in runs])


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ([1], {}),
        ([5, 40, 16, 1, 33], {}),
        ([48, 17], {"gates": "at the bound"}),
        ([40], {"gates": "repeated keys"}),
        ([19, 3], {"heads": 3, "key": 24, "value": 40}),
        ([20], {"heads": 1, "key": 128, "value": 128}),
    ],
)
def test_chunkwise_matches_flas_recurrence_with_gradients(device, lengths, options):
    assert_same_function(
        lambda *x: kernels.chunk_kda(*x[:5], lengths, x[5]),
        lambda *x: naive(lengths, *x),
        kda_inputs(lengths, **options),
    )


def test_every_gate_at_the_bound_keeps_even_the_small_gate_gradient(device):
    q, k, v, g, beta, state = kda_inputs([35])
    inputs = q, k, v, torch.full_like(g, -5), beta, state
    assert_same_function(lambda *x: kernels.chunk_kda(*x[:5], [35], x[5]), lambda *x: naive([35], *x), inputs, 1e-3)


def test_recurrent_steps_match_fla(device):
    *per_token, state = kda_inputs([6, 6], key=24, value=40)
    expected, final = naive([6, 6], *per_token, state)
    steps = [kernels.recurrent_kda(*(x[t::6] for x in per_token), state) for t in range(6)]
    assert_close(torch.stack(steps, 1).flatten(0, 1), expected)
    assert_close(state, final)


@pytest.mark.parametrize("width", [24, 32])  # the second has a C kernel
def test_a_few_recurrent_steps_of_each_sequence_match_fla(device, width):
    *per_token, state = kda_inputs(lengths := [3, 1, 5], key=width, value=width)
    expected, final = naive(lengths, *per_token, state)
    assert_close(kernels.recurrent_kda(*per_token, state, lengths), expected)
    assert_close(state, final)


compiled = pytest.mark.skipif(not build.compiler_works(), reason="there is no C compiler with OpenMP")


@compiled
@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ([5, 70, 32, 1, 33], {"heads": 3, "key": 32, "value": 32}),
        ([40], {"key": 32, "value": 32, "gates": "repeated keys"}),
        ([48, 17], {"key": 48, "value": 64, "gates": "at the bound"}),
    ],
)
def test_the_compiled_recurrence_matches_flas_with_gradients(lengths, options):
    torch.set_num_threads(2)
    assert_same_function(
        lambda *x: kda.chunk_kda(x, lengths), lambda *x: naive(lengths, *x), kda_inputs(lengths, **options), 1e-5
    )


@compiled
def test_the_compiled_recurrence_decodes_with_the_bits_of_training():
    *per_token, state = kda_inputs([6, 6], key=32, value=32)
    expected, final = kernels.chunk_kda(*per_token, [6, 6], state)
    steps = [kernels.recurrent_kda(*(x[t::6] for x in per_token), state) for t in range(6)]
    assert torch.equal(torch.stack(steps, 1).flatten(0, 1), expected)
    assert torch.equal(state, final)


def test_what_is_kept_for_the_backward_pass_grows_linearly():
    def kept_bytes(tokens):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), lambda _: None):
            kernels.chunk_kda(*(x.requires_grad_() for x in kda_inputs([tokens])[:5]), [tokens])
        return sum(sizes)

    assert kept_bytes(1024) == 4 * kept_bytes(256) > 0


def test_lengths_must_cover_the_tokens():
    with pytest.raises(ValueError, match="add up to the 8 tokens"):
        kernels.chunk_kda(*kda_inputs([8])[:5], [3, 4])
