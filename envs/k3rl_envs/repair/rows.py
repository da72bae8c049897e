"""SWE-bench-style rows as tasks."""

import json
import re
from pathlib import Path

from k3rl.data.rows import Row, read_rows
from k3rl.env import Task
from k3rl.errors import InputError
from k3rl_envs.repair.checkout import find_clone

_TEXT = ("instance_id", "repo", "base_commit", "problem_statement", "test_patch")


def _tests(row: Row, column: str) -> list[str]:
    """A list, or a list as JSON text."""
    value = row.fields.get(column.lower()) or []
    try:
        tests = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        tests = None
    if not isinstance(tests, list) or not all(isinstance(test, str) and "::" in test for test in tests):
        raise InputError(f"'{column}' must list pytest ids, such as tests/test_a.py::test_b.")
    return tests


def _task(row: Row, clones: Path | None, image: str | None) -> Task:
    fields = row.fields
    if not re.fullmatch(r"[0-9a-fA-F]{7,64}", fields["base_commit"]):
        raise InputError("'base_commit' must be a commit's hash.")
    if not (failing := _tests(row, "FAIL_TO_PASS")):
        raise InputError("'FAIL_TO_PASS' names no test, so doing nothing would pass.")
    data = {name: fields[name] for name in ("instance_id", "repo", "base_commit")}
    data["tests"] = failing + _tests(row, "PASS_TO_PASS")
    for name in ("patch", "test_patch", "image"):
        if not isinstance(text := fields.get(name) or "", str):
            raise InputError(f"'{name}' must be text.")
        data[name] = text.removesuffix("\n") + "\n" if text and name != "image" else text
    data["image"] = data["image"] or (image or "").replace("{instance_id}", fields["instance_id"])
    if not data["image"]:
        if not clones:
            raise InputError("its repository needs options.repos_path, options.image or an 'image' in the row.")
        find_clone(clones, fields["repo"])
    return Task(fields["problem_statement"], data)


def read_tasks(path: Path, clones: Path | None, image: str | None) -> list[Task]:
    tasks = []
    for row in read_rows(path, _TEXT):
        try:
            tasks.append(_task(row, clones, image))
        except InputError as error:
            raise InputError(f"{path}, line {row.line}: {error} Or else remove the row.") from None
    if not tasks:
        raise InputError(f"{path} has no rows.")
    return tasks
