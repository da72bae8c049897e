"""Web development."""

from k3rl_envs.web.environment import Web

__all__ = ["Web"]
