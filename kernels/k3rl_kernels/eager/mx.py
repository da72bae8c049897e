"""MX quantisation by integer arithmetic on FP32 bits, which a CPU vectorises."""

import torch
from torch import Tensor

from k3rl_kernels.cpu import k3_layers
from k3rl_kernels.formats import BLOCK, MXFP8, Format, Quantized
from k3rl_kernels.overhead import constant

_EXPONENT = 0x7F800000
_E2M1 = torch.tensor([0.0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], device="cpu")
_E2M1_PAIRS = torch.cartesian_prod(_E2M1, _E2M1).flip(1)


def _blocks(x: Tensor) -> Tensor:
    return x.float().unflatten(-1, (-1, BLOCK))


def _integer(value: int) -> Tensor:
    return constant(value, torch.int32)


def _scale_bytes(blocks: Tensor, fmt: Format) -> Tensor:
    """[..., 32] -> int32 [..., 1]."""
    largest = blocks.abs().amax(-1, keepdim=True)
    shifted = largest.view(torch.int32) + _integer(fmt.scale_rounding - (fmt.max_exponent << 23))
    return shifted.bitwise_right_shift_(_integer(23)).clamp_(min=0).masked_fill_(largest.isnan(), 255)


def _scale_values(scale: Tensor) -> Tensor:
    return scale.to(torch.uint8).view(torch.float8_e8m0fnu).float()


def _round_elements(blocks: Tensor, scale: Tensor, fmt: Format) -> Tensor:
    """The nearest element values to `blocks` over their scale bytes, ties to even."""
    # As in torchao, the smallest scale divides as 2^-126 and the NaN scale as infinity.
    x = (blocks / (scale.clamp(min=1) << _integer(23)).view(torch.float32)).clamp_(-fmt.largest, fmt.largest)
    binade = (x.view(torch.int32) & _integer(_EXPONENT)).view(torch.float32).clamp_(min=2.0**fmt.min_exponent)
    # Adding a number this large pushes the unwanted mantissa bits out of FP32.
    shift = 1.5 * 2.0 ** (23 - fmt.mantissa)
    return x.add_(binade, alpha=shift).sub_(binade, alpha=shift)


def fake_quantize(x: Tensor, fmt: Format) -> Tensor:
    out = k3_layers.fake_quantize(x, fmt)
    if out is not None:
        return out
    blocks = _blocks(x)
    scale = _scale_bytes(blocks, fmt)
    return _round_elements(blocks, scale, fmt).mul_(_scale_values(scale)).flatten(-2).to(x.dtype)


def quantize(x: Tensor, fmt: Format) -> Quantized:
    blocks = _blocks(x)
    scale = _scale_bytes(blocks, fmt)
    elements = _round_elements(blocks, scale, fmt).copysign_(blocks).flatten(-2)
    if fmt is MXFP8:
        data = elements.to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        codes = torch.bucketize(elements.abs(), _E2M1[:7].to(x.device))
        codes = codes.masked_fill_(elements.isnan(), fmt.nan_code) + 8 * elements.signbit()
        data = (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)
    return Quantized(data, scale.squeeze(-1).to(torch.uint8))


def dequantize(q: Quantized, dtype: torch.dtype) -> Tensor:
    if q.format is MXFP8:
        elements = q.data.view(torch.float8_e4m3fn).float()
    else:
        elements = torch.nn.functional.embedding(q.data.int(), _E2M1_PAIRS.to(q.data.device)).flatten(-2)
    return _blocks(elements).mul_(_scale_values(q.scale)[..., None]).flatten(-2).to(dtype)
