"""Conversations, and the interface that turns them into one model's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, Self

from k3rl.trajectory import Segment

Effort = Literal["max", "high", "low"]
EFFORTS: tuple[Effort, ...] = ("max", "high", "low")
ToolSchema = dict[str, Any]  # OpenAI's {"type": "function", "function": {...}}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Message:
    """Tool results follow their assistant message in call order, and `tool` names the tool."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tool: str = ""

    def __post_init__(self) -> None:
        """JSON and file names can hold half a character, which no tokenizer takes."""
        for name, text in ("content", self.content), ("reasoning", self.reasoning):
            if isinstance(text, str) and not text.isascii():
                object.__setattr__(self, name, text.encode(errors="replace").decode())

    def to_json(self) -> dict[str, Any]:
        """The message in OpenAI's layout."""
        calls = [{"type": "function", "function": vars(call)} for call in self.tool_calls]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls, "name": self.tool}
        return {"role": self.role, "content": self.content} | {k: v for k, v in optional.items() if v}

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> Self:
        calls = tuple(ToolCall(**call["function"]) for call in row.get("tool_calls", ()))
        return cls(row["role"], row["content"], row.get("reasoning_content", ""), calls, row.get("name", ""))


@dataclass
class Conversation:
    messages: list[Message]
    tools: list[ToolSchema] = field(default_factory=list)
    effort: Effort = "max"
    given: int = 0  # leading messages that are only context, even the assistant's

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"messages": [message.to_json() for message in self.messages]}

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> Self:
        return cls([Message.from_json(m) for m in row["messages"]], row["tools"], row["effort"], row["given"])


class Reply(NamedTuple):
    message: Message | None  # None if the tokens break the format
    thinking_tokens: int


class ChatFormat(Protocol):
    """Text inside a message is always encoded as text, even if it spells a special token."""

    @property
    def stop_tokens(self) -> frozenset[int]: ...

    def prompt(self, conversation: Conversation) -> list[int]:
        """The opening messages, and the cue for the assistant's first turn."""

    def follow_up(self, messages: Sequence[Message]) -> list[int]:
        """What follows an assistant's stop token: `messages`, and the cue for its next turn."""

    def reply(self, message: Message) -> list[int]:
        """The tokens that an assistant generates to say `message`, the stop token last."""

    def parse(self, tokens: Sequence[int], tools: Sequence[ToolSchema] = ()) -> Reply:
        """The inverse of `reply`, for whatever a model sampled. `tools` type the arguments, if the format does not."""

    def decode(self, tokens: Sequence[int]) -> str: ...


def render(chat: ChatFormat, conversation: Conversation) -> Segment:
    """A conversation as an episode would have produced it, with loss on the assistant's tokens."""
    segment, heard = Segment(), []
    for number, message in enumerate(conversation.messages):
        if message.role != "assistant" or number < conversation.given:
            heard.append(message)
            continue
        opening = Conversation(heard, conversation.tools, conversation.effort)
        segment.add(chat.follow_up(heard) if segment.tokens else chat.prompt(opening))
        segment.add(chat.reply(message), loss=True)
        heard = []
    return segment
