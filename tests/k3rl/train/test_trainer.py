from types import SimpleNamespace

import pytest
import torch

from k3rl.errors import RunError
from k3rl.model import lora
from k3rl.model.k3 import K3Model
from k3rl.model.k3.mla import MLA
from k3rl.optim.muon import Muon, orthogonalize
from k3rl.optim.optimizer import OptimizerConfig, cosine_schedule
from k3rl.train import scoring
from k3rl.train.sft import SftConfig, train_sft
from k3rl.train.trainer import Trainer, TrainerConfig, load_weights
from ranks import grouped_segments
from support import SMALL, assert_close, small_model


def sft_update(model, segments, **settings):
    trainer = Trainer(model, TrainerConfig(optimizer=OptimizerConfig(lr=1e-2), **settings), 1)
    return trainer.update(0, segments, lambda logprobs, _: -logprobs, 60)


def test_sharing_prompts_changes_neither_log_probabilities_nor_gradients():
    model, segments, read = small_model(), grouped_segments(), []
    expected = []
    for segment in segments:
        tokens = torch.tensor(segment.tokens)
        logprobs = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
        expected.append(logprobs[segment.loss_mask[1:]])
    model.model.register_forward_pre_hook(lambda _, inputs: read.append(len(inputs[0])))
    results = torch.cat(expected), scoring.logprobs(model, segments, 1.0, 1000)
    ends = [len(s.loss_mask) - s.loss_mask[::-1].index(True) - 1 for s in segments]
    assert sum(read) == sum(ends) - 2 * 25 - 18
    assert_close(results[1], results[0])
    gradients = (torch.autograd.grad(r.sum(), list(model.parameters()), materialize_grads=True) for r in results)
    for plain, shared in zip(*gradients):
        assert_close(shared, plain)


def test_micro_batch_size_does_not_change_the_update():
    models = small_model(), small_model()
    small, large = (sft_update(m, grouped_segments(), micro_batch_tokens=n) for m, n in zip(models, (1, 1000)))
    assert_close(small[0], large[0])
    assert small[1] == pytest.approx(large[1], rel=1e-5)
    # The routers' biases too, although a prompt is read once in a large micro-batch and many times in small ones.
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=2e-4)


def test_updates_too_small_for_bfloat16_add_up_in_its_masters(tmp_path):
    def trainer(dtype):
        model = K3Model(SMALL, dtype)
        model.load_state_dict({name: x.bfloat16() for name, x in small_model().state_dict().items()})
        return Trainer(model, TrainerConfig(optimizer=OptimizerConfig(lr=2e-5, final_lr=1)), 12)

    def train(trainer, steps):
        for step in steps:
            trainer.update(step, grouped_segments()[:2], lambda x, _: -x, 60)
        return trainer.model.head.detach()

    full, half, resumed = trainer(torch.float32), trainer(torch.bfloat16), trainer(torch.bfloat16)
    start = full.model.head.detach().clone()
    train(half, range(2))
    half.save(tmp_path)
    resumed.load(tmp_path)
    assert torch.equal(train(half, range(2, 4)), train(resumed, range(2, 4)))
    assert half.model.head.dtype == torch.bfloat16
    half.save(tmp_path / "last")
    load_weights(masters := small_model(), tmp_path / "last")
    moved = train(full, range(4)) - start
    assert (masters.head - start - moved).norm() < 0.3 * moved.norm()
    assert ((start + moved / 4).bfloat16() == start).float().mean() > 0.8  # one step alone would be lost


def test_a_checkpoint_that_cannot_be_written_raises_an_os_error(tmp_path):
    (tmp_path / "trainer/__0_0.distcp").mkdir(parents=True)
    with pytest.raises(OSError, match="Is a directory"):
        Trainer(small_model(), TrainerConfig(), 1).save(tmp_path)


def test_sft_with_qat_learns_and_moves_the_quantised_experts():
    model = small_model()
    model.set_qat(True)
    experts = model.model.layers[1].block_sparse_moe.experts.down
    before = experts.as_packed().data
    config = SftConfig(steps=25, batch_tokens=200, optimizer=OptimizerConfig(lr=2e-2))
    losses = [metrics["loss"] for metrics in train_sft(model, grouped_segments(), config, 0)]
    assert losses[-1] < 0.25 * losses[0] and not torch.equal(experts.as_packed().data, before)


@pytest.mark.parametrize("name", ["muon", "adamw"])
def test_experts_are_rounded_once_for_each_update(monkeypatch, name):
    import k3rl_kernels

    calls, rounding, model = [], k3rl_kernels.expert_weight, small_model()
    monkeypatch.setattr(k3rl_kernels, "expert_weight", lambda master: calls.append(1) or rounding(master))
    model.set_qat(True)
    config = SftConfig(steps=3, batch_tokens=200, micro_batch_tokens=1, optimizer=OptimizerConfig(name=name))
    list(train_sft(model, grouped_segments(), config, 0))
    assert len(calls) == 3 * 2 * 2  # updates x MoE layers x matrices


@pytest.mark.parametrize("bad", [lambda x, _: x * torch.inf, lambda x, _: (x * 0).sqrt()], ids=["loss", "gradient"])
def test_a_non_finite_step_changes_nothing(bad):
    failed, fresh = (Trainer(small_model(), TrainerConfig(), 1) for _ in range(2))
    with pytest.raises(RunError, match="non-finite"):
        failed.update(0, grouped_segments(), bad, 60)
    for trainer in failed, fresh:  # a trace in the optimiser or the gradients would show in the next update
        trainer.update(0, grouped_segments(), lambda x, _: -x, 60)
    torch.testing.assert_close(failed.model.state_dict(), fresh.model.state_dict(), rtol=0, atol=0)


def test_a_step_with_no_tokens_leaves_the_routers_biases_alone():
    sft_update(model := small_model(), [])
    torch.testing.assert_close(list(model.buffers()), list(small_model().buffers()), rtol=0, atol=0)


def test_an_adapter_leaves_the_base_and_its_router_bias_alone():
    model = small_model()
    lora.add_adapter(model, 2, 4, 0)
    before = {name: x.clone() for name, x in model.state_dict().items()}
    sft_update(model, grouped_segments(), qk_clip=0.01)
    changed = {name for name, x in model.state_dict().items() if not torch.equal(x, before[name])}
    assert changed and all("lora_" in name for name in changed)


def test_qk_clip_brings_each_heads_largest_logit_to_the_threshold(monkeypatch):
    model, (segment, *_) = small_model(mla_layers=(1,)), grouped_segments()
    (attention,) = model.parts(MLA)
    attention.q_b_proj.weight.data[:12] *= 40  # the first head only

    def largest_logits():
        seen, fused = [], torch.nn.functional.scaled_dot_product_attention

        def spy(q, k, *arguments, scale, **options):
            seen.append(((q @ k.mT * scale).tril().amax((0, 2, 3))).tolist())
            return fused(q, k, *arguments, scale=scale, **options)

        with monkeypatch.context() as patch:
            patch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
            scoring.score(model, [segment], 1.0, 100)
        return seen[0]

    before = largest_logits()
    Trainer(model, TrainerConfig(optimizer=OptimizerConfig(lr=1e-12), qk_clip=5), 1).update(
        0, [segment], lambda x, _: -x, 9
    )
    assert before[0] > 10 and before[1] < 5 and largest_logits() == pytest.approx([5, before[1]], rel=1e-4)


@pytest.mark.parametrize("shape", [(3, 16, 48), (2, 40, 8)])
def test_orthogonalising_keeps_the_singular_vectors_and_levels_the_values(shape):
    x = torch.randn(shape)
    u, _, vh = torch.linalg.svd(x, full_matrices=False)
    core = u.mT @ orthogonalize(x) @ vh.mT
    values = core.diagonal(dim1=1, dim2=2)
    assert_close(core, torch.diag_embed(values), 1e-3)
    assert values.min() > 0.6 and values.max() < 1.25


def test_muon_on_heads_equals_pytorchs_muon_on_each_head():
    whole = torch.nn.Parameter(torch.randn(24, 32))
    start, heads = whole.detach().clone(), [torch.nn.Parameter(head.detach().clone()) for head in whole.chunk(3)]
    ours = Muon({whole: 3}, momentum=0.95, weight_decay=0.1, device=whole.device)
    theirs = torch.optim.Muon(heads, lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        whole.grad = torch.randn(24, 32) * torch.logspace(-2, 2, 3).repeat_interleave(8)[:, None]
        for head, gradient in zip(heads, whole.grad.chunk(3)):
            head.grad = gradient.clone()
        ours.step(lr=0.1), theirs.step()
    assert_close(whole - start, torch.cat(heads) - start, 0.05)  # PyTorch's works in BF16


def test_ranks_that_hold_the_same_matrices_each_update_their_share():
    def stepped(rank, size):
        """What the rank would send, with the last matrix skipped, and its momenta."""
        torch.manual_seed(0)
        weights = [torch.randn(shape) for shape in [(8, 8)] * 4 + [(4, 8, 8), (2, 2)]]
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        team = SimpleNamespace(rank=rank, size=size, reduce=lambda tensors: None)
        muon = Muon({x: len(x) if x.ndim == 3 else 1 for x in weights}, 0.95, 0.1, torch.device("cpu"), team)
        muon.step(0.1, skipped={weights[-1]})
        return [torch.cat([x.flatten() for x in part]) for part in (weights[:-1], weights[-1:], muon.momenta.values())]

    (whole, *kept), (first, *first_kept), (second, *second_kept) = stepped(0, 1), stepped(0, 2), stepped(1, 2)
    assert_close(first + second, whole, 1e-6)
    assert first.count_nonzero() == second.count_nonzero() == len(whole) // 2
    assert all(map(torch.equal, kept * 2, first_kept + second_kept))


def test_muon_takes_query_key_and_value_by_head_and_experts_one_by_one():
    model = small_model()
    blocks = {name: model.muon_blocks().get(weight) for name, weight in model.named_parameters()}
    first, second = "model.layers.0.", "model.layers.1."
    assert [blocks[f"{first}self_attn.{n}_proj.weight"] for n in "qkvo"] == [2, 2, 2, 1]
    assert [blocks[f"{second}self_attn.{n}_proj.weight"] for n in ("q_b", "kv_b", "q_a")] == [2, 2, 1]
    assert [blocks[f"{second}block_sparse_moe.experts.{n}.master"] for n in ("gate_up", "down")] == [8, 4]
    assert blocks["lm_head.weight"] is blocks["model.embed_tokens.weight"] is None


def test_the_schedule_warms_up_then_follows_a_cosine():
    rates = [cosine_schedule(step, 400, OptimizerConfig(lr=2.0)) for step in (0, 3, 4, 202, 400)]
    assert rates == pytest.approx([0.5, 2, 2, 1.1, 0.2])
