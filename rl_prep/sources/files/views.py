"""Lazy arrays that are made of other lazy arrays."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.sources.files.arrays import LazyArray
from rl_prep.sources.files.limits import BATCH_BYTES

_ROWS_AT_ONCE = 64


def row_bytes(array: LazyArray) -> int:
    """Without reading where the array can tell, because a compressed stream goes back only by starting again."""
    return int(array.nbytes // max(len(array), 1)) if hasattr(array, "nbytes") else array[:1].nbytes


def block_rows(arrays: Sequence[LazyArray], rows: int) -> int:
    """How many rows of these arrays to read at a time."""
    if rows <= _ROWS_AT_ONCE and not any(getattr(array, "nbytes", 0) > BATCH_BYTES for array in arrays):
        return _ROWS_AT_ONCE
    return max(BATCH_BYTES // max(sum(map(row_bytes, arrays)), 64), 1)


class Flattened:
    """An array [N, width, ...] as [N * width, ...]. It keeps what it read last, so that it never has to go back."""

    def __init__(self, array: LazyArray, width: int) -> None:
        self._array, self._width = array, width
        self._first, self._held = 0, array[:1]
        self.nbytes = len(array) * row_bytes(array)

    def __len__(self) -> int:
        return len(self._array) * self._width

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(len(self))
        first, last = start // self._width, -(-stop // self._width)
        kept = self._held[first - self._first : last - self._first] if first >= self._first else self._held[:0]
        if first + len(kept) < last:
            self._first, self._held = first, np.concatenate([kept, self._array[first + len(kept) : last]])
            kept = self._held
        return kept.reshape(-1, *kept.shape[2:])[start - first * self._width : stop - first * self._width]


@dataclass(frozen=True)
class Stretch:
    """The rows of an array from `start` on."""

    array: LazyArray
    start: int
    rows: int

    @property
    def nbytes(self) -> int:
        return self.rows * row_bytes(self.array)

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.rows)
        return self.array[self.start + start : self.start + stop]


@dataclass(frozen=True)
class SideBySide:
    """Arrays of one length, joined into one vector a row."""

    parts: Sequence[LazyArray]

    def __len__(self) -> int:
        return len(self.parts[0])

    def __getitem__(self, rows: slice) -> Array:
        return np.column_stack([part[rows] for part in self.parts])
