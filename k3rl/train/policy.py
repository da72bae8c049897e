"""The one loop of RL and distillation. They differ only in how tokens get their advantage."""

import time
from collections.abc import Callable, Iterator
from statistics import fmean

import torch
from pydantic import Field
from torch import Tensor

from k3rl.model.base import LanguageModel
from k3rl.rollout import Ending, Episode, Runner
from k3rl.team import SOLO, Team
from k3rl.train import scoring
from k3rl.train.objective import ObjectiveConfig, policy_objective
from k3rl.train.trainer import Metrics, Trainer, TrainerConfig
from k3rl.trajectory import Segment

Group = list[Episode]  # attempts at one task
#: From a step's number and finished groups to each segment's per-token advantages, and metrics to average.
Advantages = Callable[[int, list[Group]], tuple[list[Tensor], Metrics]]


class PolicyConfig(TrainerConfig):
    steps: int = Field(default=20, ge=0)
    problems: int = Field(default=4, ge=1)  # in each step
    samples: int = Field(default=8, ge=1)  # of each problem
    temperature: float = Field(default=1.0, gt=0)
    objective: ObjectiveConfig = ObjectiveConfig()
    skip_zero_advantage: bool = True


def sampled_segments(groups: list[Group]) -> list[Segment]:
    return [s for group in groups for episode in group for s in episode.trajectory.segments if s.logprobs]


def train_policy(
    model: LanguageModel,
    runner: Runner,
    problems: Callable[[int], list[Group]],
    advantages: Advantages,
    config: PolicyConfig,
    team: Team = SOLO,
    verify: bool = True,
) -> Iterator[Metrics]:
    """Train in place, yielding after each step. `problems(step)` gives the whole team's unplayed groups."""
    trainer = Trainer(model, config, config.steps, team)
    for step in range(config.steps):
        started = time.perf_counter()
        groups = list(team.share(problems(step)))
        episodes = [episode for group in groups for episode in group]
        runner.run(episodes, config.temperature, verify)
        played = time.perf_counter()

        per_token, judged = advantages(step, groups) if groups else ([], {})
        updated = _update(trainer, step, sampled_segments(groups), per_token, config)
        runner.engine.weights_changed(step + 1)

        outcomes = team.gather([_outcome(episode, verify) | judged for episode in episodes])
        yield (
            {name: fmean(outcome[name] for outcome in outcomes) for name in outcomes[0]}
            | updated
            | {
                "episodes": len(outcomes),
                "rollout_seconds": played - started,
                "update_seconds": time.perf_counter() - played,
            }
        )


def _outcome(episode: Episode, verified: bool) -> Metrics:
    return ({"success": episode.success} if verified else {}) | {
        "mean_tokens": episode.trajectory.generated_tokens,
        "truncated": episode.ending is Ending.TRUNCATED,
        "malformed": episode.ending is Ending.MALFORMED,
        "sandbox_retries": episode.retries,
    }


def _update(
    trainer: Trainer, step: int, segments: list[Segment], advantages: list[Tensor], config: PolicyConfig
) -> Metrics:
    team, device = trainer.team, trainer.model.device
    # A fresh sample with no advantage has no gradient. It is left out of the work, but not out of the mean.
    useful = [n for n, tokens in enumerate(advantages) if tokens.any() or not config.skip_zero_advantage]
    tokens, any_useful = map(sum, zip(*team.gather([(sum(s.loss_tokens for s in segments), len(useful))])))
    chosen = [segments[n] for n in useful] if any_useful else segments[: config.samples]
    sampler = torch.tensor([logprob for segment in chosen for logprob in segment.logprobs])
    if any_useful:
        gains = torch.cat([torch.empty(0), *(advantages[n] for n in useful)])

        def loss(logprobs: Tensor, at: slice) -> Tensor:
            return -policy_objective(logprobs, sampler[at].to(device), gains[at].to(device), config.objective)

        current, metrics = trainer.update(step, chosen, loss, tokens, config.temperature)
    else:  # Muon would scale pure rounding noise up to a full step
        scores = scoring.score(trainer.model, chosen, config.temperature, config.micro_batch_tokens)
        current, metrics = torch.cat([torch.empty(0), *scores]), {}
    gap = torch.cat(team.gather([(current - sampler).abs()]))
    if len(gap):
        metrics |= {"logprob_gap_mean": gap.mean().item(), "logprob_gap_max": gap.max().item()}
    return metrics | {"updated": float(any_useful > 0)}
