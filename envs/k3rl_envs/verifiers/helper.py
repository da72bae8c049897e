"""A process for checks that may hang or crash. It answers a line with a line, and is started again when needed."""

import atexit
import contextlib
import json
import select
import subprocess
import sys
import threading

from k3rl.errors import RunError


class Helper:
    """Runs `module`, which prints "ready" first. `unstartable` is the message if it does not."""

    def __init__(self, module: str, unstartable: str) -> None:
        self._module, self._unstartable = module, unstartable
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def ask(self, question: object, timeout: float | None = None) -> str | int:
        """The answer to a JSON value, or the process's exit status if it ended or ran out of time instead."""
        with self._lock:
            process = self._process if self._process and self._process.poll() is None else self._start()
            assert process.stdin and process.stdout
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps(question), file=process.stdin, flush=True)
            if select.select([process.stdout], [], [], timeout)[0] and (answer := process.stdout.readline()):
                return answer.strip()
            self._stop()
            return process.returncode

    def _start(self) -> subprocess.Popen[str]:
        command, pipe = [sys.executable, "-P", "-m", self._module], subprocess.PIPE
        self._process = process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        assert process.stdout
        if process.stdout.readline() != "ready\n":
            self._stop()
            raise RunError(self._unstartable)
        return process

    def _stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None
