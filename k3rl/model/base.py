"""What the trainer, the engines and the sharding need of any model."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

import k3rl_kernels as kernels
from k3rl.images import Image
from k3rl.model.experts import WithExperts
from k3rl.model.layout import Layout, Packed
from k3rl.model.step_hooks import StepHooks
from k3rl.team import Team

Qat = bool | Literal["auto"]
MOST_LOGITS = 2**26  # that exist at once, where a head is more than a matrix
#: From each row's last token [rows], its position [rows] and its pages [rows, most pages], to its features [rows, d].
DecodingStep = Callable[[Tensor, Tensor, Tensor], Tensor]


class Output(NamedTuple):
    logits: Tensor  # [batch, time, vocab]


class Trainable(WithExperts):
    """What the trainer and its optimiser need of a model, or of a draft."""

    #: A checkpoint with the FP32 master weights that these were rounded from. A new trainer starts from those.
    masters_checkpoint: Path | None = None

    @abstractmethod
    def muon_blocks(self) -> dict[Tensor, int]:
        """The matrices that Muon updates, each with the number of row blocks to orthogonalise apart."""

    def vision_parameters(self) -> list[nn.Parameter]:
        """Those that only images reach."""
        return []

    def step_hooks(self, balance_experts: bool, qk_clip: float | None, team: Team) -> StepHooks:
        return StepHooks()

    def trained_buffers(self) -> dict[str, Tensor]:
        """The buffers that `step_hooks` change, which a checkpoint must hold."""
        return {}


class LanguageModel(Trainable):
    """A causal language model that reads flat tokens through a `Layout`. Its `head` is [vocab, hidden]."""

    #: The checkpoint's other files (tokenizer, chat template, licence), written back by `save`.
    side_files: dict[str, bytes]
    #: The folder that it was loaded from, if any. Under an unmerged adapter, that is the base's.
    folder: Path | None = None
    #: Whether its layers see padded sequences instead of flat tokens.
    pads = False
    #: Whether its logits are just the product with `head`, with no cap or scale.
    has_plain_head = True
    #: The longest sequence that the model can read.
    context_length: int

    @property
    def experts_per_token(self) -> int:
        """The routed experts that a token meets in one layer."""
        return 0

    @abstractmethod
    def features(self, tokens: Tensor, layout: Layout) -> Tensor:
        """[tokens] -> [tokens, d], the input of `logits` and `logprobs`."""

    def fused_decoding(self, caches: Mapping[int, Tensor]) -> DecodingStep | None:
        """A quicker `features` for decoding, if the family has one. It holds until a weight or the adapter changes.

        `caches` has each layer's [pages, heads, page size, width].
        """
        return None

    @abstractmethod
    def save(self, folder: Path, training_state: bool) -> None:
        """Write the weights and configuration into the existing, empty `folder`."""

    @abstractmethod
    def stored_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The whole weights as an engine takes them: under their checkpoint names, one at a time.

        K3's quantised experts come packed. Those of other families come rounded, but as plain matrices.
        """

    @abstractmethod
    def adapter_targets(self) -> list[str]:
        """The names of the linear layers that can take a LoRA adapter."""

    @abstractmethod
    def layers(self) -> list[nn.Module]:
        """The modules whose weights FSDP gathers together, and whose activations may be recomputed."""

    def vision_layers(self) -> list[nn.Module]:
        """Further modules whose activations may be recomputed."""
        return []

    def routers(self) -> list[nn.Module]:
        """The routers whose precision may differ from their layer's, and which FSDP must therefore gather apart."""
        return []

    def use_qat(self, setting: Qat) -> None:
        """Apply `model.qat`. With auto, experts stay as their checkpoint has them."""
        if setting != "auto":
            self.set_qat(setting)

    def check_routing_replay(self) -> None:
        """Refuse `engine.routing_replay` if the routers of this model cannot follow it."""

    def check_qk_clip(self) -> None:
        """Refuse a `qk_clip` of the user's own if this model's attention cannot be clipped."""

    def unfreeze(self) -> None:
        """Let every weight train that can."""
        for weight in self.parameters():
            weight.requires_grad_(weight.is_floating_point())

    @property
    def device(self) -> torch.device:
        return self.head.device

    def logits(self, features: Tensor) -> Tensor:
        return kernels.linear(features, self.head)

    def logprobs(self, features: Tensor, targets: Tensor, temperature: float) -> Tensor:
        return kernels.token_logprobs(features, self.head, targets, temperature)

    def forward(self, input_ids: Tensor, images: Sequence[Image] = ()) -> Output:
        """input_ids: [batch, time], without padding on the left. `images` are those that the chat format put in."""
        batch, time = input_ids.shape
        layout = Packed([time] * batch, input_ids.device)
        layout.images = images
        features = self.features(input_ids.flatten(), layout)
        return Output(self.logits(features).unflatten(0, (batch, time)))


class KeepsOwnCache(LanguageModel):
    """A model whose layers do not go through a layout. It trains padded, and decodes with its own cache."""

    pads = True
    has_plain_head = False

    @abstractmethod
    def continue_from(self, cache: Any, tokens: Tensor) -> tuple[Tensor, Any]:
        """The features [rows, d] of the last of `tokens` [rows, time], and a cache of all of them.

        `cache` is None, or what a call returned for these rows before their last token. A model that
        cannot go on from here returns None instead of a cache.
        """

    @abstractmethod
    def select_rows(self, cache: Any, rows: Tensor) -> None:
        """Leave the cache with these of its rows, which may repeat."""

    @abstractmethod
    def cache_bytes_per_token(self) -> int: ...
