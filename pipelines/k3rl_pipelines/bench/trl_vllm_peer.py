"""Lets TRL's GRPOTrainer sample with vLLM's CPU build, in its own process.

TRL writes new weights into vLLM's parameters, but that build repacks them for oneDNN and drops them. So here it keeps
them, and repacks them after each update.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch

from k3rl.process import LOOPBACK, available_cores, interface_of

#: TRL's fastest settings with vLLM. Its correction for the sampler's rounding would cost another forward pass.
SETTINGS = {
    "use_vllm": True,
    "vllm_mode": "colocate",
    "vllm_max_model_length": 4096,
    "vllm_importance_sampling_correction": False,
}


def _environment() -> dict[str, str]:
    interface = interface_of(LOOPBACK)
    return ({"GLOO_SOCKET_IFNAME": interface} if interface else {}) | {
        "MASTER_ADDR": LOOPBACK,
        "VLLM_HOST_IP": LOOPBACK,
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": str(available_cores()),
    }


@contextmanager
def on_a_cpu(dtype: torch.dtype, eager: bool) -> Iterator[None]:
    """Meanwhile a GRPOTrainer with `SETTINGS` can start vLLM, and update its weights."""
    with patch.dict(os.environ, _environment()):
        layers = import_module("vllm.model_executor.layers.utils")
        generation = import_module("trl.generation.vllm_generation")
        repack = layers.dispatch_cpu_unquantized_gemm
        sync = generation.VLLMGeneration.sync_weights
        repacked: list[Any] = []

        def repack_and_keep(layer: Any, remove_weight: bool) -> None:
            repacked.append(layer)
            repack(layer, remove_weight=False)

        def sync_and_repack(self: Any) -> None:
            sync(self)
            for layer in repacked:
                repack(layer, remove_weight=False)

        start = partial(generation.LLM, dtype=dtype, enforce_eager=eager, kv_cache_memory_bytes=2**29, block_size=32)
        with (
            patch.object(layers, "dispatch_cpu_unquantized_gemm", repack_and_keep),
            patch.object(generation.VLLMGeneration, "sync_weights", sync_and_repack),
            patch.object(generation, "LLM", start),
        ):
            yield
