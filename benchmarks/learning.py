"""Run `tiny` for several seeds, and check its time, memory and learning against their targets.

python benchmarks/learning.py runs/learning [--seeds 0 1 2] [--set key=value ...]
"""

import argparse
import contextlib
import json
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil

DOMAINS = ("general", "agent", "coding")


def run_measured(arguments: list[str], out: Path) -> dict[str, float]:
    """Run a recipe. Memory is the peak over all its processes, counting shared pages once (Linux's PSS)."""
    record = out.with_name(f"{out.name}-cost.json")
    if not record.exists():
        command = [sys.executable, "-m", "k3rl_pipelines", "run", *arguments, "--out", str(out)]
        started, peak, process = time.monotonic(), 0, psutil.Popen(command)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(p.memory_full_info().pss for p in [process, *process.children(True)]))
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(3)
        if process.returncode:
            sys.exit(process.returncode)
        record.write_text(json.dumps({"minutes": (time.monotonic() - started) / 60, "gib": peak / 2**30}))
    return json.loads(record.read_text())


def mean(cells: dict[str, Any], effort: str, field: str = "success") -> float:
    return fmean(cells[f"{domain}/{effort}"][field] for domain in DOMAINS)


def kept_gain(cells: dict[str, Any], student: dict[str, Any]) -> float:
    """The share of the max experts' mean gain over SFT that `student` keeps."""
    return (mean(student, "max") - mean(cells["sft"], "max")) / (
        mean(cells["experts"], "max") - mean(cells["sft"], "max")
    )


def checks(cells: dict[str, Any], cost: dict[str, float]) -> list[tuple[str, bool]]:
    student, rows = cells["student"], []
    for domain in DOMAINS:
        before, after = (100 * cells[who][f"{domain}/max"]["success"] for who in ("sft", "experts"))
        rows.append((f"{domain}: SFT {before:.1f} -> max expert {after:.1f}", after - before >= 15))
    top, high, low = (mean(student, effort, "mean_tokens") for effort in ("max", "high", "low"))
    best, good, least = (100 * mean(student, effort) for effort in ("max", "high", "low"))
    return [
        *rows,
        (f"gain kept by the student: {kept_gain(cells, student):.0%}", kept_gain(cells, student) >= 0.8),
        (
            f"student tokens: {top:.0f} / {high:.0f} / {low:.0f}, low/max {low / top:.2f}",
            low <= 0.7 * top and low < high < top,
        ),
        (f"student success: {best:.1f} / {good:.1f} / {least:.1f}", best > least >= 50 and best >= good - 2),
        (f"{cost['minutes']:.1f} minutes, {cost['gib']:.1f} GiB", cost["minutes"] <= 20 and cost["gib"] <= 6),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    arguments, all_met = parser.parse_args(), True
    for seed in arguments.seeds:
        out = arguments.folder / f"seed{seed}"
        cost = run_measured(["tiny", f"seed={seed}", *arguments.set], out)
        cells = json.loads((out / "report.json").read_text())["eval"]
        for text, met in checks(cells, cost):
            print(f"seed {seed}  {'met   ' if met else 'MISSED'}  {text}", flush=True)
            all_met &= met
        ratio = mean(cells["sft"], "low", "mean_tokens") / mean(cells["sft"], "max", "mean_tokens")
        print(f"seed {seed}          the SFT model's own low/max tokens: {ratio:.2f}", flush=True)
    sys.exit(not all_met)


if __name__ == "__main__":
    main()
