"""A personal assistant: mail, notes, chat and a calendar over simulated days."""

from k3rl_envs.assistant.environment import Assistant

__all__ = ["Assistant"]
