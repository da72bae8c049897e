"""Sandboxes for model-written code, behind one protocol."""

from k3rl_sandbox.config import SandboxConfig, start
from k3rl_sandbox.protocol import Limits, Result, Sandbox, SandboxError, SandboxUnavailable

__all__ = ["Limits", "Result", "Sandbox", "SandboxConfig", "SandboxError", "SandboxUnavailable", "start"]
