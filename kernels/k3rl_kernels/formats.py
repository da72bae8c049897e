"""The OCP Microscaling formats: 32 elements share one power-of-two scale."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

BLOCK = 32


@dataclass(frozen=True)
class Format:
    """An element type with `mantissa` stored bits and normal exponents `min_exponent..max_exponent`."""

    bits: int
    mantissa: int
    min_exponent: int
    max_exponent: int
    largest: float
    nan_code: int  # E2M1 has no NaN, so its block's scale says it; the code is then torchao's

    @property
    def scale_rounding(self) -> int:
        """Added to the FP32 bits of a block's largest magnitude before its exponent is read.

        It rounds that magnitude to the element's own precision (torchao's EVEN rule). A quantised
        block's maximum then sits well inside its binade, so a small update cannot change the scale.
        """
        return 1 << (22 - self.mantissa)


MXFP4 = Format(bits=4, mantissa=1, min_exponent=0, max_exponent=2, largest=6.0, nan_code=3)
MXFP8 = Format(bits=8, mantissa=3, min_exponent=-6, max_exponent=8, largest=448.0, nan_code=127)


class Quantized(NamedTuple):
    """A tensor [..., n] as bytes.

    data: uint8 [..., n] of E4M3, or [..., n/2] of E2M1 with the low nibble first.
    scale: uint8 [..., n/32]; byte b means 2^(b-127), and 255 means NaN.
    """

    data: Tensor
    scale: Tensor

    @property
    def format(self) -> Format:
        return MXFP8 if self.data.shape[-1] == self.scale.shape[-1] * BLOCK else MXFP4
