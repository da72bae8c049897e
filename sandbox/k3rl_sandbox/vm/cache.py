"""The node's cache of images and warm machines, and the host programs that fill it."""

import fcntl
import hashlib
import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from k3rl_sandbox.protocol import SandboxUnavailable
from k3rl_sandbox.scratch import remove_tree


def root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "k3rl"
    return Path(os.environ.get("K3RL_CACHE") or default).expanduser().resolve() / "sandbox"


def entry(kind: str, *inputs: object) -> Path:
    """The folder for what is made from `inputs`. It exists only once it is whole."""
    return root() / f"{kind}-{hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:16]}"


@contextmanager
def making(folder: Path) -> Iterator[Path | None]:
    """Yield an empty folder that becomes `folder`, or None if that exists. Other makers wait."""
    if folder.exists():
        yield None
        return
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = folder.with_suffix(".lock").open("w")
    except OSError as error:
        raise SandboxUnavailable(f"{folder.parent}: {error.strerror}. Set K3RL_CACHE to a writable folder.") from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if folder.exists():
            yield None
            return
        remove_tree(partial := folder.with_suffix(".partial"))
        try:
            partial.mkdir()
            yield partial
            os.sync()
            partial.rename(folder)
        finally:
            remove_tree(partial)


def program(name: str, package: str) -> str:
    if found := shutil.which(name):
        return found
    raise SandboxUnavailable(f"MicroVM sandboxes need {name}. Install it with `apt-get install {package}`.")


def run(doing: str, *argv: str | Path, **options: Any) -> None:
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL} | options
    done = subprocess.run(argv, stderr=subprocess.PIPE, **options)
    if done.returncode:
        said = "\n".join(done.stderr.decode(errors="replace").strip().splitlines()[-12:])
        raise SandboxUnavailable(f"{doing} failed:\n{said}")
