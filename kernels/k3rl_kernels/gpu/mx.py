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
def _as_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint32, bitcast=True)


@triton.jit
def _scale_values(scale: tl.tensor) -> tl.tensor:
    """E8M0 bytes -> FP32."""
    scale = scale.to(tl.int32)
    return _as_float(tl.where((scale == 0) | (scale == 255), 0x400000, 0) | (scale << 23))


@triton.jit
def _element_values(codes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """E2M1 or E4M3 codes in int32 -> FP32."""
    MANTISSA: tl.constexpr = 1 if BITS == 4 else 3
    MIN_EXPONENT: tl.constexpr = 0 if BITS == 4 else -6
    magnitude = codes & ((1 << (BITS - 1)) - 1)
    # Set at the bottom of FP32's exponents, subnormal codes are subnormal there too, so one factor fits all.
    value = _as_float((magnitude << (23 - MANTISSA)) | (codes >> (BITS - 1) << 31)) * 2.0 ** (126 + MIN_EXPONENT)
    if BITS == 8:
        value = tl.where(magnitude == 127, float("nan"), value)
    return value


@triton.jit
def _quantize(
    x: tl.tensor,
    out: tl.tensor,
    scale_out: tl.tensor,
    count: tl.tensor,
    LARGEST: tl.constexpr,
    BITS: tl.constexpr,
    MANTISSA: tl.constexpr,
    MIN_EXPONENT: tl.constexpr,
    MAX_EXPONENT: tl.constexpr,
    ROUNDING: tl.constexpr,
    NAN_CODE: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Writes packed bytes and scales, or without `scale_out` the values that they stand for."""
    rows, columns = span(tl.program_id(0), BLOCKS), tl.arange(0, 32)
    valid = rows < count
    DROPPED: tl.constexpr = 23 - MANTISSA
    FIRST_BINADE: tl.constexpr = 127 + MIN_EXPONENT
    bits = _as_bits(load(x, rows, valid, columns, 32).to(tl.float32))
    magnitude = bits & 0x7FFFFFFF
    largest = tl.max(magnitude, 1)  # as integers, so that NaN wins
    is_nan = largest > 0x7F800000
    scale = tl.where(is_nan, 255, tl.maximum(((largest + ROUNDING) >> 23).to(tl.int32) - MAX_EXPONENT, 0))
    reciprocal = tl.where(is_nan, 0.0, _as_float((254 - tl.maximum(scale, 1)) << 23))
    # Under the NaN scale an element becomes 0 or NaN, and the limit turns that NaN into NAN_CODE.
    limit = tl.full((BLOCKS,), LARGEST, tl.float32)
    limit = tl.where(is_nan, (NAN_CODE + ((FIRST_BINADE - 1) << MANTISSA)) << DROPPED, _as_bits(limit))
    scaled = tl.minimum(_as_bits(_as_float(magnitude) * reciprocal[:, None]), limit.to(tl.uint32)[:, None])
    binade = tl.maximum(scaled, FIRST_BINADE << 23) & 0x7F800000
    # Adding a number this large pushes the unwanted mantissa bits out of FP32, and leaves the rest lowest.
    shift = _as_float(binade) * 2.0**DROPPED
    shifted = _as_float(scaled) + shift
    if scale_out is None:
        rounded = _as_float(_as_bits(shifted - shift) | (bits ^ magnitude))
        store(out, rows, valid, columns, 32, rounded * _scale_values(scale)[:, None])
    else:
        codes = _as_bits(shifted) + (binade >> DROPPED) - (FIRST_BINADE << MANTISSA)
        codes |= bits >> 31 << (BITS - 1)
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
    valid = rows < count
    codes = load(data, rows, valid, tl.arange(0, 4 * BITS), 4 * BITS).to(tl.int32)
    if BITS == 4:
        codes = tl.interleave(codes & 15, codes >> 4)
    scales = _scale_values(tl.load(scale + rows, valid, other=0))
    store(out, rows, valid, tl.arange(0, 32), 32, _element_values(codes, BITS) * scales[:, None])


def _run_quantize(x: Tensor, out: Tensor, scale: Tensor | None, fmt: Format) -> None:
    count = x.numel() // BLOCK
    constants = fmt.largest, fmt.bits, fmt.mantissa, fmt.min_exponent, fmt.max_exponent, fmt.scale_rounding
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
