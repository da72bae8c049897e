"""Every row of the table of architectures, against transformers."""

import json
import shutil
from functools import cache

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import k3rl
from architectures import ROUTED, TABLE, VOCABULARY, logprobs_in
from generating import as_segment, gap, generate, guess_at_random
from k3rl.engine import BuiltinEngine, EngineConfig, Request
from k3rl.engine.backend import Spec
from k3rl.engine.remote.copy import BuiltinCopy
from k3rl.model import attention, lora
from k3rl.model.experts import ExpertMatrices, Experts
from k3rl.model.hf import model as hf_model
from k3rl.optim import muon
from k3rl.optim.optimizer import OptimizerConfig
from k3rl.team import SOLO
from k3rl.train import scoring, state
from k3rl.train.trainer import Trainer, TrainerConfig
from ranks import grouped_segments
from reference import stored_tensors
from support import assert_close

every_row = pytest.mark.parametrize("name", TABLE)
every_routed_row = pytest.mark.parametrize("name", ROUTED)
IDS = torch.arange(2, 26).view(2, 12)
PROMPT = list(range(2, 22))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """From a row's name to its folder, and transformers' model, which no test may change."""

    @cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, TABLE[name].save(folder)

    return save


def same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


def train(model, steps=1, lr=1e-2):
    segments = grouped_segments()[3:]
    trainer = Trainer(model, TrainerConfig(optimizer=OptimizerConfig(lr=lr)), steps)
    return [trainer.update(step, segments, lambda x, _: -x, 30)[1]["loss"] for step in range(steps)]


def sampled(model, **settings):
    """A group, a prompt of one token, and one that begins like the group's. They end at different times."""
    prompts = [PROMPT, PROMPT, PROMPT, [5], [*PROMPT[:17], 9, 9]]
    requests = [Request(key, prompt, 4 + key, temperature=0.7, seed=key) for key, prompt in enumerate(prompts)]
    engine = BuiltinEngine(model, EngineConfig(prefill_tokens=7, max_sequences=4, cache_gib=0.01, **settings))
    return list(map(as_segment, requests, generate(engine, requests)))


@every_row
def test_a_prefix_tree_has_the_logprobs_and_gradients_of_its_sequences_alone(saved, name, monkeypatch):
    monkeypatch.setattr(attention, "_WINDOW_TILE", 7)
    monkeypatch.setattr(hf_model, "MOST_LOGITS", 40 * VOCABULARY)
    folder, theirs = saved(name)
    ours, segments = k3rl.load_model(folder), grouped_segments()
    assert ours.pads != TABLE[name].packed and bool(ours.experts) == TABLE[name].routed
    actual, expected = scoring.logprobs(ours, segments, 0.7, 1000), logprobs_in(theirs, segments, 0.7)
    same(actual, expected)

    actual.sum().backward()
    text = dict(theirs.get_decoder().named_parameters())
    gradients = dict(zip(text, torch.autograd.grad(expected.sum(), list(text.values())), strict=True))
    for path, weight in ours.decoder.named_parameters():
        oracle = gradients.pop(path.replace(".master", "_proj"))
        assert_close(weight.grad, oracle.mT if name == "gpt_oss" and "master" in path else oracle, 3e-4)
    assert not gradients


@every_row
def test_decoding_has_transformers_logprobs_and_reads_no_token_twice(saved, name):
    folder, theirs = saved(name)
    ours, read = k3rl.load_model(folder), []
    ours.inner.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].numel()))
    segments = sampled(ours)
    same(torch.tensor([x for segment in segments for x in segment.logprobs]), logprobs_in(theirs, segments, 0.7))
    assert sum(read) <= sum(len(segment.tokens) for segment in segments[2:]) + 4 + 5


@every_row
def test_right_and_wrong_guesses_leave_decoding_as_it_is(saved, name, monkeypatch):
    model = k3rl.load_model(saved(name)[0])
    plain = sampled(model)
    guess_at_random(monkeypatch, [segment.tokens for segment in plain])
    for ours, theirs in zip(sampled(model, lookup_tokens=5), plain):
        assert ours.tokens == theirs.tokens and ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)


@every_row
def test_a_trained_model_is_saved_under_its_own_names_and_opens_in_transformers(saved, name, tmp_path):
    folder, _ = saved(name)
    ours, before = k3rl.load_model(folder), stored_tensors(folder)
    torch.testing.assert_close(dict(ours.stored_tensors()), before, rtol=0, atol=0)
    first, second = train(ours, 2)
    assert second < first
    k3rl.save_model(ours, tmp_path)

    after = stored_tensors(tmp_path)
    assert after.keys() == before.keys()
    tower = [key for key in before if "vision" in key or "visual" in key]
    assert bool(tower) == bool(TABLE[name].tower) and all(torch.equal(after[key], before[key]) for key in tower)
    configs = [json.loads((path / "config.json").read_text()) for path in (folder, tmp_path)]
    assert configs[0]["architectures"] == configs[1]["architectures"]
    same(ours(IDS).logits, TABLE[name].open(tmp_path)(IDS).logits)


@every_row
def test_a_trained_adapter_decodes_merges_and_opens_in_peft(saved, name, tmp_path):
    folder, theirs = saved(name)
    ours = k3rl.load_model(folder)
    lora.add_adapter(ours, rank=2, alpha=4, seed=0, targets=["in_proj", "x_proj"] if name == "mamba" else None)
    train(ours)
    logits = ours(IDS).logits
    assert not torch.allclose(logits, theirs(IDS).logits, atol=1e-2)
    assert gap(ours, sampled(ours), 0.7) < 1e-4
    lora.save_adapter(ours, tmp_path / "adapter", str(folder))
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    same(peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(IDS).logits, logits)
    same(k3rl.load_model(tmp_path / "adapter")(IDS).logits, logits)


@pytest.mark.parametrize("name", [name for name, row in TABLE.items() if row.packed])
def test_bfloat16_trains_and_decodes_close_to_fp32(saved, name):
    folder, theirs = saved(name)
    ours = k3rl.load_model(folder, torch.bfloat16)
    segments = sampled(ours)
    expected = logprobs_in(theirs, segments, 0.7)
    decoded = torch.tensor([x for segment in segments for x in segment.logprobs])
    for actual in decoded, torch.cat(scoring.score(ours, segments, 0.7, 1000)):
        assert (actual - expected).abs().median() < 0.08
    assert train(ours)[0] == pytest.approx(-logprobs_in(theirs, grouped_segments()[3:]).sum().item() / 30, rel=0.02)


def chosen_experts(model, segments):
    """Those of each routed layer in one pass over the segments, with the log-probabilities."""
    seen = []
    hooks = [part.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1])) for part in model.parts(Experts)]
    logprobs = scoring.logprobs(model, segments, 0.7, 1000)
    for hook in hooks:
        hook.remove()
    return torch.stack(seen), logprobs


@every_routed_row
def test_routing_replay_keeps_the_samplers_experts_and_transformers_weights_for_them(saved, name):
    folder, theirs = saved(name)
    ours = k3rl.load_model(folder)
    segments = sampled(ours, routing_replay=True)
    experts, logprobs = chosen_experts(ours, segments)
    same(logprobs, logprobs_in(theirs, segments, 0.7))

    routers = [x for path, x in ours.named_parameters() if path.endswith((".gate.weight", "router.weight"))]
    routers += [x for path, x in ours.named_parameters() if path.endswith("router.proj.weight")]
    logprobs.sum().backward()
    assert len(routers) == len(experts) and all(router.grad.any() for router in routers)
    for router in routers:
        router.data.neg_()
    assert torch.equal(chosen_experts(ours, segments)[0], experts)
    segments[0].routes = []
    assert not torch.equal(
        chosen_experts(ours, segments[:1])[0], chosen_experts(k3rl.load_model(folder), segments[:1])[0]
    )


@every_routed_row
def test_qat_exports_packed_experts_that_transformers_opens_and_training_goes_on_from(saved, name, tmp_path):
    ours = k3rl.load_model(saved(name)[0])
    plain = ours(IDS).logits
    ours.set_qat(True)
    masters = [matrices.master.clone() for matrices in ours.parts(ExpertMatrices)]
    train(ours)
    assert not any(map(torch.equal, masters, (matrices.master for matrices in ours.parts(ExpertMatrices))))
    assert gap(ours, sampled(ours), 0.7) < 0.05 and not torch.allclose(ours(IDS).logits, plain, atol=1e-2)
    k3rl.save_model(ours, tmp_path, training_state=True)

    resumed = k3rl.load_model(tmp_path, training_state=True)
    torch.testing.assert_close(resumed.state_dict(), ours.state_dict(), rtol=0, atol=0)
    exported = k3rl.load_model(tmp_path)
    assert exported.is_packed == (name not in ("gemma4_moe", "kimi_linear"))
    options = (
        {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)} if exported.is_packed else {}
    )
    if name == "gpt_oss":
        options = {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    same(exported(IDS).logits, TABLE[name].open(tmp_path, **options).float()(IDS).logits)
    exported.set_qat(True)
    same(exported(IDS).logits, ours(IDS).logits)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gpt_oss", "kimi_linear"])
def test_an_engine_with_its_own_copy_follows_a_trainer_under_qat(saved, name, tmp_path):
    first = k3rl.load_model(saved(name)[0])
    first.set_qat(True)
    k3rl.save_model(first, tmp_path)
    ours = k3rl.load_model(tmp_path)
    ours.unpack_experts()
    ours.set_qat(True)
    copy = BuiltinCopy(Spec.of(ours, EngineConfig(), 64, "cpu", trust_remote_code=False))
    train(ours, lr=0.1)
    copy._fill(ours.stored_tensors(), with_experts=True)
    same(copy._model(IDS).logits, ours(IDS).logits)


@every_routed_row
def test_muon_orthogonalises_each_expert_apart(saved, name):
    ours = k3rl.load_model(saved(name)[0])
    down = ours.parts(Experts)[0].down.master
    segments, before = grouped_segments(), down.detach().clone()
    (gradient,) = torch.autograd.grad(-scoring.logprobs(ours, segments, 1.0, 1000).sum(), down)
    settings = TrainerConfig(optimizer=OptimizerConfig(lr=1e-2, weight_decay=0))
    Trainer(ours, settings, 1).update(0, segments, lambda x, _: -x, 1)
    expected = torch.cat([muon.orthogonalize(own[None]) for own in gradient])
    assert_close(before - down, 0.2 * 1e-2 * max(down.shape[1:]) ** 0.5 * expected, 1e-3)


@pytest.mark.parametrize(
    ("name", "use", "message"),
    [
        ("olmoe", lambda model: BuiltinEngine(model, EngineConfig(routing_replay=True)), "routing_replay.* of olmoe"),
        ("llama", lambda model: BuiltinEngine(model, EngineConfig(routing_replay=True)), "llama has no routed"),
        ("olmoe", lambda model: model.use_qat(True), "model.qat cannot apply"),
        ("deepseek_v3", lambda model: Trainer(model, TrainerConfig(qk_clip=30), 1), "qk_clip applies only to K3"),
        ("qwen3_moe", lambda model: lora.add_adapter(model, 2, 4, 0, ["q_proj", "up_proj"]), "'up_proj' names no"),
    ],
)
def test_a_setting_that_a_family_cannot_honour_is_refused(saved, name, use, message):
    with pytest.raises(k3rl.InputError, match=message):
        use(k3rl.load_model(saved(name)[0]))


def test_tensors_that_transformers_leaves_out_are_saved_again(saved, tmp_path):
    """Such as DeepSeek's layer for multi-token prediction. The checkpoint is replaced in its own folder."""
    shutil.copytree(saved("deepseek_v3")[0], tmp_path, dirs_exist_ok=True)
    tensors = stored_tensors(tmp_path) | {"model.layers.2.eh_proj.weight": torch.randn(32, 64)}
    save_file(tensors, tmp_path / "model.safetensors")
    ours = k3rl.load_model(tmp_path)
    for _ in range(2):
        k3rl.save_model(ours, tmp_path)
    torch.testing.assert_close(stored_tensors(tmp_path), tensors, rtol=0, atol=0)

    del tensors["model.layers.1.mlp.experts.3.up_proj.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(k3rl.InputError, match=r"has 3 tensors like .*up_proj.* config.json calls for 4"):
        k3rl.load_model(tmp_path)


def test_an_adapter_from_peft_on_every_linear_layer_of_mla_decodes(saved, tmp_path):
    folder, _ = saved("deepseek_v3")
    config = peft.LoraConfig(r=2, target_modules=["kv_b_proj", "q_b_proj"], init_lora_weights=False)
    theirs = peft.get_peft_model(TABLE["deepseek_v3"].open(folder), config)
    theirs.save_pretrained(tmp_path)
    ours = k3rl.load_model(folder)
    lora.load_adapter(ours, tmp_path)
    segments = sampled(ours)
    same(torch.tensor([x for segment in segments for x in segment.logprobs]), logprobs_in(theirs, segments, 0.7))


def test_a_checkpoint_of_the_first_release_gives_the_experts_their_weights_and_momentum(saved, tmp_path):
    folder, theirs = saved("qwen3_moe")
    trainer = Trainer(k3rl.load_model(folder), TrainerConfig(), 1)
    tensors = {name: x for name, x in trainer._optimizer.state().items() if ".experts." not in name}
    for name, x in theirs.named_parameters(prefix="inner"):
        if ".experts." in name:
            tensors |= {name: x + 1, f"{name}/mean": x + 2, f"{name}/square": x + 3}
    state.save(tensors, tmp_path, SOLO)
    trainer.load(tmp_path)
    experts, now = "inner.model.layers.1.mlp.experts", trainer._optimizer.state()
    assert torch.equal(now[f"{experts}.down.master"], tensors[f"{experts}.down_proj"])
    assert torch.equal(now[f"{experts}.gate_up.master/momentum"], tensors[f"{experts}.gate_up_proj/mean"])


def test_lora_targets_choose_layers_by_the_end_of_their_names(saved):
    ours = k3rl.load_model(saved("glm4_moe")[0])
    lora.add_adapter(ours, 2, 4, 0, ["layers.0.*.q_proj", "shared_experts.down_proj"])
    adapted = [name for name, part in ours.inner.named_modules() if hasattr(part, "lora_A")]
    assert adapted == ["model.layers.0.self_attn.q_proj", "model.layers.1.mlp.shared_experts.down_proj"]
