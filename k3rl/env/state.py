"""The data that passes between an environment and its episodes."""

import asyncio
import hashlib
import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from k3rl.chat.messages import Message, ToolSchema
from k3rl.images import Image
from k3rl_sandbox import Sandbox, Sandboxes


@dataclass(frozen=True)
class Task:
    """The policy sees `images` and `prompt`. `data` is JSON that only the environment sees."""

    prompt: str
    data: dict[str, Any] = field(default_factory=dict)
    source: str = ""  # set by a mixture: which of its environments made the task
    images: Sequence[Image] = ()

    @cached_property
    def id(self) -> str:
        content = [self.prompt, self.data, *(image.digest for image in self.images)]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]

    def to_json(self) -> dict[str, Any]:
        images = {"images": [image.urls for image in self.images]} if self.images else {}
        return {"prompt": self.prompt, "data": self.data, "source": self.source} | images

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> Self:
        return cls(row["prompt"], row["data"], row["source"], tuple(map(Image.from_url, row.get("images", ()))))


@dataclass(frozen=True)
class Context:
    """All that the policy sees from now on. From `step`, it replaces the conversation so far."""

    messages: list[Message]
    tools: list[ToolSchema] | None = None  # None keeps them as they are


@dataclass(frozen=True)
class Attempt:
    """One answered episode of a group, for `Environment.rank`."""

    reply: Message
    score: float
    evidence: dict[str, Any]
    tokens: int  # generated


@dataclass
class State:
    """One episode's world. Keep anything that must last between turns in `data`, as JSON, or in the sandbox."""

    task: Task
    sandboxes: Sandboxes  # `await state.sandboxes.start()` gives a fresh one, for a verifier
    data: dict[str, Any] = field(default_factory=dict)
    group: int = 0  # a seed that all attempts in a group share
    evidence: dict[str, Any] = field(default_factory=dict)  # JSON that `score` leaves for `rank`
    live: dict[str, Any] = field(default_factory=dict)  # what cannot be saved; with any, a crash restarts the episode
    cleanup: AsyncExitStack = field(default_factory=AsyncExitStack)  # unwound when the episode ends
    opener: Callable[[], Awaitable[Sandbox]] | None = None  # instead of `sandboxes.start`
    box: Sandbox | None = None
    _opening: asyncio.Lock = field(default_factory=asyncio.Lock, repr=False)

    async def sandbox(self) -> Sandbox:
        """The episode's own sandbox, or in `score` a fork of it. It starts on first use and closes by itself."""
        async with self._opening:
            self.box = self.box or await (self.opener or self.sandboxes.start)()
        return self.box

    @staticmethod
    def is_json(data: dict[str, Any]) -> bool:
        """Whether `data` would come back from a checkpoint as it is."""
        try:
            return json.loads(json.dumps(data)) == data
        except (TypeError, ValueError):
            return False

    def for_verifier(self) -> "State":
        opener = self.box.fork if self.box else None
        return State(self.task, self.sandboxes, self.data, self.group, self.evidence, self.live, opener=opener)

    async def close(self) -> None:
        try:
            await self.cleanup.aclose()
        finally:
            if box := self.box:
                self.box = None
                await box.close()
