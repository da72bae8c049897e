"""Cold-start data: solutions that are played in the real environment and kept only if they pass."""

import asyncio
import os
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext

from pydantic import Field

from k3rl.chat import EFFORTS, Effort, Message
from k3rl.env import Environment
from k3rl.rollout import Ending, Episode, RolloutConfig
from k3rl.rollout.failures import FAILURES, Losses, goes_again, rewarding
from k3rl.rollout.watchdog import run
from k3rl.seeds import derive
from k3rl.settings import Settings
from k3rl_sandbox import SandboxDied, Sandboxes


class SynthesisConfig(Settings):
    tasks: int = Field(default=1000, ge=0)  # of a domain, times its weight


def plan_episodes(
    environment: Environment, domain: str, count: int, seed: int, efforts: Sequence[Effort] = EFFORTS, length: int = 0
) -> Iterator[Episode]:
    for n, task in zip(range(count), environment.training_stream(derive("synth", seed, domain))):
        yield Episode(domain, task.at(length), efforts[n % len(efforts)], own := derive("synth", seed, domain, n), own)


async def play_turns(
    environment: Environment,
    episode: Episode,
    turns: Sequence[Message],
    sandboxes: Sandboxes,
    guard: AbstractAsyncContextManager[None] | None = None,
) -> None:
    """Play an episode in which the assistant says `turns`, and score it inside `guard`."""
    state = environment.new_state(episode.task, sandboxes, episode.group)
    try:
        await episode.begin(environment, state)
        for turn in turns:
            if not await episode.take_turn(environment, state, turn):
                break
        if episode.ending is Ending.ANSWERED:
            async with guard or nullcontext():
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
    config: RolloutConfig | None = None,
    on_finish: Callable[[Episode], object] = lambda episode: None,
    stop: Callable[[], bool] = lambda: False,
) -> None:
    """Play and score each episode that the environment can demonstrate, until `stop()`. The others stay unplayed."""
    queue, losses, limits = iter(episodes), Losses(), config or RolloutConfig()

    async def play() -> None:
        while not stop() and (episode := next(queue, None)):
            own = environment.for_task(episode.task)
            turns = own.demonstrate(episode.task, episode.effort, random.Random(episode.group))
            if not turns:
                continue
            while not episode.ending:
                try:
                    guard = rewarding(f"{type(own).__name__}.score", limits.reward_seconds)
                    await play_turns(own, episode, turns, sandboxes, guard)
                except FAILURES as error:
                    if goes_again(episode, error, episode.retries < limits.sandbox_retries):
                        episode.roll_back(episode.unplayed())
            losses.note(episode)
            on_finish(episode)

    async def play_all() -> None:
        await asyncio.gather(*(play() for _ in range(os.cpu_count() or 1)))

    run(play_all())
