"""Sandboxes for model-written code, behind one protocol."""

from k3rl_sandbox.backends import discard, restore, start
from k3rl_sandbox.config import Image, Limits, SandboxConfig
from k3rl_sandbox.protocol import Result, Sandbox, SandboxDied, SandboxError, SandboxUnavailable
from k3rl_sandbox.provider import Sandboxes

__all__ = [
    "Image",
    "Limits",
    "Result",
    "Sandbox",
    "SandboxConfig",
    "SandboxDied",
    "SandboxError",
    "SandboxUnavailable",
    "Sandboxes",
    "discard",
    "restore",
    "start",
]
