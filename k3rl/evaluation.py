"""Success on held-out tasks."""

import math
from itertools import islice
from statistics import fmean
from typing import Any

from pydantic import Field

from k3rl.chat import Effort
from k3rl.env import Environment
from k3rl.errors import InputError, RunError
from k3rl.rollout import Ending, Episode, scored
from k3rl.seeds import derive
from k3rl.settings import Settings


class EvalConfig(Settings):
    tasks: int = Field(default=200, ge=1)  # in each cell, or all that there are
    temperature: float = Field(default=1.0, ge=0)


def held_out_episodes(environment: Environment, domain: str, effort: Effort, count: int, seed: int) -> list[Episode]:
    """For one seed, every model and effort gets the same tasks."""
    tasks = list(islice(environment.tasks("eval", seed), count))
    if not tasks:
        raise InputError(f"{type(environment).__name__} has no held-out tasks.")
    return [
        Episode(domain, task, effort, derive("eval", seed, effort, task.id), derive(seed, task.id)) for task in tasks
    ]


def wilson_interval(successes: int, n: int) -> tuple[float, float]:
    """The 95% interval, which unlike the normal one stays honest near 0 and 1."""
    z = 1.959964
    centre, spread = successes + z**2 / 2, z * math.sqrt(successes * (n - successes) / n + z**2 / 4)
    return max(0.0, (centre - spread) / (n + z**2)), min(1.0, (centre + spread) / (n + z**2))


def summarize(played: list[Episode]) -> dict[str, Any]:
    """One cell of a report."""
    if not (episodes := scored(played)):
        raise RunError(f"A sandbox or a service failed on every held-out task of {played[0].domain}.")
    sources = sorted({episode.task.source for episode in episodes} - {""})
    parts = {name: _cell([episode for episode in episodes if episode.task.source == name]) for name in sources}
    return _cell(episodes) | {"lost": len(played) - len(episodes)} | ({"environments": parts} if parts else {})


def _cell(episodes: list[Episode]) -> dict[str, Any]:
    successes = sum(episode.success for episode in episodes)
    return {
        "n": len(episodes),
        "success": successes / len(episodes),
        "interval": list(wilson_interval(successes, len(episodes))),
        "reward": fmean(episode.score for episode in episodes),
        "mean_tokens": fmean(episode.trajectory.generated_tokens for episode in episodes),
        "truncated": fmean(episode.ending is Ending.TRUNCATED for episode in episodes),
    }
