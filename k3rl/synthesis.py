"""Cold-start data: solutions that are played in the real environment and kept only if they pass."""

import asyncio
import os
import random
from collections.abc import Callable, Sequence
from pathlib import Path

from pydantic import Field

from k3rl.chat import EFFORTS, Message
from k3rl.env import Environment
from k3rl.errors import Outage
from k3rl.rollout import Ending, Episode
from k3rl.seeds import derive
from k3rl.settings import Settings
from k3rl_sandbox import SandboxDied, SandboxError, Sandboxes, SandboxUnavailable


class SynthesisConfig(Settings):
    tasks: int = Field(default=1000, ge=1)  # of a domain, times its weight
    extra_path: Path | None = None  # more conversations, such as those of `k3rl collect`


def plan_episodes(environment: Environment, domain: str, count: int, seed: int) -> list[Episode]:
    tasks = environment.training_tasks(count, derive("synth", seed, domain))
    seeds = [derive("synth", seed, domain, n) for n in range(count)]
    return [Episode(domain, task, EFFORTS[n % 3], seeds[n], seeds[n]) for n, task in enumerate(tasks)]


async def play_turns(
    environment: Environment, episode: Episode, turns: Sequence[Message], sandboxes: Sandboxes
) -> None:
    """Play and score an episode in which the assistant says `turns`."""
    state = environment.new_state(episode.task, sandboxes, episode.group)
    try:
        await episode.begin(environment, state)
        for turn in turns:
            if not await episode.take_turn(environment, state, turn):
                break
        if episode.ending is Ending.ANSWERED:
            await episode.verify(environment, state)
        episode.ending = episode.ending or Ending.TRUNCATED
    except SandboxDied:
        episode.ending = Ending.DIED
    finally:
        await state.close()


def play_demonstrations(
    environment: Environment,
    episodes: Sequence[Episode],
    sandboxes: Sandboxes,
    on_finish: Callable[[Episode], object] = lambda episode: None,
    retries: int = 2,
) -> None:
    """Play and score each episode that the environment can demonstrate. The others stay unplayed."""
    queue = iter(episodes)

    async def play() -> None:
        for episode in queue:
            own = environment.for_task(episode.task)
            turns = own.demonstrate(episode.task, episode.effort, random.Random(episode.group))
            if not turns:
                continue
            while not episode.ending:
                try:
                    await play_turns(own, episode, turns, sandboxes)
                except (SandboxError, Outage) as error:
                    if episode.retries >= retries or isinstance(error, SandboxUnavailable):
                        raise
                    episode.retries += 1
                    episode.roll_back(episode.unplayed())
            on_finish(episode)

    async def play_all() -> None:
        await asyncio.gather(*(play() for _ in range(os.cpu_count() or 1)))

    asyncio.run(play_all())
