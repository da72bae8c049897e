"""The recipe's `parallel` section: how the ranks of one training job divide the model and the tokens."""

from pydantic import Field

from k3rl.settings import Settings


class ParallelConfig(Settings):
    shard: bool = False  # FSDP2 over all ranks; without it, each holds the whole model
    experts: int = Field(default=1, ge=1)  # ranks that divide each layer's routed experts among them
    context: int = Field(default=1, ge=1)  # ranks that divide each sequence among them
    recompute: bool = False  # activation checkpointing, a layer at a time
    offload: bool = False  # keep the shards, their gradients and the optimiser in host memory
