"""Runs lead from a store's rows to other numbers: a camera's frames, or the rows of an edited store's parent."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.ranges import Ranges

# Rows `row` to `row + count` show the frames from `frame` on, counted through all the camera's files.
FRAME_RUNS = np.dtype([("row", "<i8"), ("frame", "<i8"), ("count", "<i8")])
BLACK = -(1 << 62)  # the first frame of a run that has none, as any number below 0 says


def frame_runs(rows: Array, frames: Array, counts: Array) -> Array:
    runs = np.empty(len(rows), FRAME_RUNS)
    runs["row"], runs["frame"], runs["count"] = rows, frames, counts
    return runs


def runs_of(numbers: Array) -> Array:
    """The table under which the rows 0, 1, 2 and so on have these numbers."""
    firsts = np.flatnonzero(np.diff(numbers, prepend=numbers[:1] - 2) != 1)
    return frame_runs(firsts, numbers[firsts], np.diff(firsts, append=len(numbers)))


@dataclass(frozen=True)
class Runs:
    rows: Array
    firsts: Array
    counts: Array

    @classmethod
    def of(cls, table: Array) -> "Runs":
        return cls(*(np.ascontiguousarray(table[name]) for name in ("row", "frame", "count")))

    @classmethod
    def joined(cls, parts: Sequence["Runs"], rows: Array, firsts: Array) -> "Runs":
        """Each part begins at its own of the `rows`, and counts from its own of the `firsts`."""
        return cls(
            np.concatenate([part.rows + row for part, row in zip(parts, rows, strict=False)]),
            np.concatenate([part.firsts + first for part, first in zip(parts, firsts, strict=False)]),
            np.concatenate([part.counts for part in parts]),
        )

    def numbers(self, rows: Array) -> Array:
        runs = self.rows.searchsorted(rows, side="right") - 1
        offsets = rows - self.rows[runs]
        if ((offsets < 0) | (offsets >= self.counts[runs])).any():
            raise IndexError("No run has some of the rows.")
        numbers: Array = self.firsts[runs] + offsets
        return numbers

    def then(self, inner: "Runs") -> "Runs":
        """Straight to the numbers of `inner`, whose rows these runs lead to."""
        stops = self.firsts + self.counts
        lows = inner.rows.searchsorted(self.firsts, side="right") - 1
        crossed = Ranges(lows, inner.rows.searchsorted(stops) - lows)
        own, other = np.arange(len(lows)).repeat(crossed.counts), crossed.numbers()
        starts = np.maximum(self.firsts[own], inner.rows[other])
        counts = np.minimum(stops[own], inner.rows[other] + inner.counts[other]) - starts
        return Runs(
            self.rows[own] + starts - self.firsts[own], inner.firsts[other] + starts - inner.rows[other], counts
        )
