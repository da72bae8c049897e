"""A time limit for code on the event loop, whether it awaits or blocks.

Time is counted in beats of the loop, so none passes while the loop stands still or other code holds it. Code that
itself holds the loop is interrupted by a signal. A thread would not do for it, since many reward functions set alarms.
"""

import asyncio
import functools
import os
import signal
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

_BEAT_SECONDS = 0.1
_MOST_ROUNDS = 1000
_SIGNAL = signal.SIGURG  # which is ignored by default, and which nothing else here uses


class Overdue(BaseException):
    """Not an Exception, so that it passes through the `except Exception` of the code that it interrupts."""


class Loop(asyncio.SelectorEventLoop):
    _ready: deque[asyncio.Handle]

    async def catch_up(self) -> None:
        """Run all that can run now. One call may take many rounds of the loop, and must not pay a token for each."""
        for _ in range(_MOST_ROUNDS):
            await asyncio.sleep(0)
            if not self._ready:
                return

    async def shutdown_default_executor(self, *_: object) -> None:
        """Do not wait for threads, since one that an overdue call left behind may never end."""


def run(work: Coroutine[Any, Any, None]) -> None:
    with asyncio.Runner(loop_factory=Loop) as runner:
        runner.run(work)


@dataclass(eq=False)
class _Limit:
    loop: asyncio.AbstractEventLoop
    seconds: float
    beats: int = 0
    seen: tuple[asyncio.Task[Any] | None, int] = (None, 0)  # the running task and the beats, at the last look
    held: float = 0  # seconds for which those have not changed
    interrupts: int = 0

    @property
    def is_blocked(self) -> bool:
        return self.held >= self.seconds + self.interrupts  # each interrupt gets a second to unwind


_watched: set[_Limit] = set()
_current: ContextVar[_Limit] = ContextVar("limit")  # the tasks that limited code starts inherit it


def _watch(main: int) -> None:
    while True:
        time.sleep(_BEAT_SECONDS)
        for limit in list(_watched):
            now = asyncio.current_task(limit.loop), limit.beats
            limit.held, limit.seen = limit.held + _BEAT_SECONDS if now[0] and now == limit.seen else 0, now
            if limit.is_blocked:
                signal.pthread_kill(main, _SIGNAL)


def _interrupt(*_: object) -> None:
    limit = _current.get(None)
    if limit and limit in _watched and limit.is_blocked and limit.seen[0] is asyncio.current_task(limit.loop):
        limit.interrupts += 1
        raise Overdue


@functools.cache
def _start_watching(process: int) -> None:
    signal.signal(_SIGNAL, _interrupt)
    # A regular expression keeps every other thread waiting, until a timer makes it run a handler.
    signal.signal(signal.SIGVTALRM, _interrupt)
    signal.siginterrupt(signal.SIGVTALRM, False)
    threading.Thread(target=_watch, args=(threading.get_ident(),), daemon=True).start()


@asynccontextmanager
async def time_limit(seconds: float) -> AsyncIterator[None]:
    """Raises `Overdue`. Code that blocks can be interrupted only on the main thread."""
    limit, timeout = _Limit(loop := asyncio.get_running_loop(), seconds), asyncio.timeout(None)
    timer: asyncio.TimerHandle

    def beat() -> None:
        nonlocal timer
        limit.beats += 1
        if limit.beats * _BEAT_SECONDS > seconds:
            timeout.reschedule(loop.time())
        else:
            timer = loop.call_later(_BEAT_SECONDS, beat)

    if threading.current_thread() is threading.main_thread():
        _start_watching(os.getpid())
        if not _watched:
            signal.setitimer(signal.ITIMER_VIRTUAL, _BEAT_SECONDS, _BEAT_SECONDS)
        _watched.add(limit)
    timer, token = loop.call_later(_BEAT_SECONDS, beat), _current.set(limit)
    try:
        async with timeout:
            yield
    except TimeoutError:
        if not timeout.expired():
            raise
    finally:
        _watched.discard(limit)
        if not _watched:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        _current.reset(token)
        timer.cancel()
    if timeout.expired() or limit.interrupts:  # even if the code swallowed that, and went on to give a result
        raise Overdue
