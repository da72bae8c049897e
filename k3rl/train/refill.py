"""A group whose rewards are all equal teaches nothing, so its step draws another problem in its place."""

from collections.abc import Callable
from dataclasses import dataclass

from k3rl.rollout import Group, PartialRollouts, scored
from k3rl.team import Team
from k3rl.train.updates import Graded


@dataclass(frozen=True)
class Refill:
    rewards: Callable[[int, Group], list[float]]  # of a ranked group, at a step
    limit: int  # more problems in one step

    def draw(self, rollouts: PartialRollouts, step: int, rank: Callable[[list[Group]], None], team: Team) -> bool:
        """Start a problem for each all-equal group that has had none yet. Returns whether any member did."""
        rank(complete := list(rollouts.complete().values()))
        groups = filter(None, map(scored, complete))
        equal = sum(team.gather([sum(len(set(self.rewards(step, group))) == 1 for group in groups)]))
        drawn = rollouts.top_up(max(0, min(equal, self.limit) - rollouts.refilled))
        rollouts.refilled += drawn
        return drawn > 0


def unequal(groups: list[list[Graded]]) -> list[list[Graded]]:
    """What is left to train on. The others count in the step's metrics, but not in its loss's mean."""
    return [group for group in groups if any(gains.any() for episode in group for _, gains in episode)]
