"""Agents, environments and reward functions that were written for other libraries."""

import importlib
from types import ModuleType

from k3rl.errors import InputError


def require(name: str) -> ModuleType:
    """Import a package of the `adapters` extra."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(
            f"{name} could not be imported ({error}). In the checkout: pip install '.[adapters]'"
        ) from None
