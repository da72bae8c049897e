"""Hidden tests against a model's Python, in a fresh sandbox."""

import functools
import marshal
import re
import secrets
import shlex
from pathlib import Path

from k3rl_sandbox import SandboxDied, SandboxError, Sandboxes

_FENCE = re.compile(r"^```[ \t]*(?:python3?|py)?[ \t]*\r?\n(.*?)^```", re.DOTALL | re.MULTILINE | re.IGNORECASE)


@functools.cache
def _command() -> str:
    runner = (Path(__file__).parent / "code_runner.py").read_text()
    return f"exec python3 -I -S -c {shlex.quote(runner)}"


def extract_code(response: str) -> str:
    """The last fenced block that defines something, else the last block, else the whole response."""
    blocks = _FENCE.findall(response)
    defining = [block for block in blocks if re.search(r"^(async def|def|class) ", block, re.MULTILINE)]
    return (defining or blocks or [response])[-1]


async def verify_code(response: str, tests: str, sandboxes: Sandboxes, timeout: float = 10) -> float:
    """1 if `tests` runs to its end using the response's names. Raises `SandboxError` if it could not be tried."""
    secret = secrets.token_hex(16)
    box = await sandboxes.start()
    try:
        result = await box.run(_command(), timeout, marshal.dumps((extract_code(response), tests, secret), 2))
    except SandboxDied:
        return 0.0
    finally:
        await box.close()
    if not result.stdout.startswith("ready\n"):
        raise SandboxError(f"The test runner did not start: {result.stderr.strip() or 'it timed out'}")
    return float(result.exit_code == 0 and result.stdout.endswith(secret))
