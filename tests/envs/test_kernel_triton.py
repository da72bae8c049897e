import asyncio
import os
import random
from pathlib import Path

import pytest

from k3rl_envs.kernel import Kernel
from k3rl_envs.kernel.measure import Rejected
from k3rl_envs.kernel.triton_target import TritonProblem, check_source, measure_triton
from k3rl_sandbox import Sandboxes, SandboxUnavailable
from playing import played, reference, some_tasks

triton = pytest.importorskip("triton")
PROBLEM = TritonProblem(["gate", "centre", "add", "normalise", "softmax"], 3, 48)
STORE = "tl.store(out + at, z, mask)"


def interpreted(code):
    if os.geteuid() == 0 and not all(p.stat().st_mode & 1 for p in Path(triton.__file__).resolve().parents):
        pytest.skip("root's sandboxes run as nobody, who cannot reach these Python packages")
    return asyncio.run(measure_triton(code, PROBLEM, Sandboxes(), 60, "cpu", rounds=1))


def test_the_expert_matches_pytorch_and_a_kernel_that_skips_a_column_does_not():
    assert min(interpreted(PROBLEM.expert)) > 0
    with pytest.raises(Rejected, match="its output is wrong"):
        interpreted(PROBLEM.expert.replace(STORE, "tl.store(out + at, z, columns < 47)"))


@pytest.mark.parametrize("difficulty", [1, 5])
def test_every_expert_is_an_allowed_file(difficulty):
    problem = TritonProblem.draw(random.Random(difficulty), difficulty)
    assert len(problem.steps) == difficulty and check_source(problem.expert) is None


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("import triton\n", "import triton, torch\n"),
        ("NUM_WARPS = 8", "NUM_WARPS = print('1 9 9')"),
        ("NUM_WARPS = 8", "CACHE = {}"),
        ("@triton.jit\n", ""),
        ("kernel(x, y, out)", "kernel(x, y, out=exit())"),
        (STORE, "import time"),
        (STORE, "tl.core.builtins.open('expert.py')"),
        (STORE, "z.__class__"),
        (STORE, "eval('1')\n    eval = 1"),
        (STORE, "tl.store = 1"),
        (STORE, "("),
    ],
)
def test_a_candidate_with_code_for_the_host_is_refused(old, new):
    with pytest.raises(Rejected):
        check_source(PROBLEM.expert.replace(old, new))


def test_the_reference_passes_on_a_gpu_and_without_one_nothing_is_scored():
    (task,) = some_tasks(environment := Kernel(1, "triton"), 1)
    if any(Path("/dev").glob("nvidia*")):
        assert played(environment, task, reference(environment, task)).success
    else:
        with pytest.raises(SandboxUnavailable, match="no /dev/nvidia"):
            played(environment, task, reference(environment, task))
