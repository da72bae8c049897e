"""What training a draft adds to a rank that holds the frozen target."""

from dataclasses import replace

import torch

from k3rl.model.k3.draft import Draft
from k3rl.train.draft import DraftConfig
from k3rl_pipelines.plan.activations import FP32, Pass, k3_layer
from k3rl_pipelines.plan.trainer import Rank, Terms, total


def training(rank: Rank, config: DraftConfig, longest: int) -> Terms:
    """Each rank has the whole draft and the target's whole head. The target's pass is over before the draft's."""
    sizes = rank.sizes
    if not sizes.k3:
        return {}
    with torch.device("meta"):
        draft = Draft(sizes.k3, config.experts or sizes.experts, torch.float32)
    numbers = sum(weight.numel() for weight in draft.parameters())
    moments = 1 if config.optimizer.name == "muon" else 2
    each = sizes.size * (1 + rank.qat) + FP32 * (1 + (sizes.size < FP32) + moments)  # weights, gradient, optimiser
    tokens = max(config.micro_batch_tokens, longest)  # a draft's sequences are not divided
    step = k3_layer(Pass(config.micro_batch_tokens, 1, sizes.size, rank.gpu, 0, False), draft.config, draft.index)
    target = total(replace(rank, frozen=True).scoring(tokens))
    return {
        "draft": numbers * each + sizes.head * (rank.shards > 1),
        "activations": 8 * sizes.hidden * sizes.size * tokens + max(target, config.unroll * step.kept + step.working),
    }
