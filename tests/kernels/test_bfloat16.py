"""The Triton kernels in BF16 at K3's widths, against FP32. Only a GPU runs these tiles and instructions."""

import pytest
import torch
import torch.nn.functional as F

import k3rl_kernels as kernels
from k3rl_kernels import MXFP4, MXFP8, eager
from k3rl_kernels.bench import Shapes

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
K3, LIMITS = Shapes(), (4.0, 25.0)


@pytest.fixture(autouse=True)
def _on_the_gpu(monkeypatch):
    monkeypatch.setenv("K3RL_KERNELS", "triton")
    with torch.device("cuda"):
        yield
    torch.cuda.empty_cache()


def random(*shape, scale=1.0):
    return torch.randn(shape, dtype=torch.bfloat16).mul_(scale)


def assert_near_float32(ours, reference, inputs):
    """Every output and gradient is within 1% in norm. One rounding to BF16 is about 0.17%."""
    results = []
    for function, given in (ours, inputs), (reference, [x.float() for x in inputs]):
        leaves = [x.detach().requires_grad_() for x in given]
        outputs = function(*leaves)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        torch.manual_seed(1)
        upstream = [random(*out.shape).to(out.dtype) for out in outputs]
        results.append([*(out.detach() for out in outputs), *torch.autograd.grad(outputs, leaves, upstream)])
    errors = [((actual - expected).norm() / expected.norm()).item() for actual, expected in zip(*results, strict=True)]
    print(*(f"{error:.1e}" for error in errors))
    assert all(error < 1e-2 for error in errors), errors


@pytest.mark.parametrize("fmt", [MXFP4, MXFP8], ids=["mxfp4", "mxfp8"])
def test_every_bfloat16_number_is_quantised_as_on_the_cpu(fmt):
    numbers = torch.arange(2**16).to(torch.int16).view(torch.bfloat16)
    x = torch.cat([numbers, numbers.view(-1, 512).T.flatten(), numbers.view(-1, 32).T.flatten()]).view(-1, 32)
    ours, expected = kernels.quantize(x, fmt), eager.quantize(x.cpu(), fmt)
    is_number = expected.scale[:, 0] != 255  # under the NaN scale, signs are left to the machine
    assert torch.equal(ours.scale.cpu(), expected.scale)
    assert torch.equal(ours.data.cpu()[is_number], expected.data[is_number])
    for values in kernels.dequantize(ours, x.dtype), kernels.fake_quantize(x, fmt):
        torch.testing.assert_close(values.cpu(), eager.dequantize(expected, x.dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("counts", [[1, 0, 1, 0], [70, 0, 140, 1], [1300, 0, 2500, 1]], ids=["few", "some", "many"])
@pytest.mark.parametrize(("packed", "mxfp8"), [(True, True), (True, False), (False, False)])
@pytest.mark.parametrize("situ", [LIMITS, None], ids=["gate and up", "down"])
def test_experts(counts, packed, mxfp8, situ):
    outputs, inputs = (2 * K3.expert_width, K3.latent) if situ else (K3.latent, K3.expert_width)
    x, master, counts = random(sum(counts), inputs), random(4, outputs, inputs, scale=0.02), torch.tensor(counts)

    def ours(x, master):
        weight = kernels.quantize(master, MXFP4) if packed else master.detach()
        return kernels.grouped_matmul(x, counts, weight, master=master, mxfp8=mxfp8, situ=situ)

    def reference(x, master):
        weight = eager.fake_quantize(master.detach(), MXFP4) if packed else master.detach()
        return eager.grouped_matmul(x, counts, weight, master, mxfp8, situ)

    assert_near_float32(ours, reference, [x, master])


def test_situ_glu():
    inputs = [random(1000, K3.expert_width, scale=3) for _ in range(2)]
    assert_near_float32(lambda *x: kernels.situ_glu(*x, LIMITS), lambda *x: eager.situ_glu(*x, LIMITS), inputs)


def kda_inputs(tokens, sequences, low, high, heads=K3.heads, width=K3.head_dim):
    q, k = F.normalize(random(2, tokens, heads, width), dim=-1)
    g, beta = torch.empty(q.shape).uniform_(low, high), torch.rand(tokens, heads)
    return q, k, random(*q.shape), g, beta, torch.randn(sequences, heads, width, width)


@pytest.mark.parametrize("gates", [(-5, 0), (-5, -5), (-10, -9), (-0.002, 0)], ids=str)
@pytest.mark.parametrize(("heads", "width"), [(K3.heads, K3.head_dim), (3, 24)])
def test_chunkwise_kda(gates, heads, width):
    lengths = 700, 1, 16, 307
    assert_near_float32(
        lambda *x: kernels.chunk_kda(*x[:5], lengths, x[5]),
        lambda *x: eager.chunk_kda(*x, lengths),
        kda_inputs(sum(lengths), len(lengths), *gates, heads, width),
    )


def test_recurrent_kda():
    *inputs, state = kda_inputs(8, 8, -5, 0)
    expected_state = state.clone()
    expected = eager.recurrent_kda(*(x.float() for x in inputs), expected_state)
    torch.testing.assert_close(kernels.recurrent_kda(*inputs, state), expected.bfloat16())
    torch.testing.assert_close(state, expected_state)


@pytest.mark.parametrize("blocks", [2, K3.blocks])
def test_attn_res_mix(blocks):
    assert_near_float32(
        lambda query, *values: kernels.attn_res_mix(values, query, 1e-5),
        lambda query, *values: eager.attn_res_mix(values, query, 1e-5),
        [0.02 * torch.randn(K3.hidden), *(random(1500, K3.hidden, scale=2**n) for n in range(blocks))],
    )


@pytest.mark.parametrize(("tokens", "vocab", "width"), [(300, K3.vocab, K3.hidden), (5, 9001, 36)])
def test_logprobs(tokens, vocab, width):
    targets = torch.randint(vocab, (tokens,))
    assert_near_float32(
        lambda hidden, head: kernels.token_logprobs(hidden, head, targets, 0.7),
        lambda hidden, head: -F.cross_entropy(hidden @ head.T / 0.7, targets, reduction="none"),
        [random(tokens, width), random(vocab, width, scale=2 * width**-0.5)],
    )
