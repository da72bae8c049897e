"""How far the process's peak memory passes the model's own size while a K3 checkpoint loads and saves.

python benchmarks/checkpoint_memory.py    (Linux only)
"""

import dataclasses
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from k3rl.model.k3 import K3Model
from k3rl.model.store import load_model, save_model
from k3rl_pipelines.recipe_file import load_recipe

SHARD_MIB = 64


def status_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def growth_mib(action: Callable[[], Any]) -> tuple[Any, float]:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_mib("VmRSS")
    return action(), status_mib("VmHWM") - before


def make(folder: Path) -> None:
    sizes = {"hidden": 1024, "layers": 16, "dense_width": 4096, "latent": 512, "expert_width": 1024, "experts": 16}
    config = dataclasses.replace(load_recipe("tiny").model.k3, kda_heads=8, kda_head_dim=128, **sizes)
    model = K3Model(config, torch.bfloat16, packed=True).randomize(0)
    model.origin.shard_bytes = SHARD_MIB * 2**20
    save_model(model, folder / "in")


def measure(folder: Path) -> str:
    with torch.device("meta"):  # its first use imports a part of torch, which is not the checkpoint's cost
        K3Model(load_recipe("tiny").model.k3).to_empty(device="cpu")
    model, loading = growth_mib(lambda: load_model(folder / "in"))  # in FP32, so both directions convert
    own = sum(x.nbytes for x in model.state_dict().values()) / 2**20
    _, saving = growth_mib(lambda: save_model(model, folder / "out"))
    return f"model {own:.0f} MiB, shards {SHARD_MIB} MiB; beyond it: loading {loading - own:.0f}, saving {saving:.0f}"


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as name,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        pool.submit(make, Path(name)).result()
        print(pool.submit(measure, Path(name)).result())
