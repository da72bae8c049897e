"""Sandboxes on an AgentENV server or on E2B."""

from k3rl_sandbox.protocol import SandboxUnavailable

try:
    from k3rl_sandbox.e2b.box import discard, restore, start
except ImportError as error:
    raise SandboxUnavailable(
        f"The e2b back end needs E2B's SDK ({error}). In the checkout: pip install '.[e2b]'"
    ) from None

__all__ = ["discard", "restore", "start"]
