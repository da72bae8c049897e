"""MX quantisation. Elements are encoded by integer arithmetic, so every GPU gives the same bytes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3rl_kernels.formats import BLOCK, Format, Quantized
from k3rl_kernels.gpu.tiles import load, span, store

_BLOCKS = 128  # of 32 elements, in one program


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def scale_values(scale: tl.tensor) -> tl.tensor:
    """E8M0 bytes -> FP32."""
    scale = scale.to(tl.int32)
    return _as_float(tl.where((scale == 0) | (scale == 255), 0x400000, 0) | (scale << 23))


@triton.jit
def element_values(codes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """E2M1 or E4M3 codes in int32 -> FP32."""
    MANTISSA: tl.constexpr = 1 if BITS == 4 else 3
    MIN_EXPONENT: tl.constexpr = 0 if BITS == 4 else -6
    magnitude = codes & ((1 << (BITS - 1)) - 1)
    normal = _as_float((magnitude + ((126 + MIN_EXPONENT) << MANTISSA)) << (23 - MANTISSA))
    value = tl.where(magnitude < (1 << MANTISSA), magnitude * 2.0 ** (MIN_EXPONENT - MANTISSA), normal)
    if BITS == 8:
        value = tl.where(magnitude == 127, float("nan"), value)
    return _as_float(value.to(tl.int32, bitcast=True) | (codes >> (BITS - 1) << 31))


@triton.jit
def load_mx(
    data: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    tile: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """The `tile`-th run of COLUMNS values of `rows` in a quantised matrix WIDTH wide, as FP32."""
    if BITS == 4:
        pairs = load(data, rows, valid, span(tile, COLUMNS // 2), WIDTH // 2).to(tl.int32)
        codes = tl.interleave(pairs & 15, pairs >> 4)
    else:
        codes = load(data, rows, valid, span(tile, COLUMNS), WIDTH).to(tl.int32)
    scales = scale_values(load(scale, rows, valid, span(tile, COLUMNS // 32), WIDTH // 32))
    blocks = tl.reshape(element_values(codes, BITS), (rows.shape[0], COLUMNS // 32, 32))
    return tl.reshape(blocks * scales[:, :, None], (rows.shape[0], COLUMNS))


@triton.jit
def _quantize(
    x: tl.tensor,
    out: tl.tensor,
    scale_out: tl.tensor,
    count: tl.tensor,
    BITS: tl.constexpr,
    MANTISSA: tl.constexpr,
    MIN_EXPONENT: tl.constexpr,
    MAX_EXPONENT: tl.constexpr,
    LARGEST: tl.constexpr,
    ROUNDING: tl.constexpr,
    NAN_CODE: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Writes packed bytes and scales, or without `scale_out` the values that they stand for."""
    rows, columns = span(tl.program_id(0), BLOCKS), tl.arange(0, 32)
    valid = rows < count
    bits = load(x, rows, valid, columns, 32).to(tl.float32).to(tl.int32, bitcast=True)
    sign, magnitude = (bits >> 31) & 1, bits & 0x7FFFFFFF
    largest = tl.max(magnitude, 1)  # as integers, so that NaN wins
    is_nan = largest > 0x7F800000
    scale = tl.where(is_nan, 255, tl.maximum(((largest + ROUNDING) >> 23) - MAX_EXPONENT, 0))
    reciprocal = tl.where(is_nan, 0.0, _as_float((254 - tl.maximum(scale, 1)) << 23))
    scaled = _as_float(magnitude) * reciprocal[:, None]
    lost = scaled != scaled
    scaled = tl.where(lost, 0.0, tl.minimum(scaled, LARGEST))
    binade = tl.maximum(_as_float(scaled.to(tl.int32, bitcast=True) & 0x7F800000), 2.0**MIN_EXPONENT)
    # Adding a number this large pushes the unwanted mantissa bits out of FP32.
    shift = binade * 2.0 ** (23 - MANTISSA)
    rounded = (scaled + shift) - shift
    if scale_out is None:
        store(out, rows, valid, columns, 32, tl.where(sign == 1, -rounded, rounded) * scale_values(scale)[:, None])
    else:
        normal = (rounded.to(tl.int32, bitcast=True) >> (23 - MANTISSA)) - ((126 + MIN_EXPONENT) << MANTISSA)
        subnormal = (rounded * 2.0 ** (MANTISSA - MIN_EXPONENT)).to(tl.int32)
        codes = tl.where(rounded < 2.0**MIN_EXPONENT, subnormal, normal)
        codes = tl.where(lost, NAN_CODE, codes) | (sign << (BITS - 1))
        if BITS == 4:
            low, high = tl.split(tl.reshape(codes, (BLOCKS, 16, 2)))
            store(out, rows, valid, tl.arange(0, 16), 16, low | (high << 4))
        else:
            store(out, rows, valid, columns, 32, codes)
        tl.store(scale_out + rows, scale.to(tl.uint8), valid)


@triton.jit
def _dequantize(
    data: tl.tensor, scale: tl.tensor, out: tl.tensor, count: tl.tensor, BITS: tl.constexpr, BLOCKS: tl.constexpr
) -> None:
    rows = span(tl.program_id(0), BLOCKS)
    store(out, rows, rows < count, tl.arange(0, 32), 32, load_mx(data, scale, rows, rows < count, 0, 32, 32, BITS))


def _run_quantize(x: Tensor, out: Tensor, scale: Tensor | None, fmt: Format) -> None:
    count = x.numel() // BLOCK
    constants = fmt.bits, fmt.mantissa, fmt.min_exponent, fmt.max_exponent, fmt.largest, fmt.scale_rounding
    _quantize[(triton.cdiv(count, _BLOCKS),)](x.contiguous(), out, scale, count, *constants, fmt.nan_code, _BLOCKS)


def quantize(x: Tensor, fmt: Format) -> Quantized:
    widths = x.shape[-1] * fmt.bits // 8, x.shape[-1] // BLOCK
    data, scale = (x.new_empty(*x.shape[:-1], width, dtype=torch.uint8) for width in widths)
    _run_quantize(x, data, scale, fmt)
    return Quantized(data, scale)


def fake_quantize(x: Tensor, fmt: Format) -> Tensor:
    out = x.new_empty(x.shape)
    _run_quantize(x, out, None, fmt)
    return out


def dequantize(q: Quantized, dtype: torch.dtype) -> Tensor:
    out, count = q.data.new_empty(*q.scale.shape[:-1], q.scale.shape[-1] * BLOCK, dtype=dtype), q.scale.numel()
    grid = (triton.cdiv(count, _BLOCKS),)
    _dequantize[grid](q.data.contiguous(), q.scale.contiguous(), out, count, q.format.bits, _BLOCKS)
    return out
