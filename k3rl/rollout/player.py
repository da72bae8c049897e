"""One episode in flight: the environment's moves, saving, and recovery from a failed sandbox."""

import asyncio
import contextlib
import copy
import functools
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from k3rl.chat import Conversation, Message, images_in
from k3rl.engine import Completion, Request
from k3rl.env import Context, State
from k3rl.errors import InputError
from k3rl.files import is_full_disk
from k3rl.rollout.episode import Ending, Episode
from k3rl.rollout.failures import FAILURES, goes_again, rewarding
from k3rl.rollout.journal import Journal
from k3rl.rollout.saved import SANDBOX, SavedEpisode
from k3rl.seeds import derive
from k3rl.trajectory import Segment
from k3rl_sandbox import Sandbox, SandboxDied, SandboxError

if TYPE_CHECKING:
    from k3rl.rollout.runner import Runner

_log = logging.getLogger(__name__)


@functools.cache
def _warn_of_data(environment: str) -> None:
    _log.warning("%s keeps more than JSON in state.data, so after a crash its episodes start again.", environment)


class Player:
    """`saved` is the folder that the episode came from, if any. Without `verifiers`, no score is wanted."""

    def __init__(
        self,
        key: int,
        episode: Episode,
        saved: Path | None,
        runner: "Runner",
        temperature: float,
        verifiers: asyncio.Semaphore | None,
    ) -> None:
        if episode.task.length > runner.config.max_context:
            raise InputError(
                f"A task of {episode.domain} has {episode.task.length} tokens, but the context holds "
                f"{runner.config.max_context} (rollout.max_context, or the model's own). Lower its length."
            )
        self.key, self.episode, self._saved = key, episode, saved
        self._runner, self._temperature, self._verifiers = runner, temperature, verifiers
        self._environment = runner.environments[episode.domain].for_task(episode.task)
        self._state: State | None = None
        self._data_before_turn: dict[str, Any] = {}
        self._strikes = self._furthest = 0  # failures since a save last got further; the tokens that it had
        self.journal = Journal()

    def take(self, completion: Completion) -> None:
        self.episode.trajectory.current.add_sampled(completion.tokens, completion.logprobs, completion.versions)
        self.episode.trajectory.current.routes += completion.routes
        self.episode.unanswered += len(completion.tokens)

    async def advance(self) -> Request | None:
        """Make the environment's move, if it has one. Returns what to generate next, or None at the end."""
        episode = self.episode
        while True:
            try:
                if request := await self._move():
                    return request
            except FAILURES as error:
                if isinstance(error, SandboxDied) and episode.trajectory.generated_tokens:
                    episode.ending, episode.score, episode.success = Ending.DIED, 0.0, False
                elif await self._prepare_retry(error):
                    continue
            self._runner.engine.release(self.key)
            await self.close()
            return None

    async def save(self, folder: Path, at_rest: bool = True) -> None:
        """At rest, no turn is under way, or one that its frozen journal can save. Otherwise its last save is kept."""
        if self._state is None or not at_rest or not await self._save_present(self._state, folder):
            await self._save_earlier(folder)
        self._saved = folder

    async def close(self) -> None:
        state, self._state = self._state, None
        with contextlib.suppress(SandboxError):
            await (state or self.journal).close()

    async def _prepare_retry(self, error: Exception) -> bool:
        """Tokens and files go back together, to the last save. The last of several tries starts from nothing."""
        await self.close()
        allowed, deterministic = self._runner.config.sandbox_retries, self._runner.deterministic
        # When saves fall depends on the clock, so in a deterministic run they have no bearing on retries.
        self._strikes = 1 + (self.episode.retries if deterministic else self._strikes)
        if deterministic or self._strikes == allowed > 1:
            self._saved = None
        return goes_again(self.episode, error, self._strikes <= allowed)

    async def _open(self) -> State:
        episode, folder = self.episode, self._saved
        saved = SavedEpisode.read(folder) if folder else SavedEpisode(episode.unplayed())
        episode.roll_back(saved.episode)
        state = self._environment.new_state(episode.task, self._runner.sandboxes, episode.group)
        self.journal = journal = Journal(record=saved.journal)

        async def start() -> Sandbox:
            journal.box = await state.sandboxes.start()
            return journal

        state.data, state.opener, chat = saved.data, start, self._runner.chat
        state.tokens_in = lambda text: len(chat.prompt(Conversation([Message("user", text)])))
        if folder and (folder / SANDBOX).exists():
            journal.box, state.box = await state.sandboxes.restore(folder / SANDBOX), journal
        return state

    async def _move(self) -> Request | None:
        self._state = state = self._state or await self._open()
        episode, chat, config = self.episode, self._runner.chat, self._runner.config
        segment = episode.trajectory.current
        if not episode.begun:
            await episode.begin(self._environment, state)
            self._open_context()
        elif episode.unanswered and segment.tokens[-1] in chat.stop_tokens:
            await self._respond(state)
            segment = episode.trajectory.current
        room = min(config.max_tokens - episode.trajectory.generated_tokens, config.max_context - len(segment.tokens))
        if not episode.ending and room > 0:
            # Draws depend on the seed and the position, so each further context needs a seed of its own.
            seed = derive(episode.seed, len(episode.earlier)) if episode.earlier else episode.seed
            settings = room, chat.stop_tokens, self._temperature, seed, episode.domain
            images = tuple(segment.images)
            return Request(self.key, tuple(segment.tokens), *settings, routed=len(segment.routes), images=images)
        if not episode.ending:
            episode.ending = Ending.TRUNCATED
            if episode.unanswered:
                episode.thinking_tokens += chat.parse(segment.tokens[-episode.unanswered :]).thinking_tokens
        if episode.ending is Ending.ANSWERED and self._verifiers:
            self._runner.engine.release(self.key)
            async with self._verifiers, rewarding(f"{type(self._environment).__name__}.score", config.reward_seconds):
                await episode.verify(self._environment, state)
        return None

    async def _respond(self, state: State) -> None:
        episode, chat, segment = self.episode, self._runner.chat, self.episode.trajectory.current
        reply, answer = chat.parse(segment.tokens[-episode.unanswered :], episode.conversation.tools), None
        if reply.message is None:
            episode.ending = Ending.MALFORMED
        elif state.sandboxes.config.keeps_processes and not state.live and State.is_json(state.data):
            self._data_before_turn = copy.deepcopy(state.data)
            with self.journal.turn():
                answer = await episode.take_turn(self._environment, state, reply.message)
        else:
            answer = await episode.take_turn(self._environment, state, reply.message)
        episode.thinking_tokens, episode.unanswered = episode.thinking_tokens + reply.thinking_tokens, 0
        if isinstance(answer, Context):
            episode.trajectory.segments.append(Segment())
            self._open_context()
        elif answer:
            segment.add(chat.follow_up(answer), images=images_in(answer))

    def _open_context(self) -> None:
        conversation, segment = self.episode.conversation, self.episode.trajectory.current
        segment.add(self._runner.chat.prompt(conversation), images=images_in(conversation.messages))

    async def _save_present(self, state: State, folder: Path) -> bool:
        if state.live:
            return False
        record = self.journal.record()
        if not State.is_json(data := self._data_before_turn if record else state.data):
            _warn_of_data(type(self._environment).__name__)
            return False
        try:
            await SavedEpisode(self.episode, data, record).write(folder, self.journal.box)
        except (SandboxError, SandboxDied) as error:
            if is_full_disk(error):  # the checkpoint fails, so that it does not replace one that has the episode
                raise OSError(str(error)) from error
            _log.warning("A sandbox could not be saved, so its episode is kept as it was before: %s", error)
            return False
        if (tokens := self.episode.trajectory.generated_tokens) > self._furthest:
            self._strikes, self._furthest = 0, tokens
        return True

    async def _save_earlier(self, folder: Path) -> None:
        if self._saved:
            with contextlib.suppress(SandboxError, SandboxDied):
                snapshot = self._saved / SANDBOX
                box = await self._runner.sandboxes.restore(snapshot) if snapshot.exists() else None
                try:
                    return await SavedEpisode.read(self._saved).write(folder, box)
                finally:
                    if box:
                        await box.close()
        await SavedEpisode(self.episode.unplayed()).write(folder)
