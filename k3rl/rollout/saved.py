"""An episode on disk: `episode.json`, and its sandbox's snapshot in `sandbox/`. Both appear together."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from k3rl.errors import InputError
from k3rl.files import atomic, read_json
from k3rl.rollout.episode import Episode
from k3rl.rollout.journal import Record
from k3rl_sandbox import Sandbox

FORMAT = 1
SANDBOX = "sandbox"


@dataclass
class SavedEpisode:
    episode: Episode
    data: dict[str, Any] = field(default_factory=dict)  # the environment's, from before the turn in `journal`
    journal: Record | None = None  # of a turn that was under way

    async def write(self, folder: Path, box: Sandbox | None = None) -> None:
        text = json.dumps({"version": FORMAT} | vars(self) | {"episode": self.episode.to_json()})
        with atomic(folder) as scratch:
            scratch.mkdir()
            (scratch / "episode.json").write_text(text)
            if box:
                await box.snapshot(scratch / SANDBOX)

    @classmethod
    def read(cls, folder: Path) -> Self:
        row = read_json(path := folder / "episode.json")
        if row.get("version") != FORMAT:
            raise InputError(f"{path} was written by a newer k3rl. Upgrade k3rl to go on with it.")
        return cls(Episode.from_json(row["episode"]), row["data"], row["journal"])
