"""A run directory at a URL, on fsspec's store in memory."""

import itertools
import json
import shutil
import sqlite3
import threading
import uuid
from contextlib import closing

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from k3rl.errors import InputError, RunError
from k3rl.files import atomic
from k3rl_pipelines.config.placement import PlacementConfig
from k3rl_pipelines.runs import lease, mirror
from k3rl_pipelines.runs.mirror import mirrored, working_folder


@pytest.fixture
def url(monkeypatch):
    monkeypatch.setattr(lease, "_RENEW_SECONDS", 0.01)
    monkeypatch.setattr(mirror, "_POLL_SECONDS", 0.01)
    return f"memory://{uuid.uuid4().hex}"


@pytest.fixture
def store(monkeypatch):
    """It fails every write after `store.writes` more, and calls `store.before` ahead of each upload."""

    class Store:
        writes, before = float("inf"), staticmethod(lambda: None)

    def failing(name, real):
        def write(self, *arguments, **options):
            if not str(arguments[0]).endswith(lease.NAME):
                Store.writes -= 1
            if Store.writes < 0:
                raise ConnectionError("the store is down")
            if name == "put_file":
                Store.before()
            return real(self, *arguments, **options)

        return write

    for name in "put_file", "pipe_file", "rm_file", "mv":
        monkeypatch.setattr(MemoryFileSystem, name, failing(name, getattr(MemoryFileSystem, name)))
    return Store


def write(folder, files):
    for name, text in files.items():
        with atomic(folder / name) as scratch:
            scratch.write_text(text)


def read(folder):
    return {str(f.relative_to(folder)): f.read_text() for f in folder.rglob("[!.]*") if f.is_file()}


def fetched(url, folder):
    with mirrored(url, folder):
        return read(folder)


def checkpoint(number):
    return {f"rl/checkpoints/{number}/{name}": str(number) for name in ("progress.json", "weights", "z/episode")}


def test_another_machine_gets_whole_checkpoints_and_no_scratch(url, tmp_path):
    whole = {"run.json": "{}", "sft/done.json": "{}", "sft/model/weights": "w"} | checkpoint(1)
    with mirrored(url, first := tmp_path / "first"):
        write(first, whole | {"rl/checkpoints/2/weights": "half", "rl/.model.1.partial/weights": "half"})
    assert fetched(url, tmp_path / "second") == whole


def test_an_emptied_working_copy_is_fetched_again_and_deletes_nothing(url, tmp_path):
    with mirrored(url, folder := tmp_path / "first"):
        write(folder, whole := {"run.json": "{}"} | checkpoint(1))
    (folder / "run.json").unlink()
    shutil.rmtree(folder / "rl")
    assert fetched(url, folder) == whole


def test_wherever_an_upload_breaks_off_the_url_holds_one_whole_state(url, store, tmp_path, monkeypatch):
    monkeypatch.setattr(mirror.Mirror, "follow", lambda self: None)
    old = checkpoint(1) | {"sft/done.json": "1", "sft/model/a": "1", "sft/model/b": "1"}
    new = checkpoint(2) | {"sft/done.json": "22", "sft/model/a": "22", "sft/model/b": "22"}
    for writes in itertools.count():
        store.writes, folder = float("inf"), tmp_path / f"writer{writes}"
        try:
            with mirrored(f"{url}/{writes}", folder) as copy:
                write(folder, old)
                copy.sync()
                shutil.rmtree(folder / "rl")
                write(folder, new)
                store.writes = writes
            break
        except RunError as error:
            assert "Nothing is lost" in str(error) and read(folder) == new
        store.writes = float("inf")
        got = fetched(f"{url}/{writes}", tmp_path / f"reader{writes}")
        assert {name: text for name, text in got.items() if name.startswith("rl")} in (checkpoint(1), checkpoint(2))
        assert "sft/done.json" not in got or got["sft/done.json"] == got["sft/model/a"] == got["sft/model/b"]
    assert writes > 10 and not any("checkpoints/1" in name for name in MemoryFileSystem().find(f"{url}/{writes}"))


def test_an_outage_loses_nothing_even_if_it_outlasts_the_run(url, store, tmp_path, caplog):
    with pytest.raises(RunError, match="same command here uploads it"), mirrored(url, folder := tmp_path / "first"):
        store.writes = 0
        write(folder, checkpoint(1))
        while "The run goes on" not in caplog.text:
            threading.Event().wait(0.01)
    store.writes = float("inf")
    assert fetched(url, folder) == fetched(url, tmp_path / "second") == checkpoint(1)


def test_an_upload_outlasts_the_pruning_of_its_checkpoint_and_a_live_database_is_copied_whole(url, store, tmp_path):
    with mirrored(url, folder := tmp_path / "first") as copy:
        copy._closing.set()
        write(folder, checkpoint(1))
        store.before = lambda: shutil.rmtree(folder / "rl", ignore_errors=True)
        with closing(sqlite3.connect(folder / "mlflow.db")) as live:
            live.executescript("pragma journal_mode=wal; create table t (x); insert into t values (5);")
            copy.sync()
        assert MemoryFileSystem().cat_file(f"{url}/rl/checkpoints/1/z/episode") == b"1"
        MemoryFileSystem().get_file(f"{url}/mlflow.db", str(tmp_path / "db"))
    with closing(sqlite3.connect(tmp_path / "db")) as database:
        assert database.execute("select x from t").fetchall() == [(5,)]


def test_a_second_process_is_refused_here_and_elsewhere(url, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_EXPIRY", 10_000)
    with mirrored(url, tmp_path / "first"):
        for name in "first", "second":
            with pytest.raises(InputError, match="Another k3rl is running"):
                fetched(url, tmp_path / name)


def test_a_process_that_lost_its_lease_writes_no_more_and_its_work_is_kept_aside(url, tmp_path):
    with pytest.raises(RunError, match="has taken over"), mirrored(url, first := tmp_path / "first") as copy:
        copy.lease._released.set()  # as in an outage that only this machine has
        copy.lease._thread.join()  # a renewal that was under way would look like a living holder
        with mirrored(url, second := tmp_path / "second"):
            write(second, checkpoint(2))
        write(first, checkpoint(1))
    assert fetched(url, first) == checkpoint(2) and read(next(tmp_path.glob("first.*"))) == checkpoint(1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("photo.jpg", {}, "not empty and is not a k3rl run"),
        ("mirror.json", {"version": 2}, "newer k3rl"),
        ("mirror.json", {"version": 1, "files": {"../outside": [1, 1]}}, "outside the run"),
    ],
)
def test_a_url_that_holds_something_else_is_refused(url, tmp_path, name, content, message):
    MemoryFileSystem().pipe_file(f"{url}/{name}", json.dumps(content).encode())
    with pytest.raises(InputError, match=message):
        fetched(url, tmp_path / "run")
    assert len(MemoryFileSystem().find(url)) == 1


@pytest.mark.parametrize("name", ["run[1]", "lr=[1e-5]/*"])
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_url_is_never_read_as_a_pattern(url, tmp_path, name, on_disk):
    url = f"file://{tmp_path}/store/{name}" if on_disk else f"{url}/{name}"
    folder = working_folder(url, PlacementConfig(workdir=tmp_path))
    write(tmp_path, {f".{folder.name}.killed.partial/a": "", f".{folder.name.replace('[1]', '1')}x.b.partial/a": ""})
    with mirrored(url, folder):
        write(folder, checkpoint(1))
    assert fetched(url, tmp_path / "second") == checkpoint(1)
    assert len(list(tmp_path.glob(".*.partial"))) == 1  # only its own leftover is deleted


@pytest.mark.parametrize("markers", [[""], ["/"], ["/", "/rl/", "/rl/checkpoints/"]])
def test_an_object_stores_empty_folder_markers_are_not_files(url, tmp_path, monkeypatch, markers):
    def find(self, root, detail=False):
        listed = real(self, root, detail=True) | {root + name: {"size": 0, "type": "file"} for name in markers}
        return listed if detail else list(listed)

    real = MemoryFileSystem.find
    monkeypatch.setattr(MemoryFileSystem, "find", find)
    with mirrored(url, folder := tmp_path / "first"):
        write(folder, checkpoint(1))
    assert fetched(url, tmp_path / "second") == checkpoint(1)


def test_credentials_in_the_url_are_neither_shown_nor_part_of_the_folder(tmp_path):
    first, second = (working_folder(f"nothing://me:{word}@store/run", PlacementConfig()) for word in ("old", "new"))
    with pytest.raises(InputError, match=r"nothing://\*\*\*@store/run cannot be opened"):
        fetched("nothing://me:old@store/run", tmp_path / "run")
    assert first == second and first.name.startswith("run-")
