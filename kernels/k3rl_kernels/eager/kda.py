"""Kimi Delta Attention, chunkwise and recurrent.

In a chunk, with G the running sum of log-decays and r half of its last value, write

    Q = q e^(G-r)    K = k e^(G-r)    B = k e^(r-G)    h = e^r

The gate's bound keeps these inside FP32's range, so the chunk is a few dense products. From state S:

    S' = h S        U = (I + beta tril(K B^T, -1))^-1 beta (v - K S')
    out = Q S' + tril(Q B^T) U                      next S = h (S' + B^T U)
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

CHUNK = 16


class _Tiling(NamedTuple):
    """Where packed tokens lie among [tiles, CHUNK] rows.

    Tiles are ordered by chunk index, then longest sequence first, then head. The sequences still
    running at a chunk index are thus a prefix of `order`, and one batched product advances them all.
    """

    rows: Tensor  # [tokens * heads]
    order: Tensor  # [sequences]
    steps: list[slice]  # the tiles of each chunk index

    def tile(self, x: Tensor) -> Tensor:
        """[tokens, heads, d] -> FP32 [tiles, CHUNK, d]. Zero padding leaves the state as it is."""
        tiles = x.new_zeros(self.steps[-1].stop * CHUNK, x.shape[-1], dtype=torch.float32)
        tiles.index_put_((self.rows.view(x.shape[:2]),), x.float())
        return tiles.view(-1, CHUNK, x.shape[-1])

    def untile(self, x: Tensor, heads: int) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.rows).unflatten(0, (-1, heads))


@lru_cache(maxsize=8)
def _tiling(lengths: tuple[int, ...], heads: int, device: torch.device) -> _Tiling:
    sizes = np.array(lengths)
    order = np.argsort(-sizes, kind="stable")
    chunks = -(-sizes // CHUNK)
    running = len(sizes) - np.cumsum(np.bincount(chunks))[:-1]
    first = np.concatenate([[0], np.cumsum(running)]) * heads
    position = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    tile = first[position // CHUNK] + np.repeat(np.argsort(order), sizes) * heads
    rows = (tile[:, None] + np.arange(heads)) * CHUNK + position[:, None] % CHUNK
    with torch.inference_mode(False):
        return _Tiling(
            torch.from_numpy(rows.ravel()).to(device),
            torch.from_numpy(order).to(device),
            [slice(a, b) for a, b in zip(first[:-1].tolist(), first[1:].tolist())],
        )


class _Chunkwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, tiling: _Tiling
    ) -> tuple[Tensor, Tensor]:
        heads, dtype = q.shape[1], v.dtype
        g, beta = tiling.tile(g), tiling.tile(beta[..., None])
        eye = torch.eye(CHUNK, device=q.device)
        h = g.sum(1).mul_(0.5).exp_()[..., None]
        # A running product, since rounding a running sum as large as 40 would cost two digits.
        g.exp_()[:, 0] /= h[..., 0]
        decay = g.cumprod(1)
        last = decay[:, -1, :, None]  # h again, but with the rounding of B
        q, k = tiling.tile(q).mul_(decay), tiling.tile(k)
        b = k / decay
        k.mul_(decay)
        qb, kb = (q @ b.mT).tril_(), (k @ b.mT).tril_(-1)
        solve = torch.linalg.solve_triangular(beta * kb, eye.expand_as(kb), upper=False, unitriangular=True)
        mix = solve * beta.mT

        error = tiling.tile(v)
        update = torch.empty_like(error)
        state = state[tiling.order].flatten(0, 1)
        starts = state.new_empty(len(q), *state.shape[1:])
        for at in tiling.steps:
            live = state[: at.stop - at.start]
            start = torch.mul(live, h[at], out=starts[at])
            torch.bmm(mix[at], error[at].baddbmm_(k[at], start, alpha=-1), out=update[at])
            torch.baddbmm(start, b[at].mT, update[at], out=live).mul_(last[at])
        out = (q @ starts).baddbmm_(qb, update)

        ctx.tiling = tiling
        ctx.save_for_backward(q, k, b, beta, h, decay, qb, kb, solve, error, update, starts)
        final = state.unflatten(0, (-1, heads))[tiling.order.argsort()]
        return tiling.untile(out, heads).to(dtype), final

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:
        q, k, b, beta, h, decay, qb, kb, solve, error, update, starts = ctx.saved_tensors
        tiling, heads = ctx.tiling, d_out.shape[1]
        d_out = tiling.tile(d_out)
        d_state = d_final[tiling.order].flatten(0, 1)
        d_update, d_ends = qb.mT @ d_out, torch.empty_like(starts)
        d_solved, d_v = torch.empty_like(update), torch.empty_like(update)
        for at in reversed(tiling.steps):
            live = d_state[: at.stop - at.start]
            d_end = torch.mul(live, h[at], out=d_ends[at])
            torch.bmm(solve[at].mT, d_update[at].baddbmm_(b[at], d_end), out=d_solved[at])
            torch.mul(d_solved[at], beta[at], out=d_v[at])
            torch.baddbmm(d_end, q[at].mT, d_out[at], out=live)
            live.baddbmm_(k[at].mT, d_v[at], alpha=-1).mul_(h[at])

        d_beta = torch.baddbmm(error, kb, update, alpha=-1).mul_(d_solved).sum(-1, keepdim=True)
        d_qb, d_kb = (d_out @ update.mT).tril_(), (d_v @ update.mT).tril_(-1).neg_()
        d_q = (d_out @ starts.mT).baddbmm_(d_qb, b)
        d_k = (d_kb @ b).baddbmm_(d_v, starts.mT, alpha=-1)
        d_b = update @ d_ends.mT
        d_last = d_ends.mul_(starts).sum(-1) + (b * d_b).sum(1)
        d_b.baddbmm_(d_qb.mT, q).baddbmm_(d_kb.mT, k)
        d_sum = (q * d_q).addcmul_(k, d_k).addcmul_(b, d_b, value=-1)
        d_sum[:, -1] += d_last
        d_g = torch.ones(CHUNK, CHUNK, device=q.device).triu() @ d_sum
        tiled = d_q.mul_(decay), d_k.mul_(decay).addcdiv_(d_b, decay), d_v, d_g, d_beta
        d_q, d_k, d_v, d_g, d_beta = (tiling.untile(x, heads) for x in tiled)
        d_state = d_state.unflatten(0, (-1, heads))[tiling.order.argsort()]
        return d_q, d_k, d_v, d_g, d_beta[..., 0], d_state, None


def chunk_kda(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, lengths: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    return _Chunkwise.apply(q, k, v, g, beta, state, _tiling(lengths, q.shape[1], q.device))


def recurrent_kda(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> Tensor:
    key = k.float()[..., None]
    state.mul_(g.float().exp()[..., None])
    update = (v[:, :, None] - key.mT @ state).mul_(beta[..., None, None])
    state.addcmul_(key, update)
    return (q.float()[:, :, None] @ state)[:, :, 0].to(v.dtype)
