"""The layout in which a model reads a prefix tree: each token sees its ancestors, and nothing of other branches."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import k3rl_kernels as kernels
from k3rl.model.attention import MOST_MASKED, causal_attention, has_flash, masked_attention
from k3rl.model.layout import ByHead, Expand, Memory, Packed, chunked_delta_rule, split_keys_and_values
from k3rl.train.prefix_tree import PrefixTree

_BLOCK_TOKENS = 128  # of the short nodes that attend in one call


class _Block(NamedTuple):
    """Consecutive nodes that attend together."""

    queries: int
    key_rows: np.ndarray  # the first node's ancestors, and then the nodes' own tokens
    mask: Tensor | None  # [queries, keys], added to the logits; a lone node needs none


class _Level(NamedTuple):
    """The nodes at one depth."""

    nodes: list[int]
    rows: Tensor


class TreeLayout(Packed):
    """Each node is a sequence whose past is its ancestors."""

    def __init__(self, tree: PrefixTree, device: torch.device, routes: Tensor | None) -> None:
        lengths = [node.length for node in tree.nodes]
        super().__init__(lengths, device, [Memory(node.start) for node in tree.nodes], routes=routes)
        self._tree = tree
        self._windows: dict[int, Tensor] = {}

    def _index(self, runs: list[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.concatenate(runs)).to(self.device)

    def convolve(self, layer: int, x: Tensor, taps: Tensor) -> Tensor:
        reach = len(taps) - 1
        if reach not in self._windows:
            self._windows[reach] = self._convolution_rows(reach)
        return self._convolve_padded(F.pad(x, (0, 0, 0, 1)).index_select(0, self._windows[reach]), taps)

    def _convolution_rows(self, reach: int) -> Tensor:
        """Each node's rows behind the `reach` rows before it. The row after the last stands for silence."""
        silence = np.full(reach, self._tree.tokens)
        paths = (np.concatenate([silence, self._tree.path_rows(node)]) for node in range(len(self.lengths)))
        return self._index([path[-(length + reach) :] for path, length in zip(paths, self.lengths)])

    @cached_property
    def _levels(self) -> list[_Level]:
        depths: list[int] = []
        for node in self._tree.nodes:
            depths.append(0 if node.parent is None else depths[node.parent] + 1)
        levels = [[n for n, own in enumerate(depths) if own == depth] for depth in range(max(depths) + 1)]
        return [_Level(nodes, self._index(list(map(self._tree.own_rows, nodes)))) for nodes in levels]

    def delta_rule(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, bounded: bool = True
    ) -> Tensor:
        """Level by level, each node starting from its parent's final state."""
        rows = torch.cat([level.rows for level in self._levels])
        sizes = [len(level.rows) for level in self._levels]
        inputs = zip(*(x.index_select(0, rows).split(sizes) for x in (q, k, v, g, beta)))
        final_states: dict[int | None, Tensor] = {}
        outputs = []
        for level, (q, k, v, g, beta) in zip(self._levels, inputs):
            parents = [self._tree.nodes[node].parent for node in level.nodes]
            start = torch.stack([final_states[parent] for parent in parents]) if final_states else None
            lengths = [self.lengths[node] for node in level.nodes]
            out, final = chunked_delta_rule(q, k, v, g, beta, lengths, start, bounded)
            final_states = dict(zip(level.nodes, final.unbind()))
            outputs.append(out)
        return torch.cat(outputs).index_select(0, rows.argsort())

    @cached_property
    def _path_rows(self) -> Tensor:
        return self._index([self._tree.path_rows(node) for node in range(len(self.lengths))])

    def recall(self, layer: int, entries: Tensor) -> list[Tensor]:
        return list(entries.index_select(0, self._path_rows).split(self.totals))

    def attend(
        self,
        layer: int,
        q: Tensor,
        entries: Tensor,
        expand: Expand,
        scale: float,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        # Blocks save a CPU calls in plain attention. Otherwise each node attends to its path, as QK-clip expects.
        if isinstance(expand, ByHead) or window or sinks is not None or has_flash(q):
            return super().attend(layer, q, entries, expand, scale, window, sinks)
        if expand is split_keys_and_values and kernels.has_span_attention(q, entries.shape[1]):
            return kernels.span_attention(q, *expand(entries), self._spans, scale)
        queries = q.split([block.queries for block in self._blocks])
        seen = entries.index_select(0, self._key_rows).split([len(block.key_rows) for block in self._blocks])
        outputs = []
        for block, own_queries, own_entries in zip(self._blocks, queries, seen):
            k, v = expand(own_entries)
            if block.mask is None:
                outputs.append(causal_attention(own_queries, k, v, scale, self._attention.masks))
            else:
                outputs.append(masked_attention(own_queries, k, v, scale, block.mask))
        return torch.cat(outputs)

    @cached_property
    def _spans(self) -> Tensor:
        """In depth-first order, a token is seen from itself to the end of its node's last descendant."""
        ends = np.cumsum(self.lengths)
        for number, node in reversed(list(enumerate(self._tree.nodes))):
            if node.parent is not None:
                ends[node.parent] = max(ends[node.parent], ends[number])
        return torch.from_numpy(np.stack([np.arange(self._tree.tokens), ends.repeat(self.lengths)], 1))

    @cached_property
    def _key_rows(self) -> Tensor:
        return self._index([block.key_rows for block in self._blocks])

    @cached_property
    def _blocks(self) -> list[_Block]:
        runs: list[list[int]] = []
        tokens = 0
        for number, node in enumerate(self._tree.nodes):
            tokens += node.length
            past = self._tree.nodes[runs[-1][0]].start if runs else 0
            if runs and tokens <= _BLOCK_TOKENS and tokens * (past + tokens) <= MOST_MASKED:
                runs[-1].append(number)
            else:
                runs.append([number])
                tokens = node.length
        return list(map(self._block, runs))

    def _block(self, nodes: list[int]) -> _Block:
        """In depth-first order, an ancestor of any of these nodes is among them or is an ancestor of the first."""
        tree = self._tree
        query_rows = np.concatenate(list(map(tree.own_rows, nodes)))
        key_rows = np.concatenate([tree.path_rows(tree.nodes[nodes[0]].parent), query_rows])
        if len(nodes) == 1:
            return _Block(len(query_rows), key_rows, None)
        on_path = np.stack([np.isin(key_rows, tree.path_rows(node)) for node in nodes])
        visible = on_path.repeat([self.lengths[node] for node in nodes], 0) & (key_rows <= query_rows[:, None])
        mask = torch.from_numpy(np.where(visible, 0, -np.inf).astype(np.float32))
        return _Block(len(query_rows), key_rows, mask.to(self.device))
