"""The guest agent: process 1 of a microVM, which runs commands and moves files for the host.

Requests and replies are lines of JSON, matched by "id". A snapshot can cut a line in two, so the host opens
each connection with a newline and `hello`, and both sides skip lines that they cannot read.
"""

import contextlib
import ctypes
import errno
import fcntl
import json
import os
import select
import signal
import socket
import stat
import struct
import sys
import time
from base64 import b64decode, b64encode
from collections.abc import Callable
from pathlib import Path
from typing import Any

VSOCK_PORT = 1024
_TICK = 0.1  # seconds; a longer gap is charged as two, so a clock that jumps after a pause costs a command nothing
_RESULTS_KEPT = 16
_RNDADDENTROPY, _RNDRESEEDCRNG, _PR_CAPBSET_DROP = 0x40085203, 0x5207, 24
#: DAC_READ_SEARCH, SYS_MODULE, SYS_RAWIO, SYS_PTRACE, SYS_ADMIN, SYS_RESOURCE, MKNOD, PERFMON and BPF.
_WITHHELD = 2, 16, 17, 19, 21, 24, 27, 38, 39
Message = dict[str, Any]


class Groups:
    """Control groups. Each command has one, inside the one that holds the sandbox's limits."""

    def __init__(self) -> None:
        self._root = os.open("/sys", os.O_RDONLY)

    def set(self, name: str, value: object) -> None:
        with os.fdopen(os.open(name, os.O_WRONLY, dir_fd=self._root), "wb", 0) as file:
            file.write(str(value).encode())

    def make(self, group: str) -> None:
        os.mkdir(group, dir_fd=self._root)

    def remove_if_empty(self, group: str) -> bool:
        with contextlib.suppress(OSError):
            os.rmdir(group, dir_fd=self._root)
            return True
        return False

    def met_process_limit(self, group: str) -> bool:
        with os.fdopen(os.open(f"{group}/pids.events", os.O_RDONLY, dir_fd=self._root), "rb", 0) as file:
            return file.read(64).split()[1] != b"0"


class Command:
    def __init__(self, request: Message, group: str) -> None:
        self.id, self.group, self.left = request["id"], group, request["timeout"]
        self.output = bytearray(), bytearray()
        self.pipes: dict[int, bytearray] = {}  # those whose data is still wanted, with their part of `output`
        self.timed_out = self.truncated = False


class Agent:
    def __init__(self, channel: str) -> None:
        self._groups, self._random = Groups(), os.open("/dev/urandom", os.O_WRONLY)
        self._poll, self._readers = select.poll(), dict[int, Callable[[int], None]]()
        self._running: dict[int, Command] = {}  # by process id
        self._results: dict[str, Message] = {}
        self._lingering: list[str] = []  # the groups of finished commands, which may hold background processes
        self._host, self._received, self._started = -1, bytearray(), set[str]()
        self._settings: Message = {}
        if channel == "vsock":
            self._listener = socket.socket(socket.AF_VSOCK, socket.SOCK_STREAM)
            self._listener.bind((socket.VMADDR_CID_ANY, VSOCK_PORT))
            self._listener.listen()
            self._watch(self._listener.fileno(), lambda _: self._connect(self._listener.accept()[0].detach()))
        else:
            self._connect(os.open(next(Path("/dev").glob("vport*")), os.O_RDWR))
        woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # process 1 gets only the signals that it handles
        self._watch(woken, self._reap)

    def serve(self) -> None:
        last = time.monotonic()
        while True:
            timed = list(self._running.values())
            for file, _ in self._poll.poll(1000 * _TICK if timed else 1000 if self._lingering else None):
                if reader := self._readers.get(file):
                    reader(file)
            passed, last = min(time.monotonic() - last, 2 * _TICK), time.monotonic()
            for command in timed:
                command.left -= passed
                if command.left <= 0 and command in self._running.values():
                    command.timed_out = True
                    self._groups.set(f"{command.group}/cgroup.kill", 1)
            self._tidy()

    def _watch(self, file: int, reader: Callable[[int], None]) -> None:
        self._readers[file] = reader
        self._poll.register(file, select.POLLIN)

    def _close(self, file: int) -> None:
        if self._readers.pop(file, None):
            self._poll.unregister(file)
            os.close(file)

    def _connect(self, file: int) -> None:
        self._close(self._host)
        self._host, self._received = file, bytearray()
        if file >= 0:
            self._watch(file, self._receive)

    def _receive(self, file: int) -> None:
        try:
            data = os.read(file, 2**16) if select.select([file], [], [], 0)[0] else None
        except OSError:  # a snapshot resets vsock connections
            data = b""
        if data == b"" and stat.S_ISSOCK(os.fstat(file).st_mode):
            self._connect(-1)
        self._received += data or b""
        if data and b"\n" in data:
            *lines, self._received = self._received.split(b"\n")
            for line in filter(None, lines):
                with contextlib.suppress(json.JSONDecodeError):
                    self._answer(json.loads(line.decode()))

    def _answer(self, request: Message) -> None:
        try:
            reply = getattr(self, f"do_{request['op']}")(request)
        except (OSError, ValueError) as error:
            reply = {"errno": getattr(error, "errno", None) or errno.EINVAL}
        if reply is not None:
            self._send(reply | {"id": request["id"]})

    def _send(self, message: Message) -> None:
        data = memoryview(f"\n{json.dumps(message)}\n".encode())
        with contextlib.suppress(OSError):  # the host asks again when it is back
            while data:
                data = data[os.write(self._host, data[: 2**15]) :]

    def do_hello(self, request: Message) -> Message:
        """Every copy of a snapshot wakes with the same clock and random state, so both are replaced."""
        time.clock_settime(time.CLOCK_REALTIME, request["time"])
        seed = b64decode(request["entropy"])
        fcntl.ioctl(self._random, _RNDADDENTROPY, struct.pack("ii", 8 * len(seed), len(seed)) + seed)
        fcntl.ioctl(self._random, _RNDRESEEDCRNG)
        return {}

    def do_setup(self, request: Message) -> Message:
        """Enter the commands' root. Nothing can be imported after this."""
        self._settings = request
        self._groups.set("cgroup.subtree_control", "+memory +pids")
        self._groups.make("box")
        self._groups.set("box/cgroup.subtree_control", "+pids")
        self._groups.set("box/memory.max", request["memory"])
        self._groups.set("box/pids.max", request["processes"])
        for capability in _WITHHELD:
            ctypes.CDLL(None).prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0)
        os.chroot("/mnt")
        os.chdir("/")
        Path(request["cwd"]).mkdir(parents=True, exist_ok=True)
        return {}

    def _open(self, path: str, flags: int) -> int:
        """Only files of the commands' root: /proc would show the agent's own memory."""
        file = os.open(Path(self._settings["cwd"], path), flags | os.O_NONBLOCK, 0o644)
        status = os.fstat(file)
        if stat.S_ISREG(status.st_mode) and os.fstatvfs(file).f_blocks and status.st_size <= self._settings["disk"]:
            return file
        os.close(file)
        raise OSError(errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.EACCES, "")

    def do_read(self, request: Message) -> Message:
        file = self._open(request["path"], os.O_RDONLY)
        try:
            return {"data": b64encode(os.pread(file, request["size"], request["offset"])).decode()}
        finally:
            os.close(file)

    def do_write(self, request: Message) -> Message:
        data, offset = b64decode(request["data"]), request["offset"]
        Path(self._settings["cwd"], request["path"]).parent.mkdir(parents=True, exist_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | (0 if offset else os.O_TRUNC)
        with os.fdopen(self._open(request["path"], flags), "wb") as file:
            file.seek(offset)
            file.write(data)
        return {}

    def do_run(self, request: Message) -> Message | None:
        if request["id"] in self._results or any(c.id == request["id"] for c in self._running.values()):
            return self._results.get(request["id"])
        if request["id"] in self._started:  # its result has been dropped
            raise OSError(errno.ESTALE, "")
        self._started.add(request["id"])
        self._results = dict(list(self._results.items())[-_RESULTS_KEPT:])
        command, stdin, pipes = (
            Command(request, f"box/{len(self._started)}"),
            os.memfd_create("stdin"),
            [os.pipe(), os.pipe()],
        )
        os.pwrite(stdin, b64decode(request["stdin"]), 0)
        self._groups.make(command.group)
        if (pid := os.fork()) == 0:
            self._become(command, request["command"], [stdin, *(end for _, end in pipes)])
        os.close(stdin)
        for (ours, theirs), kept in zip(pipes, command.output):
            os.close(theirs)
            os.set_blocking(ours, False)
            command.pipes[ours] = kept
            self._watch(ours, lambda file: self._collect(command, file))
        self._running[pid] = command
        return None

    def _become(self, command: Command, script: str, files: list[int]) -> None:
        try:
            for number, file in enumerate(files):
                os.dup2(file, number)
            self._groups.set(f"{command.group}/cgroup.procs", 0)
            os.setsid()
            for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores these
                signal.signal(number, signal.SIG_DFL)
            Path(self._settings["cwd"]).mkdir(parents=True, exist_ok=True)
            os.chdir(self._settings["cwd"])
            os.execve("/bin/sh", [b"sh", b"-c", b"--", script.encode(errors="replace")], self._settings["env"])
        except BaseException as error:
            os.write(2, f"The shell could not start: {error}\n".encode())
        finally:
            os._exit(127)

    def _collect(self, command: Command, file: int) -> None:
        """Once the shell has ended, what its background processes write is read and dropped."""
        try:
            data = os.read(file, 2**20)
        except BlockingIOError:
            return
        if not data:
            self._close(file)
            command.pipes.pop(file, None)
        elif (kept := command.pipes.get(file)) is not None:
            kept += data
            if len(kept) > self._settings["output"]:
                del kept[self._settings["output"] :]
                command.truncated = True
                self._groups.set(f"{command.group}/cgroup.kill", 1)

    def _reap(self, woken: int) -> None:
        os.read(woken, 4096)
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if command := self._running.pop(ended[0], None):
                    self._finish(command, os.waitstatus_to_exitcode(ended[1]))

    def _finish(self, command: Command, code: int) -> None:
        for file in list(command.pipes):
            self._collect(command, file)
        command.pipes.clear()
        stdout, stderr = (b64encode(kept).decode() for kept in command.output)
        self._lingering.append(command.group)
        self._tidy()
        flags = {"timed_out": command.timed_out, "truncated": command.truncated}
        result = {"exit_code": 128 - code if code < 0 else code, "stdout": stdout, "stderr": stderr} | flags
        self._results[command.id] = result
        self._send(result | {"id": command.id})

    def _tidy(self) -> None:
        """What a command left running is ended if it has met the process limit, as a fork bomb would."""
        self._lingering = [group for group in self._lingering if not self._groups.remove_if_empty(group)]
        for group in filter(self._groups.met_process_limit, self._lingering):
            self._groups.set(f"{group}/cgroup.kill", 1)


if __name__ == "__main__":
    Agent(sys.argv[1]).serve()
