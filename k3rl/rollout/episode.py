"""An episode is data: a task, the conversation so far, its tokens and, at the end, a score."""

import math
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any, Self

from k3rl.chat import Conversation, Effort, Message
from k3rl.env import Environment, State, Task
from k3rl.errors import RunError
from k3rl.trajectory import Segment, Trajectory


class Ending(StrEnum):
    ANSWERED = "answered"
    TRUNCATED = "truncated"  # out of tokens or turns; it scores 0
    MALFORMED = "malformed"  # a turn broke the chat format; it scores 0
    DIED = "died"  # the policy brought its own machine down; it scores 0
    LOST = "lost"  # its sandbox kept failing; it has no score, and is left out of training and evaluation


@dataclass
class Episode:
    domain: str
    task: Task
    effort: Effort
    seed: int = 0
    conversation: Conversation = field(default_factory=lambda: Conversation([]))
    trajectory: Trajectory = field(default_factory=Trajectory)
    unanswered: int = 0  # the trajectory's last tokens, which are a reply that the environment has not had yet
    thinking_tokens: int = 0
    ending: Ending | None = None
    score: float = 0.0  # the verifier's, before any budget
    retries: int = 0  # after sandbox failures

    @property
    def success(self) -> bool:
        return self.score >= 1

    @property
    def begun(self) -> bool:
        return bool(self.trajectory.current.tokens)

    def unplayed(self) -> "Episode":
        return Episode(self.domain, self.task, self.effort, self.seed, retries=self.retries)

    def roll_back(self, earlier: "Episode") -> None:
        vars(self).update(vars(earlier) | {"retries": self.retries})

    async def begin(self, environment: Environment, state: State) -> None:
        tools = [tool.schema for tool in environment.tools.values()]
        self.conversation = Conversation(await environment.reset(state), tools, self.effort)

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
        """The verifier's `state.sandbox()` is a fork, so nothing that it writes reaches the policy's own."""
        forked = State(state.task, state.sandboxes, state.data, state.box.fork if state.box else None)
        try:
            self.score = float(await environment.score(forked, self.conversation.messages[-1]))
        finally:
            await forked.close()
        if not math.isfinite(self.score):
            raise RunError(f"{type(environment).__name__} gave task {self.task.id} the reward {self.score}.")

    def to_json(self) -> dict[str, Any]:
        parts = {"task": asdict(self.task), "conversation": self.conversation.to_json()}
        return vars(self) | parts | {"trajectory": [vars(segment) for segment in self.trajectory.segments]}

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> Self:
        parts: dict[str, Any] = {
            "task": Task(**row["task"]),
            "conversation": Conversation.from_json(row["conversation"]),
            "trajectory": Trajectory([Segment(**segment) for segment in row["trajectory"]]),
            "ending": row["ending"] and Ending(row["ending"]),
        }
        return cls(**row | parts)


def scored(episodes: list[Episode]) -> list[Episode]:
    return [episode for episode in episodes if episode.ending is not Ending.LOST]
