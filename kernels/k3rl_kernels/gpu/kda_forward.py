"""Chunkwise KDA's forward kernels. `k3rl_kernels.eager.kda` gives the algebra and its letters.

Inputs are [tokens * heads, d]. A chunk is 16 tokens, which the gate's bound lets be dense products.
"""

import triton
import triton.language as tl

from k3rl_kernels.gpu.tiles import load, span, store


@triton.jit
def chunk_rows(first: tl.tensor, end: tl.tensor, head: tl.tensor, H: tl.constexpr) -> tl.tensor:
    tokens = first + tl.arange(0, 16).to(tl.int64)
    return tokens * H + head, tokens < end


@triton.jit
def decayed(
    q: tl.tensor, k: tl.tensor, g: tl.tensor, rows: tl.tensor, valid: tl.tensor, K: tl.constexpr, BK: tl.constexpr
) -> tl.tensor:
    """Q, K, B and e^(G-r), all [16, BK], and h [BK, 1]."""
    channels = tl.arange(0, BK)
    gate = load(g, rows, valid, channels, K).to(tl.float32)
    half = tl.sum(gate, 0) * 0.5
    decay = tl.exp(tl.cumsum(gate, 0) - half[None, :])
    key = load(k, rows, valid, channels, K).to(tl.float32)
    return load(q, rows, valid, channels, K) * decay, key * decay, key / decay, decay, tl.exp(half)[:, None]


@triton.jit
def square(base: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """Pointers to one of the [16, 16] matrices."""
    return base + span(tile, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]


@triton.jit
def prepare(
    q: tl.tensor,
    k: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    chunks: tl.tensor,
    qb_out: tl.tensor,
    solve_out: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    BK: tl.constexpr,
    DOT: tl.constexpr,
) -> None:
    """For every chunk and head at once: tril(Q B^T), and the inverse of I + beta tril(K B^T, -1)."""
    tile = tl.program_id(0)
    rows, valid = chunk_rows(tl.load(chunks + tile // H * 2), tl.load(chunks + tile // H * 2 + 1), tile % H, H)
    queries, keys, b, _, _ = decayed(q, k, g, rows, valid, K, BK)
    i, j = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    tl.store(square(qb_out, tile), tl.where(i >= j, tl.dot(queries, tl.trans(b), input_precision=DOT), 0.0))
    lower = tl.where(i > j, tl.dot(keys, tl.trans(b), input_precision=DOT), 0.0)
    lower *= tl.load(beta + rows, valid, other=0).to(tl.float32)[:, None]
    # Invert diagonal blocks of 2, 4, 8 and 16. A power series would cancel badly on repeated keys.
    solve = tl.where(i == j, 1.0, 0.0) - tl.where((i ^ j) == 1, lower, 0.0)
    for level in tl.static_range(1, 4):
        corner = tl.where((i ^ j) >> level == 1, lower, 0.0)
        solve -= tl.dot(tl.dot(solve, corner, input_precision="ieee"), solve, input_precision="ieee")
    tl.store(square(solve_out, tile), solve)


@triton.jit
def scan(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    qb: tl.tensor,
    solve: tl.tensor,
    sequences: tl.tensor,
    initial: tl.tensor,
    final: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    errors: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    DOT: tl.constexpr,
) -> None:
    """One sequence, head and run of value channels, chunk after chunk, with the state in registers.

    Writes `out` and `final`; or, for the backward pass, each chunk's S' and v - K S'.
    """
    entry, head = sequences + tl.program_id(0) // H * 3, tl.program_id(0) % H
    channels, columns = tl.arange(0, BK), span(tl.program_id(1), BV)
    state_rows, end = tl.program_id(0).to(tl.int64) * K + channels, tl.load(entry + 1)
    state, tile = load(initial, state_rows, channels < K, columns, V), tl.load(entry + 2) * H + head
    for first in range(tl.load(entry), end, 16):
        rows, valid = chunk_rows(first, end, head, H)
        queries, keys, b, _, h = decayed(q, k, g, rows, valid, K, BK)
        state *= h
        error = load(v, rows, valid, columns, V) - tl.dot(keys, state, input_precision=DOT)
        weighted = error * tl.load(beta + rows, valid, other=0)[:, None]
        update = tl.dot(tl.load(square(solve, tile)), weighted, input_precision=DOT)
        if starts is None:
            within = tl.dot(tl.load(square(qb, tile)), update, input_precision=DOT)
            store(out, rows, valid, columns, V, tl.dot(queries, state, within, input_precision=DOT))
        else:
            store(starts, tile * K + channels, channels < K, columns, V, state)
            store(errors, rows, valid, columns, V, error)
        state = tl.dot(tl.trans(b), update, state, input_precision=DOT) * h
        tile += H
    if starts is None:
        store(final, state_rows, channels < K, columns, V, state)
