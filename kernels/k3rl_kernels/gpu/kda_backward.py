"""Chunkwise KDA's backward kernels: a reverse scan for the states, then every chunk at once."""

import triton
import triton.language as tl

from k3rl_kernels.gpu.kda_forward import chunk_rows, decayed, matrix, scan_part
from k3rl_kernels.gpu.tiles import dot, load, span, store


@triton.jit
def reverse_scan(
    vectors: tl.tensor,
    squares: tl.tensor,
    fades: tl.tensor,
    sequences: tl.tensor,
    d_final: tl.tensor,
    d_out: tl.tensor,
    d_v: tl.tensor,
    d_solved: tl.tensor,
    d_initial: tl.tensor,
    d_ends: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Also writes each chunk's gradients of the next state (`d_ends`) and of beta times the error (`d_solved`)."""
    which, columns, start, end, first_tile = scan_part(sequences, H, V, BV)
    channels, count = tl.arange(0, BK), tl.cdiv(end - start, 16).to(tl.int32)
    d_state = tl.trans(load(d_final, which * K + channels, channels < K, columns, V))
    for done in tl.range(count, num_stages=STAGES):
        chunk = count - 1 - done
        rows, valid = chunk_rows(start + 16 * chunk, end, which % H, H)
        tile, rounded = first_tile + chunk * H, d_state.to(vectors.dtype.element_ty)
        store(d_ends, tile * V + columns, columns < V, channels, BK, rounded)
        d = tl.trans(load(d_out, rows, valid, columns, V))
        d_update = dot(rounded, tl.trans(tl.load(matrix(vectors, 3 * tile + 2, BK))))
        d_update = dot(d, tl.load(matrix(squares, 4 * tile, 16)), d_update)
        solved = dot(d_update, tl.load(matrix(squares, 4 * tile + 1, 16)))
        d_error = dot(d_update, tl.load(matrix(squares, 4 * tile + 2, 16)))
        d_state *= tl.load(fades + span(tile, BK))[None, :]
        d_state = dot(d, tl.load(matrix(vectors, 3 * tile, BK)), d_state)
        d_state = dot(-d_error, tl.load(matrix(vectors, 3 * tile + 1, BK)), d_state)
        store(d_solved, rows, valid, columns, V, tl.trans(solved))
        store(d_v, rows, valid, columns, V, tl.trans(d_error))
    store(d_initial, which * K + channels, channels < K, columns, V, tl.trans(d_state))


@triton.jit
def chunk_gradients(
    q: tl.tensor,
    k: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    chunks: tl.tensor,
    d_out: tl.tensor,
    starts: tl.tensor,
    d_ends: tl.tensor,
    residuals: tl.tensor,
    d_solved: tl.tensor,
    d_q_out: tl.tensor,
    d_k_out: tl.tensor,
    d_g_out: tl.tensor,
    d_beta_out: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = starts.dtype.element_ty
    tile, channels = tl.program_id(0).to(tl.int64), tl.arange(0, BK)
    rows, valid = chunk_rows(tl.load(chunks + tile // H * 2), tl.load(chunks + tile // H * 2 + 1), tile % H, H)
    # The sums over value channels come first; their factors beta and h follow.
    d_q, d_k, d_b = tl.zeros((16, BK), tl.float32), tl.zeros((16, BK), tl.float32), tl.zeros((16, BK), tl.float32)
    d_qb, d_kb, d_fade = tl.zeros((16, 16), tl.float32), tl.zeros((16, 16), tl.float32), tl.zeros((BK,), tl.float32)
    for step in range((V + BV - 1) // BV):
        columns = span(step, BV)
        start = load(starts, tile * V + columns, columns < V, channels, BK)
        d_end = load(d_ends, tile * V + columns, columns < V, channels, BK)
        residual, solved = load(residuals, rows, valid, columns, V), load(d_solved, rows, valid, columns, V)
        d = load(d_out, rows, valid, columns, V)
        d_qb, d_kb = dot(d, tl.trans(residual), d_qb), dot(solved, tl.trans(residual), d_kb)
        d_q, d_k, d_b = dot(d, start, d_q), dot(solved, start, d_k), dot(residual, d_end, d_b)
        d_fade += tl.sum(d_end.to(tl.float32) * start.to(tl.float32), 0)

    i, j = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    strength = tl.load(beta + rows, valid, other=0).to(tl.float32)
    queries, keys, b, decay, h = decayed(q, k, g, rows, valid, K, BK)
    tl.store(d_beta_out + rows, tl.sum(tl.where(i == j, d_kb, 0.0), 1), valid)
    # The gate's gradient is a difference of terms that cancel only if all are made of the same rounded numbers.
    queries, keys, b = queries.to(DTYPE), keys.to(DTYPE), b.to(DTYPE)
    d_qb = tl.where(i >= j, d_qb * strength[None, :], 0.0).to(DTYPE)
    d_kb = tl.where(i > j, -d_kb * strength[None, :] * strength[:, None], 0.0).to(DTYPE)
    d_b *= strength[:, None] * h[None, :]
    d_last = d_fade * h * h + tl.sum(b * d_b, 0)
    d_q = dot(d_qb, b, d_q * h[None, :])
    d_k = dot(d_kb, b, -d_k * strength[:, None] * h[None, :])
    d_b = dot(tl.trans(d_kb), keys, dot(tl.trans(d_qb), queries, d_b))
    d_g = tl.cumsum(queries * d_q + keys * d_k - b * d_b, 0, reverse=True) + d_last[None, :]
    store(d_q_out, rows, valid, channels, K, d_q * decay)
    store(d_k_out, rows, valid, channels, K, d_k * decay + d_b / decay)
    store(d_g_out, rows, valid, channels, K, d_g)
