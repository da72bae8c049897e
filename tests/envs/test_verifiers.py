import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from k3rl_envs.verifiers import code_runner, symbolic
from k3rl_envs.verifiers.code import verify_code
from k3rl_envs.verifiers.math import verify_math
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
    ],
)
def test_code_rewards(response, reward):
    assert run_code(response) == reward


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
        ("18, I thought. The answer is 19.", "18", 0),
        ("\\boxed{18}. No: the answer is 19.", "18", 0),
        ("\\boxed{\\frac{\\sqrt{2}}{2}}", "\\boxed{\\frac{1}{\\sqrt{2}}}", 1),
        ("\\boxed{1/0}", "1", 0),
        ("<think>18", "18", 0),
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
