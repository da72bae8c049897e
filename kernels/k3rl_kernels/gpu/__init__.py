"""The Triton version of each operation. `k3rl_kernels.eager` has the same names."""

from k3rl_kernels.gpu.attention import paged_attention
from k3rl_kernels.gpu.attn_res import attn_res_mix
from k3rl_kernels.gpu.experts import expert_weight, grouped_matmul
from k3rl_kernels.gpu.glu import situ_glu
from k3rl_kernels.gpu.kda import chunk_kda
from k3rl_kernels.gpu.kda_recurrent import recurrent_kda
from k3rl_kernels.gpu.logprobs import token_logprobs
from k3rl_kernels.gpu.mx import dequantize, fake_quantize, quantize

__all__ = [
    "attn_res_mix",
    "chunk_kda",
    "dequantize",
    "expert_weight",
    "fake_quantize",
    "grouped_matmul",
    "paged_attention",
    "quantize",
    "recurrent_kda",
    "situ_glu",
    "token_logprobs",
]
