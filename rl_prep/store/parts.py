"""Arrays whose rows are spread over a run of files."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from rl_prep.steps import Array


def view(data: Array, offset: int, dtype: np.dtype[Any], shape: Sequence[int]) -> Array:
    """An array inside a mapped file."""
    return data[offset : offset + prod(shape) * dtype.itemsize].view(dtype).reshape(shape)


def spans(breaks: Array) -> Iterator[tuple[int, int]]:
    """(start, stop) of the runs of a sequence, where `breaks[i]` tells whether item i + 1 starts a new one."""
    return pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(breaks) + 1])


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
