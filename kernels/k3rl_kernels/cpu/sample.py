"""Sampling from logits in one call."""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from k3rl_kernels.cpu.build import address_of, is_plain, kernel


def sample(
    logits: Tensor, temperatures: Sequence[float], draws: Tensor, rows: Sequence[int]
) -> tuple[list[int], list[float]] | None:
    """A token and its log-probability for each uniform draw, from its row of `logits` [rows, vocab].

    Temperature 0 takes the likeliest token. A row whose largest logit is not finite gives NaN.
    Returns None unless the logits are FP32 and on a CPU.
    """
    run = kernel("sample", 10) if is_plain(logits) else None
    if not run:
        return None
    if len(temperatures) != len(logits) or draws.shape != (len(rows),) or not all(0 <= n < len(logits) for n in rows):
        raise ValueError("Each row of logits needs a temperature, and each draw one of the rows")
    logits, draws = logits.contiguous(), draws.double().contiguous()
    own_temperatures, sources = array("f", temperatures), array("q", rows)
    tokens, logprobs = array("q", rows), array("f", rows)
    distributions = logits.data_ptr(), *logits.shape, address_of(own_temperatures)
    choices = draws.data_ptr(), address_of(sources), len(rows)
    run(*distributions, *choices, address_of(tokens), address_of(logprobs), torch.get_num_threads())
    return tokens.tolist(), logprobs.tolist()
