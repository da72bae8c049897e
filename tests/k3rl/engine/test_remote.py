"""Servers and their pool, within one process and on the built-in engine."""

import copy
import threading
from collections import Counter
from dataclasses import replace

import pytest
import safetensors.torch
import torch

from generating import as_segment, finish, gap, generate
from k3rl import InputError
from k3rl.chat import Conversation, Message
from k3rl.engine import BuiltinEngine, EngineConfig, Finish, Request
from k3rl.engine.remote import weights
from k3rl.engine.remote.backend import Spec
from k3rl.engine.remote.pool import EnginePool, local_engine, preference
from k3rl.engine.remote.server import EngineServer
from k3rl.errors import Outage
from k3rl.model import lora
from k3rl.team import SOLO, Team
from pictured import SEEING
from support import SMALL_VISION, noise, small_model

CONFIG = EngineConfig(separate=True, replicas=3, cache_gib=0.01, routing_replay=True)
REQUESTS = [Request(n, range(n, n + 9), 5, seed=n) for n in range(9)]
ENDLESS = Request(100, range(9), 3000)


def nudge(model):
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight.add_(0.05 * torch.randn_like(weight))


def tokens(completions):
    return [completion.tokens for completion in completions]


@pytest.fixture
def opened():
    pools = []

    def open_pool(model, config=CONFIG):
        pools.append(local_engine(model, config, 4000))
        return pools[-1]

    yield open_pool
    for pool in pools:
        pool.close()


@pytest.fixture
def submitted(monkeypatch):
    """Each request that reached a server, with that server."""
    log, submit = [], EngineServer.submit

    def record(server, client, requests, released):
        submit(server, client, requests, released)
        log.extend((request.key, server) for request in requests)

    monkeypatch.setattr(EngineServer, "submit", record)
    return log


def test_keys_spread_evenly_and_a_new_engine_takes_keys_only_for_itself():
    orders = [preference(key, 4) for key in range(2000)]
    assert min(Counter(tuple(order[:2]) for order in orders).values()) > 120  # of 12 pairs, at 167 each
    assert all([n for n in preference(key, 5) if n != 4] == order for key, order in enumerate(orders))


@pytest.mark.parametrize("kind", ["full", "qat", "lora"])
def test_a_copy_samples_what_the_trainers_model_would_after_each_update(kind, opened, monkeypatch):
    monkeypatch.setattr(weights, "BUCKET_BYTES", 8000)
    (model := small_model()).set_qat(kind == "qat")
    if kind == "lora":
        lora.add_adapter(model, 4, 8, seed=0)
    pool, before = opened(model, CONFIG.model_copy(update={"separate": False, "replicas": 1})), None
    for version in range(3):
        ours, own = generate(pool, REQUESTS), generate(BuiltinEngine(model, CONFIG), REQUESTS)
        assert tokens(ours) == tokens(own) != before and [c.routes for c in ours] == [c.routes for c in own]
        assert {v for completion in ours for v in completion.versions} == {version}
        pool.sleep()
        nudge(model)
        pool.weights_changed(version + 1)
        before = tokens(ours)


def test_buckets_are_bounded_hold_packed_experts_and_leave_with_their_version(monkeypatch):
    monkeypatch.setattr(weights, "BUCKET_BYTES", 9000)
    (model := small_model()).set_qat(True)
    publisher = weights.Publisher(shelf := {}, SOLO, merge_adapter=False)
    publisher.publish(model, 0)
    publisher.keep_only(publisher.publish(model, 1))
    buckets = list(map(safetensors.torch.load, shelf.values()))
    assert all(sum(x.nbytes for x in bucket.values()) <= 9000 for bucket in buckets)
    assert [name for bucket in buckets for name in bucket if ".experts." in name and name.endswith(".weight")] == []
    assert sorted(name for bucket in buckets for name in bucket) == sorted(dict(model.stored_tensors()))


def test_an_adapter_can_travel_merged_and_without_the_routed_experts():
    lora.add_adapter(model := small_model(), 4, 8, seed=0)
    nudge(model)
    _, change = weights.Publisher(shelf := {}, SOLO, merge_adapter=True).publish(model, 0).parcels
    lora.merge_adapter(model)
    expected = {name: x for name, x in model.stored_tensors() if ".experts." not in name}
    torch.testing.assert_close(safetensors.torch.load(shelf[change.number, 0]), expected)


def test_a_conversation_sticks_to_its_engine_and_moves_to_its_secondary_when_that_dies(opened, submitted, monkeypatch):
    pool = opened(model := small_model())
    nudge(model)
    pool.weights_changed(1)
    expected, published = generate(pool, REQUESTS), copy.deepcopy(model)
    homes = dict(submitted)
    servers = {preference((0, key), 3)[0]: server for key, server in homes.items()}
    assert len(set(servers.values())) == 3
    generate(pool, REQUESTS)
    assert dict(submitted) == homes

    nudge(model)  # the trainer is in the middle of an update
    may_start, sync = threading.Event(), EngineServer.sync
    monkeypatch.setattr(EngineServer, "sync", lambda *arguments: may_start.wait() and sync(*arguments))
    servers[0].close()
    try:
        moved = generate(pool, REQUESTS)
    finally:
        may_start.set()
    assert tokens(moved) == tokens(expected) and {v for c in moved for v in c.versions} == {1}
    assert dict(submitted) == {key: servers[next(n for n in preference((0, key), 3) if n)] for key in homes}
    while dict(submitted) != homes:
        again = generate(pool, REQUESTS)
    assert gap(published, list(map(as_segment, REQUESTS, again))) < 1e-4


def test_a_lone_engine_that_fails_while_generating_is_replaced_but_not_for_ever(opened, monkeypatch):
    pool = opened(model := small_model(), CONFIG.model_copy(update={"replicas": 1}))
    expected, step, failures = generate(BuiltinEngine(model, CONFIG), REQUESTS), BuiltinEngine.step, [0, 0, 1]

    def failing(engine):
        if failures and failures.pop(0):
            raise MemoryError("no room")
        return step(engine)

    monkeypatch.setattr(BuiltinEngine, "step", failing)
    assert tokens(generate(pool, REQUESTS)) == tokens(expected) and not failures
    failures += [1] * 99
    with pytest.raises(Outage, match=r"keeps failing.*no room"):
        generate(pool, REQUESTS)


def test_bad_input_is_reported_and_not_tried_again(opened):
    pool = opened(small_model(), EngineConfig(cache_gib=0.0002, max_sequences=2))
    with pytest.raises(InputError, match=r"engine\.cache_gib"):
        generate(pool, [Request(0, [1] * 3900, 1)])


def until_under_way(pool):
    pool.submit(ENDLESS)
    pool.submit(REQUESTS[0])
    while not pool.step():
        pass


def test_requests_go_on_through_an_update_and_each_token_has_its_true_version(opened):
    pool = opened(model := small_model(), CONFIG.model_copy(update={"replicas": 1}))
    old = copy.deepcopy(model)
    until_under_way(pool)
    pool.sleep()
    nudge(model)
    pool.weights_changed(1)
    pool.submit(REQUESTS[1])
    while not pool.step():
        pass
    (cut,) = pool.abort()
    first = cut.versions.index(1)
    assert cut.finish is Finish.ABORTED and first >= 5 and set(cut.versions[first:]) == {1}
    assert len(cut.routes) == len(ENDLESS.tokens) + len(cut.tokens) - 1
    early = replace(cut, tokens=cut.tokens[:first], logprobs=cut.logprobs[:first], routes=[])
    assert gap(old, [as_segment(ENDLESS, early)]) < 1e-4
    assert gap(model, [as_segment(ENDLESS, replace(cut, routes=[])).since(1)]) < 1e-4


def test_clients_with_the_same_keys_are_kept_apart():
    model, shelf = small_model(), {}
    server = EngineServer(spec := Spec.of(model, CONFIG, 4000, "cpu", False), shelf)
    first, second = (EnginePool(spec, [server], shelf, Team(rank)) for rank in range(2))
    first.attach(model)
    until_under_way(first)
    second.submit(request := replace(ENDLESS, max_tokens=40, seed=7))
    early = second.step()
    assert [completion.key for completion in first.abort()] == [ENDLESS.key]
    (completion,) = early + finish(second)
    assert completion.finish is Finish.LENGTH
    assert [completion.tokens] == tokens(generate(BuiltinEngine(model, CONFIG), [request]))
    first.close()


def test_images_and_the_towers_new_weights_reach_a_separate_engine(opened):
    pool, images = (
        opened(model := small_model(vocab_size=264, vision=SMALL_VISION), EngineConfig(separate=True, cache_gib=0.01)),
        map(noise, range(2)),
    )
    prompts = {image: SEEING.prompt(Conversation([Message("user", images=[image])])) for image in images}
    requests = [Request(n, tokens, 4, images=[image]) for n, (image, tokens) in enumerate(prompts.items())]
    before = [as_segment(*pair) for pair in zip(requests, generate(pool, requests))]
    assert gap(model, before) < 1e-4 and before[0].logprobs != before[1].logprobs
    nudge(model.vision_tower)
    pool.weights_changed(1)
    assert (
        gap(model, [as_segment(*pair) for pair in zip(requests, generate(pool, requests))]) < 1e-4 < gap(model, before)
    )
