"""K3's heavy operations. Each function has a gradient unless it says otherwise."""

from k3rl_kernels.cpu.int16 import (
    KeptWeights,
    LowRank,
    int16_products,
    keeping_weights,
    keeps_weights,
    rounds_products_with,
)
from k3rl_kernels.cpu.llama_step import LlamaLayer, Projection, llama_step
from k3rl_kernels.cpu.products import is_narrow
from k3rl_kernels.cpu.sample import sample
from k3rl_kernels.cpu.span_attention import has_span_attention, span_attention
from k3rl_kernels.eager.convolution import sum_taps
from k3rl_kernels.formats import MXFP4, MXFP8, Quantized
from k3rl_kernels.ops import (
    adapted_linears,
    attn_res_mix,
    baddbmm,
    bmm,
    chunk_kda,
    convolve,
    dequantize,
    expert_weight,
    fake_quantize,
    grouped_matmul,
    linear,
    linears,
    paged_attention,
    quantize,
    recurrent_kda,
    rms_norm,
    rotate,
    situ_glu,
    swiglu,
    token_logprobs,
)

__all__ = [
    "MXFP4",
    "MXFP8",
    "KeptWeights",
    "LlamaLayer",
    "LowRank",
    "Projection",
    "Quantized",
    "adapted_linears",
    "attn_res_mix",
    "baddbmm",
    "bmm",
    "chunk_kda",
    "convolve",
    "dequantize",
    "expert_weight",
    "fake_quantize",
    "grouped_matmul",
    "has_span_attention",
    "int16_products",
    "is_narrow",
    "keeping_weights",
    "keeps_weights",
    "linear",
    "linears",
    "llama_step",
    "paged_attention",
    "quantize",
    "recurrent_kda",
    "rms_norm",
    "rotate",
    "rounds_products_with",
    "sample",
    "situ_glu",
    "span_attention",
    "sum_taps",
    "swiglu",
    "token_logprobs",
]
