"""The small parts that K3's layers share."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import k3rl_kernels as kernels

_FULL_ROWS, _SMALL = 16, 2**16


class Linear(nn.Linear):
    """A projection without a bias, left uninitialised for `K3Model.randomize` or a checkpoint to fill."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def reset_parameters(self) -> None:
        pass

    def forward(self, x: Tensor) -> Tensor:
        # For a handful of rows, CPU libraries add in another order. Padding gives a token the same rounding
        # in decoding as in one pass, which matters because later layers can magnify it hundreds of times.
        rows = x.shape[-2]
        if rows < _FULL_ROWS and x.is_cpu and self.weight.numel() < _SMALL and not kernels.is_narrow(self.weight):
            return F.linear(F.pad(x, (0, 0, 0, _FULL_ROWS - rows)), self.weight).narrow(-2, 0, rows)
        return kernels.linear(x, self.weight)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, self.weight, self.eps)


class MLP(nn.Module):
    def __init__(self, hidden: int, width: int, situ: tuple[float, float]) -> None:
        super().__init__()
        self.gate_proj = Linear(hidden, width)
        self.up_proj = Linear(hidden, width)
        self.down_proj = Linear(width, hidden)
        self.situ = situ

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(kernels.situ_glu(self.gate_proj(x), self.up_proj(x), self.situ))


def mix(values: list[Tensor], norm: RMSNorm, proj: Linear) -> Tensor:
    """Attention residuals: a softmax-weighted sum of the finished blocks and the running one."""
    if len(values) == 1:
        return values[0]
    return kernels.attn_res_mix(values, norm.weight * proj.weight[0], norm.eps)
