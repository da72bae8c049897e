"""Driving an engine, and checking it against the trainer."""

from pathlib import Path

import pytest
import torch

from k3rl.train import scoring
from k3rl.trajectory import Segment


def vllm_python():
    if not (python := Path(__file__).parents[1] / ".venv-vllm/bin/python").exists():
        pytest.skip("scripts/setup-vllm has not been run")
    return str(python)


def finish(engine):
    done = []
    while engine.busy:
        done += engine.step()
    return sorted(done, key=lambda completion: completion.key)


def generate(engine, requests):
    for request in requests:
        engine.submit(request)
    return finish(engine)


def segments_of(requests, completions):
    segments = [Segment() for _ in requests]
    for segment, request, completion in zip(segments, requests, completions, strict=True):
        segment.add(request.tokens)
        segment.add_sampled(completion.tokens, completion.logprobs, completion.versions)
    return segments


def gap(model, segments, temperature=1.0):
    """The largest difference between the sampler's log-probabilities and the trainer's."""
    sampled = torch.tensor([logprob for segment in segments for logprob in segment.logprobs])
    return (torch.cat(scoring.score(model, segments, temperature, 2048)) - sampled).abs().max().item()
