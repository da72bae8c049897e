"""Log-probabilities under several adapters of one base in shared batches, as distillation's teachers need."""

from collections.abc import Sequence

import torch
from torch import Tensor

from k3rl.model.adapters import Adapters
from k3rl.model.base import LanguageModel
from k3rl.model.layout import Packed
from k3rl.trajectory import Segment, in_batches


@torch.no_grad()
def score_with_adapters(
    model: LanguageModel, names: Sequence[str], segments: Sequence[Segment], temperature: float, limit: int
) -> list[Tensor]:
    """Each segment's log-probabilities on the CPU, under the adapter at its place in `names`.

    A batch has about `limit` tokens. The model chooses its own experts, whatever routes the segments have.
    """
    adapters = Adapters(model)
    for name, _ in zip(names, segments, strict=True):
        adapters.check(name)
    scores: list[Tensor] = []
    for batch in in_batches(segments, limit):
        own = segments[batch]
        steps = [step for s in own for step in zip(s.tokens, s.tokens[1:], s.loss_mask[1:])]
        inputs, targets, wanted = torch.tensor(steps, device=model.device).unbind(1)
        lengths, rows = [len(segment.tokens) - 1 for segment in own], wanted.nonzero()[:, 0]
        layout = Packed(lengths, model.device)
        layout.images = [image for segment in own for image in segment.images]
        with adapters.mixed(names[batch], lengths):
            features = model.features(inputs, layout)
        scores += model.logprobs(features[rows], targets[rows], temperature).cpu().split([s.loss_tokens for s in own])
    return scores
