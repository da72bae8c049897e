"""The attention-residual mix, without stacking or normalising copies of the values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, eps: float, *values: Tensor) -> Tensor:
        wide = [value.float() for value in values]
        norms = torch.stack([torch.linalg.vector_norm(value, dim=-1) for value in wide])
        inverse_rms = norms.square_().div_(len(query)).add_(eps).rsqrt_()
        scores = torch.stack([value @ query for value in wide]).mul_(inverse_rms)
        weights = scores.softmax(0)[..., None]
        out = wide[0] * weights[0]
        for value, weight in zip(wide[1:], weights[1:]):
            out.addcmul_(value, weight)
        ctx.save_for_backward(query, inverse_rms, scores, weights[..., 0], *values)
        return out.to(values[0].dtype)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        query, inverse_rms, scores, weights, *values = ctx.saved_tensors
        d_out, values = d_out.float(), [value.float() for value in values]
        d_weights = torch.stack([torch.linalg.vecdot(d_out, value) for value in values])
        d_dots = weights * (d_weights - (weights * d_weights).sum(0)) * inverse_rms
        shrink = d_dots * scores * inverse_rms / -len(query)
        d_query, d_values = torch.zeros_like(query), []
        for value, weight, d_dot, own in zip(values, weights, d_dots, shrink):
            d_query.addmv_(value.T, d_dot)
            d_value = (d_out * weight[:, None]).addcmul_(value, own[:, None])
            d_values.append(d_value.addcmul_(d_dot[:, None], query))
        return d_query, None, *d_values


def attn_res_mix(values: Sequence[Tensor], query: Tensor, eps: float) -> Tensor:
    return _Mix.apply(query, eps, *values)
