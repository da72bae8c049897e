"""Tools for those who write environments."""

from k3rl_envs.authoring.checks import check_environment

__all__ = ["check_environment"]
