"""Checkpoints of a policy's training. Each is a numbered folder, whole once it has `progress.json`."""

import asyncio
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import Field

import k3rl_sandbox
from k3rl.errors import InputError, RunError
from k3rl.files import read_json, write_json
from k3rl.rollout.saved import SANDBOX
from k3rl.settings import Settings
from k3rl.team import SOLO, Team

FORMAT = 1
EPISODES = "episodes"
_PROGRESS = "progress.json"
_LEAST_SECONDS_IN_A_STEP = 10


class CheckpointConfig(Settings):
    seconds: float = Field(default=120, ge=0)  # between checkpoints; 0 saves after every step


@dataclass(frozen=True)
class Progress:
    step: int = 0  # steps finished
    drawn: int = 0  # problems started
    in_step: bool = False  # whether the next step's problems are among those


def progress(checkpoint: Path) -> Progress:
    stored = read_json(checkpoint / _PROGRESS)
    if stored.pop("version", None) != FORMAT:
        raise InputError(f"{checkpoint} was written by a newer k3rl. Upgrade k3rl to go on with it.")
    return Progress(**stored)


def latest(folder: Path) -> Path | None:
    return max((file.parent for file in folder.glob(f"*/{_PROGRESS}")), default=None)


def prune(folder: Path, keep: Path | None = None) -> None:
    """Delete the checkpoints in `folder`, with any snapshots that they hold on a server."""

    async def discard(snapshots: list[Path]) -> None:
        for snapshot in snapshots:
            await k3rl_sandbox.discard(snapshot)

    for checkpoint in set(folder.glob("*")) - {keep}:
        (checkpoint / _PROGRESS).unlink(missing_ok=True)
        asyncio.run(discard(list(checkpoint.glob(f"{EPISODES}/*/{SANDBOX}"))))
        shutil.rmtree(checkpoint, ignore_errors=True)


class Checkpoints:
    """Every member of the team makes the same calls, and all can reach `folder`."""

    def __init__(self, folder: Path, config: CheckpointConfig, team: Team = SOLO) -> None:
        self.folder, self._seconds, self._team, self._last = folder, config.seconds, team, time.monotonic()

    def is_due(self) -> bool:
        return any(self._team.gather([time.monotonic() - self._last >= self._seconds]))

    @property
    def deadline(self) -> float:
        """When a step that is still playing should stop for a checkpoint."""
        return self._last + max(self._seconds, _LEAST_SECONDS_IN_A_STEP)

    @contextmanager
    def writing(self, reached: Progress) -> Iterator[Path]:
        """Yield the new checkpoint's folder. The old one is deleted only when the new one is whole."""
        previous = latest(self.folder)
        path = self.folder / f"{int(previous.name) + 1 if previous else 1:08}"
        try:
            if self._team.leads:
                prune(self.folder, previous)
                path.mkdir(parents=True)
            self._team.gather([None])
            yield path
            self._team.gather([None])
            if self._team.leads:
                write_json(path / _PROGRESS, {"version": FORMAT} | asdict(reached))
                prune(self.folder, path)
        except OSError as error:
            raise RunError(f"The checkpoint {path} could not be written: {error}. The one before is kept.") from error
        self._team.gather([None])
        self._last = time.monotonic()
