"""Products of a few rows with a large matrix, as in decoding on a CPU.

PyTorch repacks the matrix for every product, which takes longer than the arithmetic. Here each is packed for
oneDNN once after each change. That copy doubles the matrix's memory, so only so many bytes get one.
"""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

_MOST_PACKED_BYTES = 2**31
_ROWS = 32
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
_packed = WeakTensorKeyDictionary()  # a matrix -> which of its values were packed, and the copy if it has one


def is_worthwhile(x: Tensor, weight: Tensor) -> bool:
    few_rows = x.numel() <= _ROWS * x.shape[-1] and weight.numel() >= 2**16
    return few_rows and _HAS_ONEDNN and x.is_cpu and x.dtype == torch.float32 and not torch.is_grad_enabled()


def _packed_copy(weight: Tensor) -> Tensor | None:
    if weight.is_inference():  # it does not record its changes
        return None
    stamp, (known, copy) = (weight.data_ptr(), weight._version), _packed.get(weight, (None, None))
    if known != stamp:
        _packed[weight] = stamp, None
        held = sum(matrix.nbytes for matrix, (_, other) in _packed.items() if other is not None)
        fits = held + weight.nbytes <= _MOST_PACKED_BYTES
        copy = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _ROWS // 2) if fits else None
        _packed[weight] = stamp, copy
    return copy


def linear(x: Tensor, weight: Tensor) -> Tensor:
    if (copy := _packed_copy(weight)) is not None:
        return torch.ops.mkldnn._linear_pointwise(x, copy, None, "none", [], "")
    # With the matrix as the left operand, it is streamed once as it is.
    product = torch.ops.mkldnn._linear_pointwise(weight, x.flatten(0, -2), None, "none", [], "")
    return product.t().contiguous().view(*x.shape[:-1], -1)
