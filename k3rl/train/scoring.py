"""The log-probabilities of segments' loss tokens: packed, with each shared prompt computed once.

On a parallel model these are collectives. Each rank gives its own segments, if any, and gets their values in order.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from k3rl.model import pieces
from k3rl.model.base import LanguageModel
from k3rl.model.layout import Packed
from k3rl.parallel.context import Divided, cuts
from k3rl.parallel.spread import spread_of
from k3rl.train.sharing import SharedPrompts
from k3rl.trajectory import Segment

#: Sharing prompts pays only if it spares this share of the tokens.
_WORTH_SHARING = 0.15


class _Span(NamedTuple):
    """The tokens of a segment that are read as one sequence."""

    segment: Segment
    start: int
    end: int
    repeats: int = 1  # the segments that it stands for
    owner: int = 0  # the rank of the context team that it came from


#: A rank with nothing to read still has to join the others' exchanges.
_FILLER = _Span(Segment([0, 0], [False, False]), 0, 1, repeats=0)


def _prompt(segment: Segment) -> tuple[int, ...]:
    """The leading tokens whose outputs are not needed."""
    return tuple(segment.tokens[: segment.loss_mask.index(True, 1) - 1])


def _routes(spans: Sequence[_Span], own: slice, device: torch.device) -> Tensor | None:
    """The sampler's routes for this rank's tokens; -1 where it left none."""
    if not (width := max((len(span.segment.routes[0]) for span in spans if span.segment.routes), default=0)):
        return None
    rows = b"".join(b"".join(s.routes[start:end]).ljust((end - start) * width, b"\xff") for s, start, end, *_ in spans)
    return torch.tensor(np.frombuffer(rows, np.int16).reshape(-1, width // 2)[own], dtype=torch.long, device=device)


def _share_prompts(spans: list[_Span]) -> tuple[list[_Span], list[int | None]]:
    """The shared prompts and then the rest of each span, with the prompt that each rest follows."""
    prompts = [_prompt(span.segment) for span in spans]
    shared = {prompt: count for prompt, count in Counter(prompts).items() if prompt and count > 1}
    spared = sum(len(prompt) * (count - 1) for prompt, count in shared.items())
    if not shared or spared < _WORTH_SHARING * sum(span.end for span in spans):
        return spans, []
    heads = [spans[prompts.index(prompt)]._replace(end=len(prompt), repeats=n) for prompt, n in shared.items()]
    rest = [span._replace(start=len(prompt) * (prompt in shared)) for span, prompt in zip(spans, prompts)]
    index = {prompt: n for n, prompt in enumerate(shared)}
    return heads + rest, [index.get(prompt) for prompt in prompts]


class MicroBatch:
    """One pass through the model. Ranks that divide the context all hold the same spans, and read a run each."""

    def __init__(self, model: LanguageModel, spans: list[_Span]) -> None:
        self._spread, device = spread_of(model), pieces.working_device(model.head)
        team = self._spread.context
        spans, follows = _share_prompts(spans) if team.size == 1 else (spans, [])
        spans = spans + [_FILLER] * (team.size - sum(span.end - span.start for span in spans))
        lengths = [span.end - span.start for span in spans]
        bounds = cuts(sum(lengths), team.size)
        own = slice(*bounds[team.rank : team.rank + 2])
        routes = _routes(spans, own, device)
        if team.size > 1:
            self._layout: Packed = Divided(lengths, device, team, routes)
        elif follows:
            self._layout = SharedPrompts(lengths, device, follows, routes)
        else:
            self._layout = Packed(lengths, device, routes=routes)
        self._layout.images = [image for span in spans for image in span.segment.images]

        inputs = np.concatenate([s.tokens[start:end] for s, start, end, *_ in spans])
        targets = np.concatenate([s.tokens[start + 1 : end + 1] for s, start, end, *_ in spans])
        wanted = np.concatenate([s.loss_mask[start + 1 : end + 1] for s, start, end, *_ in spans]).astype(bool)
        owner = np.repeat([span.owner for span in spans], lengths)[wanted]
        reader = np.repeat(range(team.size), np.diff(bounds))[wanted]
        self._send = np.bincount(owner[reader == team.rank], minlength=team.size).tolist()
        self._receive = np.bincount(reader[owner == team.rank], minlength=team.size).tolist()
        rows = wanted[own].nonzero()[0] if wanted[own].any() else np.zeros(1, int)  # the head needs a row
        repeats = np.repeat([span.repeats for span in spans], lengths)
        #: `repeats` [tokens]: the number of segments that each token of this rank's stands for.
        self._inputs, self._rows, self._targets, self.repeats = (
            torch.tensor(x, device=device) for x in (inputs[own], rows, targets[own][rows].clip(0), repeats[own])
        )

    def logprobs(self, temperature: float) -> Tensor:
        """[this rank's loss tokens], segment after segment."""
        read = self._spread.scorer(self._inputs, self._layout, self._rows, self._targets, temperature)
        return self._spread.context.exchange(read[: sum(self._send)], self._send, self._receive)


def _runs(spans: list[_Span], limit: int, sharing: bool) -> Iterator[list[_Span]]:
    """Runs of about `limit` tokens, counting a repeated prompt once. A longer segment goes alone."""
    first, tokens, seen = 0, 0, set[tuple[int, ...]]()
    for index, (segment, *_) in enumerate(spans):
        prompt = _prompt(segment) if sharing else ()
        cost = len(segment.tokens) - (len(prompt) if prompt in seen else 0)
        if tokens and tokens + cost > limit:
            yield spans[first:index]
            first, tokens, seen, cost = index, 0, set(), len(segment.tokens)
        tokens += cost
        seen.add(prompt)
    if spans:
        yield spans[first:]


def micro_batches(model: LanguageModel, segments: Sequence[Segment], limit: int) -> Iterator[MicroBatch]:
    """Passes of about `limit` tokens a rank. Every segment needs a loss token, and none may come first."""
    team = spread_of(model).context
    spans = team.gather([_Span(segment, 0, len(segment.tokens) - 1, owner=team.rank) for segment in segments])
    runs = list(_runs(spans, limit * team.size, sharing=team.size == 1))
    passes = max(pieces.holders(model.head).gather([len(runs)]))
    return (MicroBatch(model, run) for run in runs + [[]] * (passes - len(runs)))


def logprobs(model: LanguageModel, segments: Sequence[Segment], temperature: float, limit: int) -> Tensor:
    """[loss tokens] on the CPU, segment after segment."""
    parts = [batch.logprobs(temperature).cpu() for batch in micro_batches(model, segments, limit)]
    return torch.cat([torch.empty(0, device="cpu"), *parts])


@torch.no_grad()
def score(model: LanguageModel, segments: Sequence[Segment], temperature: float, limit: int) -> list[Tensor]:
    """Each segment's log-probabilities, without gradients."""
    return list(logprobs(model, segments, temperature, limit).split([segment.loss_tokens for segment in segments]))
