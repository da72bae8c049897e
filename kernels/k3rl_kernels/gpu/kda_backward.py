"""Chunkwise KDA's backward kernels: a reverse scan for the states, then every chunk at once."""

import triton
import triton.language as tl

from k3rl_kernels.gpu.kda_forward import chunk_rows, decayed, square
from k3rl_kernels.gpu.tiles import load, span, store


@triton.jit
def reverse_scan(
    q: tl.tensor,
    k: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    qb: tl.tensor,
    solve: tl.tensor,
    sequences: tl.tensor,
    d_out: tl.tensor,
    d_final: tl.tensor,
    d_initial: tl.tensor,
    d_ends: tl.tensor,
    d_solved: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    DOT: tl.constexpr,
) -> None:
    """Writes each chunk's gradients of S' + B^T U (`d_ends`) and of beta (v - K S') (`d_solved`)."""
    entry, head = sequences + tl.program_id(0) // H * 3, tl.program_id(0) % H
    start, end, first_chunk = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    channels, columns, count = tl.arange(0, BK), span(tl.program_id(1), BV), tl.cdiv(end - start, 16)
    state_rows = tl.program_id(0).to(tl.int64) * K + channels
    d_state = load(d_final, state_rows, channels < K, columns, V)
    for done in range(count):
        chunk = count - 1 - done
        rows, valid = chunk_rows(start + 16 * chunk, end, head, H)
        queries, keys, b, _, h = decayed(q, k, g, rows, valid, K, BK)
        tile, d = (first_chunk + chunk) * H + head, load(d_out, rows, valid, columns, V).to(tl.float32)
        d_state *= h
        store(d_ends, tile * K + channels, channels < K, columns, V, d_state)
        d_update = tl.dot(tl.trans(tl.load(square(qb, tile))), d, input_precision=DOT)
        d_update = tl.dot(b, d_state, d_update, input_precision=DOT)
        solved = tl.dot(tl.trans(tl.load(square(solve, tile))), d_update, input_precision=DOT)
        store(d_solved, rows, valid, columns, V, solved)
        d_v = solved * tl.load(beta + rows, valid, other=0)[:, None]
        d_state = tl.dot(tl.trans(queries), d, d_state, input_precision=DOT)
        d_state = tl.dot(tl.trans(keys), -d_v, d_state, input_precision=DOT) * h
    store(d_initial, state_rows, channels < K, columns, V, d_state)


@triton.jit
def chunk_gradients(
    q: tl.tensor,
    k: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    solve: tl.tensor,
    chunks: tl.tensor,
    starts: tl.tensor,
    errors: tl.tensor,
    d_out: tl.tensor,
    d_ends: tl.tensor,
    d_solved: tl.tensor,
    d_q_out: tl.tensor,
    d_k_out: tl.tensor,
    d_v_out: tl.tensor,
    d_g_out: tl.tensor,
    d_beta_out: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    DOT: tl.constexpr,
) -> None:
    tile, channels = tl.program_id(0).to(tl.int64), tl.arange(0, BK)
    rows, valid = chunk_rows(tl.load(chunks + tile // H * 2), tl.load(chunks + tile // H * 2 + 1), tile % H, H)
    queries, keys, b, decay, _ = decayed(q, k, g, rows, valid, K, BK)
    i, j = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    kb = tl.where(i > j, tl.dot(keys, tl.trans(b), input_precision=DOT), 0.0)
    strength, inverse = tl.load(beta + rows, valid, other=0).to(tl.float32)[:, None], tl.load(square(solve, tile))

    d_q, d_k, d_b = tl.zeros_like(b), tl.zeros_like(b), tl.zeros_like(b)
    d_qb, d_kb = tl.zeros_like(kb), tl.zeros_like(kb)
    d_beta, d_last = tl.zeros((16,), tl.float32), tl.zeros((BK,), tl.float32)
    for step in range((V + BV - 1) // BV):
        columns = span(step, BV)
        start = load(starts, tile * K + channels, channels < K, columns, V).to(tl.float32)
        d_end = load(d_ends, tile * K + channels, channels < K, columns, V).to(tl.float32)
        error, solved = load(errors, rows, valid, columns, V), load(d_solved, rows, valid, columns, V)
        d, d_v = load(d_out, rows, valid, columns, V).to(tl.float32), strength * solved
        update = tl.dot(inverse, strength * error, input_precision=DOT)
        store(d_v_out, rows, valid, columns, V, d_v)
        d_beta += tl.sum(solved * (error - tl.dot(kb, update, input_precision=DOT)), 1)
        d_last += tl.sum(d_end * start, 1)
        d_qb = tl.dot(d, tl.trans(update), d_qb, input_precision=DOT)
        d_kb = tl.dot(-d_v, tl.trans(update), d_kb, input_precision=DOT)
        d_q = tl.dot(d, tl.trans(start), d_q, input_precision=DOT)
        d_k = tl.dot(-d_v, tl.trans(start), d_k, input_precision=DOT)
        d_b = tl.dot(update, tl.trans(d_end), d_b, input_precision=DOT)

    # The gate's gradient is a difference of these terms, so their last products are exact.
    d_qb, d_kb = tl.where(i >= j, d_qb, 0.0), tl.where(i > j, d_kb, 0.0)
    d_last += tl.sum(b * d_b, 0)
    d_q = tl.dot(d_qb, b, d_q, input_precision="ieee")
    d_k = tl.dot(d_kb, b, d_k, input_precision="ieee")
    d_b = tl.dot(tl.trans(d_qb), queries, d_b, input_precision="ieee")
    d_b = tl.dot(tl.trans(d_kb), keys, d_b, input_precision="ieee")
    d_g = tl.cumsum(queries * d_q + keys * d_k - b * d_b, 0, reverse=True) + d_last[None, :]
    store(d_q_out, rows, valid, channels, K, d_q * decay)
    store(d_k_out, rows, valid, channels, K, d_k * decay + d_b / decay)
    store(d_g_out, rows, valid, channels, K, d_g)
    tl.store(d_beta_out + rows, d_beta, valid)
