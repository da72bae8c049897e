"""Settings of a whole process: its threads, its memory allocator, and its process group."""

import ctypes
import gc
import os
import platform
import socket
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from k3rl.team import starting_batch_threads

#: How long a rank waits for the others on the host. One of them may be rolling out a very long episode.
HOST_TIMEOUT = timedelta(hours=12)
LOOPBACK = "127.0.0.1"
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4  # glibc's numbers for mallopt's parameters
_THREAD_HEAP_BYTES = 2**26
_OMP_PAUSE_SOFT = 1
_WORTH_RETURNING = 2**31  # resident bytes, below which a collection costs a small job more than it frees


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def tune_process(threads: int) -> None:
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # decayed KDA states reach the subnormals, which are slow
    if platform.libc_ver()[0] == "glibc":
        # Keep freed memory: by default each large tensor is mapped afresh, and every page of it faults.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_TOP_PAD, _THREAD_HEAP_BYTES)  # or the compute thread's heaps are unmapped whenever they empty


def return_freed_memory() -> None:
    """Between jobs: free what cycles of references hold, such as an engine's cache, and what the heap has kept."""
    if psutil.Process().memory_info().rss < _WORTH_RETURNING and not torch.cuda.is_initialized():
        return
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def release_idle_threads() -> None:
    """End the OpenMP threads that serve the calling thread, before another thread takes over the computing.

    GNU's OpenMP keeps a pool for each caller. Once the pools have more threads than there are cores, every thread
    sleeps after each operation, and a decoding step takes twice as long.
    """
    if torch.get_num_threads() == 1 or platform.system() != "Linux":
        return
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)


def free_port(host: str) -> int:
    with socket.create_server((host, 0)) as listener:
        return listener.getsockname()[1]


def interface_of(host: str) -> str | None:
    """The name of this machine's network interface that has an address."""
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, addresses in interfaces if any(own.address == host for own in addresses)), None)


def join_process_group(store: dist.Store, rank: int, size: int, device: str, gpu_timeout: timedelta) -> None:
    """Objects and counts go over gloo, and that is where ranks wait for each other's rollouts.

    Tensors on GPUs go over NCCL, in work that all ranks begin together. A wait of `gpu_timeout` there is a hang.
    """
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    with starting_batch_threads():
        dist.init_process_group(backend, timeout=HOST_TIMEOUT, world_size=size, rank=rank, store=store)
    if device == "cuda":
        assert dist.group.WORLD
        nccl: Any = dist.group.WORLD._get_backend(torch.device("cuda"))
        nccl._set_default_timeout(gpu_timeout)
