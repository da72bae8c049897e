"""Visual reasoning: questions about a picture whose details only a Python tool can show."""

from k3rl_envs.visual.environment import Visual

__all__ = ["Visual"]
