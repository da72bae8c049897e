"""Driving an engine by hand."""

import random
from pathlib import Path

import pytest
import torch

from k3rl.engine import EngineConfig
from k3rl.engine.lookup import Lookup
from k3rl.model.draft_store import save_draft
from k3rl.model.k3.draft import Draft
from k3rl.train import scoring
from k3rl.types import Segment


def vllm_python():
    if not (python := Path(__file__).parents[1] / ".venv-vllm/bin/python").exists():
        pytest.skip("scripts/setup-vllm has not been run")
    return str(python)


def with_draft(model, folder, **settings):
    """An engine's settings, with an untrained draft in which every tap counts."""
    save_draft(Draft.new(model, None, 0).randomize(1), model, folder / "draft")
    return EngineConfig(draft_path=folder / "draft", **settings)


def guess_at_random(monkeypatch, sequences):
    """Make lookups guess how one of the token `sequences` goes on, for a while, and then go astray."""
    rng = random.Random(0)

    def guess(self, tokens, most, stop_tokens):
        right = next((own[len(tokens) :] for own in sequences if own[: len(tokens)] == tokens), [])
        guesses = [*right[: rng.randint(0, 4)], *rng.choices(tokens, k=rng.randint(0, 2))]
        return [token for token in guesses if token not in stop_tokens][:most]

    monkeypatch.setattr(Lookup, "guess", guess)


def finish(engine):
    done = []
    while engine.busy:
        done += engine.step()
    return done


def generate(engine, requests):
    for request in requests:
        engine.submit(request)
    done = {completion.key: completion for completion in finish(engine)}
    return [done[request.key] for request in requests]


def as_segment(request, completion):
    segment = Segment(routes=list(completion.routes))
    segment.add(request.tokens, images=request.images)
    segment.add_sampled(completion.tokens, completion.logprobs, completion.versions)
    return segment


def gap(model, segments, temperature=1.0):
    """The largest difference between the sampler's log-probabilities and the trainer's."""
    sampled = torch.tensor([logprob for segment in segments for logprob in segment.logprobs])
    return (torch.cat(scoring.score(model, segments, temperature, 2048)) - sampled).abs().max().item()


def count_tokens_read(model):
    """The sizes of the forward passes of a K3 model from now on."""
    counts = []
    model.model.register_forward_pre_hook(lambda _, inputs: counts.append(len(inputs[0])))
    return counts
