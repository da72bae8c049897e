"""What a forward pass keeps for the backward pass, and what either needs for a moment.

Each function follows the module of the same name, and counts the tensors that it saves and makes.
Tensors with one number a token or a head are left out.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from k3rl.model.base import MOST_LOGITS
from k3rl.model.k3 import K3Config
from k3rl.model.layout import heads_at_once
from k3rl_kernels.cpu import k3_layers, kda
from k3rl_kernels.eager import logprobs
from k3rl_kernels.eager.kda import CHUNK
from k3rl_pipelines.plan.layers import Attention, DeltaRule, LatentAttention, Layer, Routed

FP32 = 4
_GPU_SLICE = 8192  # of the vocabulary; the module that sets it needs Triton


class Cost(NamedTuple):
    """Bytes."""

    kept: int = 0
    working: int = 0  # beyond `kept`, at the worst moment

    @property
    def peak(self) -> int:
        return self.kept + self.working


def chain(parts: Iterable[Cost]) -> Cost:
    """One after another. In either direction, a part runs while all that precede it are kept."""
    kept = peak = 0
    for part in parts:
        peak = max(peak, kept + part.peak)
        kept += part.kept
    return Cost(kept, peak - kept)


@dataclass(frozen=True)
class Pass:
    """One micro-batch on one rank."""

    tokens: int
    context: int  # tokens that they attend to; more than `tokens` under context parallelism
    size: int  # bytes of a number in model.dtype
    gpu: bool  # Triton's kernels save other tensors than PyTorch's
    rank: int  # of the adapter, or 0 if every weight trains
    sharded: bool = False

    def each(self, kept: int, working: int = 0) -> Cost:
        return Cost(kept * self.tokens, working * self.tokens)

    def linear(self, inputs: int, *outputs: int) -> Cost:
        """Projections of one input."""
        if not self.rank:
            return self.each(self.size * inputs, self.size * (2 * inputs + sum(outputs)))
        # An adapter works in FP32: it makes its own copy of a narrower input, and three of its output.
        copies = 1 if self.size == FP32 else len(outputs)
        working = self.size * (inputs + sum(outputs)) + FP32 * (inputs + 2 * max(outputs))
        return self.each(FP32 * (copies * inputs + len(outputs) * self.rank), working)

    def norm(self, width: int) -> Cost:
        return self.each(FP32 * width, 3 * FP32 * width)

    def attention(self, heads: int, key_heads: int, width: int) -> Cost:
        """The fused kernel keeps q, k, v and its output, and makes a gradient of each, which is copied once more."""
        own, keys = 2 * heads * width * self.tokens, 2 * key_heads * width * self.context
        return Cost(self.size * (own + keys), self.size * (own + 2 * keys))

    def is_fused_for_k3(self, width: int) -> bool:
        """Whether a CPU has a kernel for SiTU-GLU or an attention residual of this width."""
        return self.size == FP32 and width >= k3_layers.LEAST_WIDTH

    def situ_glu(self, width: int) -> Cost:
        if self.gpu or self.is_fused_for_k3(width):
            return self.each(2 * self.size * width, 3 * self.size * width)
        return self.each(3 * FP32 * width, 5 * FP32 * width)

    def swiglu(self, width: int) -> Cost:
        """It keeps the gate, up and, unless it is fused, the SiLU."""
        is_fused = self.size == FP32 and not self.gpu
        return self.each((2 if is_fused else 3) * self.size * width, 3 * self.size * width)

    def logits(self, hidden: int, vocab: int, plain_head: bool) -> Cost:
        """As if every token had a loss. A head that is more than a matrix is run on some of the tokens at a time."""
        cost = self.each(self.size * hidden, (FP32 + self.size) * hidden)
        if not plain_head:
            return Cost(cost.kept, cost.working + 5 * FP32 * min(self.tokens * vocab, MOST_LOGITS))
        if self.gpu:
            return Cost(cost.kept, cost.working + 2 * self.size * min(vocab, _GPU_SLICE) * self.tokens)
        rows = min(self.tokens, logprobs.ROWS)
        kept, tile = min(rows * vocab, logprobs.MOST_KEPT), rows * min(vocab, logprobs.SLICE)
        return Cost(cost.kept + FP32 * kept, cost.working + 2 * FP32 * tile)


def _mix(p: Pass, hidden: int, values: int) -> Cost:
    """Only the newest value is its own to keep. The others are the finished blocks."""
    if p.gpu:
        return p.each(2 * p.size * hidden, p.size * hidden * (values + 1))
    return p.each(p.size * hidden, FP32 * hidden * (values + 1 if p.is_fused_for_k3(hidden) else 2 * values))


def _chunks(p: Pass, heads: int, key_dim: int, value_dim: int) -> Cost:
    """The chunkwise delta rule."""
    width = heads * max(key_dim, value_dim)
    states = heads * key_dim * value_dim // CHUNK  # one for each chunk
    if p.gpu:
        return p.each((3 * p.size + FP32) * width, p.size * (2 * states + 10 * width) + FP32 * width)
    if p.size == FP32 and key_dim in kda.WIDTHS and value_dim in kda.WIDTHS:  # that kernel keeps only its inputs
        return p.each(4 * FP32 * width, 5 * FP32 * width)
    squares = 3 * CHUNK * heads
    return p.each(FP32 * (6 * width + squares + states), FP32 * (14 * width + squares + states))


def _kda(p: Pass, c: K3Config) -> list[Cost]:
    width, dim = c.kda_heads * c.kda_head_dim, c.kda_head_dim
    chunks = _chunks(p, c.kda_heads, dim, dim)
    return [
        p.linear(c.hidden, width, width, width, dim, c.kda_heads, width),
        p.each(2 * p.size * 3 * width, (FP32 + p.size) * 3 * width),  # the convolution and SiLU
        p.norm(2 * width),
        p.linear(dim, width),
        p.each(FP32 * width * (1 if p.rank else 2)),  # the decay
        chunks,
        # A rank that continues a sequence runs the rule again, from the identity.
        *([p.each(FP32 * width), p.each(p.size * width) if p.gpu else chunks] if p.context > p.tokens else []),
        p.norm(width),
        p.each(2 * p.size * width),  # the output gate
        p.linear(width, c.hidden),
    ]


def _padded_width(c: K3Config | LatentAttention) -> int:
    return max(c.key_dim + c.shared_key_dim, c.value_dim)


def mla_heads_at_once(c: K3Config | LatentAttention, earlier: int, gpu: bool) -> int:
    return heads_at_once(c.mla_heads, 2 * _padded_width(c), earlier, "cuda" if gpu else "cpu")


def _latent_attention(p: Pass, c: K3Config | LatentAttention) -> Cost:
    heads, width = c.mla_heads, _padded_width(c)
    few = mla_heads_at_once(c, p.context - p.tokens, p.gpu)
    attention = p.attention(few, few, width)
    if few == heads:
        return Cost(attention.kept + (0 if p.rank else p.size * c.kv_rank * p.context), attention.working)
    # The latents are kept with the queries. Their gradient is a sum, a part and that part's two halves.
    latents, queries = p.size * (c.kv_rank + c.shared_key_dim) * p.context, p.size * heads * width * p.tokens
    return Cost(latents + queries, attention.peak + 3 * latents + 2 * queries)


def _mla(p: Pass, c: K3Config | LatentAttention) -> list[Cost]:
    query, out = c.key_dim + c.shared_key_dim, c.mla_heads * c.value_dim
    first = (c.q_rank or c.mla_heads * query, c.kv_rank + c.shared_key_dim, *([out] if c.mla_gate else []))
    return [
        p.linear(c.hidden, *first),
        *([p.norm(c.q_rank), p.linear(c.q_rank, c.mla_heads * query)] if c.q_rank else []),
        p.norm(c.kv_rank),
        _latent_attention(p, c),
        p.each(2 * p.size * out * c.mla_gate),
        p.linear(out, c.hidden),
    ]


def _mlp(p: Pass, hidden: int, width: int) -> list[Cost]:
    return [p.linear(hidden, width, width), p.situ_glu(width), p.linear(width, hidden)]


def _experts(p: Pass, rows: int, inner: int, activation: Cost) -> Cost:
    """`rows` and `inner` are the widths of a token's inputs and activations, over all its experts."""
    inputs = 0 if p.rank else p.size  # adapters leave the experts alone
    up = p.each(inputs * rows, 3 * p.size * rows)
    down = p.each(inputs * inner, p.size * (rows + inner))
    experts = chain([up, activation, down])
    if p.sharded:  # they keep their input, and run again in the backward pass
        return Cost(p.size * rows * p.tokens, experts.peak + p.size * rows * p.tokens)
    return experts


def _latent_moe(p: Pass, c: K3Config) -> list[Cost]:
    rows, inner = c.experts_per_token * c.latent, c.experts_per_token * c.expert_width
    experts = _experts(p, rows, inner, p.situ_glu(inner))
    return [
        p.each(FP32 * (c.experts + (c.hidden if not p.rank and p.size < FP32 else 0))),  # the router
        # The shared experts read the same input, and it is counted with them.
        p.linear(c.hidden, c.latent) if not c.shared_experts or (p.rank and p.size < FP32) else Cost(),
        experts,
        p.each(2 * p.size * rows, 2 * FP32 * rows),  # their outputs, sorted and unsorted, and the weighted sum
        p.norm(c.latent * c.latent_norm),
        p.linear(c.latent, c.hidden),
        *(_mlp(p, c.hidden, c.shared_experts * c.expert_width) if c.shared_experts else []),
    ]


def k3_layer(p: Pass, c: K3Config, index: int) -> Cost:
    values = index // c.res_block + 2
    attention = _mla(p, c) if index + 1 in c.mla_layers else _kda(p, c)
    feed_forward = _latent_moe(p, c) if c.is_moe(index) else _mlp(p, c.hidden, c.dense_width)
    read = [_mix(p, c.hidden, values), p.norm(c.hidden)]
    layer = chain([*read, *attention, *read, *feed_forward])
    return Cost(layer.kept, layer.working + p.size * c.hidden * values * p.tokens)  # the stream's gradients


def llama_heads(c: Any) -> tuple[int, int, int]:
    """The query heads, the key heads and their width, in a transformers configuration."""
    heads = getattr(c, "num_attention_heads", 1)
    key_heads, width = getattr(c, "num_key_value_heads", None), getattr(c, "head_dim", None)
    return heads, key_heads or heads, width or c.hidden_size // heads


def _attention(p: Pass, hidden: int, c: Attention, has_norms: bool) -> list[Cost]:
    queries, keys = c.heads * c.width, c.key_heads * c.width
    return [
        p.linear(hidden, queries, keys, keys),
        p.norm(queries + keys) if has_norms else Cost(),
        p.attention(c.heads, c.key_heads, c.width),
        p.linear(queries, hidden),
    ]


def _delta_rule(p: Pass, hidden: int, c: DeltaRule) -> list[Cost]:
    keys, values = c.heads * c.key_dim, c.heads * c.value_dim
    chunks = _chunks(p, c.heads, c.key_dim, c.value_dim)
    return [
        p.linear(hidden, c.channels, values),
        p.each(2 * p.size * c.channels, (FP32 + p.size) * c.channels),  # the convolution and SiLU
        p.norm(2 * keys),
        p.each(3 * FP32 * keys),  # the decay
        Cost(2 * chunks.kept, 2 * chunks.working),  # each token is two steps, for its unbounded decay
        p.each(5 * FP32 * values, 3 * FP32 * values),  # the gated norm, which is not fused
        p.linear(values, hidden),
    ]


def _routed(p: Pass, hidden: int, c: Routed) -> list[Cost]:
    rows, inner = c.per_token * hidden, c.per_token * c.width
    return [
        p.each(FP32 * (c.experts + hidden)),  # the router
        _experts(p, rows, inner, p.each(3 * p.size * inner, 3 * p.size * inner)),
        p.each(2 * p.size * rows, 2 * FP32 * rows),  # their outputs, sorted and unsorted, and the weighted sum
    ]


def padded_layer(c: Any) -> Layer:
    """A family that trains padded is counted as if it were Llama."""
    return Layer(Attention(*llama_heads(c)), [getattr(c, "intermediate_size", None) or 4 * c.hidden_size], None)


def huggingface_layer(p: Pass, c: Any, layer: Layer) -> Cost:
    hidden, mixer = c.hidden_size, layer.mixer
    if isinstance(mixer, Attention):
        mixing = _attention(p, hidden, mixer, has_norms=c.model_type.startswith(("qwen3", "gemma")))
    elif isinstance(mixer, DeltaRule):
        mixing = _delta_rule(p, hidden, mixer)
    else:
        mixing = _mla(p, mixer)
    parts = [p.norm(hidden), *mixing, p.norm(hidden)]
    if layer.routed:
        parts += _routed(p, hidden, layer.routed)
    for width in layer.dense_widths:
        parts += [p.linear(hidden, width, width), p.swiglu(width), p.linear(width, hidden)]
    whole = chain(parts)
    return Cost(whole.kept, whole.working + p.size * hidden * p.tokens)  # the stream's gradient
