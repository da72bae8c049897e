"""OpenAI's chat completions format, to and from k3rl's messages."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from k3rl.chat.messages import Message, ToolCall
from k3rl.env import Context

_THOUGHT = re.compile(r"<think>(.*?)</think>(.*)", re.DOTALL)


def loads(text: str | bytes) -> Any:
    """JSON can spell half a character, which no tokenizer takes. It becomes a question mark."""
    return json.loads(json.dumps(json.loads(text), ensure_ascii=False).encode(errors="replace"))


class _Text(BaseModel):
    type: Literal["text"]
    text: str = ""


class _Function(BaseModel):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(lambda a: loads(a or "{}") if isinstance(a, str) else a)]


class _Call(BaseModel):
    id: str | None = None
    function: _Function


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[_Text], BeforeValidator(_as_parts)] = []
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    name: str | None = None


class ChatRequest(BaseModel):
    """What would constrain the policy's reply is refused. Sampling settings are the recipe's, and are ignored."""

    messages: list[_Message] = Field(min_length=1)
    model: str = "policy"
    tools: list[dict[str, Any]] | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    response_format: _Text | None = None
    n: Literal[1] | None = None
    logprobs: Literal[False] | None = None
    functions: None = None

    def context(self, think_tags: bool = False) -> Context:
        """Tool results are named after their calls, and put in the calls' order."""
        placed: list[tuple[int, int, Message]] = []
        calls: dict[str | None, tuple[int, str]] = {}
        for row in self.messages:
            text, turn = "\n".join(part.text for part in row.content), placed[-1][0] if placed else 0
            if row.role == "tool":
                order, name = calls.get(row.tool_call_id, (len(calls), row.name or ""))
                placed.append((turn, order, Message("tool", text, tool=name)))
                continue
            calls = {call.id: (n, call.function.name) for n, call in enumerate(row.tool_calls or ())}
            made = tuple(ToolCall(call.function.name, call.function.arguments) for call in row.tool_calls or ())
            reasoning = row.reasoning_content or ""
            if think_tags and row.role == "assistant" and (thought := _THOUGHT.match(text)):
                reasoning, text = thought.groups()
            placed.append(
                (turn + 1, -1, Message("system" if row.role == "developer" else row.role, text, reasoning, made))
            )
        messages = [message for *_, message in sorted(placed, key=lambda entry: entry[:2])]
        return Context(messages, [] if self.tool_choice == "none" else self.tools or [])

    def completion(self, reply: Message, number: int, think_tags: bool = False) -> dict[str, Any]:
        """The response to an episode's request `number`."""
        text = reply.content
        for stop in filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()):
            text = text.partition(stop)[0]
        message = assistant_row(Message("assistant", text, reply.reasoning), think_tags)
        if reply.tool_calls:
            functions = [{"name": call.name, "arguments": json.dumps(call.arguments)} for call in reply.tool_calls]
            message["tool_calls"] = [
                {"id": f"call_{number}_{n}", "type": "function", "function": f} for n, f in enumerate(functions)
            ]
        return {
            "id": f"chatcmpl-{number}",
            "object": "chat.completion",
            "created": 0,
            "model": self.model,
            "choices": [
                {"index": 0, "message": message, "finish_reason": "tool_calls" if reply.tool_calls else "stop"}
            ],
            "usage": {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0},
        }

    def events(self, completion: dict[str, Any]) -> str:
        """The same response as a stream."""
        delta, reason = dict(completion["choices"][0]["message"]), completion["choices"][0]["finish_reason"]
        if "tool_calls" in delta:
            delta["tool_calls"] = [call | {"index": n} for n, call in enumerate(delta["tool_calls"])]
        chunks: list[dict[str, Any]] = [
            {"choices": [{"index": 0, "delta": delta, "finish_reason": None}], "usage": None},
            {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}], "usage": None},
        ]
        if (self.stream_options or {}).get("include_usage"):
            chunks.append({"choices": []})
        lines = [json.dumps(completion | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
        return "".join(f"data: {line}\n\n" for line in [*lines, "[DONE]"])


def assistant_row(reply: Message, think_tags: bool) -> dict[str, Any]:
    """The reply's text, with its thinking either in tags or in a field of its own."""
    if think_tags:
        return {"role": "assistant", "content": f"<think>{reply.reasoning}</think>{reply.content}"}
    return Message("assistant", reply.content, reply.reasoning).to_json()


def complaint(error: Exception) -> str:
    """What is wrong with a request, in a line."""
    if not isinstance(error, ValidationError):
        return f"not valid JSON ({error})"
    problem = error.errors()[0]
    return f"{'.'.join(map(str, problem['loc'])) or 'the request'}: {problem['msg']}"
