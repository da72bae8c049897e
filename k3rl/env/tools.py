"""Tools are typed methods of an environment. Their schema comes from the signature and the docstring."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, get_type_hints

from pydantic import ConfigDict, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from k3rl.chat.messages import ToolSchema
from k3rl.images import Image

Method = TypeVar("Method", bound=Callable[..., Any])


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Tool:
    def __init__(self, method: Callable[..., Any]) -> None:
        self._method, hints = method, get_type_hints(method, include_extras=True)
        parameters = list(inspect.signature(method).parameters.values())[2:]
        fields: dict[str, Any] = {
            p.name: (hints.get(p.name, str), ... if p.default is p.empty else p.default) for p in parameters
        }
        self._arguments = create_model(method.__name__, __config__=ConfigDict(extra="forbid"), **fields)
        schema = self._arguments.model_json_schema(schema_generator=_Untitled)
        function = {
            "name": method.__name__,
            "description": inspect.getdoc(method) or "",
            "parameters": {k: v for k, v in schema.items() if k not in ("title", "additionalProperties")},
        }
        self.schema: ToolSchema = {"type": "function", "function": function}

    async def call(self, environment: Any, state: Any, arguments: dict[str, Any]) -> list[str | Image]:
        """Wrong arguments are the policy's mistake, so it gets the message as the tool's result."""
        try:
            checked = self._arguments.model_validate(arguments)
        except ValidationError as error:
            return ["error: " + "; ".join(f"{e['loc'][0]}: {e['msg']}" for e in error.errors())]
        result = self._method(environment, state, **dict(checked))
        result = await result if inspect.isawaitable(result) else result
        has_images = isinstance(result, list | tuple) and any(isinstance(part, Image) for part in result)
        return [part if isinstance(part, Image) else str(part) for part in (result if has_images else [result])]


def tool(method: Method) -> Method:
    """Offer the method `(self, state, <typed arguments>)` to the policy. It may be async.

    It returns text, an `Image`, or a list of both.
    """
    method.__dict__["tool"] = Tool(method)
    return method


def tools_of(owner: object) -> dict[str, Tool]:
    methods = inspect.getmembers(type(owner), inspect.isfunction)
    return {name: method.__dict__["tool"] for name, method in methods if "tool" in method.__dict__}
