"""Workers as Ray actors, on a Ray of the run's own that listens only on the loopback address."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

from k3rl.errors import InputError, RunError
from k3rl.process import available_cores, tune_process
from k3rl.team import Team
from k3rl_pipelines.jobs import Result, Worker
from k3rl_pipelines.recipe import PlacementConfig, Recipe
from k3rl_pipelines.rundir import RunDirectory
from k3rl_pipelines.sandbox_pool import NodePools
from k3rl_pipelines.stages import Job
from k3rl_sandbox import SandboxError
from k3rl_sandbox.pool import OwnPools, places
from k3rl_sandbox.scratch import Scratch

_RAY_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this is what binds Ray to loopback on Linux
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",  # the driver has downloaded the model by now
    "RAY_COLOR_PREFIX": "0",
    "TOKENIZERS_PARALLELISM": "false",
}


def threads_per_worker(placement: PlacementConfig) -> int:
    return placement.threads or max(1, available_cores() // placement.workers)


class _Actor:
    def start(self, recipe: Recipe, run: RunDirectory, team: Team, meeting: str, pools: NodePools | None) -> None:
        logging.basicConfig(format="warning: %(message)s")
        tune_process(threads_per_worker(recipe.placement))
        if recipe.deterministic and recipe.placement.device == "cuda":
            torch.use_deterministic_algorithms(True, warn_only=True)
        if team.size > 1:
            backend = "nccl" if recipe.placement.device == "cuda" else "gloo"
            dist.init_process_group(backend, meeting, timedelta(hours=12), team.size, team.rank)
        own = OwnPools(max(1, places(recipe.sandbox) // team.size), recipe.sandbox.pool.park_after)
        self._worker = Worker(recipe, run, team, pools or own)

    def do(self, job: Job) -> Result:
        return self._worker.do(job)


class Cluster:
    """Gives jobs to idle workers and hands back their results."""

    def __init__(self, ray: Any, actors: list[Any]) -> None:
        self._ray, self._actors = ray, actors
        self._running: dict[Job, dict[int, Any]] = {}  # each job's pending results, by worker

    @property
    def running(self) -> list[Job]:
        return list(self._running)

    def _idle(self) -> list[int]:
        return [n for n in range(len(self._actors)) if all(n not in busy for busy in self._running.values())]

    def has_room(self, job: Job) -> bool:
        return not self._running if job.team else bool(self._idle())

    def submit(self, job: Job) -> None:
        self._running[job] = {n: self._actors[n].do.remote(job) for n in self._idle()[: None if job.team else 1]}

    def collect(self, timeout: float) -> dict[Job, Result]:
        """The jobs that have ended, after waiting up to `timeout` for one. A worker's failure is raised at once."""
        pending = [ref for refs in self._running.values() for ref in refs.values()]
        unready = self._ray.wait(pending, num_returns=len(pending), timeout=0)[1]
        self._ray.wait(unready or pending, timeout=timeout)
        ready = self._ray.wait(pending, num_returns=len(pending), timeout=0)[0]
        results = dict(zip(ready, self.get(ready)))
        ended = [job for job, refs in self._running.items() if all(ref in results for ref in refs.values())]
        return {job: results[next(iter(self._running.pop(job).values()))] for job in ended}

    def get(self, refs: list[Any]) -> list[Any]:
        try:
            return self._ray.get(refs)
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, InputError | RunError | SandboxError):
                raise error.cause from None
            raise
        except (self._ray.exceptions.RayActorError, self._ray.exceptions.OutOfMemoryError):
            raise RunError(
                "A worker died, perhaps out of memory. The same command goes on from the last checkpoint."
            ) from None


@contextmanager
def local_ray(cpus: int) -> Iterator[Any]:
    for name, value in _RAY_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    import ray
    from ray._private.node import Node

    on_sigterm = signal.getsignal(signal.SIGTERM)
    # Even with its dashboard and usage statistics off, Ray's API server probes cloud metadata addresses
    # and reports home. It has no switch, and k3rl does not need it.
    with patch.object(Node, "start_api_server"):
        ray.init(
            address="local",
            num_cpus=cpus,
            include_dashboard=False,
            object_store_memory=128 * 2**20,
            logging_level=logging.ERROR,
        )
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler prints a crash report
    try:
        yield ray
    finally:
        ray.shutdown()


@contextmanager
def local_cluster(recipe: Recipe, run: RunDirectory) -> Iterator[Cluster]:
    workers, gpus = recipe.placement.workers, int(recipe.placement.device == "cuda")
    with local_ray(workers) as ray, ExitStack() as cleanup:
        # A bubblewrap sandbox at rest is only a folder, and its calls cost less than a message through Ray.
        if pools := NodePools.start(recipe.sandbox) if recipe.sandbox.keeps_processes else None:
            cleanup.callback(pools.close)
        cleanup.callback((scratch := Scratch()).remove)
        actors = [ray.remote(num_cpus=1, num_gpus=gpus)(_Actor).remote() for _ in range(workers)]
        for actor in actors:  # first, so that none starts a sandbox in a pool that is closing
            cleanup.callback(ray.kill, actor)
        cluster, meeting = Cluster(ray, actors), f"file://{scratch.path}/meeting"
        cluster.get([a.start.remote(recipe, run, Team(n, workers), meeting, pools) for n, a in enumerate(actors)])
        yield cluster
