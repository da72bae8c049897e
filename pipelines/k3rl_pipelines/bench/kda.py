"""Chunkwise KDA, forward and backward on the CPU, against fla's naive recurrence; and its memory by length."""

import time

import torch
import torch.nn.functional as F

import k3rl_kernels as kernels
from k3rl_pipelines.bench.harness import Figures, compare, isolated, peak_gib

TOKENS, HEADS, HEAD_DIM = 2048, 4, 128


def _pass(tokens: int, naive: bool) -> float:
    q, k, v, g = torch.randn(4, tokens, HEADS, HEAD_DIM)
    raw = F.normalize(q, dim=-1), F.normalize(k, dim=-1), v, -5 * g.sigmoid(), g[..., 0].sigmoid()
    inputs = [x.detach().requires_grad_() for x in raw]
    started = time.perf_counter()
    if naive:
        from fla.ops.kda.naive import naive_recurrent_kda

        out, _ = naive_recurrent_kda(*(x[None] for x in inputs), scale=1.0)
    else:
        q, k, v, g, beta = inputs
        out, _ = kernels.chunk_kda(q, k, v, g, beta, [tokens])
    out.backward(torch.ones_like(out))
    return time.perf_counter() - started


def _time(naive: bool) -> Figures:
    return {"seconds": min(_pass(TOKENS, naive) for _ in range(3))}


def _memory(tokens: int) -> Figures:
    _pass(16, naive=False)
    before = peak_gib()
    _pass(tokens, naive=False)
    return {"mib": 1024 * (peak_gib() - before)}


def run() -> Figures:
    memory = {tokens: isolated(_memory, tokens)["mib"] for tokens in (TOKENS, 4 * TOKENS, 16 * TOKENS)}
    ours = isolated(_time, False) | {"mib_by_tokens": memory}
    return compare(ours, isolated(_time, True), "fla's naive recurrence", "seconds")
