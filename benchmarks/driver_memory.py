"""The peak memory of the driver and of its worker, at the usual size and at ten times the steps and data.

    python benchmarks/driver_memory.py [KEY=VALUE]...

The recipe is that of `kills.py`, on one worker. Peaks are resident sizes, read from /proc.
"""

import contextlib
import json
import re
import sys
import tempfile
import time
from pathlib import Path

import psutil
from kills import RECIPE, start

USUAL = {"synth.tasks": 400, "sft.steps": 30, "budgets.problems": 8, "rl.steps": 1, "distill.steps": 2, "eval.tasks": 4}
FIXED = ["placement.workers=1", "deterministic=false", "rollout.max_tokens=24", "sft.batch_tokens=200"]


def peak_mib(process: psutil.Process) -> int:
    found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(found[1]) // 1024 if found else 0


def measure(folder: Path, times: int) -> dict[str, int]:
    sizes = [f"{key}={times * value}" for key, value in USUAL.items()]
    driver, peaks = start(folder, f"{times}x", [*FIXED, *sizes, *sys.argv[1:]]), {"driver_mib": 0, "worker_mib": 0}
    while driver.poll() is None:
        with contextlib.suppress(OSError, psutil.NoSuchProcess):
            peaks["driver_mib"] = max(peaks["driver_mib"], peak_mib(driver))
            peaks["worker_mib"] = max(peaks["worker_mib"], *map(peak_mib, driver.children(recursive=True)), 0)
        time.sleep(0.5)
    if driver.returncode:
        sys.exit((folder / f"{times}x.log").read_text()[-3000:])
    return peaks


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        Path(name, "recipe.yaml").write_text(json.dumps(RECIPE))
        print(json.dumps({f"{times}x": measure(Path(name), times) for times in (1, 10)}))
