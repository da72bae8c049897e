"""Autonomous execution: a goal, a submission budget, and a public and a hidden verifier."""

from k3rl_envs.autonomous.environment import Autonomous

__all__ = ["Autonomous"]
