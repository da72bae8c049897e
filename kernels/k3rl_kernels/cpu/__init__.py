"""The operations that PyTorch does slowly on a CPU, in C. Each returns None where PyTorch's version must serve."""

from k3rl_kernels.cpu.decoding import linear, paged_attention
from k3rl_kernels.cpu.fused import rms_norm, rotate, swiglu

__all__ = ["linear", "paged_attention", "rms_norm", "rotate", "swiglu"]
