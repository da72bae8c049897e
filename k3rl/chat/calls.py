"""The ways in which Hugging Face models write tool calls. A template writes them; these read them back."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from k3rl.chat.messages import ToolCall, ToolSchema

_JSON = json.JSONDecoder()
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as Jinja's `string` filter writes them
Tools = Sequence[ToolSchema]


class Syntax(NamedTuple):
    """`read` takes what follows `opener`, and returns the calls there and the rest of the text."""

    opener: str
    read: Callable[[str, Tools], tuple[list[ToolCall], str]]

    def split(self, text: str, tools: Tools = ()) -> tuple[str, tuple[ToolCall, ...]]:
        """The text around the calls, and the calls. Raises ValueError if one is garbled."""
        said, calls = "", list[ToolCall]()
        while self.opener in text:
            before, _, rest = text.partition(self.opener)
            made, text = self.read(rest, tools)
            said, calls = said + (before.rstrip() if made else before + self.opener), calls + made
        return said + text, tuple(calls)


def _value(text: str) -> tuple[Any, str]:
    value, end = _JSON.raw_decode(text := text.lstrip())
    return value, text[end:]


def _call(name: Any, arguments: Any) -> ToolCall:
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("a call needs a name, and an object of arguments")
    return ToolCall(name.strip(), arguments)


def _object_call(value: Any) -> ToolCall:
    if not isinstance(value, dict):
        raise ValueError("a call is an object")
    return _call(value.get("name"), value.get("arguments", value.get("parameters", {})))


def _hermes(text: str, _: Tools) -> tuple[list[ToolCall], str]:
    value, rest = _value(text)
    if not rest.lstrip().startswith("</tool_call>"):
        raise ValueError("the call is not closed")
    return [_object_call(value)], rest.partition("</tool_call>")[2]


def _llama(text: str, _: Tools) -> tuple[list[ToolCall], str]:
    """Nothing marks a call, so JSON of any other shape, or with words after it, is an answer."""
    try:
        value, rest = _value(LLAMA.opener + text)
        if set(value) == {"name", "parameters"} and rest.lstrip("; \n")[:1] in ("", "{"):
            return [_object_call(value)], rest.lstrip("; \n")
    except ValueError:
        pass
    return [], text


def _mistral(text: str, _: Tools) -> tuple[list[ToolCall], str]:
    if text.lstrip().startswith("[{"):
        values, rest = _value(text)
        return list(map(_object_call, values)), rest
    name, rest = text.split("[ARGS]", 1)
    arguments, rest = _value(rest)
    return [_call(name.partition("[CALL_ID]")[0], arguments)], rest


def _typed(text: str, name: str, key: str, tools: Tools) -> Any:
    """Tags write 7 and "7" alike, so only the tool's schema can tell them apart. Without one, JSON is JSON."""
    for function in (tool.get("function", tool) for tool in tools):
        schema = ((function.get("parameters") or {}).get("properties") or {}).get(key)
        if function.get("name") == name and isinstance(schema, dict):
            kinds = [option.get("type") for option in (schema, *schema.get("anyOf", ())) if isinstance(option, dict)]
            if "string" in str(kinds) and not ("null" in str(kinds) and text in ("null", "None")):
                return text
    try:
        return json.loads(_PYTHON.get(text, text))
    except ValueError:
        return text


def _tagged(call: str, argument: str) -> Syntax:
    whole, pair = re.compile(call, re.DOTALL), re.compile(argument, re.DOTALL)

    def read(text: str, tools: Tools) -> tuple[list[ToolCall], str]:
        if not (found := whole.match(text)) or pair.sub("", found[2]).strip():
            raise ValueError("the call's tags are broken")
        arguments = {key: _typed(value, found[1], key, tools) for key, value in pair.findall(found[2])}
        return [ToolCall(found[1], arguments)], text[found.end() :]

    return Syntax("<tool_call>", read)


HERMES = Syntax("<tool_call>", _hermes)  # Qwen2.5, Qwen3 and many more
LLAMA = Syntax('{"name"', _llama)
SYNTAXES = (
    HERMES,
    LLAMA,
    Syntax("[TOOL_CALLS]", _mistral),
    # Qwen3-Coder, Qwen3.5 and Nemotron
    _tagged(r"\s*<function=([^>\n]+)>(.*?)</function>\s*</tool_call>", r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>"),
    # GLM
    _tagged(r"\s*([\w.-]+)(.*?)</tool_call>", r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"),
)
