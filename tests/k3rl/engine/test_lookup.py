import random
from dataclasses import replace

import pytest

from generating import as_segment, count_tokens_read, gap, generate, guess_at_random
from k3rl.engine import BuiltinEngine, EngineConfig, Finish, Request, lookup
from k3rl.engine.lookup import Lookup
from support import small_model


def taught(*replies):
    table = Lookup()
    for reply in replies:
        for place in range(1, len(reply)):
            table.learn(reply[:place], reply[place])
    return table


def test_a_phrase_that_recurs_is_guessed_up_to_the_limit_or_its_stop_token():
    table = taught(*[[100 + n, *range(20)] for n in range(30)])
    assert table.guess([999, 0, 1], 5, ()) == [2, 3, 4, 5, 6]
    assert table.guess([999, 0, 1], 5, {5}) == [2, 3, 4]
    assert table.guess([999, 0, 1], 0, ()) == table.guess([50, 51], 5, ()) == []


def test_a_longer_context_settles_what_a_short_one_leaves_open():
    table = taught(*[[1, 1, 7, 8, 10], [2, 2, 7, 8, 20]] * 30)
    assert (table.guess([1, 1, 7, 8], 1, ()), table.guess([2, 2, 7, 8], 1, ())) == ([10], [20])


def test_it_stops_guessing_at_text_that_does_not_repeat():
    rng = random.Random(0)
    replies = [rng.choices(range(20), k=100) for _ in range(40)]
    table = taught(*replies[:30])
    guessed = sum(len(table.guess(reply[:place], 8, ())) for reply in replies[30:] for place in range(1, 100))
    assert guessed < 50  # of 990 places, nearly all of whose last two tokens have been seen


def test_its_memory_has_a_bound(monkeypatch):
    monkeypatch.setattr(lookup, "_MOST_ENTRIES", 50)
    assert max(len(table._entries) for table in taught(list(range(500)))._tables) <= 50


def repetitive(**changes):
    model = small_model(vocab_size=4, **changes)
    model.head.data.mul_(8)
    return model


def mixed_requests(seed):
    """Few prompts, so that replies recur, and every way of sampling and of ending."""
    rng = random.Random(seed)
    prompts = [rng.choices(range(4), k=rng.randint(1, 20)) for _ in range(3)]
    return [
        Request(
            key,
            rng.choice(prompts),
            rng.randint(1, 40),
            frozenset([key % 12]),
            temperature=rng.choice([0, 0.5, 1]),
            seed=key,
            top_k=rng.choice([0, 0, 2]),
        )
        for key in range(24)
    ]


def assert_same(guessed, plain):
    for ours, theirs in zip(guessed, plain, strict=True):
        assert (ours.tokens, ours.finish, ours.routes) == (theirs.tokens, theirs.finish, theirs.routes)
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)


@pytest.mark.parametrize("changes", [{}, {"mla_layers": ()}, {"mla_layers": (1, 2, 3)}, {"kda_head_dim": 32}])
def test_replies_are_those_of_plain_decoding_in_fewer_passes(changes):
    model, requests = repetitive(**changes), mixed_requests(0)
    config, passes = EngineConfig(max_sequences=4, routing_replay=True), count_tokens_read(model)
    plain = generate(BuiltinEngine(model, config), requests)
    plain_passes, plain_tokens = len(passes), sum(passes)
    passes.clear()
    assert_same(generate(BuiltinEngine(model, config.model_copy(update={"lookup_tokens": 5})), requests), plain)
    assert len(passes) < 0.9 * plain_passes and sum(passes) > plain_tokens  # some guesses were right, and some wrong
    assert {completion.finish for completion in plain} == {Finish.STOP, Finish.LENGTH}


def test_wrong_guesses_leave_nothing_in_a_tight_cache_or_in_the_next_turn(monkeypatch):
    model, sequences = repetitive(mla_layers=(1, 2)), []
    guess_at_random(monkeypatch, sequences)
    engine = BuiltinEngine(model, EngineConfig(lookup_tokens=6, cache_gib=96_000 / 2**30, host_cache_gib=0))
    assert engine._capacity.pages < 4 * engine._capacity.rows  # so that a row is sent back to wait
    requests = [Request(key, [key % 2, *[1, 2, 3] * 6], 24, seed=key) for key in range(4)]
    for _ in range(2):
        plain = generate(BuiltinEngine(model, EngineConfig()), requests)
        sequences += [[*request.tokens, *reply.tokens] for request, reply in zip(requests, plain)]
        assert_same(replies := generate(engine, requests), plain)
        assert gap(model, list(map(as_segment, requests, replies))) < 1e-4
        requests = [replace(r, tokens=[*r.tokens, *own.tokens, 0], max_tokens=9) for r, own in zip(requests, replies)]
    assert any(reply.cached > 24 for reply in replies)


def test_guesses_end_with_the_models_context():
    model = repetitive(context_length=24)
    requests = [Request(key, [1, 2], 99, temperature=0) for key in range(4)]
    replies = generate(BuiltinEngine(model, EngineConfig(lookup_tokens=9, max_sequences=1)), requests)
    assert [len(reply.tokens) for reply in replies] == [22] * 4
