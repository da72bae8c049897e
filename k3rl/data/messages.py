"""Messages and tools as OpenAI, ShareGPT and their many near copies write them."""

import json
import re
from dataclasses import replace
from typing import Any

from k3rl.chat.messages import Message, ToolCall, ToolSchema
from k3rl.data.pictures import PART_TYPES, Pictures, is_image_part
from k3rl.data.values import Fields, as_json, as_nested, as_text
from k3rl.images import Image

_ROLES: dict[str, Any] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
}
_TEXTS = ("text", "input_text", "output_text")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*(.*)", re.DOTALL)
_STARTS_AS_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|content|from|value)"')


def _first(row: Fields, *names: str) -> Any:
    return next((row[name] for name in names if row.get(name) is not None), None)


def _schema(value: Any) -> Any:
    """A file that was once an Arrow table has the keys of other rows' tools, as nulls."""
    if isinstance(value, dict):
        return {key: _schema(item) for key, item in value.items() if item is not None or key in ("default", "const")}
    return list(map(_schema, value)) if isinstance(value, list) else value


def read_tools(value: Any) -> list[ToolSchema]:
    tools = []
    for item in as_nested(value, list, "tools"):
        tool = as_nested(item, dict, "tools[]")
        function = as_nested(tool.get("function"), dict, "function") or {k: v for k, v in tool.items() if k != "type"}
        function = function | {"name": as_text(function.get("name"), "tools.name")}
        if function.get("parameters") is not None:
            function["parameters"] = as_nested(function["parameters"], dict, "parameters")
        tools.append({"type": "function", "function": _schema(as_json(function, "tools"))})
    return tools


def _call(value: Any, tools: list[ToolSchema]) -> tuple[Any, ToolCall]:
    """The call's id, and the call. A null is kept only where the tool could take it."""
    call = as_nested(value, dict, "tool_calls[]")
    function = as_nested(call.get("function"), dict, "function") or call
    name = as_text(function.get("name"), "tool_calls.name")
    arguments = as_json(as_nested(_first(function, "arguments", "parameters"), dict, "arguments"), "arguments")
    for tool in tools:
        declared = tool["function"].get("parameters", {}).get("properties")
        if tool["function"]["name"] == name and isinstance(declared, dict):
            arguments = {key: item for key, item in arguments.items() if item is not None or key in declared}
    return call.get("id"), ToolCall(name, arguments)


def _content(value: Any, role: str, pictures: Pictures) -> tuple[list[str | Image], str]:
    """The text and images, and the reasoning among its parts."""
    parts = value if isinstance(value, list) else [] if value is None else [value]
    kinds = [part.get("type", "text") if isinstance(part, dict) else None for part in parts]
    if role == "tool" and isinstance(value, list | dict):  # which may be the tool's own JSON
        is_text = parts and all(isinstance(part, dict) and part.get("type") in _TEXTS for part in parts)
        if not (is_text or any(map(is_image_part, parts))):
            return [json.dumps(as_json(value, "content"), ensure_ascii=False)], ""
    said, reasoning = list[str | Image](), ""
    for part, kind in zip(parts, kinds):
        if kind in ("thinking", "reasoning"):
            reasoning += as_text(_first(part, kind, "text"), "content.text")
        elif kind is None or kind in _TEXTS:
            text = as_text(part.get("text"), "content.text") if kind else as_text(part, "content")
            said += [text] if role == "assistant" else pictures.split(text)
        elif kind in PART_TYPES:
            said.append(pictures.of_part(part))
        else:
            raise ValueError(f"its content has a part of type '{kind}', and only text and images can be read")
    return said, reasoning


def _message(row: Fields, tools: list[ToolSchema], pictures: Pictures) -> tuple[Message, list[Any]]:
    """The message, and the ids of its calls."""
    word, content = as_text(_first(row, "role", "from"), "role").strip().lower(), _first(row, "content", "value")
    if not (role := _ROLES.get(word)):
        raise ValueError(f"its role is '{word}', not system, user, assistant or tool")
    made = as_nested(row.get("tool_calls"), list, "tool_calls") or list(filter(None, [row.get("function_call")]))
    if word == "function_call":  # ShareGPT's: the content is one call, or a list of them
        several = isinstance(content, list) or str(content).lstrip().startswith("[")
        made, content = as_nested(content, list, "value") if several else [content], ""
    if content is None and role != "assistant":
        raise ValueError("'content' is missing")
    parts, reasoning = _content(content, role, pictures)
    parts[:0] = map(pictures.open, as_nested(row.get("images"), list, "images"))  # Ollama's
    if role != "assistant":
        if made:
            raise ValueError("only the assistant can call tools")
        return Message.of(role, *parts, tool=as_text(row.get("name") or "", "name") if role == "tool" else ""), []
    if any(isinstance(part, Image) for part in parts):
        raise ValueError("the assistant cannot write an image. Put it in a message of the user or of a tool")
    text = "".join(map(str, parts))
    written = (row.get(name) for name in ("reasoning_content", "reasoning", "thinking"))
    reasoning = as_text(next(filter(None, written), reasoning), "reasoning_content")
    if not reasoning and (thought := _THOUGHT.match(text)):
        reasoning, text = thought[1].strip(), thought[2]
    calls = [_call(call, tools) for call in made]
    return Message(role, text, reasoning, tuple(call for _, call in calls)), [key for key, _ in calls]


def read_messages(rows: list[Any], tools: list[ToolSchema], pictures: Pictures) -> tuple[list[Message], int]:
    """Tool results are named after their calls, and put in the calls' order.

    Also returns how many leading messages are only context, because the assistant's among them have a weight of 0.
    """
    placed: list[tuple[int, int, Message]] = []
    waiting: list[tuple[Any, int, str]] = []  # the calls that have no result yet: id, order, tool
    turn = given = trained = 0
    for number, item in enumerate(rows, 1):
        try:
            message, ids = _message(row := as_nested(item, dict, "messages[]"), tools, pictures)
            order = -1
            if message.role != "tool":
                turn, waiting = (
                    number,
                    [(key, n, call.name) for n, (key, call) in enumerate(zip(ids, message.tool_calls))],
                )
            elif waiting:
                key = row.get("tool_call_id")
                fitting = [call for call in waiting if not key or not call[0] or call[0] == key]
                if not fitting:
                    raise ValueError(f"it answers the call '{key}', which the assistant has not just made")
                waiting.remove(call := next((call for call in fitting if call[2] == message.tool), fitting[0]))
                order, message = call[1], replace(message, tool=call[2])
            else:
                order = len(rows)
            if message.role == "assistant" and as_json(row.get("weight"), "weight") == 0:
                if trained:
                    raise ValueError("it has a weight of 0 after a turn that is trained; only leading turns can")
                given = number
            else:
                trained += message.role == "assistant"
        except ValueError as error:
            raise ValueError(f"message {number}: {error}") from None
        placed.append((turn, order, message))
    return pictures.place_the_rest([message for *_, message in sorted(placed, key=lambda entry: entry[:2])]), given


def message_rows(value: Any, role: str, name: str) -> list[Any]:
    """A column that holds either messages, or the text of one message in `role`."""
    if isinstance(value, list) or (isinstance(value, str) and _STARTS_AS_MESSAGES.match(value)):
        return as_nested(value, list, name)
    return [{"role": role, "content": as_text(value, name)}]
