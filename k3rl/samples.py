"""What a training job keeps of each step for people to look at. Reading it needs no torch.

`STEP.jsonl` holds a line that summarises the step's kept episodes, then a line for each of them.
`STEP.load.json` holds each routed expert's share of the step's tokens.
"""

import json
from itertools import islice
from pathlib import Path
from typing import Any

from k3rl.errors import InputError
from k3rl.files import remove, write_lines

FORMAT = 1
EPISODES, LOAD = ".jsonl", ".load.json"
_DETAILS = ("conversations", "contexts")
Row = dict[str, Any]


def step_file(folder: Path, step: int, kind: str = EPISODES) -> Path:
    return folder / f"{step:08}{kind}"


def kept_steps(folder: Path, kind: str = EPISODES) -> list[int]:
    return sorted(int(path.name[:8]) for path in folder.glob("[0-9]" * 8 + kind))


def is_spaced(step: int, total: int, count: int) -> bool:
    """Whether `step` is one of at most `count` that are spread evenly up to the last."""
    return step * count // total > (step - 1) * count // total


def write_episodes(folder: Path, step: int, time: float, episodes: list[Row]) -> None:
    summaries = [{key: value for key, value in row.items() if key not in _DETAILS} for row in episodes]
    details = ({key: row[key] for key in _DETAILS} for row in episodes)
    write_lines(step_file(folder, step), [{"version": FORMAT, "time": time, "episodes": summaries}, *details])


def write_load(folder: Path, step: int, load: list[list[float]]) -> None:
    write_lines(step_file(folder, step, LOAD), [{"version": FORMAT, "load": load}])


def _line(path: Path, number: int) -> Row:
    try:
        with path.open("rb") as file:
            row = json.loads(next(islice(file, number, None)))
    except (OSError, ValueError, StopIteration):
        raise InputError(f"{path} is missing or damaged.") from None
    if not number and row.get("version") != FORMAT:
        raise InputError(f"{path} was written by a newer k3rl. Upgrade k3rl to read it.")
    return row


def read_summaries(folder: Path, step: int) -> list[Row]:
    head = _line(step_file(folder, step), 0)
    return [row | {"step": step, "number": n, "time": head["time"]} for n, row in enumerate(head["episodes"])]


def read_episode(folder: Path, step: int, number: int) -> Row:
    if not 0 <= number < len(summaries := read_summaries(folder, step)):
        raise InputError(f"{step_file(folder, step)} has no episode {number}.")
    return summaries[number] | _line(step_file(folder, step), number + 1)


def read_load(folder: Path, step: int) -> list[list[float]]:
    """[routed layers, experts], in multiples of an even share."""
    return _line(step_file(folder, step, LOAD), 0)["load"]


def rewind(folder: Path, steps: int) -> None:
    """Remove all but the first `steps` steps."""
    for path in list(folder.glob("*")):
        if not path.name[:8].isdigit() or int(path.name[:8]) > steps:
            remove(path)
