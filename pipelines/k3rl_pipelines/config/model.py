"""A recipe's `model` section."""

from typing import Literal, Self

from pydantic import Field, model_validator

from k3rl.model.k3 import K3Config
from k3rl.settings import Settings


class LoraConfig(Settings):
    rank: int = Field(default=16, ge=1)
    """The rank of each adapter."""
    alpha: float = Field(default=32, gt=0)
    """An adapter's change is scaled by alpha / rank."""
    targets: tuple[str, ...] | None = Field(default=None, min_length=1)
    """The linear layers that get one, by the ends of their names, such as q_proj or `layers.0.*`. By default all but
    the head, the routed experts and a tower."""


class ModelConfig(Settings):
    """`path` is a folder or a Hub name. Without it, a K3 model of the sizes in `k3` starts from random weights."""

    path: str | None = None
    """A model's or an adapter's folder, or a Hugging Face name."""
    k3: K3Config | None = None
    """Without a path, the sizes of a new K3 model with random weights."""
    qat: bool | Literal["auto"] = "auto"
    """Train routed experts with MXFP4 weights and MXFP8 inputs. A dense model has none. auto is true for K3, and leaves
    another family's experts as its checkpoint has them."""
    lora: LoraConfig | None = None
    """Train adapters. With null, every weight trains."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The precision of the weights. auto is bfloat16 on a GPU that has it."""
    int16_products: bool = True
    """On an x86 CPU, training and its rollouts multiply large FP32 matrices in 16-bit integers, which is faster and
    finer than TF32. Those rollouts cache keys and values in FP16. The final evaluation is always in FP32."""
    trust_remote_code: bool = False
    """Let a Hugging Face model's own modelling code run."""

    @model_validator(mode="after")
    def _has_a_model(self) -> Self:
        if self.path is None and self.k3 is None:
            raise ValueError("needs path (a model to start from) or k3 (the sizes of a new one)")
        if self.path is None and self.k3:
            least = 264 if self.k3.vision else 260
            if self.k3.vocab_size < least:
                raise ValueError(f"k3.vocab_size must be at least {least}: every byte, and XTML's special tokens")
        return self
