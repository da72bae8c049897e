"""Follows the metrics that jobs write, and shows them as progress bars and in MLflow."""

import json
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from k3rl.tracking import Point, Tracker
from k3rl_pipelines.rundir import RunDirectory
from k3rl_pipelines.stages import Job

_LINE_SECONDS = 20  # between progress lines, where there is no terminal to draw bars on
_MIRROR_SECONDS = 10
_MIRRORED = ".mirrored"


@dataclass
class _Followed:
    bar: TaskID
    first_step: int
    started: float = field(default_factory=time.monotonic)
    printed: float = field(default_factory=time.monotonic)
    mirrored: float = field(default_factory=time.monotonic)
    offset: int = 0
    points: list[Point] = field(default_factory=list)


def _headline(row: dict[str, float]) -> str:
    names: list[str] = [name for name in ("success", "reverse_kl", "mean_tokens") if name in row] or ["loss"]
    return "  ".join(f"{name} {row[name]:.3g}" for name in names if name in row)


def _child_run(job: Job) -> str:
    return job.name if job.stage == "rl" else job.stage


def _final_points(job: Job, result: dict[str, Any]) -> list[Point]:
    figures = {f"{job.name}/seconds".removeprefix(f"{_child_run(job)}/"): result["seconds"]}
    for name, cell in result.get("cells", {}).items():
        figures |= {f"{job.arguments[0]}/{name}/{key}": cell[key] for key in ("success", "mean_tokens")}
    return [Point(name, value, 0, result["started"]) for name, value in figures.items()]


class Monitor:
    def __init__(self, run: RunDirectory, tracker: Tracker, console: Console) -> None:
        self._run, self._tracker, self._console = run, tracker, console
        self._followed: dict[Job, _Followed] = {}
        self.bars = Progress(
            TextColumn("{task.description:<22}", markup=False),
            BarColumn(20),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[headline]}"),
            console=console,
            disable=not console.is_terminal,
            refresh_per_second=2,
            speed_estimate_period=120,
            transient=True,
        )

    def start(self, job: Job, first_step: int = 0) -> None:
        self._followed[job] = _Followed(self.bars.add_task(job.name, total=None, headline=""), first_step)
        if first_step:
            self._console.print(f"{job.name:<22} goes on after step {first_step}", markup=False, highlight=False)
        self._tracker.set_status(_child_run(job), "RUNNING")

    def poll(self) -> None:
        for job, followed in self._followed.items():
            self._read(job, followed)
            if time.monotonic() - followed.mirrored > _MIRROR_SECONDS:
                self._mirror(job, followed)

    def finish(self, job: Job) -> None:
        seconds = self._run.result(job.name)["seconds"]
        self._console.print(f"{job.name:<22} done in {seconds:.0f} s", markup=False, highlight=False)
        self._end(job, "FINISHED")

    def catch_up(self, finished: Iterable[Job]) -> None:
        """Send MLflow what an earlier process finished but did not deliver."""
        for job in finished:
            if not (self._run.path / job.name / _MIRRORED).exists():
                self.start(job)
                self._end(job, "FINISHED")

    def _end(self, job: Job, status: str) -> None:
        followed = self._followed.pop(job)
        self._read(job, followed)
        self.bars.remove_task(followed.bar)
        if status == "FINISHED":
            followed.points += _final_points(job, self._run.result(job.name))
        self._mirror(job, followed)
        self._tracker.set_status(_child_run(job), status)
        if status == "FINISHED":
            self._tracker.mark(self._run.path / job.name / _MIRRORED)

    def abandon(self, status: str) -> None:
        for job in list(self._followed):
            self._end(job, status)

    def _mirror(self, job: Job, followed: _Followed) -> None:
        self._tracker.log(_child_run(job), followed.points)
        followed.points, followed.mirrored = [], time.monotonic()

    def _read(self, job: Job, followed: _Followed) -> None:
        if not (path := self._run.metrics_file(job.name)).exists():
            return
        with path.open("rb") as file:
            file.seek(followed.offset)
            lines = [line for line in file if line.endswith(b"\n")]
        if not lines:
            return
        followed.offset += sum(map(len, lines))
        for row in map(json.loads, lines):
            step, total, when = row.pop("step"), row.pop("total"), row.pop("time")
            followed.points += [Point(name, value, step, when) for name, value in row.items()]
        self.bars.update(followed.bar, completed=step, total=total, headline=_headline(row))
        if not self._console.is_terminal and (now := time.monotonic()) - followed.printed > _LINE_SECONDS:
            pace = (now - followed.started) / max(1, step - followed.first_step)
            followed.printed, left = now, timedelta(seconds=round(pace * (total - step)))
            line = f"{job.name:<22} {step}/{total}  {left} left  {_headline(row)}"
            self._console.print(line.rstrip(), markup=False, highlight=False, soft_wrap=True)
