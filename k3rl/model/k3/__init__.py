"""The Kimi K3 core. It imports only torch, numpy, safetensors and the kernels."""

from k3rl.model.k3.config import K3Config
from k3rl.model.k3.model import K3Model

__all__ = ["K3Config", "K3Model"]
