"""One decoding step of KDA, which reads and writes each state once."""

import triton
import triton.language as tl
from torch import Tensor

from k3rl_kernels.gpu.tiles import block, load, span, store

_COLUMNS = 32  # of a state, in one program


@triton.jit
def _step(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
) -> None:
    head, columns = tl.program_id(0).to(tl.int64), span(tl.program_id(1), BV)
    rows, valid = head * K + tl.arange(0, BK), tl.arange(0, BK) < K
    key = tl.load(k + rows, valid, other=0).to(tl.float32)[:, None]
    state = load(states, rows, valid, columns, V) * tl.exp(tl.load(g + rows, valid, other=0).to(tl.float32))[:, None]
    error = tl.load(v + head * V + columns, columns < V, other=0) - tl.sum(key * state, 0)
    state += key * (tl.load(beta + head) * error)[None, :]
    store(states, rows, valid, columns, V, state)
    tl.store(out + head * V + columns, tl.sum(tl.load(q + rows, valid, other=0)[:, None] * state, 0), columns < V)


def recurrent_kda(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> Tensor:
    out, key, value = v.new_empty(v.shape), q.shape[-1], v.shape[-1]
    inputs, columns = (x.contiguous() for x in (q, k, v, g, beta)), block(value, _COLUMNS)
    _step[beta.numel(), triton.cdiv(value, columns)](*inputs, state, out, key, value, block(key), columns)
    return out
