"""Running one host process under limits on time and output."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field

from k3rl_sandbox.protocol import SandboxError


@dataclass
class Outcome:
    exit_code: int = 0
    stdout: bytearray = field(default_factory=bytearray)
    stderr: bytearray = field(default_factory=bytearray)
    timed_out: bool = False
    truncated: bool = False


async def run_process(argv: Sequence[str], stdin: bytes, timeout: float, output_limit: int) -> Outcome:
    pipe, outcome = asyncio.subprocess.PIPE, Outcome()
    try:
        process = await asyncio.create_subprocess_exec(
            *argv, stdin=pipe, stdout=pipe, stderr=pipe, env={}, cwd="/", start_new_session=True
        )
    except OSError as error:
        raise SandboxError(f"{argv[0]} could not start: {error}") from error

    def kill() -> None:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    async def drain(stream: asyncio.StreamReader, kept: bytearray) -> None:
        while chunk := await stream.read(2**16):
            kept += chunk
            if len(kept) > output_limit:
                del kept[output_limit:]
                outcome.truncated = True
                kill()

    assert process.stdin and process.stdout and process.stderr
    process.stdin.write(stdin)
    process.stdin.close()
    ended = asyncio.gather(drain(process.stdout, outcome.stdout), drain(process.stderr, outcome.stderr), process.wait())
    try:
        # Time is counted in slices, so a stall of this event loop is not charged to the command.
        slices = max(1, round(timeout / 0.25))
        for _ in range(slices):
            if (await asyncio.wait([ended], timeout=timeout / slices))[0]:
                break
        else:
            outcome.timed_out = True
    finally:
        kill()
        *_, code = await ended
    outcome.exit_code = 128 - code if code < 0 else code
    return outcome
