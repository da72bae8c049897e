"""Chunkwise KDA: the launches. Only the inputs are kept for the backward pass, which computes the states again."""

from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import torch
import triton
from torch import Tensor

from k3rl_kernels.gpu import kda_backward, kda_forward
from k3rl_kernels.gpu.tiles import block

_SCAN = 64  # value channels in one program: the fewest rows that a Hopper warp group multiplies


@lru_cache(maxsize=8)
def _tables(lengths: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Each sequence's (first token, end, first chunk), and each chunk's (first token, its sequence's end)."""
    sequences, chunks = [], list[tuple[int, int]]()
    for start, end in pairwise(accumulate(lengths, initial=0)):
        sequences.append((start, end, len(chunks)))
        chunks += [(first, end) for first in range(start, end, 16)]
    with torch.inference_mode(False):
        return torch.tensor(sequences, device=device), torch.tensor(chunks, device=device)


def _prepare(q: Tensor, k: Tensor, g: Tensor, beta: Tensor, chunks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """What the scans read of each chunk and head, in the type that tiles are multiplied in."""
    (_, heads, key), tiles = q.shape, len(chunks) * q.shape[1]
    # BF16 has FP32's range, which keys over their decay need; FP16 does not.
    dtype = torch.bfloat16 if q.dtype == torch.bfloat16 else torch.float32
    vectors, squares = q.new_empty(tiles, 3, 16, block(key), dtype=dtype), q.new_empty(tiles, 4, 16, 16, dtype=dtype)
    fades = q.new_empty(tiles, block(key), dtype=torch.float32)
    kda_forward.prepare[(tiles,)](q, k, g, beta, chunks, vectors, squares, fades, heads, key, block(key), num_warps=2)
    return vectors, squares, fades


def _scan(kernel: Any, prepared: tuple[Tensor, ...], sequences: Tensor, state: Tensor, *rest: Tensor | None) -> None:
    _, heads, key, value = state.shape
    columns = block(value, _SCAN if prepared[0].dtype == torch.bfloat16 else 32)
    grid = (len(sequences) * heads * triton.cdiv(value, columns),)
    kernel[grid](*prepared, sequences, state, *rest, heads, key, value, block(key), columns, STAGES=3)


class _Chunkwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lengths: tuple[int, ...], *inputs: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v, g, beta, initial = (x.contiguous() for x in inputs)
        sequences, chunks = _tables(lengths, q.device)
        out, final = torch.empty_like(v), torch.empty_like(initial)
        _scan(kda_forward.scan, _prepare(q, k, g, beta, chunks), sequences, initial, v, out, final, None)
        ctx.save_for_backward(q, k, v, g, beta, initial, sequences, chunks)
        return out, final

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, sequences, chunks = ctx.saved_tensors
        q, k, v, g, beta, initial = inputs
        d_q, d_k, d_v, d_g, d_beta, d_initial = (torch.empty_like(x) for x in inputs)
        (_, heads, key, value), prepared = initial.shape, _prepare(q, k, g, beta, chunks)
        starts, d_ends = prepared[0].new_empty(2, len(chunks) * heads, value, block(key))
        residuals, d_solved = prepared[0].new_empty(2, *v.shape)
        d_out, d_final = d_out.contiguous(), d_final.contiguous()
        _scan(kda_forward.scan, prepared, sequences, initial, v, residuals, None, starts)
        _scan(kda_backward.reverse_scan, prepared, sequences, d_final, d_out, d_v, d_solved, d_initial, d_ends)
        scanned, sizes = (starts, d_ends, residuals, d_solved), (heads, key, value, block(key))
        kda_backward.chunk_gradients[(len(starts),)](
            q, k, g, beta, chunks, d_out, *scanned, d_q, d_k, d_g, d_beta, *sizes, BV=block(value, 32)
        )
        return None, d_q, d_k, d_v, d_g, d_beta, d_initial


def chunk_kda(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, lengths: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    return _Chunkwise.apply(lengths, q, k, v, g, beta, state)
