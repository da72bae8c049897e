"""Driving an engine by hand."""

from k3rl.trajectory import Segment


def generate(engine, requests):
    for request in requests:
        engine.submit(request)
    done = {}
    while engine.busy:
        done |= {completion.key: completion for completion in engine.step()}
    return [done[request.key] for request in requests]


def as_segment(request, completion):
    segment = Segment(routes=list(completion.routes))
    segment.add(request.tokens)
    segment.add_sampled(completion.tokens, completion.logprobs, completion.versions)
    return segment


def count_tokens_read(model):
    """The sizes of the forward passes of a K3 model from now on."""
    counts = []
    model.model.register_forward_pre_hook(lambda _, inputs: counts.append(len(inputs[0])))
    return counts
