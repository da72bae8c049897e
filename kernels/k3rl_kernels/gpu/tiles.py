"""What the kernels share: masked tiles of row-major matrices, and products at the inputs' precision."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor


def block(size: int, most: int | None = None) -> int:
    """A tile edge that covers `size`, up to `most`. tl.dot needs at least 16."""
    edge = max(16, triton.next_power_of_2(size))
    return min(edge, most or edge)


def product_tiles(rows: int, columns: int, dtype: torch.dtype) -> tuple[int, int, int, dict[str, int]]:
    """A matrix product's tile (rows, columns, depth of a step) and launch options. FP32 gets no tensor cores."""
    if dtype == torch.float32:
        return block(rows, 64), 128, 32, {"num_warps": 8, "num_stages": 2}
    height = block(rows, 128)
    width = 256 if height == 128 and columns > 128 else 128
    return height, width, 64, {"num_warps": width // 32, "num_stages": 4}


def descriptor(x: Tensor, *tile: int) -> TensorDescriptor:
    """`x` for the copy engine, which fills what lies beyond an edge with zeros. Rows start at multiples of 16 bytes."""
    spare = -x.shape[-1] % (16 // x.itemsize)
    if spare or x.data_ptr() % 16 or not x.is_contiguous():
        x = torch.cat([x, x.new_zeros(*x.shape[:-1], spare)], -1).contiguous()
    return TensorDescriptor.from_tensor(x, list(tile))


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """total + a b in FP32, with `a` rounded to the type of `b`. FP32 tiles are multiplied exactly."""
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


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


@triton.jit
def halves(tile: tl.tensor) -> tl.tensor:
    """The left and right halves of a tile."""
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))
