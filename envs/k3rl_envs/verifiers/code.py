"""Hidden tests against a model's Python, in a fresh sandbox."""

import ast
import functools
import json
import marshal
import re
import secrets
import shlex
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from k3rl.data.rows import read_rows
from k3rl.errors import InputError
from k3rl_sandbox import SandboxDied, SandboxError, Sandboxes, SandboxUnavailable

Case = Mapping[str, str]  # a program's "input" and "output"
_FENCE = re.compile(r"^[ \t]*```+([^`\n]*)\n(.*?)^[ \t]*```", re.DOTALL | re.MULTILINE)
_PYTHON = ("", "py", "python", "python3")
_THINKING = re.compile(r"\A\s*<think>.*?(</think>|\Z)", re.DOTALL)
_INERT = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Constant, ast.Dict)


@functools.cache
def _command() -> str:
    runner = (Path(__file__).parent / "code_runner.py").read_text()
    return f"exec python3 -I -S -c {shlex.quote(runner)}"


def extract_code(response: str, sign: str = r"^(async def|def|class) ") -> str:
    """After any thinking: the last Python block that holds `sign`, else the last one, else the whole response."""
    text = _THINKING.sub("", response)
    blocks = [textwrap.dedent(block) for tag, block in _FENCE.findall(text) if tag.strip().lower() in _PYTHON]
    return ([block for block in blocks if re.search(sign, block, re.MULTILINE)] or blocks or [text])[-1]


def read_tests(tests: object) -> str | list[Case]:
    """Python, or cases as a list or as JSON text. Tests that could not fail are refused."""
    if isinstance(tests, str) and tests.lstrip().startswith("["):
        with suppress(ValueError):
            tests = json.loads(tests, parse_int=str, parse_float=str)
    if isinstance(tests, str):
        try:
            statements = ast.parse(tests).body
        except (SyntaxError, ValueError) as error:
            raise InputError(f"'tests' is not valid Python: {error}.") from None
        if all(isinstance(getattr(statement, "value", statement), _INERT) for statement in statements):
            raise InputError("'tests' checks nothing, so any response would pass. Is a call of its check missing?")
        return tests
    cases = tests if isinstance(tests, list) else []
    if cases and all(isinstance(c, dict) and isinstance(c.get(key), str) for c in cases for key in ("input", "output")):
        return cases
    raise InputError("""'tests' must be Python, or a list of {"input": TEXT, "output": TEXT}.""")


def read_code_rows(file: Path) -> list[tuple[str, str | list[Case]]]:
    rows = []
    for row in read_rows(file, ("response",)):
        try:
            rows.append((row.fields["response"], read_tests(row.fields.get("tests"))))
        except InputError as error:
            raise InputError(f"{file}, line {row.line}: {error} Mend or remove the row.") from None
    return rows


def _lines(output: str) -> list[str]:
    return [line.rstrip() for line in output.rstrip().split("\n")]


async def verify_program(response: str, cases: Sequence[Case], sandboxes: Sandboxes, timeout: float = 10) -> float:
    """1 if the program prints each case's output for its input, and exits with 0. Outputs stay on the host."""
    if not (code := extract_code(response, r"\b(print|stdout)\b")).strip():
        return 0.0
    if not cases:
        raise InputError("A program needs at least one case.")
    box = await sandboxes.start()
    try:
        await box.write("solution.py", code.encode(errors="replace"))
        if (await box.run("command -v python3")).exit_code:
            raise SandboxUnavailable("The code verifier needs python3 inside the sandbox. Use an image that has it.")
        for case in cases:
            result = await box.run("exec python3 -I solution.py", timeout, case["input"].encode(errors="replace"))
            if result.exit_code or result.truncated or _lines(result.stdout) != _lines(case["output"]):
                return 0.0
    except (SandboxDied, OSError):
        return 0.0
    finally:
        await box.close()
    return 1.0


async def verify_code(response: str, tests: str | Sequence[Case], sandboxes: Sandboxes, timeout: float = 10) -> float:
    """1 if `tests` runs to its end using the response's names. Raises `SandboxError` if it could not be tried.

    With a list of cases instead, the response is a program that reads standard input.
    """
    if not isinstance(tests, str):
        return await verify_program(response, tests, sandboxes, timeout)
    secret = secrets.token_hex(16)
    box = await sandboxes.start()
    try:
        result = await box.run(_command(), timeout, marshal.dumps((extract_code(response), tests, secret), 2))
    except SandboxDied:
        return 0.0
    finally:
        await box.close()
    if not result.stdout.startswith("ready\n"):
        raise SandboxError(f"The test runner did not start: {result.stderr.strip() or 'it timed out'}")
    return float(result.exit_code == 0 and result.stdout.endswith(secret))
