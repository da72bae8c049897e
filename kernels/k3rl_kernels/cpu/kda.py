"""Kimi Delta Attention for narrow heads. Training and decoding run one recurrence, so they round alike."""

import ctypes
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from k3rl_kernels.cpu.build import Kernel, addresses, is_plain, kernel
from k3rl_kernels.overhead import call

#: Of a head's keys and of its values. A wider state would not stay in the L1 cache.
WIDTHS = (32, 48, 64)


def _kernel(inputs: Sequence[Tensor]) -> Kernel | None:
    q, k, v, g, beta, state = inputs
    key, value = k.shape[-1], v.shape[-1]
    if key not in WIDTHS or value not in WIDTHS or not all(map(is_plain, inputs)):
        return None
    fits = q.shape == k.shape == g.shape and v.shape[:2] == beta.shape == k.shape[:2]
    return kernel("kda", 7, KEY=key, VALUE=value) if fits and state.shape[1:] == (k.shape[1], key, value) else None


def _launch(
    run: Kernel, inputs: Sequence[Tensor], out: Tensor, lengths: Sequence[int], gradients: Sequence[Tensor] = ()
) -> None:
    if len(inputs[-1]) != len(lengths):
        raise ValueError(f"{len(lengths)} sequences need as many states, not {len(inputs[-1])}")
    read, written = addresses(inputs), addresses(gradients)
    bounds = (ctypes.c_int64 * (len(lengths) + 1))(0, *accumulate(lengths))
    tensors = ctypes.addressof(read), ctypes.addressof(written) if gradients else 0, out.data_ptr()
    if run(*tensors, ctypes.addressof(bounds), len(lengths), out.shape[1], torch.get_num_threads()):
        raise MemoryError


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


class _Kda(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Kernel, lengths: Sequence[int], *inputs: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v, g, beta, state = inputs
        out, final = v.new_empty(v.shape), _copy(state)
        _launch(run, [q, k, v, g, beta, final], out, lengths)
        ctx.run, ctx.lengths = run, lengths
        ctx.save_for_backward(*inputs)
        return out, final

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        gradients = [*(x.new_empty(x.shape) for x in inputs[:-1]), _copy(d_final)]
        _launch(ctx.run, inputs, d_out.contiguous(), ctx.lengths, gradients)
        return None, None, *gradients


def chunk_kda(inputs: Sequence[Tensor], lengths: Sequence[int]) -> tuple[Tensor, Tensor] | None:
    """`inputs` are q, k, v, g, beta and the first states."""
    run = _kernel(inputs)
    return call(_Kda, run, lengths, *(x.contiguous() for x in inputs)) if run else None


def recurrent_kda(inputs: Sequence[Tensor], lengths: Sequence[int]) -> Tensor | None:
    """The states are contiguous, and are updated in place."""
    run = _kernel(inputs)
    if not run:
        return None
    v = inputs[2]
    out = v.new_empty(v.shape)
    _launch(run, [x.contiguous() for x in inputs], out, lengths)
    return out
