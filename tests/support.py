"""Small models and comparisons that many tests use."""

import dataclasses

import numpy as np
import PIL.Image
import torch

from k3rl.images import Image
from k3rl.model.k3 import K3Config, K3Model
from k3rl.model.k3.config import VisionConfig

SMALL = K3Config(
    vocab_size=64,
    hidden=32,
    layers=3,
    res_block=2,
    mla_layers=(2,),
    kda_heads=2,
    kda_head_dim=16,
    mla_heads=2,
    q_rank=16,
    kv_rank=16,
    key_dim=8,
    shared_key_dim=4,
    value_dim=8,
    dense_width=48,
    experts=4,
    experts_per_token=2,
    shared_experts=1,
    expert_width=32,
    latent=32,
)
SMALL_VISION = VisionConfig(
    hidden=16, layers=2, heads=2, qkv_width=24, mlp_width=24, patch=2, rows=4, columns=4, frames=2
)


def noise(seed, width=8, height=8, frames=1):
    pixels = np.random.default_rng(seed).integers(256, size=(frames, height, width, 3), dtype=np.uint8)
    return Image.open(list(map(PIL.Image.fromarray, pixels)))


def small_model(seed=0, **changes):
    """Every weight is random, including those that a new model starts at 0 or 1."""
    model = K3Model(dataclasses.replace(SMALL, **changes)).randomize(seed)
    generator = torch.Generator(model.device).manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.state_dict().items():
            if weight.ndim == 1 or "_res_proj" in name:
                change = 0.2 * torch.randn(weight.shape, generator=generator)
                if name.endswith("A_log"):
                    change[model.config.kda_heads :] = 0
                weight.add_(change)
    return model


def assert_close(actual, expected, tolerance=1e-4):
    """Within `tolerance` of the expected tensor's largest magnitude."""
    scale = expected.abs().max().item() or 1.0
    torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=tolerance * scale)


def assert_same_function(ours, oracle, inputs, tolerance=1e-4):
    """Equal outputs, and equal gradients under random upstream gradients."""
    results = []
    for function in ours, oracle:
        leaves = [x.detach().clone().requires_grad_() for x in inputs]
        outputs = function(*leaves)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        torch.manual_seed(1)
        upstream = [torch.randn(out.shape).to(out.dtype) for out in outputs]
        results.append([*outputs, *torch.autograd.grad(outputs, leaves, upstream)])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, tolerance)
