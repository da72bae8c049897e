"""Files of questions and their answers, for RL."""

import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

from k3rl.chat.messages import Message
from k3rl.data.layouts import Layout, examples
from k3rl.data.messages import message_rows, read_messages
from k3rl.data.sources import Data
from k3rl.data.values import Fields, as_nested, as_text


class Problem(NamedTuple):
    question: str
    answer: str
    context: tuple[tuple[Any, str], ...] = ()  # the role and text of each message before the question

    def messages(self) -> list[Message]:
        return [*(Message(role, text) for role, text in self.context), Message("user", self.question)]


def _clean(value: Any, name: str) -> str:
    if not (text := unicodedata.normalize("NFC", as_text(value, name).replace("\r\n", "\n")).strip()):
        raise ValueError(f"'{name}' is empty")
    return text


def _problem(fields: Fields, column: str, answer: Any, answer_name: str) -> Problem:
    question, system = fields.get(column), as_text(fields.get("system") or "", "system").strip()
    context = [("system", _clean(system, "system"))] if system else []
    if isinstance(question, list) or (isinstance(question, str) and question.startswith("[")):
        messages, _ = read_messages(message_rows(question, "user", column), [])
        if not messages or messages[-1].role != "user" or any(m.tool_calls or m.role == "tool" for m in messages):
            raise ValueError(f"'{column}' must end with the user's question, and use no tools")
        context += [(m.role, _clean(m.content, column)) for m in messages[:-1] if m.content.strip()]
        question = messages[-1].content
    return Problem(_clean(question, column), _clean(answer, answer_name), tuple(context))


def _pair(question: str, answer: str) -> Layout:
    def read(fields: Fields) -> Problem:
        return _problem(fields, question, fields.get(answer), answer)

    return Layout("qa", f"{question}/{answer}", (question, answer), read)


def _verl(fields: Fields) -> Problem:
    truth = as_nested(fields.get("reward_model"), dict, "reward_model").get("ground_truth")
    return _problem(fields, "prompt", truth, "reward_model.ground_truth")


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
