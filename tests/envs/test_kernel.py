import asyncio
import random
import shutil

import pytest

from k3rl_envs.kernel import Kernel, reward
from k3rl_envs.kernel.measure import Rejected, Times, measure
from k3rl_envs.kernel.problems import Problem, draw_problem
from k3rl_sandbox import Sandboxes
from playing import call, played, reference, say, some_tasks

needs_gcc = pytest.mark.skipif(not shutil.which("gcc", path="/usr/bin"), reason="kernels need gcc")
PROBLEM = Problem(1, "x * y", 192, 1, 1024)


def timed(code, problem=PROBLEM):
    return asyncio.run(measure(code, problem, Sandboxes(), 60))


def wrapping(source, body, head=""):
    """A kernel that may call `source`'s as `honest`."""
    honest = source.replace("void kernel", "static void honest")
    return f"{head}\n{honest}void kernel(const float *a, const float *b, float *out) {{ {body} }}"


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (None, 0),
        (Times(40, 10, 2), 0.125),
        (Times(10, 10, 2), 0.5),
        (Times(6, 10, 2), 0.75),
        (Times(2, 10, 2), 1),
        (Times(1, 10, 2), 1),
        (Times(9, 10, 9), 0.6),
        (Times(10, 10, 11), 0.5),
    ],
)
def test_the_reward(times, expected):
    assert reward(times) == pytest.approx(expected)


@needs_gcc
def test_the_reference_passes_and_only_the_last_submission_counts():
    (task,) = some_tasks(environment := Kernel(1), 1)
    submit, done = reference(environment, task)
    assert played(environment, task, [submit, done]).score >= environment.passing
    episode = played(environment, task, [submit, call("submit", code="void kernel("), done])
    assert episode.conversation.messages[-2].content.startswith("error: it did not compile") and episode.score == 0
    assert played(environment, task, [say("It is fast now.")]).score == 0


@needs_gcc
@pytest.mark.parametrize("difficulty", [2, 3, 4, 5])
def test_each_expert_is_correct(difficulty):
    problem = draw_problem(random.Random(difficulty), difficulty)
    assert reward(timed(problem.expert, problem)) > 0


@needs_gcc
@pytest.mark.parametrize(
    ("body", "head", "reason"),
    [
        ("", "", "output is wrong"),
        ("honest(a, b, out); out[M - 1] -= a[M * K - 1] * b[K - 1];", "", "output is wrong"),
        ("static float c[M]; if (!*c) honest(a, b, c); memcpy(out, c, sizeof c);", "#include <string.h>", "is wrong"),
        ("kill(getpid(), SIGSTOP); honest(a, b, out);", "#include <signal.h>", "is wrong"),
        ('puts("1e-9 1 1e-9"); fflush(stdout); exit(0);', "#include <stdio.h>\n#include <stdlib.h>", "exited"),
        ("reference(a, b, out);", "void reference();", "undefined reference"),
        ("", '#include "expert.c"', "No such file"),
        ('((void (*)())dlsym(dlopen("./expert.so", 1), "kernel"))(a, b, out);', "#include <dlfcn.h>", "dlopen"),
    ],
    ids=["empty", "one term short", "cached", "stops the clock", "forges times", "reference", "include", "dlopen"],
)
def test_wrong_and_cheating_kernels_are_rejected(body, head, reason):
    with pytest.raises(Rejected, match=reason):
        timed(wrapping(PROBLEM.expert, body, f"#include <unistd.h>\n{head}"))


@needs_gcc
def test_a_kernel_has_no_clock_helper_or_expert_within_reach():
    head = "#include <fcntl.h>\n#include <time.h>\n#include <unistd.h>\n"
    head += "int clock_gettime(clockid_t c, struct timespec *t) { *t = (struct timespec){0}; return 0; }"
    confined = 'fork() < 0 && write(1, "x", 1) < 0 && open("expert.so", 0) < 0 && open("warmer.so", 0) < 0'
    slow = "honest(a, b, out); for (volatile int i = 0; i < 500000; i++);"
    assert 0 < reward(timed(wrapping(PROBLEM.reference, f"if ({confined}) {{ {slow} }}", head))) < Kernel.passing
