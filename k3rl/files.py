"""Writing that a crash cannot leave half done."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from k3rl.errors import InputError


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch name for a file or folder, and rename it to `path` once it is whole."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    replaced = scratch.with_suffix(".old")
    try:
        yield scratch
        for file in scratch.rglob("*") if scratch.is_dir() else [scratch]:
            if file.is_file():
                with file.open("rb") as handle:
                    os.fsync(handle.fileno())
        if path.is_dir():
            path.rename(replaced)
        scratch.replace(path)
        _remove(replaced)
    finally:
        _remove(scratch)


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(value, indent=1) + "\n")


def write_lines(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with atomic(path) as scratch, scratch.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object, or raise an InputError that names the file."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Restore it from its source.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return value
