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
    """The tokens of a segment that are read as one sequence. On other ranks than its owner, only images are there."""

    segment: Segment
    start: int
    end: int
    repeats: int = 1  # the segments that it stands for
    owner: int = 0  # the rank of the context team that it came from
    route_bytes: int = 0  # of each token


#: A rank with nothing to read still has to join the others' exchanges.
_FILLER = _Span(Segment([0, 0], [False, False]), 0, 1, repeats=0)


def _prompt(segment: Segment) -> tuple[int, ...]:
    """The leading tokens whose outputs are not needed."""
    return tuple(segment.tokens[: segment.loss_mask.index(True, 1) - 1])


def _steps(spans: Sequence[_Span]) -> np.ndarray:
    """[tokens, 3]: each input, the token after it, and whether that one has a loss."""
    columns = ([s.tokens[a:b], s.tokens[a + 1 : b + 1], s.loss_mask[a + 1 : b + 1]] for s, a, b, *_ in spans)
    return np.concatenate([np.empty((3, 0), int), *columns], 1).T


def _routes(spans: Sequence[_Span], width: int) -> np.ndarray:
    """The sampler's routes as bytes, [tokens, width]; -1 where it left none."""
    rows = (b"".join(s.routes[start:end]).ljust((end - start) * width, b"\xff") for s, start, end, *_ in spans)
    return np.frombuffer(b"".join(rows), np.uint8).reshape(-1, width)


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
    """One pass through the model. Ranks that divide the context make it together, and each is sent only its run."""

    def __init__(self, model: LanguageModel, spans: list[_Span]) -> None:
        self._spread, device = spread_of(model), pieces.working_device(model.head)
        team = self._spread.context
        spans, follows = _share_prompts(spans) if team.size == 1 else (spans, [])
        missing = team.size - sum(span.end - span.start for span in spans)
        spans = spans + [_FILLER._replace(owner=team.size - 1)] * missing  # so that the owners stay in order
        lengths, mine = [span.end - span.start for span in spans], [s for s in spans if s.owner == team.rank]
        bounds = cuts(sum(lengths), team.size)
        own, owner = slice(*bounds[team.rank : team.rank + 2]), np.repeat([span.owner for span in spans], lengths)
        givers, readers = owner[own], np.repeat(range(team.size), np.diff(bounds))[owner == team.rank]

        def counts(ranks: np.ndarray) -> list[int]:
            return np.bincount(ranks, minlength=team.size).tolist()

        def to_readers(rows: np.ndarray) -> Tensor:
            return team.exchange(torch.tensor(rows, device=device), counts(readers), counts(givers))

        width, steps = max(span.route_bytes for span in spans), _steps(mine)
        routes = to_readers(_routes(mine, width)).view(torch.int16).long() if width else None
        if team.size > 1:
            self._layout: Packed = Divided(lengths, device, team, routes)
        elif follows:
            self._layout = SharedPrompts(lengths, device, follows, routes)
        else:
            self._layout = Packed(lengths, device, routes=routes)
        self._layout.images = [image for span in spans for image in span.segment.images]

        self._inputs, targets, wanted = to_readers(steps).T.contiguous()
        rows = wanted.nonzero()[:, 0]
        self._send, self._receive = counts(givers[rows.cpu().numpy()]), counts(readers[steps[:, 2] > 0])
        self._rows = rows if len(rows) else rows.new_zeros(1)  # the head needs a row
        self._targets = targets[self._rows].clamp(min=0)
        #: [tokens]: the number of segments that each token of this rank's stands for.
        self.repeats = torch.tensor(np.repeat([span.repeats for span in spans], lengths)[own], device=device)

    def logprobs(self, temperature: float) -> Tensor:
        """[this rank's loss tokens], segment after segment."""
        read = self._spread.scorer(self._inputs, self._layout, self._rows, self._targets, temperature)
        return self._spread.context.exchange(read[: sum(self._send)], self._send, self._receive)


def _runs(spans: list[_Span], limit: int, sharing: bool) -> Iterator[list[_Span]]:
    """Runs of about `limit` tokens, counting a repeated prompt once.

    A longer segment goes alone, unless its prompt is that long: then `limit` tokens may follow the prompt.
    """
    first, tokens, seen = 0, 0, set[tuple[int, ...]]()
    for index, span in enumerate(spans):
        prompt = _prompt(span.segment) if sharing else ()
        shared = len(prompt) if prompt in seen else 0
        cost = span.end + 1 - shared
        if tokens and tokens + cost > limit + (shared if shared >= limit else 0):
            yield spans[first:index]
            first, tokens, seen, cost = index, 0, set(), span.end + 1
        tokens += cost
        seen.add(prompt)
    if spans:
        yield spans[first:]


def micro_batches(model: LanguageModel, segments: Sequence[Segment], limit: int) -> Iterator[MicroBatch]:
    """Passes of about `limit` tokens a rank. Every segment needs a loss token, and none may come first."""
    team = spread_of(model).context
    own = [_Span(s, 0, len(s.tokens) - 1, 1, team.rank, len(s.routes[0]) if s.routes else 0) for s in segments]
    outlines, unread = team.gather([s._replace(segment=Segment(images=s.segment.images)) for s in own]), iter(own)
    spans = [next(unread) if span.owner == team.rank else span for span in outlines]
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
