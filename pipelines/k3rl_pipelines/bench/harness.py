"""How the CPU benchmarks are timed: the sides take turns, each in a fresh process, and medians are compared."""

import multiprocessing
import pickle
import resource
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import torch

from k3rl.errors import RunError
from k3rl.process import available_cores, tune_process
from k3rl_kernels.cpu.products import product

OURS = "k3rl"
ROUNDS = 3
_HOPELESS = 2.0  # a peer that is this much slower than another in the first round sits out the rest
Figures = dict[str, Any]
Side = Callable[[], Figures]  # it warms up, and then times its work


def peak_gib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def matmul_peak(dtype: torch.dtype = torch.float32, edge: int = 2048, tries: int = 20) -> float:
    """Operations a second in the best of some square products, by the faster library."""
    x = torch.randn(edge, edge).to(dtype)
    multiply = product if dtype == torch.float32 else torch.matmul
    seconds = []
    for _ in range(tries):
        started = time.perf_counter()
        multiply(x, x)
        seconds.append(time.perf_counter() - started)
    return 2 * edge**3 / min(seconds)


def _in_its_own_process(side: Side) -> Figures:
    sys.stdout = sys.stderr
    tune_process(available_cores())  # a peer gets the same threads and the same allocator
    figures = side()
    return {"peak_gib": peak_gib()} | figures  # a side that ran `in_other_python` has its own


def _run_pickled(file: str) -> None:
    Path(file).write_bytes(pickle.dumps(_in_its_own_process(pickle.loads(Path(file).read_bytes()))))


def in_other_python(python: str, side: Side) -> Figures:
    """Run a side with another environment's interpreter, which sees this one's packages behind its own."""
    program = f"import site, sys; site.addsitedir(sys.argv[1]); import {__name__} as own; own._run_pickled(sys.argv[2])"
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "side")
        file.write_bytes(pickle.dumps(side))
        subprocess.run([python, "-c", program, sysconfig.get_path("purelib"), file], stdout=sys.stderr, check=True)
        return pickle.loads(file.read_bytes())


@dataclass(frozen=True)
class Bench:
    """If `tiny`, the work is tiny, and is done once and in this process."""

    tiny: bool = False

    def run(self, side: Side) -> Figures:
        if self.tiny:
            return side()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(_in_its_own_process, side).result()

    def peer_precisions(self) -> dict[str, torch.dtype]:
        """BF16 too, unless this processor only emulates it, and a peer would need hours to lose."""
        precisions = {"FP32": torch.float32, "BF16": torch.bfloat16}
        if not self.tiny and matmul_peak(torch.bfloat16, 512, 3) < matmul_peak(torch.float32, 512, 3) / _HOPELESS:
            print("This processor has no fast BF16, so the peers run only in FP32.", file=sys.stderr)
            del precisions["BF16"]
        return precisions

    def race(self, ours: Side, peers: Mapping[str, Side], figure: str, unit: str) -> Figures:
        """`figure` is "seconds", or else a rate. The peer is the fastest of those that run."""
        sides = {OURS: ours, **peers}
        rounds: dict[str, list[Figures]] = {name: [] for name in sides}
        failed: dict[str, str] = {}
        for number in range(1 if self.tiny else ROUNDS):
            for name in list(sides)[:: -1 if number % 2 else 1]:  # so that a drifting load favours neither end
                print(f"round {number + 1}: {name}", file=sys.stderr)
                try:
                    rounds[name].append(self.run(sides[name]))
                except Exception as error:
                    if name == OURS:
                        raise
                    failed[name] = f"{type(error).__name__}: {error}"
                    print(f"{name} failed: {failed[name]}", file=sys.stderr)
                    del sides[name]
            if len(sides) == 1:
                raise RunError(f"No peer could run: {failed}")
            if not number:
                speeds = {name: _speed(rounds[name][0][figure], figure) for name in sides if name != OURS}
                for name in [name for name in speeds if _HOPELESS * speeds[name] < max(speeds.values())]:
                    del sides[name]
        return compare({name: own for name, own in rounds.items() if own}, figure, unit) | {"failed_peers": failed}


def _speed(value: float, figure: str) -> float:
    return 1 / value if figure == "seconds" else value


def compare(rounds: Mapping[str, list[Figures]], figure: str, unit: str) -> Figures:
    """Each side's median, and as its spread the least and the most of its rounds."""
    values = {name: [figures[figure] for figures in own] for name, own in rounds.items()}
    medians = {name: median(own) for name, own in values.items()}
    peer = max((name for name in rounds if name != OURS), key=lambda name: _speed(medians[name], figure))
    return {
        "ours": medians[OURS],
        "peer": medians[peer],
        "peer_name": peer,
        "unit": unit,
        "ratio": _speed(medians[OURS], figure) / _speed(medians[peer], figure),
        "spread": {who: [min(values[name]), max(values[name])] for who, name in (("ours", OURS), ("peer", peer))},
        "medians": medians,
        "details": {"threads": available_cores(), "rounds": dict(rounds)},
    }


def time_steps(steps: Iterable[Figures], warm_up: int = 0) -> tuple[float, list[Figures]]:
    """The mean seconds, and the metrics, of the steps after the first `warm_up`."""
    moments, rows = [time.perf_counter()], []
    for metrics in steps:
        moments.append(time.perf_counter())
        rows.append(metrics)
    return mean_interval(moments[warm_up:]), rows[warm_up:]


def mean_interval(moments: list[float]) -> float:
    return (moments[-1] - moments[0]) / (len(moments) - 1)
