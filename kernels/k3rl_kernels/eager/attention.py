"""Attention over a paged cache, by gathering each row's pages."""

import torch
from torch import Tensor

_MOST_TOKENS = 2**16  # gathered at once


def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    lengths: Tensor,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    places = torch.arange(table.shape[1] * k.shape[2], device=q.device)
    rows, out = max(1, _MOST_TOKENS // len(places)), []
    for queries, pages, length in zip(q.split(rows), table.split(rows), lengths.split(rows)):
        keys, values = (x.transpose(0, 1)[:, pages].flatten(2, 3).transpose(0, 1).to(q.dtype) for x in (k, v))
        # Query heads that share a key head pose as successive queries, so the cache is read once.
        logits = (queries.unflatten(1, (k.shape[1], -1)) @ keys.mT).float() * scale
        end = length.view(-1, 1, 1, 1)
        logits.masked_fill_(places >= end, -torch.inf)
        if window:
            logits.masked_fill_(places < end - window, -torch.inf)
        if sinks is not None:
            logits = torch.cat([logits, sinks.view(k.shape[1], -1, 1).expand(len(queries), -1, -1, -1)], -1)
        weights = logits.softmax(-1)[..., : len(places)]
        out.append((weights.to(q.dtype) @ values).flatten(1, 2))
    return torch.cat(out)
