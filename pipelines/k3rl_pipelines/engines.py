"""Gives a job the engine that its recipe asks for."""

from k3rl.engine import BuiltinEngine, Engine
from k3rl.model.base import LanguageModel
from k3rl.team import Team
from k3rl_pipelines.recipe import Recipe


class Engines:
    """A worker's engines. Every member of a job's team makes the same calls."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    def open(self, model: LanguageModel, team: Team) -> Engine:
        return BuiltinEngine(model, self._recipe.engine)

    def close(self) -> None:
        """Give up the devices of the engines that are open."""
