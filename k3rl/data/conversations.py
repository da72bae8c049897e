"""Files of conversations, for SFT."""

from collections.abc import Iterator
from typing import Any

from k3rl.chat.messages import EFFORTS, Conversation, Message
from k3rl.data.layouts import Layout, examples
from k3rl.data.messages import message_rows, read_messages, read_tools
from k3rl.data.pictures import Pictures
from k3rl.data.sources import Data
from k3rl.data.text import Place
from k3rl.data.values import Fields, as_nested, as_text


def _conversation(fields: Fields, pictures: Pictures, rows: list[Any], context: int = 0) -> Conversation:
    """The first `context` of `rows` are not trained on, and nor is a greeting before the user has spoken."""
    tools = read_tools(fields.get("tools") or fields.get("functions"))
    messages, given = read_messages(rows, tools, pictures)
    roles = [message.role for message in messages]
    if "user" not in roles:
        raise ValueError("the conversation has no message from the user")
    if not (stated := as_text(fields.get("given") or 0, "given")).isdecimal():
        raise ValueError("'given' must be a number of messages")
    given = max(given, context, int(stated), roles.index("user"))
    if (system := as_text(fields.get("system") or "", "system")) and messages[0] != Message("system", system):
        messages, given = [Message("system", system), *messages], given + 1
    # Any count that ends between the same two turns of the assistant means the same, so it has one spelling.
    given = max((n for n, message in enumerate(messages[:given], 1) if message.role == "assistant"), default=0)
    effort: Any = as_text(fields.get("effort") or "max", "effort").strip().lower()
    if effort not in EFFORTS:
        raise ValueError(f"'effort' must be one of {', '.join(EFFORTS)}")
    return Conversation(messages, tools, effort, given)


def _listed(name: str, column: str) -> Layout:
    def read(fields: Fields, pictures: Pictures) -> Conversation:
        if fields.get(column) is None:
            raise ValueError(f"'{column}' is missing")
        return _conversation(fields, pictures, as_nested(fields[column], list, column))

    return Layout("chat", name, (column,), read)


def _pair(prompt: str, completion: str) -> Layout:
    def read(fields: Fields, pictures: Pictures) -> Conversation:
        rows = message_rows(fields.get(prompt), "user", prompt)
        if not (pictures or any(row != {"role": "user", "content": ""} for row in rows)):
            raise ValueError(f"'{prompt}' is empty")
        said = message_rows(fields.get(completion), "assistant", completion)
        return _conversation(fields, pictures, rows + said, len(rows))

    return Layout("chat", f"{prompt}/{completion}", (prompt, completion), read)


def _alpaca(fields: Fields, pictures: Pictures) -> Conversation:
    parts = as_text(fields.get("instruction"), "instruction"), as_text(fields.get("input") or "", "input")
    if not (prompt := "\n\n".join(part for part in parts if part.strip())):
        raise ValueError("'instruction' is empty")
    history = as_nested(fields.get("history"), list, "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise ValueError("'history' must list pairs of a prompt and its response")
    pairs = [*history, [prompt, as_text(fields.get("output"), "output")]]
    rows = [{"role": role, "content": text} for pair in pairs for role, text in zip(("user", "assistant"), pair)]
    return _conversation(fields, pictures, rows)


LAYOUTS = (
    _listed("messages", "messages"),
    _pair("prompt", "completion"),
    Layout("chat", "Alpaca", ("instruction", "output"), _alpaca),
    _listed("ShareGPT", "conversations"),
    _listed("ShareGPT", "conversation"),
    _pair("prompt", "response"),
    _pair("instruction", "response"),
)
# Where only conversations will do, an answer is the assistant's turn.
SFT_LAYOUTS = (*LAYOUTS, _pair("question", "answer"))


def iter_conversations(data: Data | None) -> Iterator[tuple[Place, Conversation]]:
    """Each after its file and line."""
    return ((example.place, example.value) for example in (examples(data, SFT_LAYOUTS) if data else ()))


def read_conversations(data: Data) -> list[Conversation]:
    return [conversation for _, conversation in iter_conversations(data)]
