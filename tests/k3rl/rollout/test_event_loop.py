import sys

import psutil
import pytest
import torch

from k3rl.rollout.event_loop import EventLoop


@pytest.mark.skipif(sys.platform != "linux", reason="GNU's OpenMP is Linux's")
def test_the_compute_thread_does_not_double_the_openmp_threads():
    def threads_after_work():
        assert torch.ones(2**20).add_(1).sum() == 2**21
        return psutil.Process().num_threads()

    torch.set_num_threads(16)
    before = threads_after_work()
    with EventLoop() as loop:
        during = loop.run_beside(threads_after_work)
    assert during < before + 8
    threads_after_work()  # the pool comes back
