"""From a name in a recipe to an environment."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from pathlib import Path
from types import ModuleType

from k3rl.env import Environment
from k3rl.errors import InputError, suggest
from k3rl.seeds import derive
from k3rl.settings import Settings
from k3rl_envs.math import Math
from k3rl_envs.tiny.agent import Files
from k3rl_envs.tiny.coding import Function
from k3rl_envs.tiny.general import Chain

GENERATED: dict[str, type[Environment]] = {"tiny/general": Chain, "tiny/agent": Files, "tiny/coding": Function}


class DataConfig(Settings):
    """The question and answer files of the `math` environment."""

    train: Path | None = None
    eval: Path | None = None


def source_file(name: str) -> Path | None:
    """The file that `name` points to, if it is FILE.py or FILE.py:CLASS."""
    where = name.partition(":")[0]
    return Path(where).expanduser() if where.endswith(".py") else None


def load_environment(name: str, data: DataConfig) -> Environment:
    """`name` is built in, or FILE.py, FILE.py:CLASS or MODULE:CLASS."""
    if name in GENERATED:
        return GENERATED[name]()
    if name == "math":
        if data.eval is None:
            raise InputError("The math environment needs its files: give data.train=FILE data.eval=FILE.")
        return Math(data.train, data.eval)
    where, _, wanted = name.partition(":")
    if not (file := source_file(name)) and not wanted:
        raise InputError(f"There is no environment '{name}'. {suggest(name, [*GENERATED, 'math'])}")
    if file and not file.is_file():
        raise InputError(f"{file}: No such file.")
    try:
        module = _import_file(file) if file else importlib.import_module(where)
        return _find_class(module, where, wanted)()
    except InputError:
        raise
    except Exception as error:
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == where]
        line = f", line {own[-1].lineno}" if own else ""
        raise InputError(f"{where}{line}: {type(error).__name__}: {error}") from None


def _import_file(file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"k3rl_user_{derive(str(file.resolve())):x}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _find_class(module: ModuleType, where: str, wanted: str) -> type[Environment]:
    found = {
        name: value
        for name, value in inspect.getmembers(module, inspect.isclass)
        if issubclass(value, Environment) and (wanted or value.__module__ == module.__name__)
    }
    if not found:
        raise InputError(f"{where} defines no subclass of k3rl.Environment.")
    if wanted in found or (not wanted and len(found) == 1):
        return found[wanted or next(iter(found))]
    raise InputError(f"Name one environment of {where}, as {where}:CLASS. {suggest(wanted, found)}")
