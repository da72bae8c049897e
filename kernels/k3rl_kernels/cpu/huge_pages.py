"""Host memory in huge pages, where the system gives them on request. Decoding reads them about a third faster."""

import contextlib
import mmap

import torch
from torch import Tensor

_BLOCK_BYTES = 2**26
_ALIGNMENT = 64


def mapped_bytes(size: int) -> Tensor:
    """Zeros. Only the part that is written takes memory, and all of it returns to the system when freed."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class Arena:
    """Lays tensors end to end, since most are smaller than a huge page. A block lasts as long as any tensor in it."""

    def __init__(self) -> None:
        self._room = torch.empty(0, dtype=torch.uint8, device="cpu")

    def copy(self, x: Tensor) -> Tensor:
        if len(self._room) < x.nbytes:
            self._room = mapped_bytes(max(x.nbytes, _BLOCK_BYTES))
        place = self._room[: x.nbytes]
        self._room = self._room[x.nbytes + -x.nbytes % _ALIGNMENT :]
        return place.view(x.dtype).view(x.shape).copy_(x)
