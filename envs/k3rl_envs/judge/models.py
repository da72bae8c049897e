"""A model that k3rl consults and does not train: behind an OpenAI-compatible endpoint, or in this process."""

import json
import os
from collections.abc import Sequence
from typing import Any, Protocol

import httpx
from pydantic import Field

from k3rl.chat import Message
from k3rl.errors import InputError, Outage
from k3rl.settings import Settings


class ModelConfig(Settings):
    model: str = Field(min_length=1)  # its name at `url`; without one, a folder or a Hub name
    url: str | None = Field(default=None, pattern=r"^https?://[^\s/@?#]+(/[^\s?#]*)?$")  # so it can hold no password
    key_variable: str = "K3RL_API_KEY"
    extra: dict[str, Any] = Field(default_factory=dict)  # more fields for each request; null removes one
    device: str = "cpu"
    max_tokens: int = Field(default=2048, ge=1)
    temperature: float = Field(default=0.6, ge=0)
    concurrency: int = Field(default=8, ge=1)
    timeout: float = Field(default=300, gt=0)  # seconds
    retries: int = Field(default=2, ge=0)
    backoff: float = Field(default=2, ge=0)  # seconds after a failed call, doubled each time


class Model(Protocol):
    def complete(self, messages: Sequence[Message], seed: int) -> str:
        """The assistant's whole reply, or `Outage`. It blocks, and may be called from many threads."""


def open_model(config: ModelConfig) -> Model:
    if config.url:
        return Endpoint(config)
    from k3rl_envs.judge.local import Local  # it needs torch

    return Local(config)


class Endpoint:
    """Errors quote neither the server nor the HTTP library, because either may repeat the key."""

    def __init__(self, config: ModelConfig) -> None:
        self._config, self._url = config, f"{str(config.url).rstrip('/')}/chat/completions"
        self._client = httpx.Client(timeout=config.timeout, limits=httpx.Limits(max_connections=config.concurrency))

    def complete(self, messages: Sequence[Message], seed: int) -> str:
        config, headers = self._config, {"Content-Type": "application/json"}
        if key := os.environ.get(config.key_variable, "").strip():
            headers["Authorization"] = f"Bearer {key}"
        body = config.model_dump(include={"model", "max_tokens", "temperature"})
        body |= {"messages": [message.to_json() for message in messages], "seed": seed % 2**31} | config.extra
        content = json.dumps({name: value for name, value in body.items() if value is not None})
        try:
            response = self._client.post(self._url, content=content, headers=headers)
        except httpx.InvalidURL:
            raise InputError(f"{config.url} is not an address. Give one such as http://HOST:PORT/v1.") from None
        except (httpx.HTTPError, UnicodeError) as error:
            raise Outage(f"{self._url} failed with {type(error).__name__}") from None
        if (status := response.status_code) in (401, 403):
            raise InputError(f"{self._url} answered {status}. Put a valid key in the variable {config.key_variable}.")
        if status == 404:
            raise InputError(f"{self._url} answered 404. Check the address, and that it serves {config.model}.")
        if status != 200:
            raise Outage(f"{self._url} answered {status}")
        try:
            choice = response.json()["choices"][0]
            text, cut = choice["message"]["content"], choice.get("finish_reason") == "length"
        except (ValueError, LookupError, TypeError):
            raise Outage(f"{self._url} did not answer with a chat completion") from None
        if cut or not isinstance(text, str):
            raise Outage(f"{config.model} did not finish a reply within max_tokens")
        return text
