"""What becomes of an episode whose sandbox, service or reward fails, and when that stops the run."""

import logging
import traceback
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from k3rl.errors import BadReward, InputError, Outage, RunError
from k3rl.rollout.episode import Ending, Episode, scored
from k3rl.rollout.watchdog import Overdue, time_limit
from k3rl_sandbox import SandboxDied, SandboxError, SandboxUnavailable

_log = logging.getLogger(__name__)
FAILURES = SandboxError, SandboxDied, Outage, BadReward
REWARD_SECONDS = 600
_MOST_LOST_IN_A_ROW = 8  # tasks, so that one bad task cannot stop a run
_WINDOW, _MOST_LOST_IN_WINDOW = 256, 64  # episodes


@asynccontextmanager
async def rewarding(name: str, seconds: float) -> AsyncIterator[None]:
    """Turn a crash or a hang of the reward function `name` into a `BadReward`."""
    try:
        async with time_limit(seconds):
            yield
    except Overdue:
        raise BadReward(f"{name} did not return in {seconds:g} seconds (rollout.reward_seconds).") from None
    except (InputError, RunError, SandboxError, SandboxDied):
        raise
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise BadReward(f"{name} raised {error!r} in {frame.filename}, line {frame.lineno}.") from error


def lose(episodes: Sequence[Episode], reason: object) -> None:
    """Leave out attempts at one task."""
    which, task = "An episode" if len(episodes) == 1 else "A group", episodes[0].task
    _log.warning("%s of %s task %s (%r) is lost: %s", which, episodes[0].domain, task.id, task.prompt[:60], reason)
    for episode in episodes:
        episode.ending, episode.score, episode.success, episode.failure = Ending.LOST, 0.0, False, str(reason)


def goes_again(episode: Episode, error: Exception, has_tries: bool) -> bool:
    """Count a retry, or lose the episode. A bad reward is not tried again, since the answer would be the same."""
    if isinstance(error, SandboxUnavailable):
        raise error
    if has_tries and not isinstance(error, BadReward):
        episode.retries += 1
        return True
    lose([episode], error)
    return False


def _give_up(episode: Episode) -> RunError:
    return RunError(
        f"A reward, a sandbox or a service keeps failing, last on {episode.domain} task {episode.task.id}: "
        f"{episode.failure}"
    )


def require_scores(episodes: Sequence[Episode]) -> None:
    if episodes and not scored(episodes):
        raise _give_up(episodes[-1])


class Losses:
    """Raises once failures are the rule. Only an answered episode speaks against that: no other meets the reward."""

    def __init__(self) -> None:
        self._in_a_row: set[str] = set()
        self._recent: deque[tuple[Ending | None, str]] = deque(maxlen=_WINDOW)

    def note(self, episode: Episode) -> None:
        self._recent.append((episode.ending, episode.task.id))
        if episode.ending is Ending.ANSWERED:
            self._in_a_row.clear()
        elif episode.ending is Ending.LOST:
            self._in_a_row.add(episode.task.id)
            lost = [task for ending, task in self._recent if ending is Ending.LOST]
            answered = sum(ending is Ending.ANSWERED for ending, _ in self._recent)
            mostly = len(lost) >= max(_MOST_LOST_IN_WINDOW, answered) and len(set(lost)) > 1
            if mostly or len(self._in_a_row) >= _MOST_LOST_IN_A_ROW:
                raise _give_up(episode)
