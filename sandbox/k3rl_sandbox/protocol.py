"""What every sandbox back end offers."""

from dataclasses import dataclass
from typing import Protocol

from pydantic import BaseModel, ConfigDict, Field


class SandboxError(RuntimeError):
    """The sandbox itself failed. This says nothing of the code inside it, so it is never a reward."""


class SandboxUnavailable(SandboxError):
    """The back end cannot run on this machine. The message says how to get it."""


class Limits(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    memory_mib: int = Field(default=1024, ge=32)  # of each process
    processes: int = Field(default=64, ge=4)
    file_mib: int = Field(default=64, ge=1)  # of each file
    output_kib: int = Field(default=1024, ge=1)  # of each stream; more ends the command


@dataclass(frozen=True)
class Result:
    exit_code: int  # 128 + the signal's number if one ended the command
    stdout: str
    stderr: str
    timed_out: bool = False
    truncated: bool = False  # the command was ended for writing too much


class Sandbox(Protocol):
    """A relative path is in the working directory. A path that cannot be used raises `OSError`."""

    async def run(self, command: str, timeout: float = 60, stdin: bytes = b"") -> Result:
        """Run a shell command in the working directory."""

    async def read(self, path: str) -> bytes: ...

    async def write(self, path: str, data: bytes) -> None:
        """Create or replace a file, and any folders above it."""

    async def close(self) -> None:
        """End the sandbox's processes and delete its files."""
