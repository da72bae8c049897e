"""A node's sandboxes: only so many are awake, and idle ones are parked on disk."""

import asyncio
import contextlib
import os
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from k3rl_sandbox import backends
from k3rl_sandbox.config import SandboxConfig
from k3rl_sandbox.protocol import Result, Sandbox, SandboxDied, SandboxError

#: `Pool.call`, or something that reaches it in another process.
Call = Callable[..., Awaitable[Any]]


def places(config: SandboxConfig) -> int:
    """By default so few that all can use their memory limit, and sharing cores does not make commands time out."""
    if config.pool.awake:
        return config.pool.awake
    if config.backend == "e2b":  # they are on other machines
        return 16
    memory = psutil.virtual_memory().total // 2**20 // 2
    return max(1, min(4 * (os.cpu_count() or 1), memory // (config.limits.memory_mib + config.limits.disk_mib)))


@dataclass
class _Entry:
    box: Sandbox | None = None  # None while it starts
    awake: bool = False  # whether it has one of the pool's places
    calls: int = 0
    used: float = 0.0
    parking: asyncio.Task[None] | None = None


class Pool:
    """A call that finds no place takes that of the longest idle sandbox, or waits. Callers choose the names."""

    def __init__(self, awake: int, park_after: float) -> None:
        self._places, self._park_after = awake, park_after
        self._entries: dict[str, _Entry] = {}
        self._awake: dict[int, _Entry] = {}
        self._queue, self._freed = asyncio.Lock(), asyncio.Event()
        self._keeper: asyncio.Task[None] | None = None

    async def call(self, name: str, method: str, *arguments: Any, **options: Any) -> Any:
        if method in ("start", "restore"):
            return await self._open(name, method, *arguments)
        if method == "close":
            return await self._close(name)
        if (entry := self._entries.get(name)) is None or entry.box is None:
            raise SandboxError("The sandbox is closed, or its pool was restarted.")
        if method == "pause":
            return await asyncio.shield(self._park(entry))
        if method == "snapshot":
            return await entry.box.snapshot(*arguments)
        if method == "fork":
            return await self._fork(entry, *arguments)
        return await self._with_place(entry, lambda: getattr(entry.box, method)(*arguments, **options))

    async def close(self) -> None:
        await asyncio.gather(*map(self._close, list(self._entries)))

    async def _open(self, name: str, how: str, source: Any) -> None:
        entry = self._entries[name] = _Entry()
        try:
            if how == "restore":
                entry.box = await backends.restore(source, paused=True)
            else:
                entry.box = await self._with_place(entry, lambda: backends.launch(source))
        except BaseException:
            await self._close(name)
            raise
        if name not in self._entries:  # it was closed while it started
            await entry.box.close()
            self._vacate(entry)

    async def _fork(self, entry: _Entry, name: str) -> None:
        assert entry.box
        twin = self._entries[name] = _Entry(await self._with_place(entry, entry.box.fork))
        if len(self._awake) < self._places:
            self._occupy(twin)
        else:
            await self._park(twin)

    async def _close(self, name: str) -> None:
        if entry := self._entries.pop(name, None):
            try:
                if entry.box:
                    await entry.box.close()
            finally:
                self._vacate(entry)

    async def _with_place(self, entry: _Entry, work: Callable[[], Awaitable[Any]]) -> Any:
        while entry.parking:
            await asyncio.shield(entry.parking)
        if not entry.awake:
            async with self._queue:  # first come, first served
                await self._find_place(entry)
        entry.calls += 1
        try:
            return await work()
        finally:
            entry.calls, entry.used = entry.calls - 1, time.monotonic()
            self._freed.set()

    async def _find_place(self, entry: _Entry) -> None:
        while not entry.awake and len(self._awake) >= self._places:
            if idle := self._idle():
                await asyncio.shield(self._park(min(idle, key=lambda other: other.used)))
            else:
                self._freed.clear()
                await self._freed.wait()
        self._occupy(entry)

    def _idle(self) -> list[_Entry]:
        return [entry for entry in self._awake.values() if not entry.calls]

    def _occupy(self, entry: _Entry) -> None:
        entry.awake, entry.used, self._awake[id(entry)] = True, time.monotonic(), entry
        if self._keeper is None:
            self._keeper = asyncio.create_task(self._park_the_idle())

    def _vacate(self, entry: _Entry) -> None:
        entry.awake = False
        self._awake.pop(id(entry), None)
        self._freed.set()

    def _park(self, entry: _Entry) -> asyncio.Task[None]:
        async def park() -> None:
            try:
                with contextlib.suppress(SandboxError, SandboxDied):  # its owner learns of it at the next call
                    if entry.box:
                        await entry.box.pause()
            finally:
                entry.parking = None
                self._vacate(entry)

        entry.parking = entry.parking or asyncio.create_task(park())
        return entry.parking

    async def _park_the_idle(self) -> None:
        while self._awake:
            await asyncio.sleep(self._park_after / 4)
            for entry in self._idle():
                if time.monotonic() - entry.used > self._park_after:
                    self._park(entry)
        self._keeper = None


class OwnPools:
    """A `Call` that stays in this process, with a pool for each event loop."""

    def __init__(self, awake: int, park_after: float) -> None:
        self._settings, self._pools = (awake, park_after), dict[asyncio.AbstractEventLoop, Pool]()

    async def __call__(self, *arguments: Any, **options: Any) -> Any:
        if (loop := asyncio.get_running_loop()) not in self._pools:
            self._pools = {other: pool for other, pool in self._pools.items() if not other.is_closed()}
            self._pools[loop] = Pool(*self._settings)
        return await self._pools[loop].call(*arguments, **options)


class Pooled:
    """A sandbox that lives in a pool."""

    def __init__(self, call: Call) -> None:
        self._call, self._name = call, uuid.uuid4().hex

    async def open(self, how: str, source: SandboxConfig | Path) -> Sandbox:
        try:
            await self._call(self._name, how, source)
        except asyncio.CancelledError:  # the pool may not have heard of that
            await self.close()
            raise
        return self

    async def run(self, command: str, timeout: float = 60, stdin: bytes = b"", *, id: str | None = None) -> Result:
        return await self._call(self._name, "run", command, timeout, stdin, id=id)

    async def read(self, path: str) -> bytes:
        return await self._call(self._name, "read", path)

    async def write(self, path: str, data: bytes) -> None:
        await self._call(self._name, "write", path, data)

    async def pause(self) -> None:
        await self._call(self._name, "pause")

    async def resume(self) -> None:
        await self._call(self._name, "resume")

    async def fork(self) -> Sandbox:
        twin = Pooled(self._call)
        await self._call(self._name, "fork", twin._name)
        return twin

    async def snapshot(self, directory: str | Path) -> None:
        await self._call(self._name, "snapshot", Path(directory).resolve())

    async def close(self) -> None:
        await self._call(self._name, "close")
