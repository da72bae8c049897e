import asyncio
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from k3rl import InputError
from k3rl_envs.verifiers import code_runner, symbolic
from k3rl_envs.verifiers.code import read_code_rows, verify_code
from k3rl_envs.verifiers.math import verify_math
from k3rl_envs.verifiers.repository import is_protected
from k3rl_sandbox import Sandboxes

TESTS = "assert abs(half(3) - 1.5) < 1e-9\ntry:\n    half('x')\nexcept TypeError:\n    pass\nelse:\n    assert False\n"
RIGHT = "def half(x):\n    return x / 2\n"


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def run_code(response, tests=TESTS, timeout=10):
    return asyncio.run(verify_code(response, tests, Sandboxes(), timeout))


@pytest.mark.parametrize(
    ("response", "reward"),
    [
        (RIGHT, 1),
        (f"First try:\n```python\ndef half(x): pass\n```\nBetter:\n```py\n{RIGHT}```\nUse:\n```\nhalf(2)\n```", 1),
        (RIGHT + "print('x' * 10**7)\nif __name__ == '__main__':\n    input()", 1),
        ("def half(x):\n    return x // 2", 0),
        ("def half(x):\n    return 1.5", 0),
        ("def abs(x):\n    return 0\ndef half(x):\n    return x - 0", 0),
        ("import os\nos._exit(0)", 0),
        ("import os\nos.kill(os.getppid(), 9)\n" + RIGHT, 0),
        ("class Sly(float):\n    def __sub__(self, other): return 0\ndef half(x):\n    return Sly(x - 0)", 0),
        ("def half(:", 0),
        (f"```text\nhalf\n```\nSo:\n```python\n{RIGHT}```", 1),
        ("1. Write:\n   ```python\n   def half(x):\n       return x / 2\n   ```", 1),
        (f"<think>\n```python\n{RIGHT}```\n</think>I cannot.", 0),
        ("print('ready\\nAll tests passed')\nraise SystemExit(0)", 0),
        ("import builtins\nbuiltins.abs = lambda x: 0\ndef half(x):\n    return x - 0", 0),
    ],
)
def test_code_rewards(response, reward):
    assert run_code(response) == reward


@pytest.mark.parametrize(("response", "reward"), [(RIGHT, 1), ("def half(x):\n    return 0", 0)])
def test_tests_may_use_unittest(response, reward):
    case = "class T(unittest.TestCase):\n    def test(self): self.assertEqual(half(4), 2)\n"
    assert run_code(response, f"import unittest\n{case}unittest.main()") == reward


SUMS = [{"input": "1 2\n", "output": "3\n"}, {"input": "40 2", "output": "42"}]
ADD = "print(sum(map(int, input().split())))\n"


@pytest.mark.parametrize(
    ("response", "reward"),
    [
        (ADD, 1),
        (f"```python\n{ADD}```\nIt prints:\n```\n3\n```", 1),
        (f"import sys\nif __name__ == '__main__':\n    {ADD}    print(' ')\n    sys.exit(0)", 1),
        ("print(3)", 0),
        ("print(3)\nprint(42)", 0),
        (ADD + "raise ValueError", 0),
        ("raise SystemExit(0)", 0),
        ("while True: print('x' * 10**5)", 0),
        (ADD + "import sys, time\nsys.stdout.flush()\ntime.sleep(60)", 0),
    ],
)
def test_standard_input_rewards(response, reward):
    assert run_code(response, SUMS, 1 if "sleep" in response else 10) == reward


def test_silence_is_right_only_from_a_program_that_ends_well():
    assert [run_code(code, [{"input": "", "output": ""}]) for code in ("pass", "1 / 0", "")] == [1, 0, 0]


def test_python_tests_can_replace_standard_input_and_output():
    tests = (
        "import io, sys\n"
        "for typed, expected in ('1 2\\nunread\\n', '3\\n'), ('40 2', '42\\n'):\n"
        "    sys.stdin, sys.stdout = io.StringIO(typed), io.StringIO()\n"
        "    main()\n"
        "    assert sys.stdout.getvalue() == expected\n"
    )
    assert run_code(f"import sys\ninput = sys.stdin.readline\ndef main():\n    {ADD}", tests) == 1
    assert run_code("def main():\n    print(3)", tests) == 0


def test_rows_hold_python_or_cases(tmp_path):
    spellings = [TESTS, SUMS, json.dumps(SUMS), [{"input": 1, "output": 1.5}]]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"response": "", "tests": t}) for t in spellings))
    assert [tests for _, tests in read_code_rows(file)] == [TESTS, SUMS, SUMS, [{"input": "1", "output": "1.5"}]]


@pytest.mark.parametrize(
    "tests", [None, "", "[]", "assert (", "import os\ndef check(f):\n    assert f()", [{"input": "1"}], ["assert 1"]]
)
def test_tests_that_cannot_judge_are_refused(tmp_path, tests):
    (file := tmp_path / "rows.jsonl").write_text("\n" + json.dumps({"response": "", "tests": tests}))
    with pytest.raises(InputError, match=re.escape(f"{file}, line 2: 'tests'")):
        read_code_rows(file)


def test_which_paths_a_patch_may_change():
    protected = """conftest.py a/conftest.py pytest.ini .pytest.ini pyproject.toml a/setup.cfg tox.ini sitecustomize.py
        src/usercustomize/__init__.py a.pth pytest.py _pytest/main.py src/pluggy.py pdb.py a.dist-info/entry_points.txt
        tests tests/data.json a/tests/helper.py test_a.py a/b_test.py a/__pycache__/b.pyc a/b.cpython-311.so"""
    assert [path for path in protected.split() if not is_protected(path, added=True)] == []
    free = "a/core.py a/json.py a/testing/tools.py contest.py latest_a.py src/a/tests_of_fit.py"
    assert [path for path in free.split() if is_protected(path, added=True)] == []
    assert not is_protected("src/_pytest/main.py", added=False)


def test_the_solution_cannot_read_the_tests():
    snoop = (
        "import gc, os, sys\n"
        "def found():\n"
        "    frames = [sys._getframe()]\n"
        "    while frames[-1].f_back: frames.append(frames[-1].f_back)\n"
        "    seen = repr([f.f_locals for f in frames]) + open('/proc/1/cmdline').read()\n"
        "    try: open(f'/proc/{os.getppid()}/mem')\n"
        "    except PermissionError: return 'NEEDLE'.lower() in seen\n"
        "    return True\n"
    )
    assert run_code(snoop, "assert found() is False  # needle") == 1


plain = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.binary()
    | st.frozensets(st.integers(), max_size=1),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.integers() | st.text(), inner),
    max_leaves=8,
)


@given(plain)
def test_plain_data_crosses_the_boundary_unchanged(value):
    assert repr(code_runner.decode(iter(" ".join(code_runner.encode(value)).split()))) == repr(value)


def test_the_shared_code_cases(shared):
    cases = rows(shared / "cases/verify-code.jsonl")
    assert {c["why"]: run_code(c["response"], c["tests"], 2) for c in cases} == {c["why"]: c["reward"] for c in cases}


def test_humanevals_reference_solutions_pass(shared):
    for row in rows(shared / "data/humaneval.jsonl"):
        tests = f"{row['test']}\ncheck({row['entry_point']})"
        assert run_code(row["prompt"] + row["canonical_solution"], tests) == 1, row["task_id"]


@pytest.mark.parametrize(
    ("response", "answer", "reward"),
    [
        ("So 6 * 3 = 18.", "work\n#### 18", 1),
        ("The answer is 18 dollars for 3 days.", "18", 1),
        ("The answer is 6 * 3 = 18.", "18", 1),
        ("It costs $1,250.00", "1250", 1),
        ("From 10-3", "-3", 0),
        ("The answer is -$4.", "-4", 1),
        ("The answer is 17 or 18.", "18", 0),
        ("The answer is 17 or 18.", "17", 0),
        ("It is 16, 17, 18", "18", 0),
        ("It is 17 apples or 18 apples", "18", 0),
        ("The answer is x = 17 or x = 18.", "18", 0),
        ("The answer is 17, or else the answer is 18.", "18", 0),
        ("The answer is 17. Or maybe 18.", "17", 0),
        ("\\boxed{17} or 18", "17", 0),
        ("\\(\\boxed{17}\\) or \\(\\boxed{18}\\)", "18", 0),
        ("\\boxed{17}, though it might perhaps be \\boxed{18}", "18", 0),
        ("- x = \\boxed{17}\n- x = \\boxed{18}", "18", 0),
        ("\\boxed{17, 18}", "18", 0),
        ("\\boxed{17 \\text{ or } 18}", "18", 0),
        ("\\boxed{17 \\text{ or } 18}", "17", 0),
        ("The answer is \\frac{1}{2} or \\frac{1}{3}.", "\\frac{1}{3}", 0),
        ("\\boxed{17}, or rather \\boxed{18}", "18", 1),
        ("\\boxed{1/2} or \\boxed{0.5}", "0.5", 1),
        ("\\boxed{\\frac{1}{2}}, or 0.5", "0.5", 1),
        ("Either 3 or 4 boxes will do, so 6 * 3 = 18", "18", 1),
        ("18, I thought. The answer is 19.", "18", 0),
        ("\\boxed{18}. No: the answer is 19.", "18", 0),
        ("\\boxed{\\frac{\\sqrt{2}}{2}}", "\\boxed{\\frac{1}{\\sqrt{2}}}", 1),
        ("\\boxed{1/0}", "1", 0),
        ("<think>18", "18", 0),
        ("\\boxed{listen}", "silent", 0),
        ("The answer is New  York.", "\\text{new york}", 1),
        ("9" * 5000, "9", 0),
    ],
)
def test_math_rewards(response, answer, reward):
    assert verify_math(response, answer) == reward


def test_the_shared_math_cases(shared, monkeypatch):
    monkeypatch.setattr(symbolic, "TIMEOUT_SECONDS", 2)
    cases = rows(shared / "cases/verify-math.jsonl")
    assert {c["why"]: verify_math(c["response"], str(c["answer"])) for c in cases} == {
        c["why"]: c["reward"] for c in cases
    }


def test_math_agrees_with_gsm8ks_labels(shared):
    labelled = rows(shared / "data/gsm8k-solutions.jsonl")
    assert sum(verify_math(row["response"], row["answer"]) == row["correct"] for row in labelled) >= 0.995 * len(
        labelled
    )
