"""The choice of back end."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from k3rl_sandbox.bubblewrap import Bubblewrap
from k3rl_sandbox.protocol import Limits, Sandbox

Backend = Literal["bubblewrap"]


class SandboxConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    backend: Backend = "bubblewrap"
    limits: Limits = Limits()

    async def start(self) -> Sandbox:
        """Start a sandbox, or raise `SandboxUnavailable`. Nothing ever runs on the host instead."""
        return Bubblewrap(self.limits)


async def start(backend: Backend = "bubblewrap", *, limits: Limits | None = None) -> Sandbox:
    return await SandboxConfig(backend=backend, limits=limits or Limits()).start()
