"""The environment API."""

from k3rl.env.environment import Environment, Split
from k3rl.env.state import Attempt, Context, State, Task
from k3rl.env.tools import tool

__all__ = ["Attempt", "Context", "Environment", "Split", "State", "Task", "tool"]
