"""Arithmetic on runs of consecutive numbers: the samples of episodes, and the rows of files."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from rl_prep.core.arrays import Array

_TABLE_UP_TO = 1 << 24
_SEARCH_COST = 64  # of one search, in entries of the table


class Ranges:
    """Runs of consecutive numbers, laid end to end: item i is number `locate(i)[1]` of run `locate(i)[0]`."""

    _located = 0

    def __init__(self, firsts: Array, counts: Array) -> None:
        self.counts = counts
        self.ends = np.cumsum(counts)
        self._shifts = firsts - (self.ends - counts)

    def __len__(self) -> int:
        return int(self.ends[-1]) if len(self.ends) else 0

    @cached_property
    def _runs(self) -> Array:
        return np.repeat(np.arange(len(self.counts), dtype=np.int32), self.counts)

    def locate(self, items: Array) -> tuple[Array, Array]:
        self._located += items.size
        if len(self) <= min(_TABLE_UP_TO, self._located * _SEARCH_COST):  # the table is made once it has paid
            runs = self._runs.take(items).astype(np.int64)
        else:
            runs = self.ends.searchsorted(items, side="right")
        return runs, items + self._shifts.take(runs)

    def numbers(self) -> Array:
        numbers: Array = np.arange(len(self)) + self._shifts.repeat(self.counts)
        return numbers

    def only(self, chosen: Array) -> "Ranges":
        """With the other runs empty."""
        return Ranges(self._shifts + self.ends - self.counts, self.counts * chosen)

    def chunks(self, size: int) -> Iterator[tuple[Array, Array]]:
        """Locate all items, `size` at a time."""
        return map(self.locate, in_chunks(range(len(self)), size))


def view(data: Array, offset: int, dtype: np.dtype[Any], shape: Sequence[int]) -> Array:
    """An array inside a mapped file."""
    return data[offset : offset + prod(shape) * dtype.itemsize].view(dtype).reshape(shape)


def spans(breaks: Array) -> Iterator[tuple[int, int]]:
    """(start, stop) of the runs of a sequence, where `breaks[i]` tells whether item i + 1 starts a new one."""
    return pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(breaks) + 1])


def firsts_of(counts: Array) -> Array:
    """Where runs of these lengths begin, when they are laid end to end."""
    firsts: Array = np.cumsum(counts) - counts
    return firsts


def spans_of_about(sizes: Array, total: int) -> Iterator[tuple[int, int]]:
    """(start, stop) of the groups of neighbouring items whose sizes add up to about `total`."""
    return spans(np.diff(firsts_of(sizes) // total) != 0)


def in_chunks(span: range, size: int) -> Iterator[Array]:
    """Its numbers, `size` at a time."""
    return (np.arange(start, min(start + size, span.stop)) for start in span[::size])


class Parts:
    def __init__(self, counts: Sequence[int]) -> None:
        self.starts = np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])

    def locate(self, rows: Array) -> tuple[Array, Array]:
        """The part of each row, and its place there."""
        parts = self.starts.searchsorted(rows, side="right") - 1
        return parts, rows - self.starts[parts]

    def take(self, read: Callable[[int, Array], Array], rows: Array, out: Array) -> Array:
        """Fill `out` through `read(part, places)`, which is called once for each part that is needed."""
        if len(rows):
            parts, places = self.locate(rows)
            order = np.argsort(parts, kind="stable")
            for start, stop in spans(np.diff(parts[order]) != 0):
                chosen = order[start:stop]
                out[chosen] = read(int(parts[chosen[0]]), places[chosen])
        return out
