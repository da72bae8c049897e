"""Products of FP32 matrices in 16-bit integers, which x86 processors multiply faster. int16.h has the format.

Each factor keeps about 12 bits, against TF32's 11 and BF16's 8, and the results are FP32.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from k3rl_kernels.cpu.build import LEAST_WIDTH, Kernel, has_instructions, is_plain, kernel

_BLOCK = 256
_LEAST_WEIGHTS = 2**16  # in a matrix, below which packing costs more than it saves
_LEAST_ROWS = 96  # that repay packing a weight for a single product


class _Kernels(NamedTuple):
    lanes: int
    pack: Kernel
    multiply: Kernel


@cache
def _kernels() -> _Kernels | None:
    """None where they would be no faster. AVX-512 needs VNNI to outrun its own FP32."""
    is_wide = has_instructions("AVX512F")
    if not has_instructions("AVX512VNNI" if is_wide else "AVX2"):
        return None
    pack, multiply = kernel("int16_pack", 7), kernel("int16_multiply", 9)
    return _Kernels(16 if is_wide else 8, pack, multiply) if pack and multiply else None


class Packed(NamedTuple):
    """A matrix [rows, depth]."""

    data: Tensor
    rows: int
    depth: int


class LowRank(NamedTuple):
    """A change of a weight by scale * up @ down."""

    down: Tensor
    up: Tensor
    scale: float


#: Packed weights, by the ids of their parameters and of their changes'. Holding those keeps the ids from being reused.
KeptWeights = dict[tuple[int, int], tuple[Packed, Tensor, LowRank | None]]
_kept: ContextVar[KeptWeights | None] = ContextVar("kept", default=None)
_is_allowed = False


@contextmanager
def int16_products(allowed: bool = True) -> Iterator[None]:
    """Meanwhile, in all threads, large FP32 products on a CPU use 16-bit integers if that is faster."""
    global _is_allowed
    before, _is_allowed = _is_allowed, allowed
    try:
        yield
    finally:
        _is_allowed = before


def allows_int16_products() -> bool:
    """The present setting of `int16_products`, whether or not this processor gains from them."""
    return _is_allowed


@contextmanager
def keeping_weights(kept: KeptWeights | None) -> Iterator[None]:
    """Meanwhile, this thread packs each weight only once. The caller empties `kept` whenever a weight changes."""
    token = _kept.set(kept)
    try:
        yield
    finally:
        _kept.reset(token)


def pack(x: Tensor) -> Packed:
    kernels = _kernels()
    assert kernels
    if 1 not in x.stride():
        x = x.contiguous()
    rows, depth = x.shape
    step = 2 * kernels.lanes
    vectors = -(-depth // _BLOCK) + -(-depth // step) * kernels.lanes
    data = torch.empty(-(-rows // step) * step, vectors, dtype=torch.int32, device="cpu")
    kernels.pack(x.data_ptr(), data.data_ptr(), rows, depth, *x.stride(), torch.get_num_threads())
    return Packed(data, rows, depth)


def multiply(a: Packed, b: Packed, add_to: Tensor | None = None) -> Tensor:
    """a b^T. `add_to` is an earlier result of the same shape, which is changed in place."""
    kernels = _kernels()
    assert kernels
    if a.depth != b.depth:
        raise ValueError(f"Rows of {a.depth} numbers cannot be multiplied with rows of {b.depth}")
    out = torch.empty(a.rows, b.rows, dtype=torch.float32, device="cpu") if add_to is None else add_to
    addresses = a.data.data_ptr(), b.data.data_ptr(), out.data_ptr()
    kernels.multiply(*addresses, a.rows, b.rows, a.depth, b.rows, add_to is not None, torch.get_num_threads())
    return out


def _is_large(weight: Tensor) -> bool:
    return is_plain(weight) and min(weight.shape) >= LEAST_WIDTH and weight.numel() >= _LEAST_WEIGHTS


def rounds_products_with(weight: Tensor) -> bool:
    """Whether products with such a weight use 16-bit integers now."""
    return _is_allowed and _is_large(weight) and _kernels() is not None


def product(a: Tensor, b: Tensor) -> Tensor | None:
    """a @ b for matrices. No gradient."""
    if not (is_plain(a) and len(a) >= _LEAST_ROWS and rounds_products_with(b)):
        return None
    return multiply(pack(a), pack(b.T))


def _forward(rows: Packed, weight: Tensor, change: LowRank | None) -> tuple[Tensor, Tensor | None]:
    """The product with a changed weight, and the [rows, rank] that goes into `change.up`."""
    out = multiply(rows, pack(weight))
    if not change:
        return out, None
    low_rank = multiply(rows, pack(change.down)).mul_(change.scale)
    return multiply(pack(low_rank), pack(change.up), out), low_rank


class _Product(NamedTuple):
    """What the backward pass keeps of one product. Without a change, the last three are None."""

    weight: Tensor
    down: Any
    up: Any
    low_rank: Any


def _backward(
    x: Packed, product: _Product, scale: float, d_out: Tensor, wanted: Sequence[bool], d_x: Tensor | None
) -> tuple[Tensor | None, ...]:
    """The gradients that are `wanted`, of x, the weight, down and up. x is packed by columns; `d_x` is added to."""
    wants_x, wants_weight, wants_down, wants_up = wanted
    d_weight = d_down = d_up = None
    if wants_x or wants_down:
        d_rows = pack(d_out)
    if wants_x:
        d_x = multiply(d_rows, pack(product.weight.T), d_x)
    if product.down is not None and (wants_x or wants_down):
        d_low_rank = multiply(d_rows, pack(product.up.T)).mul_(scale)
        d_x = multiply(pack(d_low_rank), pack(product.down.T), d_x) if wants_x else None
        d_down = multiply(pack(d_low_rank.T), x) if wants_down else None
    if wants_weight or wants_up:
        d_columns = pack(d_out.T)
        d_weight = multiply(d_columns, x) if wants_weight else None
        d_up = multiply(d_columns, pack(product.low_rank.T)) if wants_up else None
    return d_x, d_weight, d_down, d_up


def _runs(items: Sequence[Any], length: int) -> list[Sequence[Any]]:
    return [items[start : start + length] for start in range(0, len(items), length)]


class _Linears(torch.autograd.Function):
    """`matrices` has three for each product: its weight, and its change's down and up, which may be None."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scales: Sequence[float], *matrices: Any) -> tuple[Tensor, ...]:
        # The matrices' gradients need x packed the other way, and it takes half the memory so.
        columns = pack(x.T).data if any(ctx.needs_input_grad[2:]) else None
        rows = pack(x)
        outputs = []
        saved: list[Tensor | None] = []
        for scale, (weight, down, up) in zip(scales, _runs(matrices, 3)):
            out, low_rank = _forward(rows, weight, None if down is None else LowRank(down, up, scale))
            outputs.append(out)
            saved += _Product(weight, down, up, low_rank)
        ctx.scales = scales
        ctx.save_for_backward(columns, *saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        columns, *saved = ctx.saved_tensors
        wants_x, _, *wants_matrices = ctx.needs_input_grad
        products = [_Product(*own) for own in _runs(saved, len(_Product._fields))]
        x = Packed(columns, products[0].weight.shape[1], len(d_outputs[0]))
        d_x = None
        d_matrices: list[Tensor | None] = []
        for product, scale, d_out, wanted in zip(products, ctx.scales, d_outputs, _runs(wants_matrices, 3)):
            d_x, *own = _backward(x, product, scale, d_out, (wants_x, *wanted), d_x)
            d_matrices += own
        return d_x, None, *d_matrices


def _is_matrix(x: Tensor) -> bool:
    return x.ndim == 2 and len(x) > 0 and is_plain(x)


def keeps_weights() -> bool:
    """Whether this thread packs large weights once, and multiplies with those."""
    return _is_allowed and _kept.get() is not None and not torch.is_grad_enabled() and _kernels() is not None


def _can_keep(weight: Tensor) -> bool:
    return type(weight) is torch.nn.Parameter and _is_large(weight)


def _kept_weight(weight: Tensor, change: LowRank | None) -> Packed:
    kept = _kept.get()
    assert kept is not None
    key = id(weight), id(change.up if change else None)
    if key not in kept:
        merged = torch.addmm(weight, change.up, change.down, alpha=change.scale) if change else weight
        kept[key] = pack(merged), weight, change
    return kept[key][0]


def kept_weight(weight: Tensor, change: LowRank | None) -> Packed | None:
    """The weight [out, in] with its change merged in, if it is one that is kept."""
    return _kept_weight(weight, change) if keeps_weights() and _can_keep(weight) else None


def linears(x: Tensor, weights: Sequence[Tensor], changes: Sequence[LowRank | None]) -> Sequence[Tensor] | None:
    """x [rows, in] by each of the weights [out, in], with its change."""
    if not (_is_allowed and _is_matrix(x) and all(map(_is_large, weights)) and _kernels()):
        return None
    if not all(is_plain(change.down) and is_plain(change.up) for change in changes if change):
        return None
    if keeps_weights() and all(map(_can_keep, weights)):
        rows = pack(x)
        return [multiply(rows, _kept_weight(weight, change)) for weight, change in zip(weights, changes)]
    if len(x) < _LEAST_ROWS:
        return None
    if not torch.is_grad_enabled():
        rows = pack(x)
        return [_forward(rows, weight, change)[0] for weight, change in zip(weights, changes)]
    matrices: list[Tensor | None] = []
    for weight, change in zip(weights, changes):
        matrices += (weight, change.down, change.up) if change else (weight, None, None)
    return _Linears.apply(x, [change.scale if change else 0.0 for change in changes], *matrices)
