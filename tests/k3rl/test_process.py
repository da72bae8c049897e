import gc
import platform

import psutil
import pytest
import torch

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
