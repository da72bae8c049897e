"""What the kernels share: masked tiles of row-major matrices, and products at the inputs' precision."""

import torch
import triton
import triton.language as tl


def block(size: int, most: int | None = None) -> int:
    """A tile edge that covers `size`, up to `most`. tl.dot needs at least 16."""
    edge = max(16, triton.next_power_of_2(size))
    return min(edge, most or edge)


def precision(dtype: torch.dtype) -> str:
    """How FP32 tiles are multiplied: exactly for FP32 inputs, on tensor cores for narrower ones."""
    return "ieee" if dtype == torch.float32 else "tf32"


@triton.jit
def span(index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The `index`-th run of SIZE numbers, in 64 bits because K3's tensors pass 2^31 elements."""
    return tl.cast(index, tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def load(base: tl.tensor, rows: tl.tensor, valid: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """A tile of a matrix WIDTH wide; zero where a row is not `valid` or a column is beyond the edge."""
    mask = valid[:, None] & (columns[None, :] < WIDTH)
    return tl.load(base + rows[:, None] * WIDTH + columns[None, :], mask, other=0)


@triton.jit
def store(
    base: tl.tensor, rows: tl.tensor, valid: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, tile: tl.tensor
) -> None:
    mask = valid[:, None] & (columns[None, :] < WIDTH)
    tl.store(base + rows[:, None] * WIDTH + columns[None, :], tile.to(base.dtype.element_ty), mask)
