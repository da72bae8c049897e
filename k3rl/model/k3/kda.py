"""Kimi Delta Attention: linear attention with a delta rule and a bounded decay for each channel."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import k3rl_kernels as kernels
from k3rl.model.k3.blocks import Linear, RMSNorm
from k3rl.model.k3.config import K3Config
from k3rl.model.layout import Layout


class ShortConvolution(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, width))


def l2_normalize(x: Tensor, length: float = 1.0) -> Tensor:
    """length * x / sqrt(sum(x^2) + 1e-6), which is an RMSNorm with a constant weight."""
    width = x.shape[-1]
    weight = torch.full((width,), length * width**-0.5, device=x.device)
    return kernels.rms_norm(x, weight, 1e-6 / width)


class KDA(nn.Module):
    def __init__(self, config: K3Config, layer: int) -> None:
        super().__init__()
        self.layer, self.heads, self.gate_bound = layer, config.kda_heads, config.gate_bound
        hidden, head_dim = config.hidden, config.kda_head_dim
        width = self.heads * head_dim
        self.q_proj, self.k_proj, self.v_proj = (Linear(hidden, width) for _ in range(3))
        self.q_conv1d, self.k_conv1d, self.v_conv1d = (ShortConvolution(width, config.conv_width) for _ in range(3))
        self.f_a_proj, self.f_b_proj = Linear(hidden, head_dim), Linear(head_dim, width)
        # The release stores one value for each head, then zeros up to head_dim.
        self.A_log = nn.Parameter(torch.zeros(max(self.heads, head_dim)))
        self.dt_bias = nn.Parameter(torch.zeros(width))
        self.b_proj = Linear(hidden, self.heads)
        self.g_proj = Linear(hidden, width)
        self.o_norm = RMSNorm(head_dim, config.norm_eps)
        self.o_proj = Linear(width, hidden)

    def log_decay(self, x: Tensor) -> Tensor:
        """[tokens, hidden] -> FP32 [tokens, heads, head_dim], between the gate's bound and 0."""
        raw = (self.f_b_proj(self.f_a_proj(x)) + self.dt_bias).unflatten(-1, (self.heads, -1))
        return self.gate_bound * torch.sigmoid(self.A_log[: self.heads, None].exp() * raw)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        projected = torch.cat([self.q_proj(x), self.k_proj(x), self.v_proj(x)], -1)
        taps = torch.cat([conv.weight[:, 0].T for conv in (self.q_conv1d, self.k_conv1d, self.v_conv1d)], 1)
        mixed = F.silu(layout.convolve(self.layer, projected, taps))
        q, k, v = mixed.unflatten(-1, (3, self.heads, -1)).unbind(1)
        q, k = l2_normalize(q, q.shape[-1] ** -0.5), l2_normalize(k)
        out = layout.delta_rule(self.layer, q, k, v, self.log_decay(x), self.b_proj(x).float().sigmoid())
        return self.o_proj(self.g_proj(x).sigmoid() * self.o_norm(out).flatten(1))

    def head_blocks(self) -> dict[Tensor, int]:
        return {proj.weight: self.heads for proj in (self.q_proj, self.k_proj, self.v_proj)}
