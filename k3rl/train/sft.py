"""Supervised fine-tuning: cross-entropy on the assistant's tokens."""

import random
from collections.abc import Iterator, Sequence
from itertools import count

from pydantic import Field

from k3rl.model.base import LanguageModel
from k3rl.seeds import derive
from k3rl.team import SOLO, Team
from k3rl.train.trainer import Metrics, Trainer, TrainerConfig
from k3rl.trajectory import Segment


class SftConfig(TrainerConfig):
    steps: int = Field(default=100, ge=0)
    batch_tokens: int = Field(default=2048, ge=1)


def _batches(data: Sequence[Segment], tokens: int, seed: int) -> Iterator[list[Segment]]:
    """Batches of at least `tokens` tokens, from epoch after shuffled epoch."""
    batch, size = [], 0
    for epoch in count():
        for segment in random.Random(derive(seed, epoch)).sample(data, len(data)):
            batch.append(segment)
            size += len(segment.tokens)
            if size >= tokens:
                yield batch
                batch, size = [], 0


def _balanced_share(batch: list[Segment], team: Team) -> list[Segment]:
    shares: list[list[Segment]] = [[] for _ in range(team.size)]
    for segment in sorted(batch, key=lambda s: -len(s.tokens)):
        min(shares, key=lambda share: sum(len(s.tokens) for s in share)).append(segment)
    return shares[team.rank]


def train_sft(
    model: LanguageModel, data: Sequence[Segment], config: SftConfig, seed: int, team: Team = SOLO
) -> Iterator[Metrics]:
    """Train in place, yielding after each step."""
    if not data:
        raise ValueError("SFT needs at least one segment")
    trainer = Trainer(model, config, config.steps, team)
    for step, batch in zip(range(config.steps), _batches(data, config.batch_tokens, seed)):
        loss_tokens = sum(segment.loss_tokens for segment in batch)
        _, metrics = trainer.update(step, _balanced_share(batch, team), lambda logprobs, _: -logprobs, loss_tokens)
        yield {"step": step + 1} | metrics | {"tokens": sum(len(segment.tokens) for segment in batch)}
