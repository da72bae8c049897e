"""`k3rl bench`: k3rl and a peer, timed in one run on equal terms."""

import importlib
import importlib.util
from pathlib import Path
from typing import Any

from k3rl.errors import InputError

_PEERS = {"rl": "trl", "sft": "trl", "kda": "fla", "kernels": "triton"}


def run_benchmark(name: str, run: Path | None = None) -> dict[str, Any]:
    if name in _PEERS and importlib.util.find_spec(_PEERS[name]) is None:
        raise InputError(f'This benchmark needs {_PEERS[name]}. In the checkout, run: pip install ".[bench]"')
    if run and name != "draft":
        raise InputError("Only the draft benchmark takes --run.")
    if name != "kernels":
        return importlib.import_module(f"{__name__}.{name}").run(*[run] if run else [])
    import torch

    from k3rl_kernels import bench

    if not torch.cuda.is_available():
        raise InputError("The kernel benchmark needs a CUDA GPU, and this machine has none.")
    return bench.run()
