"""The run directory, which is the truth about a run. A job is finished once its `done.json` exists."""

import fcntl
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from k3rl.errors import InputError
from k3rl.files import read_json, write_json, write_lines
from k3rl.train import checkpoint
from k3rl_pipelines.recipe import Recipe
from k3rl_pipelines.stages import folders_shaped_by

FORMAT = 1


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().resolve()

    def model(self, job: str) -> Path:
        return self.path / job / "model"

    def checkpoints(self, job: str) -> Path:
        return self.path / job / "checkpoints"

    def recipe(self) -> Recipe:
        """The one that was last run here."""
        if not (self.path / "run.json").exists():
            raise InputError(f"{self.path} is not a k3rl run. Give the folder that `k3rl run` wrote.")
        return Recipe.model_validate(self._manifest()["recipe"])

    def _manifest(self) -> dict[str, Any]:
        if (stored := read_json(self.path / "run.json")).get("version") != FORMAT:
            raise InputError(f"{self.path} was written by a newer k3rl. Upgrade k3rl to go on with it.")
        return stored

    def metrics_file(self, job: str) -> Path:
        return self.path / job / "metrics.jsonl"

    def metrics(self, job: str) -> list[dict[str, float]]:
        lines = path.read_text().splitlines(keepends=True) if (path := self.metrics_file(job)).exists() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]

    def is_done(self, job: str) -> bool:
        return (self.path / job / "done.json").exists()

    def result(self, job: str) -> dict[str, Any]:
        return read_json(self.path / job / "done.json")

    def rewind(self, job: str) -> int:
        """Remove what an interrupted attempt at `job` left after its last checkpoint. Returns the steps kept."""
        if not (latest := checkpoint.latest(self.checkpoints(job))):
            checkpoint.prune(self.checkpoints(job))
            shutil.rmtree(self.path / job, ignore_errors=True)
            (self.path / job).mkdir(parents=True)
            return 0
        steps = checkpoint.progress(latest).step
        write_lines(self.metrics_file(job), [row for row in self.metrics(job) if row["step"] <= steps])
        return steps

    def finish(self, job: str, result: dict[str, Any]) -> None:
        write_json(self.path / job / "done.json", result)
        checkpoint.prune(self.checkpoints(job))
        shutil.rmtree(self.checkpoints(job), ignore_errors=True)

    def check(self, settings: dict[str, Any]) -> None:
        """Refuse a folder that is not a run, or whose finished jobs or checkpoints came from other settings."""
        if not (self.path / "run.json").exists():
            if self.path.is_file() or any(not file.name.startswith(".") for file in self.path.glob("*")):
                raise InputError(f"{self.path} is not empty and is not a k3rl run. Choose another --out.")
            return
        stored, marks = self._manifest(), ("**/done.json", "**/checkpoints/*/progress.json")
        finished = [f for f in folders_shaped_by("seed") if any(any((self.path / f).glob(mark)) for mark in marks)]
        changes, stale = [], set()
        # A key that only one side has is new in this release, unless it belongs to a domain or a section.
        for key in sorted(stored["settings"].keys() | settings.keys()):
            before, now = stored["settings"].get(key), settings.get(key)
            is_new = key not in stored["settings"] and not key.startswith(("domains.", "model."))
            if before != now and not is_new and (hit := set(folders_shaped_by(key)) & set(finished)):
                changes.append(f"  {key}: {before} -> {now}")
                stale |= hit
        if changes:
            folders = ", ".join(stage for stage in finished if stage in stale)
            raise InputError(
                f"{self.path} holds stages that were run with other settings:\n" + "\n".join(changes) + "\n"
                f"Undo the change, choose another --out, or delete these folders in it to redo them: {folders}."
            )

    @contextmanager
    def open(self, recipe: Recipe, settings: dict[str, Any]) -> Iterator[None]:
        """Take the folder for this process, and record its settings."""
        self.check(settings)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("a")
        except OSError as error:
            raise InputError(f"{self.path}: {error.strerror}. Choose another --out.") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"Another k3rl is running in {self.path}. Stop it, or choose another --out.") from None
            manifest = self.path / "run.json"
            wanted = {"version": FORMAT, "recipe": recipe.model_dump(mode="json"), "settings": settings}
            if not manifest.exists() or read_json(manifest) != wanted:
                write_json(manifest, wanted)
            yield
