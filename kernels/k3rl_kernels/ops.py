"""The public operations: their shapes, their checks and the choice of implementation."""

import importlib
import importlib.util
import os
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from k3rl_kernels import cpu, eager
from k3rl_kernels.cpu import int16, kda
from k3rl_kernels.eager import convolution, norm
from k3rl_kernels.formats import BLOCK, Format, Quantized

_HAS_TRITON = importlib.util.find_spec("triton") is not None


def implementation(x: Tensor) -> ModuleType:
    """Triton on a GPU and PyTorch elsewhere, unless K3RL_KERNELS names one of them."""
    choice = os.environ.get("K3RL_KERNELS") or ("triton" if x.is_cuda and _HAS_TRITON else "torch")
    if choice not in ("torch", "triton"):
        raise ValueError(f"K3RL_KERNELS must be torch or triton, not {choice!r}")
    return eager if choice == "torch" else importlib.import_module("k3rl_kernels.gpu")


def _check_blocks(x: Tensor) -> None:
    if x.shape[-1] % BLOCK:
        raise ValueError(f"MX formats need a last dimension divisible by {BLOCK}, not {x.shape[-1]}")


def quantize(x: Tensor, fmt: Format) -> Quantized:
    """Quantise and pack blocks of 32 along the last dimension. No gradient."""
    _check_blocks(x)
    return implementation(x).quantize(x.detach(), fmt)


def dequantize(q: Quantized, dtype: torch.dtype = torch.float32) -> Tensor:
    """The values that `q` stands for. No gradient."""
    return implementation(q.data).dequantize(q, dtype)


def fake_quantize(x: Tensor, fmt: Format) -> Tensor:
    """`dequantize(quantize(x))` in one step. No gradient."""
    _check_blocks(x)
    return implementation(x).fake_quantize(x.detach(), fmt)


def expert_weight(master: Tensor) -> Tensor | Quantized:
    """`master` rounded to MXFP4, in the form that `grouped_matmul` multiplies fastest on its device."""
    _check_blocks(master)
    return implementation(master).expert_weight(master.detach())


def grouped_matmul(
    x: Tensor,
    counts: Tensor,
    weight: Tensor | Quantized,
    *,
    master: Tensor | None = None,
    mxfp8: bool = False,
    situ: tuple[float, float] | None = None,
) -> Tensor:
    """Multiply each expert's rows by its matrix.

    x: [rows, in], sorted by expert. counts: [experts], the rows of each.
    weight: [experts, out, in], plain or packed MXFP4. Its gradient goes straight through to `master`.
    mxfp8: quantise `x` first, with a straight-through gradient.
    situ: read the product as [gate | up] and return its SiTU-GLU with these limits, [rows, out/2].
    """
    if mxfp8:
        _check_blocks(x)
    master = master if torch.is_grad_enabled() else None
    return implementation(x).grouped_matmul(x, counts, weight, master, mxfp8, situ)


def situ_glu(gate: Tensor, up: Tensor, limits: tuple[float, float]) -> Tensor:
    """[a tanh(gate/a) sigmoid(gate)] * [b tanh(up/b)] for limits (a, b). All are [tokens, width]."""
    return implementation(gate).situ_glu(gate, up, limits)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """SiLU(gate) * up. All are [tokens, width]."""
    out = cpu.swiglu(gate, up)
    return torch.nn.functional.silu(gate) * up if out is None else out


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions for x [tokens, heads, d]: channels i and i + d/2 turn by the angles [tokens, d/2]."""
    out = cpu.rotate(x, cos, sin)
    if out is not None:
        return out
    first, second = x.chunk(2, -1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x weight^T, for x [..., in]. On a CPU it is quicker than PyTorch's for a decoding step, and on AMD's always."""
    out = cpu.narrow_linear(x, weight)
    if out is not None:
        return out
    outputs = int16.linears(x, [weight], [None])
    if outputs:
        return outputs[0]
    out = cpu.linear(x, [weight])
    if out is None:
        out = cpu.large_linear(x, weight)
    return torch.nn.functional.linear(x, weight) if out is None else out


def linears(x: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor]:
    """`linear` with each of a few weights, in one go where that is quicker."""
    outputs = int16.linears(x, weights, [None] * len(weights))
    if outputs:
        return outputs
    out = cpu.linear(x, weights)
    if out is None:
        return [linear(x, weight) for weight in weights]
    return out.split_with_sizes([weight.shape[0] for weight in weights], -1)


def bmm(a: Tensor, b: Tensor) -> Tensor:
    """`torch.bmm`, with the quickest of a CPU's products. No gradient."""
    out = cpu.batched_product(a, b)
    return torch.bmm(a, b) if out is None else out


def baddbmm(x: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float = 1.0) -> Tensor:
    """beta x + alpha `bmm(a, b)`. No gradient."""
    out = cpu.batched_product(a, b)
    return torch.baddbmm(x, a, b, beta=beta, alpha=alpha) if out is None else out.mul_(alpha).add_(x, alpha=beta)


def adapted_linears(x: Tensor, weights: Sequence[Tensor], changes: Sequence[int16.LowRank | None]) -> Sequence[Tensor]:
    """`linears` for x [tokens, in], where a weight may have a low-rank change."""
    outputs = int16.linears(x, weights, changes)
    if outputs:
        return outputs
    return [
        torch.addmm(out, linear(x, change.down), change.up.T, alpha=change.scale) if change else out
        for out, change in zip(linears(x, weights), changes)
    ]


def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    lengths: Tensor,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention of one query for each row, q [rows, heads, d], over that row's cache. No gradient.

    k, v: [pages, key heads, page size, d], slices of one store's last dimension. A page has 16, 32 or 64 tokens.
        On a CPU they may be FP16 while q is FP32.
    table: int64 [rows, most pages], each row's pages in order. lengths: int64 [rows], at least 1.
    window: a row sees only so many of its last tokens. sinks: [heads], logits that join the softmax with no value.
    """
    if k.stride() != v.stride() or k.stride(-1) != 1 or table.stride(-1) != 1 or q.shape[-1] != k.shape[-1]:
        raise ValueError("k and v must be slices of one store, k as wide as q, and the table's rows contiguous")
    if table.dtype != torch.long or lengths.dtype != torch.long or not lengths.is_contiguous():
        raise ValueError("table and lengths must be int64, and lengths contiguous")
    if sinks is not None and sinks.shape != q.shape[1:2]:
        raise ValueError("sinks must have one logit for each query head")
    arguments = q, k, v, table, lengths, scale, window, sinks
    out = None if os.environ.get("K3RL_KERNELS") else cpu.paged_attention(*arguments)
    return implementation(q).paged_attention(*arguments) if out is None else out


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x: [..., d]; weight: FP32 [d]. Computed in FP32."""
    if x.is_cuda:  # PyTorch has a fused kernel there
        return torch.nn.functional.rms_norm(x.float(), weight.shape, weight, eps).to(x.dtype)
    out = cpu.rms_norm(x, weight, eps)
    return norm.rms_norm(x, weight, eps) if out is None else out


def convolve(x: Tensor, taps: Tensor, firsts: Tensor) -> Tensor:
    """A depthwise convolution of x [tokens, channels] with taps [width, channels], at the rows `firsts` (int64).

    out[n] = sum_i taps[i] * x[firsts[n] + i].
    """
    out = cpu.convolve(x, taps, firsts)
    return convolution.convolve(x, taps, firsts) if out is None else out


def _check_lengths(lengths: Sequence[int], tokens: int) -> None:
    if sum(lengths) != tokens or min(lengths) < 1:
        raise ValueError(f"lengths must be positive and add up to the {tokens} tokens, got {list(lengths)}")


def chunk_kda(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, lengths: Sequence[int], state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Kimi Delta Attention over sequences packed end to end. Returns outputs and final states.

    q, k: [tokens, heads, key], at most unit length. v: [tokens, heads, value].
    g: [tokens, heads, key], the log-decay, between -10 and 0. beta: [tokens, heads].
    state: FP32 [sequences, heads, key, value]; zero if absent.
    """
    _check_lengths(lengths, len(q))
    if state is None:
        state = q.new_zeros(len(lengths), *q.shape[1:], v.shape[-1], dtype=torch.float32)
    inputs = q, k, v, g, beta, state
    results = None if os.environ.get("K3RL_KERNELS") else kda.chunk_kda(inputs, lengths)
    return results or implementation(q).chunk_kda(*inputs, tuple(lengths))


@torch.no_grad()
def recurrent_kda(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, lengths: Sequence[int] | None = None
) -> Tensor:
    """One token of each sequence, or a few, shaped as for `chunk_kda`. Updates `state` in place. No gradient."""
    if not state.is_contiguous():
        raise ValueError("state must be contiguous")
    if lengths is not None:
        _check_lengths(lengths, len(q))
    inputs = q, k, v, g, beta, state
    out = None if os.environ.get("K3RL_KERNELS") else kda.recurrent_kda(inputs, lengths or [1] * len(q))
    if out is not None:
        return out
    step = implementation(q).recurrent_kda
    if lengths is None:
        return step(*inputs)
    # With no decay and no update, a token of zeros leaves a state exactly as it is.
    padded = (pad_sequence(list(x.split(list(lengths)))) for x in inputs[:-1])
    outs = torch.stack([step(*token, state) for token in zip(*padded)], 1)
    return torch.cat([own[:length] for own, length in zip(outs, lengths)])


def attn_res_mix(values: Sequence[Tensor], query: Tensor, eps: float) -> Tensor:
    """sum_i softmax_i(RMSNorm(v_i) . query) v_i for values [tokens, hidden] and an FP32 query [hidden]."""
    return implementation(query).attn_res_mix(values, query, eps)


def token_logprobs(hidden: Tensor, head: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
    """log softmax(hidden head^T / temperature)[targets] in FP32, without holding [tokens, vocab].

    hidden: [tokens, d]. head: [vocab, d]. targets: [tokens].
    """
    return implementation(hidden).token_logprobs(hidden, head, targets, temperature)
