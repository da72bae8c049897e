"""Files of questions and their answers, for RL."""

import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

from k3rl.chat.messages import Message, images_in
from k3rl.data.layouts import Layout, examples
from k3rl.data.messages import message_rows, read_messages
from k3rl.data.pictures import Pictures
from k3rl.data.sources import Data
from k3rl.data.values import Fields, as_nested, as_text


class Problem(NamedTuple):
    question: str
    answer: str
    context: tuple[tuple[Any, str], ...] = ()  # the role and text of each message before the question
    shown: tuple[Message, ...] = ()  # with images: all the messages, whole

    def messages(self) -> list[Message]:
        return list(self.shown) or [
            *(Message(role, text) for role, text in self.context),
            Message("user", self.question),
        ]


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n"))


def _clean(value: Any, name: str) -> str:
    if not (text := _tidy(as_text(value, name)).strip()):
        raise ValueError(f"'{name}' is empty")
    return text


def _trimmed(message: Message) -> Message:
    """As `_clean` leaves a text."""
    parts = [_tidy(part) if isinstance(part, str) else part for part in message.parts]
    for end, strip in (0, str.lstrip), (-1, str.rstrip):
        if parts and isinstance(text := parts[end], str):
            parts[end] = strip(text)
    return Message.of(message.role, *parts)


def _problem(fields: Fields, pictures: Pictures, column: str, answer: Any, answer_name: str) -> Problem:
    question, system = fields.get(column), as_text(fields.get("system") or "", "system").strip()
    context = [("system", _clean(system, "system"))] if system else []
    is_plain = not isinstance(question, list) and str(question)[:1] != "[" and "<image>" not in str(question)
    if pictures or not is_plain:
        messages, _ = read_messages(message_rows(question, "user", column), [], pictures)
        if not messages or messages[-1].role != "user" or any(m.tool_calls or m.role == "tool" for m in messages):
            raise ValueError(f"'{column}' must end with the user's question, and use no tools")
        earlier, last = [m for m in messages[:-1] if m.content.strip() or m.images], messages[-1]
        if images_in(messages):
            shown = tuple(map(_trimmed, [*(Message("system", text) for _, text in context), *earlier, last]))
            return Problem(_tidy(last.content).strip(), _clean(answer, answer_name), (), shown)
        context, question = context + [(m.role, _clean(m.content, column)) for m in earlier], last.content
    return Problem(_clean(question, column), _clean(answer, answer_name), tuple(context))


def _pair(question: str, answer: str) -> Layout:
    def read(fields: Fields, pictures: Pictures) -> Problem:
        return _problem(fields, pictures, question, fields.get(answer), answer)

    return Layout("qa", f"{question}/{answer}", (question, answer), read)


def _verl(fields: Fields, pictures: Pictures) -> Problem:
    truth = as_nested(fields.get("reward_model"), dict, "reward_model").get("ground_truth")
    return _problem(fields, pictures, "prompt", truth, "reward_model.ground_truth")


LAYOUTS = (
    _pair("question", "answer"),
    Layout("qa", "verl", ("prompt", "reward_model"), _verl),
    _pair("problem", "answer"),
    _pair("prompt", "answer"),
    _pair("problem", "solution"),
)


def iter_problems(data: Data) -> Iterator[Problem]:
    return (example.value for example in examples(data, LAYOUTS))


def read_problems(data: Data) -> list[Problem]:
    return list(iter_problems(data))
