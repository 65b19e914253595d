"""The arrays of an .npz file, read as streams, so that one larger than memory is no trouble. Nothing is unpickled."""

import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.disk.npy import read_header
from rl_prep.sources.files.limits import check_array, check_expansion

SINGLE_VALUE = "a single value, not one for each step"

_SMALL_BYTES = 1 << 16


class NpzArray:
    def __init__(self, stream: IO[bytes], what: str, stored: int) -> None:
        self.shape, self._fortran, self.dtype = read_header(stream)
        self._stream, self._start, self._what = stream, stream.tell(), what
        self.nbytes = prod(self.shape) * self.dtype.itemsize
        check_array(what, self.shape, self.dtype.itemsize, stored)

    def __len__(self) -> int:
        return self.shape[0]

    def _read(self, offset: int, size: int) -> Array:
        self._stream.seek(self._start + offset)
        return np.frombuffer(self._stream.read(size), self.dtype, size // self.dtype.itemsize)

    @cached_property
    def _whole(self) -> Array:
        check_expansion(f"{self._what}, which is in Fortran order and cannot be streamed,", self.nbytes, 0)
        return self._read(0, self.nbytes).reshape(self.shape, order="F")

    def __getitem__(self, rows: slice) -> Array:
        if self._fortran:
            return self._whole[rows]
        start, stop, _ = rows.indices(len(self))
        size = prod(self.shape[1:]) * self.dtype.itemsize
        return self._read(start * size, (stop - start) * size).reshape(stop - start, *self.shape[1:])

    def item(self) -> Any:
        return self._read(0, self.nbytes).item()


def _members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    return {member.filename.removesuffix(".npy"): member for member in archive.infolist() if not member.is_dir()}


def npz_names(path: Path) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        return list(_members(archive))


def _why_unread(array: NpzArray) -> str | None:
    if array.dtype.hasobject:
        return "object arrays would have to be unpickled"
    if array.dtype.kind == "V":
        return "arrays of records are not read, so save each field as an array"
    return None if array.shape else SINGLE_VALUE


@contextmanager
def open_npz(path: Path, name: str) -> Iterator[tuple[dict[str, NpzArray], dict[str, str]]]:
    """The arrays that have rows, and for each other member why it is not read."""
    with zipfile.ZipFile(path) as archive:
        arrays, unread, stored = {}, {}, path.stat().st_size
        for key, member in _members(archive).items():
            if not member.filename.endswith(".npy"):
                unread[key] = "not a NumPy array"
                continue
            stream = archive.open(member)
            if member.file_size < _SMALL_BYTES:  # seeking in memory is far quicker
                stream = io.BytesIO(stream.read(_SMALL_BYTES))
            array = NpzArray(stream, f"{key!r} in {name}", stored)
            if reason := _why_unread(array):
                unread[key] = reason
            else:
                arrays[key] = array
        yield arrays, unread


def npz_number(path: Path, key: str) -> float | None:
    """The value of a member that is one number."""
    with zipfile.ZipFile(path) as archive:
        if f"{key}.npy" not in archive.namelist():
            return None
        array = NpzArray(archive.open(f"{key}.npy"), f"{key!r} in {path.name}", path.stat().st_size)
        return float(array.item()) if not array.shape and array.dtype.kind in "iuf" else None
