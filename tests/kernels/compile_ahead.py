"""Compile every kernel for a GPU that is not here, exactly as K3's shapes would launch it.

The benchmark's cases run on meta tensors, while a stand-in driver names the target and each launch
only compiles. Prints one JSON line for each compiled kernel. Usage: compile_ahead.py ARCH
"""

import json
import os
import sys

os.environ.pop("TRITON_INTERPRET", None)
os.environ["K3RL_KERNELS"] = "triton"

import torch
import triton
from triton.backends.compiler import GPUTarget

import k3rl_kernels as kernels
from k3rl_kernels.bench import Cases, Shapes


class AbsentGpu:
    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(function, *args, grid, warmup, launch=triton.JITFunction.run, **kwargs):
    kernel = launch(function, *args, grid=grid, warmup=True, **kwargs)
    ptx = kernel.asm["ptx"]
    row = {
        "kernel": f"{function.fn.__module__}.{function.fn.__name__}",
        "cubin": len(kernel.asm["cubin"]),
        "shared": kernel.metadata.shared,
        "grid": list(grid),
        "block_scale": "block_scale" in ptx,
    }
    print(json.dumps(row), flush=True)


triton.runtime.driver.set_active(AbsentGpu())
triton.JITFunction.run = compile_only
for case in Cases(Shapes(), "meta", compiler=lambda function: function):
    case.ours()

with torch.device("meta"):
    x = torch.empty(16, 3072, dtype=torch.bfloat16, requires_grad=True)
    weight, counts = torch.empty(56, 3584, 3072, dtype=torch.bfloat16), torch.empty(56, dtype=torch.long)
    for mxfp8 in True, False:  # the down projection while decoding, and without activation quantisation
        kernels.grouped_matmul(x, counts, kernels.expert_weight(weight), mxfp8=mxfp8)
    kernels.situ_glu(x, x, (4.0, 25.0)).sum().backward()
    kernels.fake_quantize(x, kernels.MXFP8)
    latents, table = x.new_empty(4096, 1, 16, 576), counts.new_empty(16, 256)
    kernels.paged_attention(x.new_empty(16, 96, 576), latents, latents[..., :512], table, counts[:16], 0.1)
