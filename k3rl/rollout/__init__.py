"""Episodes, and the scheduler that runs them against an engine."""

from k3rl.rollout.episode import Ending, Episode, scored
from k3rl.rollout.partial import Group, PartialRollouts
from k3rl.rollout.runner import RolloutConfig, Runner
from k3rl.rollout.scheduler import Scheduler

__all__ = ["Ending", "Episode", "Group", "PartialRollouts", "RolloutConfig", "Runner", "Scheduler", "scored"]
