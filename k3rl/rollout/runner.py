"""Runs episodes against an engine, so that tool calls and verifiers overlap with decoding."""

import asyncio
import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from pydantic import Field

from k3rl.chat import ChatFormat
from k3rl.engine import Completion, Engine, Finish, Request
from k3rl.env import Environment, State
from k3rl.errors import RunError
from k3rl.rollout.episode import Ending, Episode
from k3rl.settings import Settings
from k3rl_sandbox import SandboxError, Sandboxes


class RolloutConfig(Settings):
    max_tokens: int = Field(default=256, ge=1)  # generated in one episode, at every effort
    max_context: int = Field(default=8192, ge=2)
    max_episodes: int = Field(default=256, ge=1)  # in flight on one worker
    sandbox_retries: int = Field(default=2, ge=0)


@dataclass
class _Live:
    key: int
    episode: Episode
    environment: Environment
    state: State
    temperature: float
    verifiers: asyncio.Semaphore | None  # None if no score is wanted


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
        asyncio.run(self._run(episodes, temperature, verify, on_finish))

    async def _run(
        self, episodes: Sequence[Episode], temperature: float, verify: bool, on_finish: Callable[[Episode], object]
    ) -> None:
        verifiers = asyncio.Semaphore(os.cpu_count() or 1) if verify else None
        unstarted, live = deque(enumerate(episodes)), dict[int, _Live]()
        turns: dict[asyncio.Task[Request | None], _Live] = {}  # in the environments' hands, oldest first
        try:
            while unstarted or live:
                while unstarted and len(live) < self.config.max_episodes:
                    key, episode = unstarted.popleft()
                    state = State(episode.task, self.sandboxes)
                    live[key] = _Live(key, episode, self.environments[episode.domain], state, temperature, verifiers)
                    turns[asyncio.create_task(self._advance(live[key], None))] = live[key]
                if turns and (self.deterministic or not self.engine.busy):
                    until = asyncio.ALL_COMPLETED if self.deterministic else asyncio.FIRST_COMPLETED
                    await asyncio.wait(turns, return_when=until)
                elif turns:
                    await asyncio.sleep(0)
                for turn in [turn for turn in turns if turn.done()]:
                    player = turns.pop(turn)
                    if request := turn.result():
                        self.engine.submit(request)
                    else:
                        on_finish(live.pop(player.key).episode)
                for completion in self.engine.step():
                    player = live[completion.key]
                    turns[asyncio.create_task(self._advance(player, completion))] = player
        finally:
            for turn in turns:
                turn.cancel()
            await asyncio.gather(*turns, *(p.state.close() for p in live.values()), return_exceptions=True)

    async def _advance(self, live: _Live, completion: Completion | None) -> Request | None:
        """The environment's move. If its sandbox fails, the episode starts again rather than take a score."""
        episode = live.episode
        try:
            if completion is None:
                await episode.begin(live.environment, live.state)
                episode.trajectory.current.add(self.chat.prompt(episode.conversation))
            else:
                await self._respond(live, completion)
            if request := self._next_request(live):
                return request
            self.engine.release(live.key)
            if episode.ending is Ending.ANSWERED and live.verifiers:
                async with live.verifiers:
                    await episode.verify(live.environment, live.state)
        except SandboxError as error:
            if episode.retries >= self.config.sandbox_retries:
                raise RunError(
                    f"The sandbox keeps failing on {episode.domain} task {episode.task.id}: {error}"
                ) from error
            episode.retries += 1
            await live.state.close()
            live.state = State(episode.task, self.sandboxes)
            return await self._advance(live, None)
        await live.state.close()
        return None

    async def _respond(self, live: _Live, completion: Completion) -> None:
        episode, reply = live.episode, self.chat.parse(completion.tokens)
        episode.trajectory.current.add_sampled(completion.tokens, completion.logprobs, completion.versions)
        episode.thinking_tokens += reply.thinking_tokens
        if completion.finish is Finish.LENGTH:
            episode.ending = Ending.TRUNCATED
        elif reply.message is None:
            episode.ending = Ending.MALFORMED
        elif answer := await episode.take_turn(live.environment, live.state, reply.message):
            episode.trajectory.current.add(self.chat.follow_up(answer))

    def _next_request(self, live: _Live) -> Request | None:
        episode, config = live.episode, self.config
        tokens = tuple(episode.trajectory.current.tokens)
        room = min(config.max_tokens - episode.trajectory.generated_tokens, config.max_context - len(tokens))
        if not episode.ending and room < 1:
            episode.ending = Ending.TRUNCATED
        if episode.ending:
            return None
        return Request(live.key, tokens, room, self.chat.stop_tokens, live.temperature, episode.seed)
