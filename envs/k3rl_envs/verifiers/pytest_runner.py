"""Runs inside the sandbox, on the repository's own Python, which may be as old as 3.6.

It prints a secret if pytest reported every named test as passed, and the decoy as not passed.
"""

import sys

if __name__ == "__main__" and not sys.path[0]:
    del sys.path[0]  # pytest is imported before the repository is on the path

import json
import os
from typing import Any

import pytest


class Outcomes:
    def __init__(self, wanted: "set[str]") -> None:
        self.wanted = wanted
        self.passed: set[str] = set()
        self.spoiled: set[str] = set()

    def names(self, node: str) -> "set[str]":
        """SWE-bench's rows cut a test's id at its first space."""
        return self.wanted & {node, node.partition(" ")[0]}

    def pytest_collection_modifyitems(self, items: "list[Any]") -> None:
        items[:] = [item for item in items if self.names(item.nodeid)]

    def pytest_runtest_logreport(self, report: Any) -> None:
        if not report.passed:
            self.spoiled |= self.names(report.nodeid)
        elif report.when == "call":
            self.passed |= self.names(report.nodeid)


def main() -> None:
    request, verdict = json.load(sys.stdin), os.dup(1)
    for stream in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    sys.path[:0] = [os.path.abspath(folder) for folder in (".", "src")]  # noqa: PTH100
    outcomes = Outcomes({*request["tests"], request["decoy"]})
    files = ["./" + file for file in request["files"]]
    pytest.main(["--rootdir=.", "--tb=no", "--maxfail=2", *files], [outcomes])
    if outcomes.passed - outcomes.spoiled == set(request["tests"]):
        os.write(verdict, request["secret"].encode())
    os._exit(0)


if __name__ == "__main__":
    main()
