"""Professional work: tables in, a checked table out."""

from k3rl_envs.office.environment import Office

__all__ = ["Office"]
