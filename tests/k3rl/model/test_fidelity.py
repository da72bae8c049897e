"""Every way of running the model gives the logits of Moonshot's code."""

import json

import pytest
import torch
from safetensors.torch import load_file

import k3rl
from k3rl.engine.layouts import Decoding
from k3rl.engine.pages import PAGE, CacheShape, Capacity, Pages
from k3rl.model.k3 import K3Config, K3Model, release
from k3rl.model.layout import Memory, Packed
from reference import reference_logits
from support import assert_close, small_model


def one_pass(model, ids):
    return model(ids).logits


def prefill(model, ids, sizes):
    memories, logits = [Memory()] * len(ids), []
    for chunk in ids.split(sizes, 1):
        layout = Packed([chunk.shape[1]] * len(ids), model.device, memories, remember=True)
        logits.append(model.logits(model.features(chunk.flatten(), layout)).unflatten(0, chunk.shape))
        memories = layout.memories
    return torch.cat(logits, 1), memories


def chunked(model, ids):
    return prefill(model, ids, [1, 2, 17, ids.shape[1] - 20])[0]


@torch.no_grad()
def token_by_token(model, ids):
    count = ids.shape[1] // PAGE + 1
    pages = Pages(CacheShape.of(model, routes=False), Capacity(count * len(ids), len(ids), 0))
    tables = torch.arange(count * len(ids)).view(count, -1).T.tolist()
    layouts = (Decoding(pages, tables, [position] * len(ids)) for position in range(ids.shape[1]))
    return torch.stack([model.logits(model.features(*step)) for step in zip(ids.T, layouts)], 1)


def beside_others(model, ids):
    sequences = [ids[1, -3:], ids[0], ids[0, 5:6], ids[1], ids[0].flip(0)[:20]]
    lengths = [len(sequence) for sequence in sequences]
    logits = model.logits(model.features(torch.cat(sequences), Packed(lengths, model.device))).split(lengths)
    return torch.stack([logits[1], logits[3]])


WAYS = pytest.mark.parametrize("way", [one_pass, chunked, token_by_token, beside_others])


@pytest.fixture(scope="module")
def expected(shared):
    return load_file(shared / "data/golden-expected.safetensors")


@WAYS
@torch.no_grad()
def test_golden_logits(shared, expected, way):
    logits = way(k3rl.load_model(shared / "data/golden"), expected["input_ids"])
    # At one token the reference is itself 1.03e-4 from an FP64 computation, and decoding errs to the other side.
    worst, second = (logits - expected["logits"]).abs().amax(-1).flatten().topk(2).values
    assert second <= 1e-4 and worst <= (2e-4 if way is token_by_token else 1e-4)


def test_the_plain_reference_reproduces_the_golden_logits_too(shared, expected):
    logits = reference_logits(shared / "data/golden", expected["input_ids"][0])
    # The golden file was computed in FP32, and at one token its own rounding reaches 1.03e-4.
    torch.testing.assert_close(logits.float(), expected["logits"][0], rtol=0, atol=1.1e-4)


@WAYS
@pytest.mark.parametrize(
    "changes",
    [
        {"layers": 5, "res_block": 1, "mla_layers": (1, 4), "kda_heads": 1, "mla_heads": 3},
        {"res_block": 7, "mla_layers": (), "dense_layers": 0, "conv_width": 2, "gate_bound": -8.0},
        {"mla_layers": (1, 2, 3), "q_rank": None, "value_dim": 20, "mla_gate": False, "routed_scale": 2.5},
        {"kda_heads": 5, "kda_head_dim": 4, "shared_experts": 0, "experts_per_token": 4, "moe_every": 2},
        {"latent_norm": False, "renormalize": False, "gate_limit": 1.0, "up_limit": 2.0, "norm_eps": 0.1},
    ],
)
@torch.no_grad()
def test_other_configurations_match_the_plain_reference(tmp_path, changes, way):
    model = small_model(**changes)
    model.set_qat(True)
    k3rl.save_model(model, tmp_path)
    ids = torch.randint(64, (2, 37))
    expected = torch.stack([reference_logits(tmp_path, row) for row in ids])
    assert_close(way(k3rl.load_model(tmp_path), ids), expected)


@pytest.mark.parametrize("qat", [False, True])
def test_the_model_trains_and_decodes_through_the_triton_kernels(monkeypatch, qat):
    pytest.importorskip("triton")
    from k3rl_kernels import gpu

    model, ids, results, called = small_model(), torch.randint(64, (2, 21)), [], set()
    model, ids = (x.to("cuda" if torch.cuda.is_available() else "cpu") for x in (model, ids))
    for name in gpu.__all__:
        kernel = getattr(gpu, name)
        monkeypatch.setattr(gpu, name, lambda *a, name=name, kernel=kernel: called.add(name) or kernel(*a))
    model.set_qat(qat)
    for choice in "torch", "triton":
        monkeypatch.setenv("K3RL_KERNELS", choice)
        torch.autograd.graph.increment_version(list(model.parameters()))  # round the experts again
        features = model.features(ids.flatten(), Packed([25, 17], model.device))
        logprobs = model.logprobs(features, ids.flatten().roll(-1), 1.0)
        gradients = torch.autograd.grad(logprobs.sum(), list(model.parameters()), materialize_grads=True)
        with torch.no_grad():
            results.append([logprobs, token_by_token(model, ids[:, :3]), *gradients])
    for expected, actual in zip(*results):
        assert_close(actual, expected, 1e-3)
    needed = {"attn_res_mix", "chunk_kda", "grouped_matmul", "recurrent_kda", "situ_glu", "token_logprobs"}
    assert called == needed | {"paged_attention"} | ({"expert_weight"} if qat else set())


def test_gradients_match_the_plain_references(tmp_path):
    model, ids = small_model(), torch.randint(64, (37,))
    k3rl.save_model(model, tmp_path)
    leaves = {}
    reference_logits(tmp_path, ids, leaves).square().sum().backward()
    model(ids[None]).logits.square().sum().backward()
    for weight in model.parameters():
        weight.data = torch.zeros_like(weight) if weight.grad is None else weight.grad
    for name, actual in release.named_tensors(model):
        if not name.endswith("e_score_correction_bias"):  # an expert that no token chose has no gradient
            assert_close(actual, torch.zeros_like(actual) if leaves[name].grad is None else leaves[name].grad, 1e-3)


def test_bfloat16_stays_near_float32(shared, expected):
    model = k3rl.load_model(shared / "data/golden", torch.bfloat16)
    model.unpack_experts()
    logits = model(expected["input_ids"][:, :8]).logits
    logits.float().sum().backward()
    assert logits.dtype == torch.bfloat16 and model.head.grad.isfinite().all()
    with torch.no_grad():
        for result in logits, token_by_token(model, expected["input_ids"][:, :8]):
            assert (result - expected["logits"][:, :8]).abs().median() < 0.1 * expected["logits"].std()


def test_the_release_builds_on_the_meta_device(shared):
    config = K3Config.from_release(json.loads((shared / "data/k3-config.json").read_text()))
    with torch.device("meta"):
        model = K3Model(config, torch.bfloat16, packed=True)
    total, active = model.parameter_counts()
    assert (round(total / 1e12, 2), round(active / 1e9)) == (2.78, 104)
    listed = (shared / "data/k3-tensor-names.txt").read_text().split()
    wanted = {n.replace(".E.", f".{e}.") for n in listed for e in range(896 if ".E." in n else 1)}
    assert round(sum(x.numel() for x in model.vision_tower.parameters()) / 1e6) == 401
    assert {name for name, _ in release.named_tensors(model)} == wanted
