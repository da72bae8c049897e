"""A Llama's decoding step in one call, against transformers' own forward pass."""

import random

import peft
import pytest
import torch
import transformers

from generating import generate, guess_at_random
from k3rl import load_model
from k3rl.engine import BuiltinEngine, EngineConfig, Request
from k3rl.errors import RunError
from k3rl.model import lora
from k3rl_kernels import int16_products
from k3rl_kernels.cpu import int16
from k3rl_kernels.cpu.llama_step import LlamaStep

pytestmark = pytest.mark.skipif(not int16._kernels(), reason="this machine has no 16-bit products")
SIZES = {"hidden_size": 288, "intermediate_size": 400, "num_attention_heads": 8, "num_key_value_heads": 4}
TOLERANCE = 0.01  # of 16-bit products


@pytest.fixture
def fused_steps(monkeypatch):
    """The rows of each call of the kernel."""
    rows, call = [], LlamaStep.__call__
    monkeypatch.setattr(LlamaStep, "__call__", lambda self, x, *rest: rows.append(len(x)) or call(self, x, *rest))
    return rows


def reference_model(folder, family, **changes):
    torch.manual_seed(0)
    sizes = SIZES | {"head_dim": 64, "num_hidden_layers": 2, "vocab_size": 256, "initializer_range": 0.05} | changes
    reference = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes))
    for name, weight in reference.named_parameters():
        if "norm" in name or "bias" in name:
            weight.data += 0.3 * torch.randn_like(weight)
    reference.save_pretrained(folder)
    return reference.eval()


def requests(**settings):
    """Groups with prompts and replies of uneven lengths, which cross pages."""
    rng = random.Random(0)
    prompts = [rng.choices(range(256), k=length) for length in (1, 15, 16, 70)]
    return [Request(n, prompts[n % 4], rng.randint(1, 40), seed=n, **settings) for n in range(40)]


def largest_gap(engine, reference, requests):
    with int16_products():
        completions = generate(engine, requests)
    gaps = []
    for request, completion in zip(requests, completions):
        tokens = torch.tensor([*request.tokens, *completion.tokens])
        with torch.no_grad():
            logprobs = reference(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
        gaps.append((logprobs[len(request.tokens) - 1 :] - torch.tensor(completion.logprobs)).abs().max())
    return max(gaps)


@pytest.mark.parametrize(
    ("family", "changes"), [("llama", {"attention_bias": True, "mlp_bias": True}), ("qwen2", {}), ("qwen3", {})]
)
def test_it_gives_the_log_probabilities_of_transformers(tmp_path, fused_steps, family, changes):
    reference = reference_model(tmp_path, family, **changes)
    assert largest_gap(BuiltinEngine(load_model(tmp_path), EngineConfig()), reference, requests()) < TOLERANCE
    assert min(fused_steps) < 4 and max(fused_steps) > 32


def test_it_checks_several_guesses_of_a_row_in_one_call(tmp_path, fused_steps, monkeypatch):
    reference, model, request = reference_model(tmp_path, "llama"), load_model(tmp_path), Request(0, range(9), 40)
    with int16_products():
        (plain,) = generate(BuiltinEngine(model, EngineConfig()), [request])
    guess_at_random(monkeypatch, [[*request.tokens, *plain.tokens]])
    fused_steps.clear()
    assert largest_gap(BuiltinEngine(model, EngineConfig(lookup_tokens=6)), reference, [request]) < TOLERANCE
    assert len(fused_steps) < 25 and max(fused_steps) > 4


def test_values_beyond_the_range_of_the_fp16_cache_name_the_setting_that_helps(tmp_path):
    reference_model(tmp_path, "llama")
    model, request = load_model(tmp_path), Request(0, range(9), 2)
    model.decoder.layers[0].self_attn.v_proj.weight.data[0] *= 1e6
    with int16_products(), pytest.raises(RunError, match=r"model\.int16_products=false"):
        generate(BuiltinEngine(model, EngineConfig()), [request])
    with int16_products(False):
        assert len(generate(BuiltinEngine(model, EngineConfig()), [request])[0].tokens) == 2


def test_it_follows_the_active_adapter_and_leaves_a_named_one_to_the_layers(tmp_path, fused_steps):
    reference_model(tmp_path / "base", "qwen2")
    model = load_model(tmp_path / "base")
    adapted = {}
    for name in "first", "second":
        config = peft.LoraConfig(r=4, lora_alpha=2, target_modules="all-linear", init_lora_weights=False)
        base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        adapted[name] = peft.get_peft_model(base, config).eval()
        adapted[name].save_pretrained(tmp_path / name)
        lora.load_adapter(model, tmp_path / name, name)
    engine = BuiltinEngine(model, EngineConfig(prefix_cache=False))
    assert largest_gap(engine, adapted["first"], requests(adapter="first")) < TOLERANCE
    assert not fused_steps
    for name, reference in adapted.items():
        lora.select_adapter(model, name)
        assert largest_gap(engine, reference, requests()) < TOLERANCE
    assert fused_steps


def test_it_takes_new_weights(tmp_path, fused_steps):
    reference = reference_model(tmp_path, "llama")
    model = load_model(tmp_path)
    engine = BuiltinEngine(model, EngineConfig())
    largest_gap(engine, reference, requests())
    for stack in model.decoder, reference.model:
        stack.layers[1].mlp.down_proj.weight.data.neg_()
    engine.weights_changed(1)
    fused_steps.clear()
    assert largest_gap(engine, reference, requests()) < TOLERANCE
    assert fused_steps


@pytest.mark.parametrize("changes", [{"hidden_act": "gelu"}, {"num_key_value_heads": 1}, {"intermediate_size": 402}])
def test_layers_that_it_cannot_compute_go_the_usual_way(tmp_path, fused_steps, changes):
    reference = reference_model(tmp_path, "llama", **changes)
    assert largest_gap(BuiltinEngine(load_model(tmp_path), EngineConfig()), reference, requests()) < TOLERANCE
    assert not fused_steps


def test_only_16_bit_products_halve_the_cache_and_the_longest_sequence_stays(tmp_path):
    reference_model(tmp_path, "llama")
    model, config = load_model(tmp_path), EngineConfig(cache_gib=2**-8)
    engines = []
    for is_rounded in False, True:
        with int16_products(is_rounded):
            engines.append(BuiltinEngine(model, config))
            generate(engines[-1], [Request(0, range(100), 1)])
    exact, rounded = engines
    assert exact.cache_bytes == 2 * rounded.cache_bytes > 0
    assert exact.longest == rounded.longest < model.context_length
