"""Grouped expert products. An operand whose scale pointer is None is plain; otherwise it is MXFP8 or MXFP4."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from k3rl_kernels.formats import MXFP4, MXFP8, Quantized
from k3rl_kernels.gpu.glu import run_glu, situ
from k3rl_kernels.gpu.mx import load_mx, quantize
from k3rl_kernels.gpu.tiles import block, load, span, store


@triton.jit
def _operand(
    data: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    tile: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    BITS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """BF16 holds every MX value exactly, so decoding to it loses nothing."""
    if scale is None:
        values = load(data, rows, valid, span(tile, COLUMNS), WIDTH)
    else:
        values = load_mx(data, scale, rows, valid, tile, WIDTH, COLUMNS, BITS)
    return values.to(DTYPE)


@triton.jit
def _tile_rows(tiles: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """The tile's expert, its first row, and the end of that expert's rows."""
    return tl.load(tiles + 3 * tile), tl.load(tiles + 3 * tile + 1), tl.load(tiles + 3 * tile + 2)


@triton.jit
def _forward(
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
    SCALED: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """out = x w^T. With limits A and B, a tile holds matching gate and up columns side by side, and joins them."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    ACROSS: tl.constexpr = (N + BN - 1) // BN
    expert, first, end = _tile_rows(tiles, tl.program_id(0) // ACROSS)
    if first >= end:
        return
    rows, columns = first + tl.arange(0, BM), span(tl.program_id(0) % ACROSS, BN)
    valid, inside = rows < end, columns < N
    weight_rows = expert * N + (columns if A is None else columns // 2 + columns % 2 * (N // 2))
    total = tl.zeros((BM, BN), tl.float32)
    for step in range((K + BK - 1) // BK):
        if SCALED:
            blocks = span(step, BK // 32)
            total = tl.dot_scaled(
                load(x, rows, valid, span(step, BK), K),
                load(x_scale, rows, valid, blocks, K // 32),
                "e4m3",
                tl.trans(load(w, weight_rows, inside, span(step, BK // 2), K // 2)),
                load(w_scale, weight_rows, inside, blocks, K // 32),
                "e2m1",
                total,
            )
        else:
            left = _operand(x, x_scale, rows, valid, step, K, BK, 8, DTYPE)
            right = _operand(w, w_scale, weight_rows, inside, step, K, BK, 4, DTYPE)
            total = tl.dot(left, tl.trans(right), total, input_precision="ieee")
    if A is None:
        store(out, rows, valid, columns, N, total)
    else:
        gate, up = tl.split(tl.reshape(total, (BM, BN // 2, 2)))
        halves = span(tl.program_id(0) % ACROSS, BN // 2)
        store(out, rows, valid, halves, N // 2, situ(gate, up, A, B))
        if before_glu is not None:
            store(before_glu, 2 * rows, valid, halves, N // 2, gate)
            store(before_glu, 2 * rows + 1, valid, halves, N // 2, up)


@triton.jit
def _input_gradient(
    d_out: tl.tensor,
    w: tl.tensor,
    w_scale: tl.tensor,
    d_x: tl.tensor,
    tiles: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """d_x = d_out w. It sums across MX blocks rather than along them, so the weights are decoded."""
    ACROSS: tl.constexpr = (K + BK - 1) // BK
    expert, first, end = _tile_rows(tiles, tl.program_id(0) // ACROSS)
    if first >= end:
        return
    rows, tile = first + tl.arange(0, BM), tl.program_id(0) % ACROSS
    total = tl.zeros((BM, BK), tl.float32)
    for step in range((N + BN - 1) // BN):
        columns = span(step, BN)
        right = _operand(w, w_scale, expert * N + columns, columns < N, tile, K, BK, 4, d_x.dtype.element_ty)
        total = tl.dot(load(d_out, rows, rows < end, columns, N), right, total, input_precision="ieee")
    store(d_x, rows, rows < end, span(tile, BK), K, total)


@triton.jit
def _weight_gradient(
    d_out: tl.tensor,
    x: tl.tensor,
    x_scale: tl.tensor,
    d_w: tl.tensor,
    offsets: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    tile, columns, expert = tl.program_id(0), span(tl.program_id(1), BN), tl.program_id(2).to(tl.int64)
    end = tl.load(offsets + expert + 1)
    total = tl.zeros((BN, BK), tl.float32)
    for first in range(tl.load(offsets + expert), end, BM):
        rows = first + tl.arange(0, BM).to(tl.int64)
        right = _operand(x, x_scale, rows, rows < end, tile, K, BK, 8, d_out.dtype.element_ty)
        total = tl.dot(tl.trans(load(d_out, rows, rows < end, columns, N)), right, total, input_precision="ieee")
    store(d_w, expert * N + columns, columns < N, span(tile, BK), K, total)


def has_scaled_dot() -> bool:
    """Blackwell multiplies MX formats natively, and on Hopper Triton decodes them in registers."""
    if triton.knobs.runtime.interpret:
        return True
    target = triton.runtime.driver.active.get_current_target()
    return target.backend == "cuda" and target.arch >= 90


def _row_tiles(counts: Tensor, offsets: Tensor, rows: int, height: int) -> Tensor:
    """[tiles, 3] for `_tile_rows`. Sized for the worst case, so that the host need not wait for `counts`."""
    per_expert = (counts + height - 1) // height
    tile = torch.arange(rows // height + min(rows, len(counts)), device=counts.device)
    ends = per_expert.cumsum(0)
    expert = torch.searchsorted(ends, tile, right=True).clamp(max=len(counts) - 1)
    first = offsets[expert] + (tile - (ends - per_expert)[expert]) * height
    return torch.stack([expert, first, offsets[expert + 1]], 1)


def _pointers(operand: Tensor | Quantized) -> tuple[Tensor, Tensor | None]:
    if isinstance(operand, Tensor):
        return operand.contiguous(), None
    return operand.data.contiguous(), operand.scale.contiguous()


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        master: Tensor | None,
        weight: Tensor | Quantized,
        counts: Tensor,
        mxfp8: bool,
        limits: tuple[float, float] | None,
    ) -> Tensor:
        (rows, k), (experts, n, _) = x.shape, weight.data.shape
        left, right = _pointers(quantize(x, MXFP8) if mxfp8 else x), _pointers(weight)
        scaled = mxfp8 and right[1] is not None and k % 128 == 0 and has_scaled_dot()
        most = 256 // x.itemsize  # FP32 tiles take twice the shared memory
        bm, bn, bk = block(rows // experts, most), max(32, block(n, most)), 128 if scaled else most // 2
        offsets = F.pad(counts.cumsum(0), (1, 0))
        tiles = _row_tiles(counts, offsets, rows, bm)
        out = x.new_empty(rows, n // 2 if limits else n)
        before_glu = x.new_empty(rows, n) if limits and any(ctx.needs_input_grad) else None
        _forward[(len(tiles) * triton.cdiv(n, bn),)](
            *left, *right, out, before_glu, tiles, n, k, *(limits or (None, None)), scaled, bm, bn, bk, num_warps=8
        )
        ctx.sizes, ctx.limits = (experts, n, k, bm, most), limits
        ctx.save_for_backward(*(left if ctx.needs_input_grad[1] else (None, None)), *right, before_glu, offsets, tiles)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, x_scale, w, w_scale, before_glu, offsets, tiles = ctx.saved_tensors
        (experts, n, k, bm, most), d_out, d_master = ctx.sizes, d_out.contiguous(), None
        if ctx.limits:
            (gate, up), d_both = before_glu.chunk(2, 1), torch.empty_like(before_glu)
            run_glu(gate, up, d_out, d_both[:, : n // 2], d_both[:, n // 2 :], ctx.limits)
            d_out = d_both
        d_x, bk = d_out.new_empty(len(d_out), k), max(32, block(k, most))
        _input_gradient[(len(tiles) * triton.cdiv(k, bk),)](
            d_out, w, w_scale, d_x, tiles, n, k, bm, most // 2, bk, num_warps=8
        )
        if x is not None:
            d_master, bn = d_out.new_empty(experts, n, k), block(n, most)
            grid = triton.cdiv(k, bk), triton.cdiv(n, bn), experts
            _weight_gradient[grid](d_out, x, x_scale, d_master, offsets, n, k, min(bm, most // 2), bn, bk, num_warps=8)
        return d_x, d_master, None, None, None, None


def grouped_matmul(
    x: Tensor,
    counts: Tensor,
    weight: Tensor | Quantized,
    master: Tensor | None,
    mxfp8: bool,
    limits: tuple[float, float] | None,
) -> Tensor:
    return _Grouped.apply(x, master, weight, counts, mxfp8, limits)


def expert_weight(master: Tensor) -> Tensor | Quantized:
    return quantize(master, MXFP4)
