"""Stand-ins for the programs `firecracker` and `jailer`, with the real guest running in QEMU underneath.

Requests are held to Firecracker's API specification and to the order in its documentation. The guest has no
vsock device: connections are relayed to the agent's serial port. The jailer does no chroot: paths that would
not exist inside one are refused.
"""

import argparse
import contextlib
import fcntl
import json
import os
import queue
import re
import socket
import socketserver
import stat
import struct
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import jsonschema

PAGE, TUNSETIFF, TAP_FLAGS = 2**12, 0x400454CA, 0x5002  # IFF_TAP, IFF_NO_PI and IFF_VNET_HDR
QEMU = """setpriv --pdeathsig KILL qemu-system-x86_64 -nodefaults -no-user-config -display none -no-reboot
    -M microvm,rtc=on,x-option-roms=off,memory-backend=ram -accel tcg,tb-size=64 -serial stdio -m {size}M
    -object memory-backend-file,id=ram,size={size}M,mem-path=/proc/self/fd/{ram},share=on
    -chardev socket,id=monitor,fd={monitor} -mon monitor,mode=control -chardev socket,id=agent,fd={agent}
    -device virtio-serial-device,max_ports=2 -device virtserialport,chardev=agent"""


class Refused(Exception):
    pass


def require(condition, message):
    if not condition:
        raise Refused(message)


def in_background(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def chunks(file):
    """All of a file but its holes."""
    end = 0
    while True:
        try:
            start = os.lseek(file, end, os.SEEK_DATA)
        except OSError:
            return
        end = os.lseek(file, start, os.SEEK_HOLE)
        for place in range(start, end, 2**16):
            yield place, os.pread(file, min(2**16, end - place), place)


class Guest:
    """QEMU. This process exits with 0 when the guest resets, and stays when it powers off, as Firecracker does."""

    def __init__(self, size, ram, arguments, files):
        (self.monitor, monitor), (self.agent, agent) = socket.socketpair(), socket.socketpair()
        self.replies, ends = queue.Queue(), {"ram": ram, "monitor": monitor.fileno(), "agent": agent.fileno()}
        with monitor, agent:
            argv = [*QEMU.format(size=size, **ends).split(), *arguments]
            subprocess.Popen(argv, pass_fds=[*ends.values(), *files], env={"PATH": os.defpath})
        in_background(self.listen)
        self.ask("qmp_capabilities")
        self.ask("migrate-set-capabilities", capabilities=[{"capability": "x-ignore-shared", "state": True}])

    def listen(self):
        with contextlib.suppress(OSError):
            for message in map(json.loads, self.monitor.makefile()):
                if message.get("event") == "SHUTDOWN":
                    return os._exit(0) if message["data"]["reason"] == "guest-reset" else None
                if message.keys() & {"return", "error"}:
                    self.replies.put(message)
        os._exit(1)

    def ask(self, name, *files, **arguments):
        socket.send_fds(self.monitor, [json.dumps({"execute": name, "arguments": arguments}).encode()], files)
        return self.replies.get()["return"]

    def migrate(self, direction, file):
        self.ask("getfd", file, fdname="state")
        self.ask(direction, uri="fd:state")
        while self.ask("query-migrate").get("status") != "completed":
            time.sleep(0.004)


class Monitor:
    def __init__(self, spec, jailed):
        for definition in spec["definitions"].values():
            definition.setdefault("additionalProperties", "properties" not in definition)
        self.spec, self.jailed, self.resources = spec, jailed, {}
        self.guest = self.connection = None
        self.paused = self.tracking = self.booting = False
        self.ram, self.clean = os.memfd_create("ram"), os.memfd_create("as of the last snapshot")

    def handle(self, method, path, body):
        routes = self.spec["paths"].items()
        found = (ways for route, ways in routes if re.fullmatch(re.sub(r"\{\w+\}", r"\\w+", route), path))
        require(operation := next(found, {}).get(method.lower()), f"no such method or path: {method} {path}")
        for parameter in operation.get("parameters", ()):
            if parameter["in"] == "body":
                schema = parameter["schema"] | {"definitions": self.spec["definitions"]}
                for error in jsonschema.Draft4Validator(schema).iter_errors(body):
                    raise Refused(error.message)
        for name in (parameter["name"] for parameter in operation.get("parameters", ()) if parameter["in"] == "path"):
            require(body[name] == path.rpartition("/")[2], f"{name} differs from the path")
        require(not (self.guest and "Pre-boot only" in operation["summary"]), "only before boot")
        require(self.guest or not ("Post-boot only" in operation["summary"] or path == "/vm"), "only after boot")
        for key in body.keys() & {"kernel_image_path", "initrd_path", "path_on_host"}:
            self.open(body[key], "rb" if body.get("is_read_only", key != "path_on_host") else "r+b").close()
        if action := getattr(self, f"do{path.replace('/', '_')}", None):
            action(**body)
        else:
            self.resources[path] = body

    def open(self, path, mode):
        if self.jailed:
            links = any(map(os.path.islink, (path, *Path(path).parents)))
            require(not (links or path.startswith("/") or ".." in path), f"{path} is outside the jail")
        return Path(path).open(mode, buffering=0)

    def do_actions(self, action_type):
        require(action_type == "InstanceStart" and not self.guest, "only one start, before boot")
        require(source := self.resources.get("/boot-source"), "no boot source")
        with self.open(source["kernel_image_path"], "rb") as kernel:
            require(kernel.read(4) == b"\x7fELF", "the kernel is not an ELF file")
        require("reboot=k" in source["boot_args"].split(), "without reboot=k, a reboot does not end the process")
        khz = round(500 * float(re.search(r"bogomips\s*: (\S+)", Path("/proc/cpuinfo").read_text())[1]))
        options = source["boot_args"].replace("k3rl_channel=vsock", "k3rl_channel=serial")
        options += f" reboot=t tsc_early_khz={khz} no_timer_check mitigations=off"
        self.tracking, self.booting = self.resources["/machine-config"].get("track_dirty_pages"), True
        self.start("-kernel", source["kernel_image_path"], "-initrd", source["initrd_path"], "-append", options)

    def do_vm(self, state):
        self.paused = state == "Paused"
        self.guest.ask("stop" if self.paused else "cont")

    def do_snapshot_create(self, snapshot_path, mem_file_path, snapshot_type="Full"):
        require(self.paused, "only while paused")
        require(snapshot_type == "Full" or self.tracking, "an exact Diff needs track_dirty_pages")
        self.hang_up()
        with self.open(snapshot_path, "wb") as state:
            state.write(json.dumps(self.resources).encode() + b"\n")
            self.guest.migrate("migrate", state.fileno())
        with self.open(mem_file_path, "wb") as out:
            out.truncate(os.fstat(self.ram).st_size)
            for place, chunk in chunks(self.ram):
                if snapshot_type == "Full":
                    os.pwrite(out.fileno(), chunk, place)
                elif chunk != (before := os.pread(self.clean, len(chunk), place)):
                    for at in range(0, len(chunk), PAGE):
                        if chunk[at : at + PAGE] != before[at : at + PAGE]:
                            os.pwrite(out.fileno(), chunk[at : at + PAGE], place + at)
                    os.pwrite(self.clean, chunk, place)

    def do_snapshot_load(self, snapshot_path, mem_backend=None, track_dirty_pages=False, resume_vm=False):
        require(not self.resources.keys() - {"/logger", "/metrics"}, "only on a fresh process")
        require(mem_backend and mem_backend["backend_type"] == "File", "no memory file")
        with self.open(snapshot_path, "rb") as state, self.open(mem_backend["backend_path"], "rb") as memory:
            self.resources, self.tracking = json.loads(state.readline()), track_dirty_pages
            size = self.resources["/machine-config"]["mem_size_mib"] * 2**20
            require(os.fstat(memory.fileno()).st_size == size, "the memory file has the wrong size")
            for place, chunk in chunks(memory.fileno()):
                os.pwrite(self.ram, chunk, place)
                os.pwrite(self.clean, chunk, place)
            self.start("-S", "-incoming", "defer")
            self.guest.migrate("migrate-incoming", state.fileno())
        self.do_vm("Resumed" if resume_vm else "Paused")

    def start(self, *extra):
        size, arguments, files = self.resources["/machine-config"]["mem_size_mib"], [*extra], []
        for memory in self.ram, self.clean:
            os.ftruncate(memory, size * 2**20)
        for path, body in self.resources.items():
            if path.startswith("/drives/"):
                self.open(file := body["path_on_host"], "rb").close()
                arguments += ["-drive", f"id={body['drive_id']},file={file},format=raw,if=none,readonly=on"]
                arguments += ["-device", f"virtio-blk-device,drive={body['drive_id']}"]
            elif path.startswith("/network-interfaces/"):
                files.append(tap := os.open("dev/net/tun" if self.jailed else "/dev/net/tun", os.O_RDWR))
                fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", body["host_dev_name"].encode(), TAP_FLAGS))
                arguments += ["-netdev", f"tap,id=net,fd={tap}", "-device", "virtio-net-device,netdev=net"]
        listener = socket.create_server(self.resources["/vsock"]["uds_path"], family=socket.AF_UNIX)
        self.guest = Guest(size, self.ram, arguments, files)
        in_background(self.accept, listener)
        in_background(self.relay_from_guest)

    def accept(self, listener):
        while True:
            with listener.accept()[0] as connection, contextlib.suppress(OSError):
                early, self.booting = self.booting, False  # the first call finds no agent listening yet
                if connection.makefile("rb", 0).readline() == b"CONNECT 1024\n" and not (early or self.paused):
                    connection.sendall(b"OK 1073741824\n")
                    self.connection = connection
                    while data := connection.recv(2**16):
                        self.guest.agent.sendall(data)
            self.connection = None

    def relay_from_guest(self):
        with contextlib.suppress(OSError):
            while data := self.guest.agent.recv(2**16):
                with contextlib.suppress(OSError, AttributeError):
                    self.connection.sendall(data)

    def hang_up(self):
        with contextlib.suppress(OSError, AttributeError):
            self.connection.shutdown(socket.SHUT_RDWR)


class Api(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        try:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.server.monitor.handle(self.command, self.path, body)
            self.wfile.write(b"HTTP/1.1 204 \r\n\r\n")
        except (Refused, OSError, ValueError) as error:
            fault = json.dumps({"fault_message": str(error)}).encode()
            self.wfile.write(b"HTTP/1.1 400 \r\nContent-Length: %d\r\n\r\n%s" % (len(fault), fault))

    do_PUT = do_PATCH = do_POST = answer


def firecracker(spec, arguments, jailed=False):
    parser = argparse.ArgumentParser()
    parser.add_argument("--version", action="version", version="Firecracker v1.17.0-stand-in")
    parser.add_argument("--api-sock", required=True)
    parser.add_argument("--level", choices=["Error", "Warn", "Info"])
    server = socketserver.UnixStreamServer(parser.parse_args(arguments).api_sock, Api)
    server.monitor = Monitor(spec, jailed)
    server.serve_forever()


def jailer(spec, arguments):
    parser, split = argparse.ArgumentParser(), arguments.index("--")
    for name, kind in ("id", str), ("exec-file", Path), ("chroot-base-dir", Path), ("uid", int), ("gid", int):
        parser.add_argument(f"--{name}", type=kind, required=True)
    given = parser.parse_args(arguments[:split])
    require(re.fullmatch(r"[A-Za-z0-9-]{1,64}", given.id), "a bad id")
    root = given.chroot_base_dir / given.exec_file.resolve(strict=True).name / given.id / "root"
    (root / "dev/net").mkdir(parents=True)
    os.chdir(root)
    os.mknod("dev/net/tun", stat.S_IFCHR | 0o600, os.makedev(10, 200))
    for path in ".", "dev", "dev/net", "dev/net/tun":
        os.chown(path, given.uid, given.gid)
    os.setgroups([])
    os.setgid(given.gid)
    os.setuid(given.uid)
    firecracker(spec, arguments[split + 1 :], jailed=True)


if __name__ == "__main__":
    program, spec, *arguments = sys.argv[1:]
    {"firecracker": firecracker, "jailer": jailer}[program](json.loads(Path(spec).read_bytes()), arguments)
