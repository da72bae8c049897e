"""All that it takes to play episodes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from pydantic import Field

from k3rl.chat import ChatFormat
from k3rl.engine import Engine
from k3rl.env import Environment
from k3rl.rollout.episode import Episode
from k3rl.rollout.scheduler import Scheduler
from k3rl.settings import Settings
from k3rl_sandbox import Sandboxes


class RolloutConfig(Settings):
    max_tokens: int = Field(default=256, ge=1)  # generated in one episode, at every effort
    max_context: int = Field(default=8192, ge=2)
    max_episodes: int = Field(default=256, ge=1)  # in flight on one worker
    sandbox_retries: int = Field(default=2, ge=0)  # of one episode, since it was last saved


@dataclass
class Runner:
    """With `deterministic`, decoding waits for the environments, so batches never depend on timing."""

    engine: Engine
    chat: ChatFormat
    environments: Mapping[str, Environment]
    config: RolloutConfig
    sandboxes: Sandboxes
    deterministic: bool = False

    def run(
        self,
        episodes: Sequence[Episode],
        temperature: float = 1.0,
        verify: bool = True,
        on_finish: Callable[[Episode], object] = lambda episode: None,
    ) -> None:
        """Play each episode to its end, in place."""
        with Scheduler(self, temperature, verify, on_finish) as scheduler:
            for episode in episodes:
                scheduler.add(episode)
            scheduler.play()
