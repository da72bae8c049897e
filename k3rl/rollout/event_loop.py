"""The two threads of a rank: one runs the environments, and the other decodes and trains.

Environments get the thread that opened the loop, which in a job is the main one. Only there can a reward set an
alarm, as math-verify does, and only there can a runaway regular expression be interrupted.
"""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

import torch

from k3rl.process import release_idle_threads

T = TypeVar("T")


class _Loop(asyncio.SelectorEventLoop):
    async def shutdown_default_executor(self, *_: object) -> None:
        """Do not wait for threads, since one that an overdue call left behind may never end."""


class EventLoop:
    """Open inside `with`. Nested blocks share it, so training's episodes go on during a held-out evaluation."""

    def __init__(self) -> None:
        self._users = 0

    def __enter__(self) -> Self:
        if not self._users:
            release_idle_threads()
            self._runner = asyncio.Runner(loop_factory=_Loop)
            gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1  # a new thread does not inherit it
            self._compute = ThreadPoolExecutor(1, "compute", torch.cuda.set_device, (gpu,))
            self._polling = ThreadPoolExecutor(1, "polling")
        self._users += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._users -= 1
        if not self._users:
            self._compute.shutdown()
            self._polling.shutdown()
            self._runner.close()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run the environments until `work` is done."""
        return self._runner.run(work)

    def start_computing(self, work: Callable[[], T]) -> Future[T]:
        return self._compute.submit(work)

    async def compute(self, work: Callable[[], T], is_remote: bool = False) -> T:
        """Do `work` on the compute thread. If it only waits for another process, it need not queue behind an update."""
        return await asyncio.wrap_future((self._polling if is_remote else self._compute).submit(work))

    def run_beside(self, work: Callable[[], T]) -> T:
        """Run the environments while the compute thread does `work`."""
        return self.run(self.compute(work))
