"""FP32 products on AMD's processors, where PyTorch's own library (MKL) leaves AVX-512 unused.

Large ones go through oneDNN. That prepares code for each new shape, so narrow ones have a kernel of their own.
"""

from array import array
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from k3rl_kernels.cpu import int16
from k3rl_kernels.cpu.build import LEAST_WIDTH, Kernel, address_of, is_plain, kernel
from k3rl_kernels.overhead import call

_NARROW = range(32, LEAST_WIDTH)  # the shorter side of a matrix
_LEAST_WEIGHTS = 2**11 + 1  # below which the call costs more than the product


@cache
def _mkl_is_slow() -> bool:
    """By the processor's name, not by a trial, so that a resumed run rounds as it did before."""
    cpu: dict[str, Any] = dict(getattr(torch.cpu, "get_capabilities", dict)())
    return torch.backends.mkldnn.is_available() and cpu.get("avx512_f", False) and "AMD" in cpu.get("cpu_name", "")


def _pays(a: Tensor, b: Tensor) -> bool:
    return min(*a.shape, *b.shape) >= LEAST_WIDTH and is_plain(a) and is_plain(b) and _mkl_is_slow()


def _narrow_kernel() -> Kernel | None:
    return kernel("narrow", 13) if _mkl_is_slow() else None


def has_narrow_shape(shape: Sequence[int]) -> bool:
    """Whether products with plain matrices of a shape [..., rows, columns] go to `narrow_product`."""
    rows, columns = shape[-2], shape[-1]
    return min(rows, columns) in _NARROW and rows * columns >= _LEAST_WEIGHTS and _narrow_kernel() is not None


def is_narrow(matrix: Tensor) -> bool:
    return has_narrow_shape(matrix.shape) and is_plain(matrix)


def narrow_product(a: Tensor, b: Tensor, counts: Sequence[int] = ()) -> Tensor:
    """a @ b for plain matrices. A row is rounded alike in any batch. No gradient.

    With `counts`, b is [groups, depth, columns], and each of its matrices takes so many of a's rows.
    """
    run = kernel("narrow", 13)
    rows, depth = a.shape
    if counts:
        (groups, b_depth, columns), b_strides = b.shape, b.stride()
    else:
        (b_depth, columns), b_strides = b.shape, (0, *b.stride())
        groups, counts = 1, [rows]
    if not (run and is_plain(a) and depth == b_depth and groups == len(counts) and rows == sum(counts)):
        raise ValueError(f"Cannot multiply {a.dtype} {list(a.shape)} by {list(b.shape)} in groups of {counts}")
    out, sizes = a.new_empty(rows, columns), array("q", counts)
    tensors = a.data_ptr(), *a.stride(), b.data_ptr(), *b_strides, out.data_ptr()
    if run(*tensors, address_of(sizes), groups, depth, columns, torch.get_num_threads()):
        raise MemoryError
    return out


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b for matrices, on any device. No gradient."""
    out = int16.product(a, b)
    if out is not None:
        return out
    if is_narrow(b) and is_plain(a):
        return narrow_product(a, b)
    if not _pays(a, b):
        return a @ b
    return torch.ops.mkldnn._linear_pointwise(a.detach(), b.detach().T, None, "none", [], "")


def batched_product(a: Tensor, b: Tensor) -> Tensor | None:
    """a @ b for [batch, rows, depth] and [batch, depth, columns], if that is quicker than PyTorch's. No gradient."""
    if not (len(a) and is_plain(a) and is_plain(b)):
        return None
    batch, rows, _ = a.shape
    if min(rows, *b.shape[1:]) < LEAST_WIDTH and _narrow_kernel():
        return narrow_product(a.flatten(0, 1), b, [rows] * batch).unflatten(0, (batch, rows))
    if min(rows, *b.shape[1:]) >= LEAST_WIDTH:
        return torch.stack([product(left, right) for left, right in zip(a, b)])
    return None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.multiply = multiply
        return multiply(x, weight.T)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        d_x = ctx.multiply(d_out, weight) if ctx.needs_input_grad[0] else None
        d_weight = None if x is None else ctx.multiply(d_out.T, x)
        return d_x, d_weight, None


def narrow_linear(x: Tensor, weight: Tensor) -> Tensor | None:
    return call(_Linear, x, weight, narrow_product) if x.ndim == 2 and is_narrow(weight) and is_plain(x) else None


def large_linear(x: Tensor, weight: Tensor) -> Tensor | None:
    return call(_Linear, x, weight, product) if x.ndim == 2 and _pays(x, weight) else None
