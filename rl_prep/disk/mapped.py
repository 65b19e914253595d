"""Rows of one type that lie bare in a run of files: a column, or a camera's decoded frames."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.errors import FolderError
from rl_prep.core.ranges import Parts
from rl_prep.core.streams import Addresses
from rl_prep.disk.downloads import REQUEST_BYTES
from rl_prep.disk.folder import REPAIR, ListedFiles, reading_is_checked
from rl_prep.disk.read_ahead import Mapped
from rl_prep.disk.remote_file import RemoteFile

_FEW_FILES = 8  # NumPy reads this many one by one, which spares importing Numba
_NARROW_BYTES, _MOST_NARROW_BYTES = 1024, 512 << 20


@dataclass(frozen=True)
class Extent:
    """`count` rows from the byte `offset` on. Without an offset they end with the file, as those of a .npy do."""

    folder: ListedFiles
    file: str
    count: int
    offset: int | None = None

    def start(self, file_bytes: int, row_bytes: int) -> int:
        offset = file_bytes - self.count * row_bytes if self.offset is None else self.offset
        if not 0 <= offset <= offset + self.count * row_bytes <= file_bytes:
            raise FolderError(f"{self.folder.path / self.file} is too small for the rows that it should hold. {REPAIR}")
        return offset

    def array(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        data = self.folder.map(self.file)
        return np.ndarray((self.count, *shape), dtype, data, self.start(len(data), prod(shape) * dtype.itemsize))


class MappedRows:
    def __init__(self, extents: Sequence[Extent], dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self._extents, self._dtype, self._shape = extents, dtype, shape
        self._parts = Parts([extent.count for extent in extents])
        self._row_bytes = prod(shape) * dtype.itemsize
        self._firsts = np.zeros(len(extents), np.int64)  # where each file's rows begin, once it is mapped for good
        self.size = int(self._parts.starts[-1]) * self._row_bytes

    def _array(self, part: int) -> Array:
        return self._extents[part].array(self._dtype, self._shape)

    def _take(self, part: int, places: Array) -> Array:
        return self._array(part).take(places, axis=0)

    def take(self, rows: Array) -> Array:
        if len(self._extents) == 1:
            return self._take(0, rows)
        out = np.empty((rows.size, *self._shape), self._dtype)
        if len(self._extents) <= _FEW_FILES or not out.size:
            self._parts.take(self._take, rows.reshape(-1), out)
        else:
            from rl_prep.core.compiled import copy_rows

            addresses = self.locate(rows.reshape(-1))
            copy_rows(addresses.values, out.reshape(rows.size, -1).view(np.uint8))
        return out.reshape(*rows.shape, *self._shape)

    def locate(self, rows: Array) -> Addresses:
        """The kernel trusts these. Each row is checked against its file's count, and that against the file's size."""
        if len(rows) and not 0 <= rows.min() <= rows.max() < self._parts.starts[-1]:
            raise FolderError(f"{self._extents[0].folder.path} lacks some of the rows that it should hold. {REPAIR}")
        parts, places = self._parts.locate(rows)
        firsts = np.zeros_like(parts) if reading_is_checked() else self._firsts.take(parts)
        owners: list[object] = [self._extents]
        if not firsts.all():
            unmapped, slots = np.unique(parts[unknown := firsts == 0], return_inverse=True)
            firsts[unknown] = np.array([self._map(part, owners) for part in unmapped.tolist()]).take(slots)
        return Addresses(firsts + places * self._row_bytes, owners)

    def _map(self, part: int, owners: list[object]) -> int:
        extent = self._extents[part]
        owners.append(array := self._array(part))
        if extent.folder.keeps(extent.file):
            self._firsts[part] = self._array(part).ctypes.data  # `array` may be a passing map from just before
        return int(array.ctypes.data)

    def mapped(self, rows: Array) -> Mapped:
        found = self.locate(rows)
        return Mapped(found.values, np.full(len(rows), self._row_bytes), found.owners)


class RemoteRows:
    """The same at an address. A request costs as much as many kilobytes, so small rows are downloaded all at once."""

    def __init__(self, extents: Sequence[Extent], dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self._extents, self._dtype, self._shape = extents, dtype, shape
        self._parts, self._row_bytes = Parts([extent.count for extent in extents]), prod(shape) * dtype.itemsize
        size = int(self._parts.starts[-1]) * self._row_bytes
        self._are_whole = size <= (_MOST_NARROW_BYTES if self._row_bytes < _NARROW_BYTES else REQUEST_BYTES)
        self.are_here = False  # whether they are all in memory by now

    def _ranges(self, part: int, places: Array) -> tuple[RemoteFile, Array, Array]:
        file = self._extents[part].folder.file(self._extents[part].file)
        assert isinstance(file, RemoteFile)
        starts = self._extents[part].start(file.size, self._row_bytes) + places * self._row_bytes
        return file, starts, starts + self._row_bytes

    def reserve(self, rows: Array) -> object:
        if self._are_whole:
            return [extent.folder.reserve(extent.file) for extent in self._extents]
        parts, places = self._parts.locate(rows[rows >= 0])
        wanted = (self._ranges(part, places[parts == part]) for part in np.unique(parts).tolist())
        return [file.reserve(starts, stops) for file, starts, stops in wanted]

    def _take(self, part: int, places: Array) -> Array:
        if self._are_whole:
            return self._extents[part].array(self._dtype, self._shape).take(places, axis=0)
        file, starts, stops = self._ranges(part, places)
        return np.concatenate(file.read(starts, stops)).view(self._dtype).reshape(len(places), *self._shape)

    def take(self, rows: Array) -> Array:
        coming, out = self.reserve(rows), np.empty((rows.size, *self._shape), self._dtype)
        self._parts.take(self._take, rows.reshape(-1), out)
        if self._are_whole:
            for extent in self._extents:
                extent.folder.map(extent.file)
            self.are_here = True
        del coming
        return out.reshape(*rows.shape, *self._shape)
