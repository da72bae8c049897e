import asyncio
import functools
import inspect
import socket
import tempfile
from pathlib import Path

import psutil
import pytest

import k3rl_sandbox
from k3rl_sandbox import Limits, SandboxError, SandboxUnavailable, bubblewrap


def in_sandbox(test):
    """Runs an async test with a fresh sandbox as its first argument."""

    async def with_box(**fixtures):
        box = await k3rl_sandbox.start(limits=Limits(memory_mib=256, processes=16, file_mib=1, output_kib=64))
        try:
            await test(box, **fixtures)
        finally:
            await box.close()

    wrapper = functools.wraps(test)(lambda **fixtures: asyncio.run(with_box(**fixtures)))
    wrapper.__signature__ = inspect.Signature(list(inspect.signature(test).parameters.values())[1:])
    return wrapper


@in_sandbox
async def test_a_command_gives_its_streams_and_exit_code(box):
    result = await box.run('cat; echo "it\'s $#" >&2; exit 3', stdin="é".encode() + b"\xff")
    assert (result.exit_code, result.stdout, result.stderr, result.timed_out) == (3, "é\ufffd", "it's 0\n", False)


@in_sandbox
async def test_files_last_between_commands(box):
    for path in "plain", "a b/deep/-x", "/tmp/t":
        await box.write(path, b"\x00\xff")
        assert (await box.run(f"printf more >> '{path}'")).exit_code == 0
        assert await box.read(path) == b"\x00\xffmore"
    for path in "absent", "a b/absent":
        with pytest.raises(FileNotFoundError):
            await box.read(path)


@in_sandbox
async def test_the_hosts_files_and_variables_are_out_of_reach(box, tmp_path, monkeypatch):
    monkeypatch.setenv("K3RL_TEST_SECRET", "hidden")
    (secret := tmp_path / "secret").write_text("hidden")
    result = await box.run(f"env; cat /proc/*/environ {secret}; ln -s {secret} link; mkfifo pipe; touch /usr/x /x")
    assert "hidden" not in result.stdout and result.stderr.count("Read-only") == 2
    for path in "link", "pipe", str(secret), f"../../../..{secret}":
        with pytest.raises(OSError):
            await box.read(path)
    with pytest.raises(OSError):
        await box.write("link", b"overwritten")
    assert secret.read_text() == "hidden"


@in_sandbox
async def test_there_is_no_network(box):
    with socket.create_server(("127.0.0.1", 0)) as server:
        result = await box.run(f'python3 -c "import socket; socket.create_connection({server.getsockname()})"')
    assert "ConnectionRefusedError" in result.stderr


@in_sandbox
async def test_limits_end_the_command_and_the_sandbox_goes_on(box):
    assert (await box.run("while :; do :; done", timeout=0.3)).timed_out
    flood = await box.run("yes")
    assert flood.truncated and len(flood.stdout) == 64 * 1024
    assert "MemoryError" in (await box.run("python3 -c 'bytearray(2**29)'")).stderr
    assert (await box.run("head -c 2000000 /dev/zero > big")).exit_code != 0
    assert "fork" in (await box.run("for n in $(seq 30); do sleep 1 & done")).stderr
    assert (await box.run("echo fine")).stdout == "fine\n"


def test_closing_leaves_no_process_and_no_file(monkeypatch):
    async def use(folder):
        box = await k3rl_sandbox.start()
        await box.run("mkdir -p locked/in; chmod 0 locked; setsid sleep 987.654 &")
        await box.run("sleep 987.654", timeout=0.2)
        assert any(Path(folder).iterdir())
        await box.close()
        with pytest.raises(SandboxError, match="closed"):
            await box.run("true")

    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        asyncio.run(use(folder))
        assert not any(Path(folder).iterdir())
    assert not [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", "987.654"]]


def test_a_private_temporary_folder_is_no_obstacle(monkeypatch, tmp_path):
    tmp_path.chmod(0o700)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    test_files_last_between_commands()


@in_sandbox
async def test_a_failure_of_the_sandbox_is_not_a_commands_exit_code(box):
    (box._root / "tmp").rmdir()
    with pytest.raises(SandboxError, match="did not start"):
        await box.run("true")


def test_without_bubblewrap_nothing_runs_and_the_message_says_how_to_get_it(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    bubblewrap._launcher.cache_clear()
    with pytest.raises(SandboxUnavailable, match="apt-get install bubblewrap"):
        asyncio.run(k3rl_sandbox.start())
