"""The small interface that the trainer and the engine need of any model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

import k3rl_kernels as kernels
from k3rl.images import Image
from k3rl.model.layout import Layout, Packed


class Output(NamedTuple):
    logits: Tensor  # [batch, time, vocab]


class LanguageModel(nn.Module, ABC):
    """A causal language model that reads flat tokens through a `Layout`."""

    #: The checkpoint's other files (tokenizer, chat template, licence), written back by `save`.
    side_files: dict[str, bytes]
    #: The folder that it was loaded from, if any. Under an unmerged adapter, that is the base's.
    folder: Path | None = None
    #: Whether its layers see padded sequences instead of flat tokens.
    pads = False
    #: The longest sequence that the model can read.
    context_length: int

    @abstractmethod
    def features(self, tokens: Tensor, layout: Layout) -> Tensor:
        """[tokens] -> [tokens, d], the input of `logits` and `logprobs`."""

    @property
    @abstractmethod
    def head(self) -> Tensor:
        """[vocab, hidden]."""

    @abstractmethod
    def save(self, folder: Path, training_state: bool) -> None:
        """Write the weights and configuration into the existing, empty `folder`."""

    @abstractmethod
    def stored_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The whole weights under their checkpoint names, one at a time. Quantised experts come packed."""

    @abstractmethod
    def muon_blocks(self) -> dict[Tensor, int]:
        """The matrices that Muon updates, each with the number of row blocks to orthogonalise apart."""

    @abstractmethod
    def adapter_targets(self) -> list[str]:
        """The names of the linear layers that take a LoRA adapter."""

    def vision_parameters(self) -> list[nn.Parameter]:
        """Those that only images reach."""
        return []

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
