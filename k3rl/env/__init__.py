"""The environment API."""

from k3rl.env.environment import Environment, Split, State, Task
from k3rl.env.tools import tool

__all__ = ["Environment", "Split", "State", "Task", "tool"]
