"""The kernels of the grouped expert products. Rows are sorted by expert, and no tile spans two experts."""

import triton
import triton.language as tl

from k3rl_kernels.gpu.glu import situ
from k3rl_kernels.gpu.tiles import dot, halves, load, span, store


@triton.jit
def plan(counts: tl.tensor, tiles: tl.tensor, E: tl.constexpr, BE: tl.constexpr, BM: tl.constexpr) -> None:
    """For each tile of BM rows: its expert, and that expert's first row, rows and first tile. Spare tiles get none."""
    experts, entry = tl.arange(0, BE), tiles + 4 * tl.program_id(0)
    rows = tl.load(counts + experts, experts < E, other=0).to(tl.int32)
    earlier = tl.cumsum(tl.cdiv(rows, BM), 0) <= tl.program_id(0)
    expert = tl.sum(earlier.to(tl.int32))
    tl.store(entry, expert)
    tl.store(entry + 1, tl.sum(tl.where(earlier, rows, 0)))
    tl.store(entry + 2, tl.sum(tl.where(experts == expert, rows, 0)))
    tl.store(entry + 3, tl.sum(tl.where(earlier, tl.cdiv(rows, BM), 0)))


@triton.jit
def _locate(tiles: tl.tensor, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr) -> tl.tensor:
    """This program's expert, first row, end of rows and run of columns. Neighbours share a matrix's rows in L2."""
    ACROSS: tl.constexpr = (N + BN - 1) // BN
    entry = tiles + tl.program_id(0) // ACROSS * 4
    first, rows, index = tl.load(entry + 1), tl.load(entry + 2), tl.program_id(0) - tl.load(entry + 3) * ACROSS
    down = tl.cdiv(rows, BM)
    i, j = tl.swizzle2d(index // ACROSS, index % ACROSS, tl.maximum(down, index // ACROSS + 1), ACROSS, 16)
    return tl.load(entry), first + i * BM, first + rows, j


@triton.jit
def _finish(
    total: tl.tensor,
    out: tl.tensor,
    before_glu: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    j: tl.tensor,
    N: tl.constexpr,
    A: tl.constexpr,
    B: tl.constexpr,
) -> None:
    """Store a tile. With limits A and B, its halves are matching gate and up columns, and are joined."""
    HALF: tl.constexpr = total.shape[1] // 2
    rows = first + tl.arange(0, total.shape[0]).to(tl.int64)
    left, right = halves(total)
    if A is None:
        store(out, rows, rows < end, span(2 * j, HALF), N, left)
        store(out, rows, rows < end, span(2 * j + 1, HALF), N, right)
    else:
        if before_glu is not None:
            store(before_glu, 2 * rows, rows < end, span(j, HALF), N // 2, left)
            store(before_glu, 2 * rows + 1, rows < end, span(j, HALF), N // 2, right)
        store(out, rows, rows < end, span(j, HALF), N // 2, situ(left, right, A, B))


@triton.jit
def plain_product(
    x: tl.tensor_descriptor,
    w: tl.tensor_descriptor,
    out: tl.tensor,
    before_glu: tl.tensor,
    tiles: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    A: tl.constexpr,
    B: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """out = x w^T for w [experts, N, K], or [2 experts, N/2, K] with limits; or x w for a TRANSPOSED w."""
    PARTS: tl.constexpr = 1 if A is None else 2
    expert, first, end, j = _locate(tiles, N, BM, BN)
    if first >= end:
        return
    total = tl.zeros((BM, BN), tl.float32)
    for at in range(0, K, BK):
        if TRANSPOSED:
            right = w.load([expert, at, j * BN]).reshape(BK, BN)
        else:
            right = w.load([PARTS * expert, j * (BN // PARTS), at]).reshape(BN, BK).T
        total = dot(x.load([first, at]), right, total)
    _finish(total, out, before_glu, first, end, j, N, A, B)


@triton.jit
def packed_product(
    x: tl.tensor,
    x_scale: tl.tensor,
    w: tl.tensor,
    w_scale: tl.tensor,
    out: tl.tensor,
    before_glu: tl.tensor,
    tiles: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    A: tl.constexpr,
    B: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """out = x w^T for an MXFP4 w. x is MXFP8, or without `x_scale` BF16.

    The weights are the left operand, which Hopper's tensor cores take from the registers that they are decoded in.
    """
    PARTS: tl.constexpr = 1 if A is None else 2
    expert, first, end, j = _locate(tiles, N, BM, BN)
    if first >= end:
        return
    rows, columns = first + tl.arange(0, BM).to(tl.int64), j * (BN // PARTS) + tl.arange(0, BN) % (BN // PARTS)
    inside = columns < N // PARTS
    w_rows = expert.to(tl.int64) * N + tl.arange(0, BN) // (BN // PARTS) * (N // PARTS) + columns
    total = tl.zeros((BN, BM), tl.float32)
    for step in range((K + BK - 1) // BK):
        codes, blocks = load(w, w_rows, inside, span(step, BK // 2), K // 2), span(step, BK // 32)
        scales, right = load(w_scale, w_rows, inside, blocks, K // 32), load(x, rows, rows < end, span(step, BK), K).T
        if x_scale is None:
            total = tl.dot_scaled(codes, scales, "e2m1", right, None, "bf16", total, fast_math=True)
        else:
            right_scales = load(x_scale, rows, rows < end, blocks, K // 32)
            total = tl.dot_scaled(codes, scales, "e2m1", right, right_scales, "e4m3", total)
    _finish(total.T, out, before_glu, first, end, j, N, A, B)


@triton.jit
def weight_gradient(
    d_out: tl.tensor,
    x: tl.tensor,
    d_w: tl.tensor,
    ends: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    inputs, outputs, expert = span(tl.program_id(0), BK), span(tl.program_id(1), BN), tl.program_id(2).to(tl.int64)
    end, total = tl.load(ends + expert), tl.zeros((BN, BK), tl.float32)
    for first in range(tl.load(ends + expert - 1, expert > 0, other=0), end, BM):
        rows = first + tl.arange(0, BM).to(tl.int64)
        total = dot(load(d_out, rows, rows < end, outputs, N).T, load(x, rows, rows < end, inputs, K), total)
    store(d_w, expert * N + outputs, outputs < N, inputs, K, total)
