"""An episode is data: a task, the conversation so far, its tokens and, at the end, a score."""

import math
from dataclasses import dataclass, field
from enum import StrEnum

from k3rl.chat import Conversation, Effort, Message
from k3rl.env import Environment, State, Task
from k3rl.errors import RunError
from k3rl.trajectory import Trajectory


class Ending(StrEnum):
    ANSWERED = "answered"
    TRUNCATED = "truncated"  # out of tokens or turns; it scores 0
    MALFORMED = "malformed"  # a turn broke the chat format; it scores 0


@dataclass
class Episode:
    domain: str
    task: Task
    effort: Effort
    seed: int = 0
    conversation: Conversation = field(default_factory=lambda: Conversation([]))
    trajectory: Trajectory = field(default_factory=Trajectory)
    thinking_tokens: int = 0
    ending: Ending | None = None
    score: float = 0.0  # the verifier's, before any budget
    retries: int = 0  # after sandbox failures

    @property
    def success(self) -> bool:
        return self.score >= 1

    async def begin(self, environment: Environment, state: State) -> None:
        """Start, or start again from nothing."""
        tools = [tool.schema for tool in environment.tools.values()]
        self.conversation = Conversation(await environment.reset(state), tools, self.effort)
        self.trajectory, self.thinking_tokens, self.ending = Trajectory(), 0, None

    async def take_turn(self, environment: Environment, state: State, reply: Message) -> list[Message]:
        """Give the environment the assistant's turn. Returns its answer, or nothing once `ending` is set."""
        messages = self.conversation.messages
        answer = await environment.step(state, reply)
        messages += [reply, *answer]
        if not answer:
            self.ending = Ending.ANSWERED
        elif sum(message.role == "assistant" for message in messages) >= environment.max_turns:
            self.ending = Ending.TRUNCATED
        return [] if self.ending else answer

    async def verify(self, environment: Environment, state: State) -> None:
        self.score = float(await environment.score(state, self.conversation.messages[-1]))
        if not math.isfinite(self.score):
            raise RunError(f"{type(environment).__name__} gave task {self.task.id} the reward {self.score}.")
