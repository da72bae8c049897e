import pytest
import torch
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_dtype, to_mx

import k3rl_kernels as kernels
from k3rl_kernels import MXFP4, MXFP8, Quantized

ELEMENT = {MXFP4: torch.float4_e2m1fn_x2, MXFP8: torch.float8_e4m3fn}
formats = pytest.mark.parametrize("fmt", [MXFP4, MXFP8], ids=["mxfp4", "mxfp8"])


def hard_blocks(fmt):
    """Every tie, both sides of it, and the extremes of FP32; 32 values a row."""
    if fmt is MXFP4:
        grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    else:
        grid = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (grid[1:] + grid[:-1]) / 2
    near = torch.cat([grid, ties, ties.nextafter(grid[1:]), ties.nextafter(grid[:-1])])
    rows = torch.zeros(2 * len(near), 32)
    rows[:, 0], rows[:, 5] = fmt.largest, torch.cat([near, -near])
    scale_edges = torch.linspace(1, 2, 129)[:, None] * torch.linspace(-1, 1, 32)
    magnitudes = torch.randn(280, 32) * torch.logspace(-150, 126, 280, base=2, dtype=torch.float64)[:, None]
    special = torch.randn(8, 32)
    special[0], special[1] = 0.0, -0.0
    special[2, 3], special[3, 4], special[4, 5] = torch.inf, -torch.inf, torch.nan
    special[5, 0], special[6], special[7] = torch.finfo().max, 1e-45, torch.nan
    return torch.cat([rows, scale_edges, magnitudes.float(), special])


def assert_same_values(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@formats
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bytes_are_torchaos(device, fmt, dtype):
    x = hard_blocks(fmt).to(dtype)
    if dtype is torch.bfloat16:  # the cast leaves NaN's bits to the machine, and the interpreter drops subnormals
        x = x[~(x.isnan() | ((x != 0) & (x.abs() < 2.0**-126))).any(1)]
    scale, data = to_mx(x, ELEMENT[fmt], 32, ScaleCalculationMode.EVEN)
    ours = kernels.quantize(x, fmt)
    assert torch.equal(ours.scale, scale.view(torch.uint8))
    assert torch.equal(ours.data, data.view(torch.uint8))


@formats
def test_every_code_dequantises_as_in_torchao_at_every_scale(device, fmt):
    data = torch.arange(256, dtype=torch.uint8).repeat(256, 1)
    scale = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 64 // fmt.bits)
    typed = data if fmt is MXFP4 else data.view(torch.float8_e4m3fn)
    expected = to_dtype(typed, scale.view(torch.float8_e8m0fnu), ELEMENT[fmt], 32, torch.float32)
    assert_same_values(kernels.dequantize(Quantized(data, scale)), expected)


@formats
def test_fake_quantisation_is_the_round_trip(device, fmt):
    x = hard_blocks(fmt)
    assert_same_values(kernels.fake_quantize(x, fmt), kernels.dequantize(kernels.quantize(x, fmt)))


@formats
def test_quantising_twice_changes_no_byte(device, fmt):
    once = kernels.quantize(torch.randn(3, 40, 96), fmt)
    twice = kernels.quantize(kernels.dequantize(once), fmt)
    assert torch.equal(once.data, twice.data) and torch.equal(once.scale, twice.scale)


def test_a_ragged_width_is_refused():
    with pytest.raises(ValueError, match="divisible by 32, not 48"):
        kernels.quantize(torch.zeros(2, 48), MXFP4)
