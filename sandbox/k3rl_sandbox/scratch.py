"""Folders on the host that go away with their process, however it ends.

They share one parent, which the process keeps locked. A janitor waits on a pipe from the process and deletes
the parent when the pipe closes. If the janitor is killed too, the next process deletes the unlocked parent.
"""

import contextlib
import fcntl
import os
import shutil
import stat
import subprocess
import tempfile
import threading
import weakref
from pathlib import Path

from k3rl_sandbox.protocol import SandboxError

_PREFIX = "k3rl-sandboxes-"
_JANITOR = 'exec 3<&0; (read -r _ <&3 || { sleep 0.2; chmod -R u+rwx "$0"; rm -rf "$0"; }) &'


def remove_tree(root: Path) -> None:
    try:
        shutil.rmtree(root)
    except (OSError, RecursionError):  # a command took permissions away, or nested folders very deeply
        subprocess.run(["chmod", "-R", "u+rwx", root], capture_output=True)
        subprocess.run(["rm", "-rf", root], capture_output=True)


def _temporary_folder() -> Path:
    """The usual one, unless root's sandboxes, which run as another user, could not reach it."""
    folder = Path(tempfile.gettempdir()).resolve()
    reachable = os.geteuid() or all(f.stat().st_mode & stat.S_IXOTH for f in (folder, *folder.parents))
    return folder if reachable else Path("/tmp")


def _sweep(folder: Path) -> None:
    for parent in folder.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), (parent / "lock").open("rb") as lock:
            if parent.lstat().st_uid == os.geteuid() and not parent.is_symlink():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove_tree(parent)


class _Parent:
    def __init__(self) -> None:
        _sweep(folder := _temporary_folder())
        self.path, self.children = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=folder)), 0
        self.path.chmod(0o711)
        self._lock = (self.path / "locking").open("wb")
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        (self.path / "locking").rename(self.path / "lock")  # so that a sweep never finds it unlocked
        watched, self._alive = os.pipe()
        nowhere, command = subprocess.DEVNULL, ["/bin/sh", "-c", _JANITOR, str(self.path)]
        subprocess.run(command, stdin=watched, stdout=nowhere, stderr=nowhere, cwd="/", start_new_session=True)
        os.close(watched)

    def close(self) -> None:
        remove_tree(self.path)
        with contextlib.suppress(BrokenPipeError):
            os.write(self._alive, b"\n")
        os.close(self._alive)
        self._lock.close()


_guard, _parents = threading.RLock(), dict[int, _Parent]()  # by process, since a forked child needs its own


def _release(path: Path, owner: int) -> None:
    if owner == os.getpid():
        remove_tree(path)
        with _guard:
            _parents[owner].children -= 1
            if not _parents[owner].children:
                _parents.pop(owner).close()


class Scratch:
    """An empty private folder, until `remove` is called or nothing refers to this object."""

    def __init__(self) -> None:
        owner = os.getpid()
        try:
            with _guard:
                parent = _parents[owner] = _parents.get(owner) or _Parent()
                parent.children += 1
            self.path = Path(tempfile.mkdtemp(prefix="", dir=parent.path))
        except OSError as error:
            raise SandboxError(f"A sandbox's folder could not be made: {error}") from error
        self.remove = weakref.finalize(self, _release, self.path, owner)
