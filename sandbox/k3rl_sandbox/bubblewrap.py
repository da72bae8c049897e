"""The bubblewrap back end: new namespaces for each command, over a private folder that lasts between them."""

import asyncio
import errno
import functools
import logging
import os
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from k3rl_sandbox.process import Outcome, run_process
from k3rl_sandbox.protocol import Limits, Result, SandboxError, SandboxUnavailable

_NOBODY = 65534
_WRITABLE = ("work", "tmp")
_STARTED = b"\x01"  # the first byte on stderr, which tells a command's failure from bubblewrap's own
_INSTALL = (
    "The bubblewrap sandbox is not installed, and k3rl never runs a model's code without a sandbox. Install it "
    "with `apt-get install bubblewrap`, `dnf install bubblewrap` or `conda install -c conda-forge bubblewrap`. "
    "It needs Linux: on macOS use a Linux VM, on Windows WSL 2."
)


@dataclass(frozen=True)
class _Launcher:
    argv: list[str]
    as_nobody: bool


def _system_mounts() -> list[str]:
    """The host's programs and libraries, read-only, and a Python. No home folder and no /etc."""
    mounts, path = ["--ro-bind", "/usr", "/usr"], "/usr/local/bin:/usr/bin:/bin"
    for name in ("/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives"):
        link = Path(name).is_symlink()
        mounts += ["--symlink", str(Path(name).readlink()), name] if link else ["--ro-bind-try", name, name]
    if not shutil.which("python3", path=path):
        mounts += ["--ro-bind", sys.base_prefix, sys.base_prefix]
        path += f":{sys.base_prefix}/bin"
    return [*mounts, "--setenv", "PATH", path]


@functools.cache
def _launcher() -> _Launcher:
    """The command line that works on this machine, found by trying it."""
    if not (bwrap := shutil.which("bwrap")):
        raise SandboxUnavailable(_INSTALL)
    argv = [bwrap, "--unshare-all", "--die-with-parent", "--cap-drop", "ALL", "--hostname", "sandbox"]
    argv += [*_system_mounts(), "--proc", "/proc", "--dev", "/dev", "--setenv", "HOME", "/work"]
    argv += ["--setenv", "LANG", "C.UTF-8"]
    candidates = [_Launcher(argv, as_nobody=False)]
    if os.geteuid() == 0 and (setpriv := shutil.which("setpriv")):  # the kernel does not limit root's processes
        drop = [setpriv, f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups"]
        candidates.insert(0, _Launcher(drop + argv, as_nobody=True))
    for candidate in candidates:
        trial = subprocess.run([*candidate.argv, "prlimit", "python3", "-c", ""], env={}, capture_output=True)
        if trial.returncode == 0:
            if os.geteuid() == 0 and not candidate.as_nobody:
                logging.getLogger(__name__).warning("Sandboxes run as root here, so have no process limit.")
            return candidate
    raise SandboxUnavailable(
        f"bubblewrap cannot start a sandbox here: {trial.stderr.decode(errors='replace').strip()}\n"
        "It needs user namespaces. On Ubuntu 24.04 and later, allow them with an AppArmor profile for bwrap; "
        "in a container, run with seccomp and AppArmor unconfined."
    )


def _scratch_folder(launcher: _Launcher) -> str:
    """The temporary folder, unless commands run as a user who could not reach it."""
    folder = Path(tempfile.gettempdir()).resolve()
    reachable = not launcher.as_nobody or all(f.stat().st_mode & stat.S_IXOTH for f in (folder, *folder.parents))
    return str(folder) if reachable else "/tmp"


def _remove_tree(root: Path) -> None:
    try:
        shutil.rmtree(root)
    except (OSError, RecursionError):  # a command took permissions away, or nested folders very deeply
        subprocess.run(["chmod", "-R", "u+rwx", root], capture_output=True)
        subprocess.run(["rm", "-rf", root], capture_output=True)


class Bubblewrap:
    """/work and /tmp last between commands; processes do not."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._launcher = limits, _launcher()
        try:
            self._root = Path(tempfile.mkdtemp(prefix="k3rl-box-", dir=_scratch_folder(self._launcher)))
            self._remove = weakref.finalize(self, _remove_tree, self._root)
            for name in _WRITABLE:
                (self._root / name).mkdir()
            for name in ("", *_WRITABLE):
                self._hand_over(self._root / name)
        except OSError as error:
            raise SandboxError(f"A sandbox's folder could not be made: {error}") from error
        self._commands: set[asyncio.Task[Outcome]] = set()

    async def run(self, command: str, timeout: float = 60, stdin: bytes = b"") -> Result:
        done = await self._run(command, timeout, stdin, self._limits.output_kib * 2**10)
        stdout, stderr = (stream.decode(errors="replace") for stream in (done.stdout, done.stderr))
        return Result(done.exit_code, stdout, stderr, done.timed_out, done.truncated)

    async def read(self, path: str) -> bytes:
        limit = self._limits.file_mib * 2**20
        if (descriptor := self._open_directly(path, os.O_RDONLY)) is not None:
            with open(descriptor, "rb") as file:  # noqa: PTH123
                return file.read(limit)
        quoted = shlex.quote(path)
        done = await self._run(f"test -e {quoted} || exit 2; test -f {quoted} && cat -- {quoted}", 60, b"", limit)
        if done.exit_code:
            code = errno.ENOENT if done.exit_code == 2 else errno.EACCES
            raise OSError(code, os.strerror(code), path)
        return bytes(done.stdout)

    async def write(self, path: str, data: bytes) -> None:
        if len(data) > self._limits.file_mib * 2**20:
            raise OSError(errno.EFBIG, f"Larger than the sandbox's limit of {self._limits.file_mib} MiB", path)
        if (descriptor := self._open_directly(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)) is not None:
            try:
                with open(descriptor, "wb") as file:  # noqa: PTH123
                    self._hand_over(descriptor)
                    file.write(data)
            except OSError as error:
                raise SandboxError(f"The host could not store {path}: {error}") from error
            return
        parent, quoted = shlex.quote(str(PurePosixPath(path).parent)), shlex.quote(path)
        done = await self._run(f"mkdir -p -- {parent} && cat > {quoted}", 10, data, 2**10)
        if done.exit_code:
            raise OSError(errno.EACCES, done.stderr.decode(errors="replace").strip(), path)

    async def close(self) -> None:
        for command in self._commands:
            command.cancel()
        await asyncio.gather(*self._commands, return_exceptions=True)
        self._remove()

    def _check_open(self) -> None:
        if not self._remove.alive:
            raise SandboxError("The sandbox is closed.")

    def _hand_over(self, file: Path | int) -> None:
        if self._launcher.as_nobody:
            os.chown(file, _NOBODY, _NOBODY)

    def _open_directly(self, path: str, flags: int) -> int | None:
        """Open a plain file at the top of /work from the host, which saves a process.

        Any other path gives None and is resolved inside the sandbox, where a link cannot reach the host.
        """
        self._check_open()
        if "\0" in path or not path:
            raise OSError(errno.EINVAL, "Not a path", path)
        if "/" in path or path in (".", ".."):
            return None
        try:
            descriptor = os.open(self._root / "work" / path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o644)
        except OSError as error:
            if error.errno in (errno.ELOOP, errno.ENXIO):
                return None
            if error.errno in (errno.ENOSPC, errno.EMFILE, errno.EIO) or not (self._root / "work").exists():
                raise SandboxError(f"The host could not open {path}: {error}") from error
            raise OSError(error.errno, error.strerror, path) from None
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            return descriptor
        os.close(descriptor)
        return None

    async def _run(self, command: str, timeout: float, stdin: bytes, output_limit: int) -> Outcome:
        self._check_open()
        script, limits = command.encode(errors="replace"), self._limits
        if b"\0" in script or len(script) > 120_000:  # Linux's limits on one argument
            return Outcome(126, stderr=bytearray(b"A command cannot hold a NUL or exceed 120,000 bytes.\n"))
        argv = list(self._launcher.argv)
        for name in _WRITABLE:
            argv += ["--bind", str(self._root / name), f"/{name}"]
        argv += ["--size", str(limits.file_mib * 2**20), "--tmpfs", "/dev/shm"]
        argv += ["--remount-ro", "/", "--remount-ro", "/dev", "--chdir", "/work", "prlimit", "--core=0"]
        argv += [f"--as={limits.memory_mib * 2**20}", f"--nproc={limits.processes}"]
        argv += [f"--fsize={limits.file_mib * 2**20}", "sh", "-c", "printf '\\001' >&2; eval \"shift; $1\""]
        task = asyncio.create_task(run_process([*argv, "sh", script.decode()], stdin, timeout, output_limit + 1))
        self._commands.add(task)
        task.add_done_callback(self._commands.discard)
        done = await task
        if not done.stderr.startswith(_STARTED):
            raise SandboxError(f"bubblewrap did not start: {done.stderr.decode(errors='replace').strip()}")
        del done.stderr[:1], done.stdout[output_limit:]
        return done
