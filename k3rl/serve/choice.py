"""One of a request's replies, from sampled tokens to deltas."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile

from k3rl.chat import ChatFormat, Message, ToolCall
from k3rl.chat.reader import Piece, reader_for, scan
from k3rl.engine import Completion, Request
from k3rl.errors import RunError
from k3rl.serve.request import ServedRequest
from k3rl.serve.wire import Row, call_row, delta_row


def call_opening(chat: ChatFormat, reasoning: str, tools: Sequence[str]) -> list[int]:
    """The tokens that all replies share which think `reasoning` and then call one of `tools`."""
    calls = [ToolCall(tool, arguments) for tool in tools for arguments in ({}, {"a": 0})]
    columns = zip(*(chat.reply(Message("assistant", "", reasoning, [call])) for call in calls))
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]


class Choice:
    """`send` gets each delta, or the error that ends the reply.

    Where a call is forced, the model first thinks freely, and is then asked again with the call's opening written.
    """

    def __init__(
        self,
        chat: ChatFormat,
        asked: ServedRequest,
        index: int,
        first: Request,
        send: Callable[[Row | Exception], None],
    ) -> None:
        self._chat, self._asked, self._index, self._first, self.send = chat, asked, index, first, send
        self._reader, self._must_call = reader_for(chat, asked.tools or ()), bool(asked.forced)
        self._thought: list[str] = []
        self._tokens: list[Row] = []  # log-probabilities that wait for a delta
        self._held = ""  # content that may yet become a stop sequence
        self._read = self._calls = self.sampled = self.reasoned = 0
        self.cached: int | None = None
        self.request: Request | None = first  # what the engine should be working on; None once the reply has ended
        send(delta_row(index, {"role": "assistant", "content": ""}))
        if self._must_call and not self._reader.thinking:
            self._force_call()

    def advance(self, progress: Completion) -> None:
        """Read what `request` has so far."""
        request = self.request
        while request and self.request is request and self._read < len(progress.tokens):
            if self.cached is None:
                self.cached = min(progress.cached, len(self._first.tokens))
            self._read += 1
            self._take(progress.tokens[self._read - 1], progress.logprobs[self._read - 1])
            if self.request is request and self._read == request.max_tokens:
                self._finish("length")

    def _take(self, token: int, logprob: float) -> None:
        self.sampled += 1
        if self._asked.logprobs:
            text = self._chat.decode([token])
            spelled = None if "\ufffd" in text else list(text.encode())
            self._tokens.append({"token": text, "logprob": logprob, "bytes": spelled, "top_logprobs": []})
        pieces, stopped = self._reader.read(token), token in self._chat.stop_tokens
        self.reasoned += self._reader.thinking
        for piece in pieces:
            if piece.kind == "reasoning_content":
                self._thought.append(piece.text)
                self._delta({piece.kind: piece.text})
            elif self.request and not self._must_call:
                self._call(piece) if piece.kind == "call" else self._say(piece.text)
        if self._must_call and (stopped or not self._reader.thinking):
            self._force_call()
        elif stopped and self.request:
            self._finish("stop")

    def _say(self, text: str) -> None:
        text, stop, held = scan(self._held + text, self._asked.stops)
        self._held = "" if stop else held
        if text:
            self._delta({"content": text})
        if stop:
            self._finish("stop")

    def _call(self, piece: Piece) -> None:
        if self._asked.tool_choice == "none":
            return self._finish("stop")
        self._delta({"tool_calls": [call_row(self._calls, f"call_{secrets.token_hex(12)}", piece.tool, piece.text)]})
        self._calls += 1
        if self._asked.one_call:
            self._finish("stop")

    def _force_call(self) -> None:
        first, opening = self._first, call_opening(self._chat, "".join(self._thought), self._asked.forced)
        self._reader, self._must_call, self._read = reader_for(self._chat, self._asked.tools or ()), False, 0
        for token in opening:
            self._reader.read(token)
        if (room := first.max_tokens - max(self.sampled, len(opening))) < 1:
            return self._finish("length")
        self.request = replace(first, tokens=[*first.tokens, *opening], max_tokens=room)

    def _delta(self, delta: Row, finish: str | None = None) -> None:
        tokens, self._tokens = self._tokens, []
        self.send(delta_row(self._index, delta, finish, tokens))

    def _finish(self, reason: str) -> None:
        self.request = None
        if reason == "stop" and self._asked.forced and not self._calls:
            return self.send(RunError("The model did not complete the call that tool_choice demands. Try again."))
        if self._held:
            self._delta({"content": self._held})
        self._delta({}, "tool_calls" if reason == "stop" and self._calls else reason)
