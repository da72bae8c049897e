"""Multi-teacher on-policy distillation: the student samples, and the matching expert grades each token."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import cycle, islice

import torch
from pydantic import Field
from torch import Tensor

from k3rl.chat import EFFORTS
from k3rl.model.base import LanguageModel
from k3rl.rollout import Episode, Group, Runner
from k3rl.seeds import derive
from k3rl.team import SOLO, Team
from k3rl.train import scoring
from k3rl.train.checkpoint import Checkpoints
from k3rl.train.policy import PolicyConfig, sampled_segments, train_policy
from k3rl.train.trainer import Metrics
from k3rl_teachers.pool import TeacherPool


class DistillConfig(PolicyConfig):
    problems: int = Field(default=36, ge=1)
    samples: int = Field(default=1, ge=1)
    reward_clip: float = Field(default=10.0, gt=0)  # R_max


def distillation_reward(teacher: Tensor, student: Tensor, limit: float) -> Tensor:
    """clip(stop_gradient[log p_teacher - log p_student], -R_max, R_max): each token's advantage as it stands."""
    return (teacher - student).detach().clamp(-limit, limit)


def plan_problems(runner: Runner, config: DistillConfig, seed: int) -> list[Episode]:
    """All steps' prompts, visiting the teachers in turn so that each step hears them about equally."""
    cells = [(domain, effort) for domain in runner.environments for effort in EFFORTS]
    order = list(islice(cycle(cells), config.steps * config.problems))
    tasks = {
        domain: iter(environment.training_tasks(sum(d == domain for d, _ in order), derive("distill", seed, domain)))
        for domain, environment in runner.environments.items()
    }
    return [Episode(domain, next(tasks[domain]), effort) for domain, effort in order]


def train_student(
    model: LanguageModel,
    runner: Runner,
    teachers: TeacherPool,
    config: DistillConfig,
    seed: int,
    team: Team = SOLO,
    checkpoints: Checkpoints | None = None,
) -> Iterator[Metrics]:
    planned = plan_problems(runner, config, seed)

    def problem(n: int) -> Group:
        p = planned[n]
        return [
            Episode(p.domain, p.task, p.effort, derive("distill", seed, n, k), derive(seed, n))
            for k in range(config.samples)
        ]

    def advantages(step: int, groups: list[Group]) -> tuple[list[Tensor], Metrics]:
        by_teacher = defaultdict(list)
        for group in groups:
            by_teacher[f"{group[0].domain}/{group[0].effort}"].append(group)
        # The reward is about the student as it is now, which is the sampler only for this step's tokens.
        older = [segment for segment in sampled_segments(groups) if segment.versions[0] < step]
        rescored = scoring.score(model, older, config.temperature, config.micro_batch_tokens)
        students, rewards = dict(zip(map(id, older), rescored)), {}
        for name, own in by_teacher.items():
            segments = sampled_segments(own)
            scores = teachers.score(name, segments, config.temperature, config.micro_batch_tokens)
            for segment, score in zip(segments, scores):
                student = students.get(id(segment), torch.tensor(segment.logprobs))
                rewards[id(segment)] = distillation_reward(score, student, config.reward_clip)
        per_token = [rewards[id(segment)] for segment in sampled_segments(groups)]
        return per_token, {"reverse_kl": -torch.cat(per_token).mean().item() if per_token else 0.0}

    # The verifier has no say in distillation, so it is not run.
    return train_policy(model, runner, problem, advantages, config, team, verify=False, checkpoints=checkpoints)
