"""The operations that PyTorch does slowly on a CPU, in C or oneDNN. Each returns None if it cannot serve."""

from k3rl_kernels.cpu.convolution import convolve
from k3rl_kernels.cpu.decoding import linear, paged_attention
from k3rl_kernels.cpu.fused import rms_norm, rotate, swiglu
from k3rl_kernels.cpu.products import batched_product, large_linear, narrow_linear

__all__ = [
    "batched_product",
    "convolve",
    "large_linear",
    "linear",
    "narrow_linear",
    "paged_attention",
    "rms_norm",
    "rotate",
    "swiglu",
]
