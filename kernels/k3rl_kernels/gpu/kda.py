"""Chunkwise KDA: the launches. States are not kept for the backward pass, but computed again there."""

from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import torch
import triton
from torch import Tensor

from k3rl_kernels.gpu import kda_backward, kda_forward
from k3rl_kernels.gpu.tiles import block, precision


@lru_cache(maxsize=8)
def _tables(lengths: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Each sequence's (first token, end, first chunk), and each chunk's (first token, its sequence's end)."""
    sequences, chunks = [], list[tuple[int, int]]()
    for start, end in pairwise(accumulate(lengths, initial=0)):
        sequences.append((start, end, len(chunks)))
        chunks += [(first, end) for first in range(start, end, 16)]
    with torch.inference_mode(False):
        return torch.tensor(sequences, device=device), torch.tensor(chunks, device=device)


class _Chunkwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lengths: tuple[int, ...], *inputs: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v, g, beta, initial = (x.contiguous() for x in inputs)
        (_, heads, key), value, (sequences, chunks) = q.shape, v.shape[-1], _tables(lengths, q.device)
        sizes = ctx.sizes = {"H": heads, "K": key, "BK": block(key), "DOT": precision(q.dtype)}
        values = ctx.values = {"V": value, "BV": block(value, 32)}
        grid = ctx.grid = len(lengths) * heads, triton.cdiv(value, values["BV"])
        qb, solve = initial.new_empty(2, len(chunks) * heads, 16, 16)
        kda_forward.prepare[(len(qb),)](q, k, g, beta, chunks, qb, solve, **sizes)
        out, final = torch.empty_like(v), torch.empty_like(initial)
        kda_forward.scan[grid](
            q, k, v, g, beta, qb, solve, sequences, initial, final, out, None, None, **sizes, **values
        )
        ctx.save_for_backward(q, k, v, g, beta, qb, solve, sequences, initial, chunks)
        return out, final

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, g, beta, qb, solve, sequences, initial, chunks = ctx.saved_tensors
        sizes, d_out = ctx.sizes | ctx.values, d_out.contiguous()
        # BF16 has FP32's range, which these scaled states need; FP16 does not.
        dtype = torch.bfloat16 if q.dtype == torch.bfloat16 else torch.float32
        starts, d_ends = initial.new_empty(2, len(qb), *initial.shape[2:], dtype=dtype)
        errors, d_solved = initial.new_empty(2, *v.shape)
        *gradients, d_initial = (torch.empty_like(x) for x in (q, k, v, g, beta, initial))
        kda_forward.scan[ctx.grid](q, k, v, g, beta, qb, solve, sequences, initial, None, None, starts, errors, **sizes)
        kda_backward.reverse_scan[ctx.grid](
            q, k, g, beta, qb, solve, sequences, d_out, d_final.contiguous(), d_initial, d_ends, d_solved, **sizes
        )
        kda_backward.chunk_gradients[(len(qb),)](
            q, k, g, beta, solve, chunks, starts, errors, d_out, d_ends, d_solved, *gradients, **sizes, num_warps=8
        )
        return None, *gradients, d_initial


def chunk_kda(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, lengths: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    return _Chunkwise.apply(lengths, q, k, v, g, beta, state)
