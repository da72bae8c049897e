import gc
import os
import platform
import sys
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from k3rl import process


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is trimmed")
def test_what_a_job_left_in_a_cycle_goes_back_to_the_system(monkeypatch):
    monkeypatch.setattr(process, "_WORTH_RETURNING", 0)
    cycle = [torch.ones(2**13) for _ in range(2**13)]  # 256 MiB, in pieces that come from the heap
    cycle.append(cycle)
    gc.collect()  # it is now too old for a routine collection
    before = psutil.Process().memory_info().rss
    del cycle
    process.return_freed_memory()
    assert psutil.Process().memory_info().rss < before - 2**27


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has batch threads")
def test_gloos_threads_do_not_preempt_and_the_callers_policy_stays(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    try:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    except OSError:
        pytest.skip("this kernel has only one scheduling policy")
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    tasks = Path("/proc/self/task")
    before = set(tasks.iterdir())
    process.join_process_group(dist.HashStore(), 0, 1, "cpu", gpu_timeout=None)
    try:
        assert {os.sched_getscheduler(int(task.name)) for task in set(tasks.iterdir()) - before} == {os.SCHED_BATCH}
        assert os.sched_getscheduler(0) == os.SCHED_OTHER
    finally:
        dist.destroy_process_group()
