"""Multi-teacher on-policy distillation (MOPD): the student samples, and the matching expert rewards each token."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from k3rl.algorithms.advantages import group_advantages
from k3rl.algorithms.algorithm import Algorithm, sampled_segments
from k3rl.chat import Effort
from k3rl.env import Environment
from k3rl.interleaving import interleave
from k3rl.model.base import LanguageModel
from k3rl.rollout import Episode, Group, Runner
from k3rl.rollout.ranking import Ranker
from k3rl.seeds import derive
from k3rl.train import scoring
from k3rl.train.loop import PolicyConfig
from k3rl.types import Metrics, Sample, Segment
from k3rl_teachers.draws import Draws
from k3rl_teachers.pool import Teachers


class DistillConfig(PolicyConfig):
    problems: int = Field(default=36, ge=1)
    """Problems in flight: the prompts of a step."""
    samples: int = Field(default=1, ge=1)
    """Episodes of each problem."""
    reward_clip: float = Field(default=10.0, gt=0)
    """The bound on a token's reward."""
    teachers: dict[str, str] = Field(default_factory=dict)
    """Your own models or adapters, by DOMAIN or DOMAIN/EFFORT. Such a domain gets no RL."""
    mix: dict[str, Annotated[float, Field(gt=0, allow_inf_nan=False)]] = Field(default_factory=dict)
    """How often a DOMAIN or DOMAIN/EFFORT is drawn, against 1 for those that are not named."""
    start: Literal["sft", "experts"] = "sft"
    """The student starts as the SFT model, or as that plus the sum of the domains' RL adapters."""
    reward_weight: float = Field(default=0, ge=0)
    """Add this much of RL's group-relative advantage to each token's reward. It needs `samples` of 2 or more."""

    @model_validator(mode="after")
    def _has_groups_for_a_reward(self) -> Self:
        if self.reward_weight and self.samples < 2:
            raise ValueError("has a reward_weight, which compares attempts at one problem. Set samples to 2 or more")
        if self.objective.scale == "std" and not self.reward_weight:
            raise ValueError("takes each token's reward as it stands, so objective.scale applies only to RL's reward")
        return self

    @property
    def taught_domains(self) -> set[str]:
        """Those that have a teacher of the user's."""
        return {key.partition("/")[0] for key in self.teachers}

    def teacher_of(self, domain: str, effort: Effort) -> str | None:
        return self.teachers.get(f"{domain}/{effort}") or self.teachers.get(domain)

    def shares(self, cells: Sequence[tuple[str, Effort]]) -> dict[tuple[str, Effort], float]:
        """The part of all problems that each of `cells` gets."""
        weights = {
            (domain, effort): self.mix.get(f"{domain}/{effort}") or self.mix.get(domain, 1.0)
            for domain, effort in cells
        }
        total = sum(weights.values())
        return {cell: weight / total for cell, weight in weights.items()}


def distillation_reward(teacher: Tensor, student: Tensor, limit: float) -> Tensor:
    """clip(stop_gradient[log p_teacher - log p_student], -R_max, R_max): each token's advantage as it stands."""
    return (teacher - student).detach().clamp(-limit, limit)


def problems(
    environments: Mapping[str, Environment], shares: Mapping[tuple[str, Effort], float], seed: int
) -> Iterator[Episode]:
    """Prompts without end. Each step has about its share of each domain and effort."""
    streams = {name: env.training_stream(derive("distill", seed, name)) for name, env in environments.items()}
    by_cell = {(domain, effort): streams[domain] for domain, effort in shares}  # a domain's efforts share its stream
    for (domain, effort), task in interleave(by_cell, shares):
        yield Episode(domain, task, effort)


class Mopd(Algorithm):
    """`cells` are the domains and efforts that have a teacher."""

    def __init__(
        self,
        student: LanguageModel,
        teachers: Teachers,
        runner: Runner,
        cells: Sequence[tuple[str, Effort]],
        config: DistillConfig,
        seed: int,
    ) -> None:
        self._student, self._teachers, self._cells = student, teachers, cells
        self._config, self._seed = config, seed
        self._problems = Draws(problems(runner.environments, config.shares(cells), seed))
        self._ranker = Ranker(runner.environments, seconds=runner.config.reward_seconds)
        self.needs_rewards = config.reward_weight > 0

    def group(self, number: int) -> Group:
        problem, group_seed = self._problems[number], derive(self._seed, number)
        return [
            Episode(problem.domain, problem.task, problem.effort, derive("distill", self._seed, number, k), group_seed)
            for k in range(self._config.samples)
        ]

    async def rank(self, groups: list[Group]) -> None:
        if self.needs_rewards:
            await self._ranker.rank(groups)

    def assign(self, step: int, groups: list[Group]) -> tuple[list[Sample], Metrics]:
        places = list(sampled_segments(groups))
        segments = [segment for _, _, segment in places]
        cells = [f"{groups[group][0].domain}/{groups[group][0].effort}" for group, _, _ in places]
        student = self._student_logprobs(step, segments)
        teacher = self._teacher_logprobs(cells, segments)
        advantages = [distillation_reward(*pair, self._config.reward_clip) for pair in zip(teacher, student)]
        metrics = {"reverse_kl": -torch.cat(advantages).mean().item() if advantages else 0.0}
        if self.needs_rewards and groups:
            scale = self._config.objective.variant.scale
            relative = [group_advantages([episode.reward for episode in group], scale) for group in groups]
            advantages = [
                own + self._config.reward_weight * relative[group][episode]
                for own, (group, episode, _) in zip(advantages, places)
            ]
            episodes = [episode for group in groups for episode in group]
            for episode in episodes:
                episode.trained_reward = episode.reward
            metrics["reward"] = fmean(episode.reward for episode in episodes)
        samples = [Sample(segment, own, group, episode) for own, (group, episode, segment) in zip(advantages, places)]
        return samples, metrics

    def _student_logprobs(self, step: int, segments: list[Segment]) -> list[Tensor]:
        """Under the present weights, which are the sampler's only for the tokens of this step."""
        older = [segment for segment in segments if segment.versions[0] < step]
        rescored = iter(scoring.score(self._student, older, self._config.temperature, self._config.micro_batch_tokens))
        return [next(rescored) if own.versions[0] < step else torch.tensor(own.logprobs) for own in segments]

    def _teacher_logprobs(self, cells: list[str], segments: list[Segment]) -> list[Tensor]:
        """Scoring may be a collective, so every rank names every teacher, even with no segments for it."""
        work: dict[str, list[Segment]] = {f"{domain}/{effort}": [] for domain, effort in self._cells}
        for cell, segment in zip(cells, segments):
            work[cell].append(segment)
        scores = self._teachers.score(work, self._config.temperature, self._config.micro_batch_tokens)
        unread = {cell: iter(own) for cell, own in scores.items()}
        return [next(unread[cell]) for cell in cells]
