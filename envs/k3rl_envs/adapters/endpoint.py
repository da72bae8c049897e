"""One episode's OpenAI-compatible server. It queues requests for the policy, and hands back its replies."""

import asyncio
import json
import secrets
from dataclasses import dataclass, field
from typing import Literal

from aiohttp import web

from k3rl.chat import Message
from k3rl.env import Context
from k3rl.serve import wire


class _Request(wire.ChatRequest):
    """What would constrain the policy's reply is refused. Sampling settings are the recipe's, and are ignored."""

    tool_choice: Literal["auto", "none"] | None = None
    n: Literal[1] | None = None
    logprobs: Literal[False] | None = None

    def deltas(self, reply: Message, number: int, think_tags: bool) -> list[wire.Row]:
        """The reply to an episode's request `number`."""
        text = reply.content
        for stop in self.stops:
            text = text.partition(stop)[0]
        message = wire.assistant_row(Message("assistant", text, reply.reasoning), think_tags)
        if reply.tool_calls:
            message["tool_calls"] = [
                wire.call_row(n, f"call_{number}_{n}", call.name, json.dumps(call.arguments))
                for n, call in enumerate(reply.tool_calls)
            ]
        return [wire.delta_row(0, message), wire.delta_row(0, {}, "tool_calls" if reply.tool_calls else "stop")]


@dataclass
class _Exchange:
    request: _Request
    answered: asyncio.Event = field(default_factory=asyncio.Event)
    number: int = 0  # of replies before its own
    deltas: list[wire.Row] | None = None
    listeners: int = 0  # connections that wait for the reply
    retries: int = 0
    delivered: bool = False


def _gist(messages: list[Message]) -> list[tuple[object, ...]]:
    """What a client keeps of messages, even if it drops the thinking, trims text or writes arguments anew."""
    return [(m.role, m.content.strip(), m.images, list(m.tool_calls), m.tool) for m in messages]


def _error(status: int, message: str) -> web.Response:
    return web.json_response(wire.error_row(status, message), status=status)


class Endpoint:
    def __init__(self, think_tags: bool) -> None:
        self._think_tags, self._secret = think_tags, secrets.token_urlsafe(24)
        self._exchanges: list[_Exchange] = []
        self._current: _Exchange | None = None
        self._seen = Context([])  # by the policy
        self._refusal, self._closed = "", False
        self.news = asyncio.Event()  # set when a request arrives
        application = web.Application(client_max_size=2**30)
        application.router.add_route("*", "/{secret}/v1/{route:.*}", self._handle)
        self._server = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=1)

    async def open(self) -> str:
        """Start to listen, and return the base URL."""
        await self._server.setup()
        await web.TCPSite(self._server, "127.0.0.1", 0).start()
        return f"http://127.0.0.1:{self._server.addresses[0][1]}/{self._secret}/v1"

    async def close(self) -> None:
        self._closed = True
        for exchange in self._exchanges:
            exchange.answered.set()
        await self._server.cleanup()

    @property
    def failure(self) -> str:
        """Why the reward of an agent that ends now would not be the policy's doing, if so."""
        if self._refusal:
            return f"ended after a request that cannot be served: {self._refusal}"
        if not self._exchanges:
            return "ended without a request to base_url"
        if not all(exchange.delivered for exchange in self._exchanges):
            return "gave up on a request. Turn its timeouts off, because a reply can wait for a training step"
        return ""

    def take(self) -> list[Message] | Context | None:
        """The oldest waiting request: only its new messages, if it goes on from what the policy has seen and said."""
        self._current = next((e for e in self._exchanges if e.listeners and not e.answered.is_set()), None)
        if self._current is None:
            return None
        before, self._seen = self._seen, self._current.request.context(self._think_tags)
        old, new = self._seen.messages[: len(before.messages)], self._seen.messages[len(before.messages) :]
        extends = self._seen.tools == before.tools and _gist(old) == _gist(before.messages)
        return new if extends and new and all(message.role in ("user", "tool") for message in new) else self._seen

    def answer(self, reply: Message) -> None:
        """Reply to the request that was last taken."""
        exchange = self._current
        assert exchange
        exchange.number = sum(other.answered.is_set() for other in self._exchanges)
        exchange.deltas = exchange.request.deltas(reply, exchange.number, self._think_tags)
        exchange.answered.set()
        self._seen = Context([*self._seen.messages, reply], self._seen.tools)

    def _exchange_for(self, request: _Request, retries: int) -> _Exchange:
        """An equal request is a retry if the earlier one lost its connection, or the client says so."""
        equal = [exchange for exchange in self._exchanges if exchange.request == request]
        retried = [e for e in equal if not (e.delivered or e.listeners)] + [
            e for e in equal[::-1] if e.retries < retries
        ]
        if not retried:
            self._exchanges.append(_Exchange(request))
        exchange = retried[0] if retried else self._exchanges[-1]
        exchange.retries = retries
        return exchange

    async def _handle(self, http: web.Request) -> web.Response:
        response = await self._respond(http)
        response.force_close()  # an idle connection could expire just as the event loop wakes
        return response

    async def _respond(self, http: web.Request) -> web.Response:
        if not secrets.compare_digest(http.match_info["secret"].encode(errors="replace"), self._secret.encode()):
            return _error(404, "There is no such episode.")
        route = f"{http.method} /{http.match_info['route']}"
        if route == "GET /models":
            return web.json_response({"object": "list", "data": [wire.model_row("policy")]})
        if route != "POST /chat/completions":
            self._refusal = f"{route}. Use POST /chat/completions"
            return _error(404, f"k3rl cannot serve {self._refusal}.")
        try:
            request = _Request.model_validate(wire.loads(await http.read()))
        except (ValueError, RecursionError) as error:
            self._refusal = wire.complaint(error)
            return _error(400, f"k3rl cannot serve this request: {self._refusal}.")
        retries = http.headers.get("x-stainless-retry-count", "")  # from OpenAI's own clients
        exchange, self._refusal = self._exchange_for(request, int(retries) if retries.isdecimal() else 0), ""
        exchange.listeners += 1
        self.news.set()
        try:
            if not self._closed:
                await exchange.answered.wait()
        finally:
            exchange.listeners -= 1
        if exchange.deltas is None:
            return _error(410, "The episode is over.")
        exchange.delivered = True
        response = wire.Response(request, f"chatcmpl-{exchange.number}", request.model or "policy")
        if request.stream:
            events = b"".join(map(response.event, exchange.deltas)) + response.last_events(wire.usage_row())
            return web.Response(body=events, content_type="text/event-stream")
        return web.json_response(response.whole(exchange.deltas, wire.usage_row()))
