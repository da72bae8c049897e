"""The log-probabilities of segments' loss tokens: packed, with each shared prompt computed once."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from k3rl.model.base import LanguageModel
from k3rl.model.layout import Memory, Packed
from k3rl.trajectory import Segment

#: A second forward pass pays only if it spares this share of the tokens.
_WORTH_SHARING = 0.15


def _prompt(segment: Segment) -> tuple[int, ...]:
    """The leading tokens whose outputs are not needed."""
    return tuple(segment.tokens[: segment.loss_mask.index(True, 1) - 1])


def _routes(spans: Sequence[tuple[Segment, int, int]], device: torch.device) -> Tensor | None:
    """The sampler's routes for each segment's tokens from a start to an end; -1 where it left none."""
    if not (width := max((len(segment.routes[0]) for segment, _, _ in spans if segment.routes), default=0)):
        return None
    rows = b"".join(b"".join(s.routes[start:end]).ljust((end - start) * width, b"\xff") for s, start, end in spans)
    return torch.tensor(np.frombuffer(rows, np.int16).reshape(-1, width // 2), dtype=torch.long, device=device)


def _shared_prompts(model: LanguageModel, segments: Sequence[Segment]) -> list[Memory]:
    prompts = [_prompt(segment) for segment in segments]
    shared = {prompt: count for prompt, count in Counter(prompts).items() if prompt and count > 1}
    spared = sum(len(prompt) * (count - 1) for prompt, count in shared.items())
    if spared < _WORTH_SHARING * sum(len(segment.tokens) for segment in segments):
        return [Memory()] * len(segments)
    routes = _routes([(segments[prompts.index(prompt)], 0, len(prompt)) for prompt in shared], model.device)
    layout = Packed([len(prompt) for prompt in shared], model.device, remember=True, routes=routes)
    model.features(torch.tensor([token for prompt in shared for token in prompt], device=model.device), layout)
    memories = dict(zip(shared, layout.memories))
    return [memories.get(prompt, Memory()) for prompt in prompts]


def logprobs(model: LanguageModel, segments: Sequence[Segment], temperature: float = 1.0) -> Tensor:
    """[loss tokens], segment after segment. Every segment needs a loss token, and none may come first."""
    past = _shared_prompts(model, segments)
    inputs, targets, wanted = [], [], []
    for segment, memory in zip(segments, past):
        inputs += segment.tokens[memory.length : -1]
        targets += segment.tokens[memory.length + 1 :]
        wanted += segment.loss_mask[memory.length + 1 :]
    lengths = [len(segment.tokens) - 1 - memory.length for segment, memory in zip(segments, past)]
    routes = _routes([(s, memory.length, len(s.tokens) - 1) for s, memory in zip(segments, past)], model.device)
    layout = Packed(lengths, model.device, past, routes=routes)
    features = model.features(torch.tensor(inputs, device=model.device), layout)
    rows = torch.tensor(wanted, device=model.device).nonzero()[:, 0]
    chosen = torch.tensor(targets, device=model.device)[rows]
    return model.logprobs(features.index_select(0, rows), chosen, temperature)


def micro_batches(segments: Sequence[Segment], limit: int) -> Iterator[slice]:
    """Runs of about `limit` tokens, counting a repeated prompt once. A longer segment goes alone."""
    first, tokens, seen = 0, 0, set[tuple[int, ...]]()
    for index, segment in enumerate(segments):
        prompt = _prompt(segment)
        cost = len(segment.tokens) - (len(prompt) if prompt in seen else 0)
        if tokens and tokens + cost > limit:
            yield slice(first, index)
            first, tokens, seen, cost = index, 0, set(), len(segment.tokens)
        tokens += cost
        seen.add(prompt)
    if segments:
        yield slice(first, len(segments))


@torch.no_grad()
def score(model: LanguageModel, segments: Sequence[Segment], temperature: float, limit: int) -> list[Tensor]:
    """Each segment's log-probabilities on the CPU, without gradients, `limit` tokens at a time."""
    scores: list[Tensor] = []
    for part in micro_batches(segments, limit):
        scores += logprobs(model, segments[part], temperature).cpu().split([s.loss_tokens for s in segments[part]])
    return scores
