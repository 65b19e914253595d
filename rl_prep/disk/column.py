"""A column as a stream, and writing one's files."""

from collections.abc import Iterable, Sequence
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.ranges import Ranges, in_chunks
from rl_prep.core.streams import BFLOAT16, Addresses, Stream
from rl_prep.core.tasks import tick
from rl_prep.disk.folder import ListedFiles
from rl_prep.disk.mapped import Extent, MappedRows, RemoteRows
from rl_prep.disk.read_ahead import ReadAhead
from rl_prep.disk.specs import ColumnFile, ColumnSpec
from rl_prep.disk.workspace import Workspace

SMALL_VALUES = 128  # in a row of a column that is cheap enough to copy unasked
_FILE_BYTES, _CHUNK_BYTES = 1 << 30, 16 << 20
LARGE_BYTES = 32 << 20  # a few page faults bring a smaller column into the cache whole


def carrier_of(dtype: str) -> np.dtype[Any]:
    """The type in the files of a column whose manifest says `dtype`."""
    return np.dtype(np.uint16 if dtype == BFLOAT16 else dtype)


class Column(Stream):
    def __init__(self, folder: ListedFiles, spec: ColumnSpec) -> None:
        self.name, self.is_bfloat16, self._folder, self._spec = spec.name, spec.dtype == BFLOAT16, folder, spec
        self.dtype = np.dtype(np.float32 if self.is_bfloat16 else spec.dtype)
        self.filler, self.texts = spec.filler, spec.texts
        self.dimensions, self.parts, self.derived = spec.dimensions, spec.parts, spec.derived
        self._ahead = ReadAhead()
        self._lay_out([Extent(folder, file.file, file.count, file.offset) for file in spec.files])

    def _lay_out(self, extents: list[Extent]) -> None:
        self._extents, self.files = extents, len(extents)
        self.is_remote = any(extent.file in extent.folder.remote for extent in extents)
        self._rows = MappedRows(extents, self.carrier, self.shape)
        remote = RemoteRows(extents, self.carrier, self.shape) if self.is_remote else None
        self._ranges = remote if remote and not remote.are_small else None

    def _download_whole(self) -> None:
        """Small remote rows are then read as local ones are."""
        if self.is_remote and not self._ranges:
            for extent, _ in [(extent, extent.folder.reserve(extent.file)) for extent in self._extents]:
                extent.folder.map(extent.file)
            self.is_remote = False

    @staticmethod
    def joined(columns: Sequence["Column"]) -> "Column":
        """Columns of one type and shape, end to end."""
        joined = copy(columns[0])
        joined._lay_out([extent for column in columns for extent in column._extents])
        return joined

    @property
    def shape(self) -> tuple[int, ...]:
        return self._spec.shape

    @cached_property
    def padding(self) -> Array:
        if self._spec.padding is None:
            return np.zeros(self.shape, self.dtype)
        return self.from_carrier(Extent(self._folder, self._spec.padding, 1).array(self.carrier, self.shape))[0, ...]

    def read_ahead(self, rows: Array) -> None:
        if self._rows.size >= LARGE_BYTES and not self.is_remote:
            self._ahead.ask(rows, self._rows.mapped)

    def reserve(self, rows: Array) -> object:
        self._download_whole()
        return self._ranges and self._ranges.reserve(rows[rows >= 0])

    def take(self, rows: Array) -> Array:
        self._download_whole()
        self.read_ahead(rows)
        source = self._ranges or self._rows
        if not (absent := rows < 0).any():
            return self.from_carrier(source.take(rows))
        values = self.from_carrier(source.take(np.maximum(rows, 0)))
        values[absent] = self.padding
        return values

    def read(self, rows: Array, out: Array) -> None:
        out[...] = self.take(rows)

    def locate(self, rows: Array) -> Addresses:
        self._download_whole()
        return (self._ranges or self._rows).locate(rows)


def column_spec(space: Workspace, column: Stream, number: int, rows: int) -> tuple[ColumnSpec, dict[str, range]]:
    """For a copy of so many rows of a stream, with the rows that each of its files is to have."""
    padding, each = column.to_carrier(column.padding[None]), max(_FILE_BYTES // max(column.row_bytes, 1), 1)
    spans = {
        f"columns/{number:03d}-{start // each:05d}.npy": range(start, min(start + each, rows))
        for start in range(0, rows, each)
    }
    spec = ColumnSpec(
        name=column.name,
        dtype=BFLOAT16 if column.is_bfloat16 else column.dtype.str,
        shape=column.shape,
        filler=column.filler,
        texts=column.texts,
        dimensions=column.dimensions,
        parts=dict(column.parts),
        derived=column.derived,
        padding=space.save(f"columns/{number:03d}-padding.npy", padding) if padding.any() else None,
        files=[ColumnFile(file=file, count=len(span)) for file, span in spans.items()],
    )
    return spec, spans


def write_part(column: Stream, rows: Ranges, span: range, file: str, space: Workspace) -> ColumnFile:
    step = max(_CHUNK_BYTES // (column.row_bytes + 128), 1)  # with room for the numbers of the rows
    pieces = (rows.locate(items)[1] for items in in_chunks(span, step))
    chunks = (column.to_carrier(column.take(piece)) for piece in pieces)
    return write_rows(space, file, column.carrier, column.shape, len(span), chunks)


def write_rows(
    space: Workspace, file: str, dtype: np.dtype[Any], shape: tuple[int, ...], rows: int, chunks: Iterable[Array]
) -> ColumnFile:
    with space.create(file) as writer:
        writer.npy_header(dtype, (rows, *shape))
        for chunk in chunks:
            writer.write(chunk)
            tick(len(chunk))
    return ColumnFile(file=file, count=rows)
