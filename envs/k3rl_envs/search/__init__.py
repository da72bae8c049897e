"""Multi-hop questions over a corpus with a full-text index."""

from k3rl_envs.search.environment import Search

__all__ = ["Search"]
