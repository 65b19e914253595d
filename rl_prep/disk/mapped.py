"""Rows of one type that lie bare in a run of files: a column, or a camera's decoded frames."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.errors import FolderError
from rl_prep.core.ranges import Parts
from rl_prep.core.streams import Addresses
from rl_prep.disk.downloads import REQUEST_BYTES, Downloads
from rl_prep.disk.folder import REPAIR, ListedFiles, reading_is_checked
from rl_prep.disk.read_ahead import Mapped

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
            _copied(self.locate(rows.reshape(-1)), out)
        return out.reshape(*rows.shape, *self._shape)

    def locate(self, rows: Array) -> Addresses:
        parts, places = _checked_places(self._extents, self._parts, rows)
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
    """The same at an address. `locate` waits for their downloads."""

    def __init__(self, extents: Sequence[Extent], dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self._extents, self._dtype, self._shape = extents, dtype, shape
        self._parts, self._row_bytes = Parts([extent.count for extent in extents]), prod(shape) * dtype.itemsize
        files = [extent.folder.remote[extent.file] for extent in extents]
        folders = {downloads: at for at, downloads in enumerate({file.downloads: None for file in files})}
        self._folders, self._folder_of = list(folders), np.array([folders[file.downloads] for file in files])
        starts = (
            file.first + extent.start(file.size, self._row_bytes) for file, extent in zip(files, extents, strict=True)
        )
        self._firsts = np.fromiter(starts, np.int64)

    @property
    def are_small(self) -> bool:
        """Whether to download them all at once, since a request costs as much as many kilobytes do."""
        size = int(self._parts.starts[-1]) * self._row_bytes
        return size <= (_MOST_NARROW_BYTES if self._row_bytes < _NARROW_BYTES else REQUEST_BYTES)

    def _ranges(self, rows: Array) -> Iterator[tuple[Downloads, Array | slice, Array, Array]]:
        """For each folder, the places in `rows` that it serves, and where their bytes start and stop."""
        parts, places = _checked_places(self._extents, self._parts, rows)
        for part in np.unique(parts).tolist() if reading_is_checked() else ():
            self._extents[part].folder.file(self._extents[part].file)
        starts, folders = self._firsts.take(parts) + places * self._row_bytes, self._folder_of.take(parts)
        for folder in np.flatnonzero(np.bincount(folders)).tolist():
            slots = np.flatnonzero(folders == folder) if len(self._folders) > 1 else slice(None)
            yield self._folders[folder], slots, starts[slots], starts[slots] + self._row_bytes

    def reserve(self, rows: Array) -> object:
        return [folder.reserve(starts, stops) for folder, _, starts, stops in self._ranges(rows)]

    def locate(self, rows: Array) -> Addresses:
        values, owners = np.empty(len(rows), np.int64), [self.reserve(rows) if len(self._folders) > 1 else None]
        for folder, slots, starts, stops in self._ranges(rows):
            values[slots] = (found := folder.locate(starts, stops)).values
            owners.append(found.owners)
        return Addresses(values, owners)

    def take(self, rows: Array) -> Array:
        return _copied(self.locate(rows.reshape(-1)), np.empty((*rows.shape, *self._shape), self._dtype))


def _checked_places(extents: Sequence[Extent], parts: Parts, rows: Array) -> tuple[Array, Array]:
    """The kernel trusts these. Each row is checked against its file's count, and that against the file's size."""
    if len(rows) and not 0 <= rows.min() <= rows.max() < parts.starts[-1]:
        raise FolderError(f"{extents[0].folder.path} lacks some of the rows that it should hold. {REPAIR}")
    return parts.locate(rows)


def _copied(rows: Addresses, out: Array) -> Array:
    from rl_prep.core.compiled import copy_rows

    if out.size:
        copy_rows(rows.values, out.reshape(len(rows.values), -1).view(np.uint8))
    return out
