"""The PyTorch version of each operation. It runs wherever Triton does not."""

from k3rl_kernels.eager.attention import paged_attention
from k3rl_kernels.eager.attn_res import attn_res_mix
from k3rl_kernels.eager.experts import expert_weight, grouped_matmul
from k3rl_kernels.eager.glu import situ_glu
from k3rl_kernels.eager.kda import chunk_kda, recurrent_kda
from k3rl_kernels.eager.logprobs import token_logprobs
from k3rl_kernels.eager.mx import dequantize, fake_quantize, quantize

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
