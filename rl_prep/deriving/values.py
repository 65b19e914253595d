"""The values of a new stream, in one form whether a function or a table gives them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from math import prod

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.streams import BFLOAT16
from rl_prep.disk.column import carrier_of, write_rows
from rl_prep.disk.specs import ColumnFile
from rl_prep.disk.workspace import Workspace

CHUNK_BYTES = 16 << 20

Chunks = Iterator[tuple[Array, Array]]  # rows in rising order, and their values as they are stored


@dataclass(frozen=True)
class Part:
    """One task's share, which is one file. It can be pickled."""

    rows: range
    chunks: Callable[[], Chunks]

    def write(self, dtype: str, shape: tuple[int, ...], file: str, space: Workspace) -> ColumnFile:
        """Zeros stand on the rows that get no value: fillers, and those of episodes that were not chosen."""
        carrier = carrier_of(dtype)
        most = max(CHUNK_BYTES // (prod(shape) * carrier.itemsize), 1)

        def zeros(rows: int) -> Iterator[Array]:
            return (np.zeros((min(most, rows - start), *shape), carrier) for start in range(0, rows, most))

        def pieces() -> Iterator[Array]:
            done = self.rows.start
            for rows, values in self.chunks():
                cuts = np.flatnonzero(np.diff(rows) > 1) + 1
                for run, piece in zip(np.split(rows, cuts), np.split(values, cuts), strict=True):
                    yield from zeros(int(run[0]) - done)
                    yield piece
                    done = int(run[-1]) + 1
            yield from zeros(self.rows.stop - done)

        return write_rows(space, file, carrier, shape, len(self.rows), pieces())

    def first_difference(self, kept: Callable[[Array], Array], chunks: int | None) -> int | None:
        """The first row whose value is not the `kept` one, in so many chunks or in all."""
        for rows, values in islice(self.chunks(), chunks):
            if (differs := (kept(rows) != values).reshape(len(rows), -1).any(1)).any():
                return int(rows[differs][0])
        return None


@dataclass(frozen=True, kw_only=True)
class Values:
    dtype: str  # as a manifest has it
    first: Array  # the first chunk
    input_hash: str  # of the function or the table. A model needs none, since other weights show in any chunk.
    parts: Sequence[Part]
    padding: Callable[[], Array | None] = lambda: None
    filler: bool = False
    texts: tuple[str, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.first.shape[1:])

    @property
    def description(self) -> str:
        kind = "text" if self.texts else self.dtype if self.dtype == BFLOAT16 else np.dtype(self.dtype).name
        return f"{kind} {list(self.shape)}"
