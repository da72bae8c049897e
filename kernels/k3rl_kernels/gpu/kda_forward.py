"""Chunkwise KDA's forward kernels. `k3rl_kernels.eager.kda` gives the algebra and its letters.

Inputs are [tokens * heads, d]. A chunk is 16 tokens, which the gate's bound lets be dense products, and a
tile is one chunk of one head. `prepare` does all that needs no state. With A = tril(K B^T, -1) it writes

    vectors: h Q, h K, h B        fades: h^2
    squares: tril(Q B^T), solve = (I + beta A)^-1, mix = solve beta, I - A mix

From the error v - h K S, `mix` gives the update U, and the last square the residual U / beta.

The scans hold the state transposed, [value, key]. It is then the left operand of every product, which
tensor cores take from registers, and the 16 tokens lie along the edge that may be short.
"""

import triton
import triton.language as tl

from k3rl_kernels.gpu.tiles import dot, load, span, store


@triton.jit
def chunk_rows(first: tl.tensor, end: tl.tensor, head: tl.tensor, H: tl.constexpr) -> tl.tensor:
    tokens = first + tl.arange(0, 16).to(tl.int64)
    return tokens * H + head, tokens < end


@triton.jit
def decayed(
    q: tl.tensor, k: tl.tensor, g: tl.tensor, rows: tl.tensor, valid: tl.tensor, K: tl.constexpr, BK: tl.constexpr
) -> tl.tensor:
    """Q, K, B and e^(G-r), all [16, BK], and h [BK]."""
    channels = tl.arange(0, BK)
    gate, query = load(g, rows, valid, channels, K).to(tl.float32), load(q, rows, valid, channels, K)
    key, half = load(k, rows, valid, channels, K).to(tl.float32), tl.sum(gate, 0) * 0.5
    decay = tl.exp(tl.cumsum(gate, 0) - half[None, :])
    return query * decay, key * decay, key / decay, decay, tl.exp(half)


@triton.jit
def matrix(base: tl.tensor, index: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Pointers to the `index`-th of the [16, WIDTH] matrices at `base`."""
    return base + index * (16 * WIDTH) + (tl.arange(0, 16)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])


@triton.jit
def scan_part(sequences: tl.tensor, H: tl.constexpr, V: tl.constexpr, BV: tl.constexpr) -> tl.tensor:
    """This program's state and value channels, and its sequence's first token, end and first tile."""
    ACROSS: tl.constexpr = (V + BV - 1) // BV
    which = tl.program_id(0).to(tl.int64) // ACROSS
    entry, columns = sequences + which // H * 3, span(tl.program_id(0) % ACROSS, BV)
    return which, columns, tl.load(entry), tl.load(entry + 1), tl.load(entry + 2) * H + which % H


@triton.jit
def prepare(
    q: tl.tensor,
    k: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    chunks: tl.tensor,
    vectors: tl.tensor,
    squares: tl.tensor,
    fades: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = vectors.dtype.element_ty
    PRECISION: tl.constexpr = "ieee" if tl.float32 == DTYPE else "tf32"
    tile = tl.program_id(0).to(tl.int64)
    rows, valid = chunk_rows(tl.load(chunks + tile // H * 2), tl.load(chunks + tile // H * 2 + 1), tile % H, H)
    strength = tl.load(beta + rows, valid, other=0).to(tl.float32)
    queries, keys, b, _, h = decayed(q, k, g, rows, valid, K, BK)
    tl.store(matrix(vectors, 3 * tile, BK), queries * h[None, :])
    tl.store(matrix(vectors, 3 * tile + 1, BK), keys * h[None, :])
    tl.store(matrix(vectors, 3 * tile + 2, BK), b * h[None, :])
    tl.store(fades + span(tile, BK), h * h)

    i, j, b = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :], tl.trans(b.to(DTYPE))
    tl.store(matrix(squares, 4 * tile, 16), tl.where(i >= j, dot(queries, b), 0.0))
    overlap, identity = tl.where(i > j, dot(keys, b), 0.0), tl.where(i == j, 1.0, 0.0)
    lower = overlap * strength[:, None]
    # Invert diagonal blocks of 2, 4, 8 and 16. A power series would cancel badly on repeated keys.
    solve = identity - tl.where((i ^ j) == 1, lower, 0.0)
    for level in tl.static_range(1, 4):
        corner = tl.where((i ^ j) >> level == 1, lower, 0.0)
        solve -= tl.dot(tl.dot(solve, corner, input_precision=PRECISION), solve, input_precision=PRECISION)
    mix = solve * strength[None, :]
    tl.store(matrix(squares, 4 * tile + 1, 16), solve)
    tl.store(matrix(squares, 4 * tile + 2, 16), mix)
    tl.store(matrix(squares, 4 * tile + 3, 16), identity - tl.dot(overlap, mix, input_precision=PRECISION))


@triton.jit
def scan(
    vectors: tl.tensor,
    squares: tl.tensor,
    fades: tl.tensor,
    sequences: tl.tensor,
    initial: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    final: tl.tensor,
    starts: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """One sequence, head and run of value channels, chunk after chunk, with the state in registers.

    Writes `out` and `final`; or, for the backward pass, each chunk's state to `starts` and its residuals to `out`.
    """
    which, columns, start, end, first_tile = scan_part(sequences, H, V, BV)
    channels = tl.arange(0, BK)
    state = tl.trans(load(initial, which * K + channels, channels < K, columns, V))
    for chunk in tl.range(tl.cdiv(end - start, 16).to(tl.int32), num_stages=STAGES):
        rows, valid = chunk_rows(start + 16 * chunk, end, which % H, H)
        tile, rounded = first_tile + chunk * H, state.to(vectors.dtype.element_ty)
        recalled = dot(rounded, tl.trans(tl.load(matrix(vectors, 3 * tile + 1, BK))))
        error = tl.trans(load(v, rows, valid, columns, V)) - recalled
        update = dot(error, tl.trans(tl.load(matrix(squares, 4 * tile + 2, 16))))
        if starts is None:
            result = dot(rounded, tl.trans(tl.load(matrix(vectors, 3 * tile, BK))))
            result = dot(update, tl.trans(tl.load(matrix(squares, 4 * tile, 16))), result)
        else:
            result = dot(error, tl.trans(tl.load(matrix(squares, 4 * tile + 3, 16))))
            store(starts, tile * V + columns, columns < V, channels, BK, rounded)
        state *= tl.load(fades + span(tile, BK))[None, :]
        state = dot(update, tl.load(matrix(vectors, 3 * tile + 2, BK)), state)
        store(out, rows, valid, columns, V, tl.trans(result))
    if starts is None:
        store(final, which * K + channels, channels < K, columns, V, tl.trans(state))
