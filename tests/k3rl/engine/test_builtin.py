import random
from collections import Counter

import pytest
import torch

from generating import as_segment, count_tokens_read, gap, generate
from k3rl import load_model
from k3rl.engine import BuiltinEngine, EngineConfig, Finish, Request
from k3rl.engine.sampling import sample, uniforms
from k3rl.errors import RunError
from k3rl.train import scoring
from k3rl_kernels import int16_products
from support import small_model


def mixed_requests(count, temperature=1.0):
    rng = random.Random(0)
    prompts = [[rng.randrange(64) for _ in range(rng.randint(2, 40))] for _ in range(count // 4)]
    return [Request(n, prompts[n // 4], rng.randint(1, 120), frozenset([3]), temperature, n) for n in range(count)]


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_trainer_and_engine_agree_on_log_probabilities(temperature):
    model, requests = small_model(), mixed_requests(96, temperature)
    completions = generate(BuiltinEngine(model, EngineConfig(max_sequences=24, prefill_tokens=50)), requests)
    segments = list(map(as_segment, requests, completions))
    sampled = torch.tensor([logprob for segment in segments for logprob in segment.logprobs])
    gap = (torch.cat(scoring.score(model, segments, temperature, 500)) - sampled).abs()
    assert len(gap) > 2000 and (gap <= 1e-4).float().mean() >= 0.999


def test_a_request_does_not_depend_on_its_batch():
    model, requests = small_model(), mixed_requests(12)
    together = generate(BuiltinEngine(model, EngineConfig()), requests)
    alone = generate(BuiltinEngine(model, EngineConfig(max_sequences=1)), requests)
    assert [c.tokens for c in together] == [c.tokens for c in alone]
    assert len({tuple(c.tokens) for c in together}) == 12
    for request, completion, single in zip(requests, together, alone):
        assert completion.logprobs == pytest.approx(single.logprobs, abs=1e-4)
        stopped = completion.finish is Finish.STOP
        assert completion.tokens.count(3) == stopped and (stopped or len(completion.tokens) == request.max_tokens)


def test_a_group_is_prefilled_once_and_finished_rows_cost_nothing():
    engine = BuiltinEngine(model := small_model(), EngineConfig(max_sequences=5))
    counts = count_tokens_read(model)
    generate(engine, [Request(n, range(30), n + 1, seed=n) for n in range(8)])
    assert sum(counts) == 29 + sum(range(1, 9))


@pytest.fixture(params=["compiled", "as on a GPU"])
def _either_sampler(request, monkeypatch):
    if request.param == "as on a GPU":
        monkeypatch.setattr("k3rl_kernels.sample", lambda *_: None)


@pytest.mark.usefixtures("_either_sampler")
def test_tokens_follow_the_tempered_distribution():
    rows, logits = 20_000, torch.tensor([0.0, -torch.inf, 1.0, 2.0])
    tokens, logprobs = sample(logits.expand(rows, -1), [2.0] * rows, uniforms([5] * rows, range(rows)))
    expected = (logits / 2).softmax(0)
    assert [Counter(tokens)[n] / rows for n in range(4)] == pytest.approx(expected.tolist(), abs=0.01)
    assert 1 not in tokens and logprobs == pytest.approx(expected.log()[tokens].tolist(), abs=1e-6)


@pytest.mark.parametrize(("top_k", "top_p", "kept"), [(2, 1.0, 2), (0, 0.75, 3), (3, 0.5, 2), (0, 0.0, 1)])
def test_a_narrowed_distribution_is_the_one_reported(top_k, top_p, kept):
    rows, probabilities = 300, torch.tensor([0.4, 0.3, 0.2, 0.1])
    logits, draws = probabilities.log().expand(rows, -1), uniforms([5] * rows, range(rows))
    tokens, logprobs = sample(logits, [1.0] * rows, draws, [(top_k, top_p)] * rows)
    assert set(tokens) == set(range(kept))
    assert logprobs == pytest.approx((probabilities / probabilities[:kept].sum()).log()[tokens].tolist(), abs=1e-6)


@pytest.mark.usefixtures("_either_sampler")
def test_a_large_vocabulary_inverts_its_distribution_function():
    logits, draws = 3 * torch.randn(200, 1000), uniforms(range(200), [7] * 200)
    expected = torch.searchsorted(logits.double().softmax(-1).cumsum(-1), draws[:, None])[:, 0]
    assert sample(logits, [1.0] * 200, draws)[0] == expected.tolist()


def test_draws_are_splitmix64():
    assert uniforms([0], [1]).item() == (0xE220A8397B1DCDAF >> 11) / 2**53


@pytest.mark.usefixtures("_either_sampler")
def test_temperature_zero_is_greedy_and_nan_is_refused():
    assert sample(torch.tensor([[0.0, 0.1, 0.0]]), [0], torch.zeros(1).double())[0] == [1]
    with pytest.raises(RunError, match="non-finite"):
        sample(torch.tensor([[0.0, torch.nan]]), [1.0], torch.zeros(1).double())


def test_with_16_bit_products_the_engine_follows_the_trainer_through_an_update(tmp_path):
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=256, initializer_range=0.05, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    model = load_model(tmp_path)
    engine, requests = BuiltinEngine(model, EngineConfig()), [Request(n, range(n, 120), 8, seed=n) for n in range(3)]
    for version in range(2):
        with int16_products():
            segments = list(map(as_segment, requests, generate(engine, requests)))
        assert gap(model, segments) < 5e-3
        model.head.data.neg_()  # in a way that torch does not notice
        engine.weights_changed(version + 1)
