"""A layout in which several sequences continue one prompt, which is computed once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from k3rl.model.layout import Memory, Packed


class SharedPrompts(Packed):
    """First the prompts, then the rest of each sequence, which `follows` the prompt of that index or none.

    It takes one pass: each layer reads the prompts and then the rest, from the prompts' memories of that layer.
    """

    def __init__(
        self, lengths: Sequence[int], device: torch.device, follows: Sequence[int | None], routes: Tensor | None
    ) -> None:
        self._prompts = Packed(lengths[: -len(follows)], device, remember=True)
        past = [Memory() if index is None else self._prompts.memories[index] for index in follows]
        self._rest = Packed(lengths[-len(follows) :], device, past)
        super().__init__(lengths, device, [*self._prompts.past, *past], routes=routes)

    def _in_turn(self, operation: Callable[..., Any], layer: int, inputs: Sequence[Tensor], *more: Any) -> list[Any]:
        halves = self._prompts, self._rest
        parts = zip(*(x.split([sum(half.lengths) for half in halves]) for x in inputs))
        results = [operation(half, layer, *part, *more) for half, part in zip(halves, parts)]
        for memory in self._prompts.memories:
            memory.states.clear()
            memory.entries.clear()
        return results

    def convolve(self, layer: int, x: Tensor, taps: Tensor) -> Tensor:
        return torch.cat(self._in_turn(Packed.convolve, layer, [x], taps))

    def delta_rule(self, layer: int, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        return torch.cat(self._in_turn(Packed.delta_rule, layer, [q, k, v, g, beta]))

    def recall(self, layer: int, entries: Tensor) -> list[Tensor]:
        prompts, rest = self._in_turn(Packed.recall, layer, [entries])
        return prompts + rest
