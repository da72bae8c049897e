"""Weighted round robin over several streams."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

K = TypeVar("K")
T = TypeVar("T")


def interleave(streams: Mapping[K, Iterator[T]], weights: Mapping[K, float]) -> Iterator[tuple[K, T]]:
    """Each item with its stream's key, until all streams end.

    The stream that is furthest behind its weight comes next, so every stretch has about the same mix.
    """
    taken = dict.fromkeys(streams, 0)
    while taken:
        key = min(taken, key=lambda key: (taken[key] + 0.5) / weights[key])
        item = next(streams[key], None)
        if item is None:
            del taken[key]
        else:
            taken[key] += 1
            yield key, item
