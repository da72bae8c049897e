"""Recipes, the stage graph, Ray placement and the command line. The names here load on first use."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from k3rl_pipelines.api import train
    from k3rl_pipelines.export import export_model
    from k3rl_pipelines.recipe import Recipe
    from k3rl_pipelines.recipe_file import load_recipe
    from k3rl_pipelines.schema import recipe_schema
    from k3rl_pipelines.starter import write_recipe

__all__ = ["Recipe", "export_model", "load_recipe", "recipe_schema", "train", "write_recipe"]
_HOMES = dict(zip(__all__, ("recipe", "export", "recipe_file", "schema", "api", "starter"), strict=True))


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'k3rl_pipelines' has no attribute {name!r}")
    return getattr(importlib.import_module(f"k3rl_pipelines.{_HOMES[name]}"), name)
