"""math-verify in a process of its own, because only killing it can stop a huge computation."""

import atexit
import json
import logging
import resource
import select
import subprocess
import sys
import threading

from k3rl.errors import RunError

TIMEOUT_SECONDS = 5


class _Helper:
    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def equal(self, given: str, gold: str) -> bool:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._start()
            assert self._process and self._process.stdin and self._process.stdout
            print(json.dumps([given, gold]), file=self._process.stdin, flush=True)
            answered = select.select([self._process.stdout], [], [], TIMEOUT_SECONDS)[0]
            verdict = self._process.stdout.readline() if answered else ""
            if not verdict:
                self._stop()
            return verdict == "True\n"

    def _start(self) -> None:
        pipe = subprocess.PIPE
        self._process = subprocess.Popen([sys.executable, "-P", "-m", __name__], stdin=pipe, stdout=pipe, text=True)
        assert self._process.stdout
        if self._process.stdout.readline() != "ready\n":
            raise RunError("math-verify could not start. Install it again with `pip install math-verify`.")

    def _stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None


symbolic_equal = _Helper().equal


def _serve() -> None:
    from math_verify import LatexExtractionConfig, parse, verify

    def read(text: str) -> list[object]:
        return parse(f"\\boxed{{{text.strip('$')}}}", [LatexExtractionConfig()], parsing_timeout=None)

    logging.disable()
    read("x+1")
    print("ready", flush=True)
    for line in sys.stdin:
        # If the parent dies in the middle of a huge computation, the kernel ends it.
        used = resource.getrusage(resource.RUSAGE_SELF)
        deadline = int(used.ru_utime + used.ru_stime) + 2 * TIMEOUT_SECONDS
        resource.setrlimit(resource.RLIMIT_CPU, (deadline, resource.getrlimit(resource.RLIMIT_CPU)[1]))
        given, gold = json.loads(line)
        print(bool(verify(read(gold), read(given), timeout_seconds=None)), flush=True)


if __name__ == "__main__":
    _serve()
