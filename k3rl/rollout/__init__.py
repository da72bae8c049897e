"""Episodes, and the scheduler that runs them against an engine."""

from k3rl.rollout.episode import Ending, Episode
from k3rl.rollout.runner import RolloutConfig, Runner

__all__ = ["Ending", "Episode", "RolloutConfig", "Runner"]
