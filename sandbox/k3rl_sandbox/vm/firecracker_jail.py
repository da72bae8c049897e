"""Where one Firecracker process lives on the host: its folder, its namespaces and its network.

A snapshot records the paths of disks and sockets, and the name of its tap device. So every process gets a
folder and a network of its own, in which those names are the same.
"""

import asyncio
import os
import shlex
import shutil
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from k3rl_sandbox.config import SandboxConfig
from k3rl_sandbox.protocol import SandboxUnavailable
from k3rl_sandbox.scratch import Scratch
from k3rl_sandbox.vm import cache

TAP = "guest"
_UPLINK = "uplink"  # slirp4netns's tap device, bridged to the guest's


def _program(config: SandboxConfig, key: str, otherwise: str) -> Path:
    if found := shutil.which(name := getattr(config.firecracker, key)):
        return Path(found).resolve()
    raise SandboxUnavailable(
        f"The program {name} was not found. Install it from a Firecracker release, "
        f"give its path as sandbox.firecracker.{key}, or set {otherwise}."
    )


def binary(config: SandboxConfig) -> Path:
    return _program(config, "binary", "sandbox.backend=qemu")


def jailer(config: SandboxConfig) -> Path | None:
    root, wanted = os.geteuid() == 0, config.firecracker.jailed
    if wanted and not root:
        raise SandboxUnavailable(
            "Firecracker's jailer needs root. Run as root, or set sandbox.firecracker.jailed=false."
        )
    return _program(config, "jailer", "sandbox.firecracker.jailed=false") if root and wanted is not False else None


class Jail:
    """`root` is Firecracker's working directory, and under the jailer its root. It shows the base as `base`."""

    def __init__(self, config: SandboxConfig, base: Path) -> None:
        self._config, self._base, self._binary, self._jailer = config, base, binary(config), jailer(config)
        self._scratch = Scratch()
        self._slirp: asyncio.subprocess.Process | None = None
        self.outside = self._scratch.path  # for files that are not Firecracker's to see
        self.root = self.outside / self._binary.name / "sandbox/root"  # as the jailer names it
        self.root.mkdir(parents=True)

    def command(self, *arguments: str) -> list[str]:
        """Runs Firecracker with `arguments`. Killing the command's first process ends all of them."""
        settings, base = self._config.firecracker, self.root / "base"
        steps: list[list[object]] = []
        if self._jailer:
            base.mkdir()
            mount = cache.program("mount", "mount")
            steps += [[mount, "--bind", self.root, self.root], [mount, "-o", "remount,bind,dev,exec", self.root]]
            steps += [[mount, "--bind", "-o", "ro", self._base, base]]
            start = [self._jailer, "--id", "sandbox", "--exec-file", self._binary, "--chroot-base-dir", self.outside]
            start += ["--uid", str(settings.uid), "--gid", str(settings.gid), "--", *arguments]
        else:
            base.symlink_to(self._base)
            steps, start = [["cd", self.root]], [self._binary, *arguments]
        if self._config.network:
            ip = cache.program("ip", "iproute2")
            steps += [[ip, "link", "add", "switch", "up", "type", "bridge"]]
            for tap, owner in (TAP, settings.uid if self._jailer else 0), (_UPLINK, 0):
                steps += [[ip, "tuntap", "add", tap, "mode", "tap", "user", owner]]
                steps += [[ip, "link", "set", tap, "up", "master", "switch"]]
        *lines, last = (shlex.join(map(str, words)) for words in [*steps, start])
        if not (self._jailer or self._config.network):
            return ["/bin/sh", "-ec", "\n".join([*lines, f"exec {last}"])]
        # The jailer changes its user, after which no signal tells it of its parent's death. So the shell stays,
        # as the first process of a PID namespace, whose end kills the rest.
        unshare = [cache.program("unshare", "util-linux"), "--mount", "--net", "--pid", "--fork", "--kill-child"]
        unshare += ["--map-root-user"] if os.geteuid() else []
        return [*unshare, "/bin/sh", "-ec", "\n".join([*lines, last, "exit"])]

    async def plug_in(self, pid: int) -> None:
        """Lead the network of the running `command` out through slirp4netns, which ends when its input closes."""
        argv = [cache.program("slirp4netns", "slirp4netns"), "--enable-sandbox", "--enable-seccomp", "--exit-fd=0"]
        (ours, theirs), log = socket.socketpair(), self.outside / "slirp4netns.log"
        with ours:
            with theirs, log.open("wb") as errors:
                argv += [f"--ready-fd={theirs.fileno()}", str(pid), _UPLINK]
                streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": errors}
                self._slirp = await asyncio.create_subprocess_exec(
                    *argv, **streams, pass_fds=[theirs.fileno()], env={}, start_new_session=True
                )
            ours.setblocking(False)
            if not await asyncio.get_running_loop().sock_recv(ours, 1):
                raise SandboxUnavailable(f"slirp4netns failed: {log.read_text(errors='replace').strip()}")

    @contextmanager
    def reach(self, name: str) -> Iterator[Path]:
        """A path to what Firecracker made. It follows no link out of the jail, and is short enough for a socket."""
        file = os.open(self.root / name, os.O_PATH | os.O_NOFOLLOW)
        try:
            yield Path(f"/proc/self/fd/{file}")
        finally:
            os.close(file)

    async def remove(self) -> None:
        if self._slirp:
            if self._slirp.returncode is None:
                self._slirp.kill()
            await self._slirp.wait()
        await asyncio.to_thread(self._scratch.remove)
