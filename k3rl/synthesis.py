"""Cold-start data: solutions that are played in the real environment and kept only if they pass."""

import asyncio
import os
import random
from collections.abc import Callable, Sequence

from pydantic import Field

from k3rl.chat import EFFORTS
from k3rl.env import Environment, State
from k3rl.rollout import Ending, Episode
from k3rl.seeds import derive
from k3rl.settings import Settings
from k3rl_sandbox import Sandboxes


class SynthesisConfig(Settings):
    tasks: int = Field(default=1000, ge=1)  # of a domain, times its weight


def plan_episodes(environment: Environment, domain: str, count: int, seed: int) -> list[Episode]:
    tasks = environment.training_tasks(count, derive("synth", seed, domain))
    return [Episode(domain, task, EFFORTS[n % 3], derive("synth", seed, domain, n)) for n, task in enumerate(tasks)]


def play_demonstrations(
    environment: Environment,
    episodes: Sequence[Episode],
    sandboxes: Sandboxes,
    on_finish: Callable[[Episode], object] = lambda episode: None,
) -> None:
    """Play and score each episode that the environment can demonstrate. The others stay unplayed."""
    queue = iter(episodes)

    async def play() -> None:
        for episode in queue:
            turns = environment.demonstrate(episode.task, episode.effort, random.Random(episode.seed))
            if not turns:
                continue
            state = State(episode.task, sandboxes)
            try:
                await episode.begin(environment, state)
                for turn in turns:
                    if not await episode.take_turn(environment, state, turn):
                        break
                if episode.ending is Ending.ANSWERED:
                    await episode.verify(environment, state)
            finally:
                await state.close()
            episode.ending = episode.ending or Ending.TRUNCATED
            on_finish(episode)

    async def play_all() -> None:
        await asyncio.gather(*(play() for _ in range(os.cpu_count() or 1)))

    asyncio.run(play_all())
