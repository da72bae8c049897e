"""The ways of working that demonstrations use. All are correct; the shorter ones are harder to imitate."""

import random
from typing import Literal

from k3rl.chat import Effort

Style = Literal["long", "medium", "short", "skip"]
_STYLE_OF_EFFORT: dict[Effort, Style] = {"max": "long", "high": "medium", "low": "short"}


def choose_style(effort: Effort, rng: random.Random) -> Style:
    """A third skip the working. Half of the rest follow their effort, and half pick any working style."""
    if rng.random() < 1 / 3:
        return "skip"
    return _STYLE_OF_EFFORT[effort] if rng.random() < 1 / 2 else rng.choice(list(_STYLE_OF_EFFORT.values()))
