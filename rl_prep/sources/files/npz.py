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


# The arrays that have rows, for each other member why it is not read, and those of them that are single values.
Contents = tuple[dict[str, NpzArray], dict[str, str], dict[str, NpzArray]]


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


def _sorted_out(members: dict[str, NpzArray | None]) -> Contents:
    reasons = {key: _why_unread(array) if array is not None else "not a NumPy array" for key, array in members.items()}
    arrays = {key: array for key, array in members.items() if array is not None}
    return (
        {key: array for key, array in arrays.items() if not reasons[key]},
        {key: reason for key, reason in reasons.items() if reason},
        {key: array for key, array in arrays.items() if reasons[key] == SINGLE_VALUE},
    )


@contextmanager
def open_npz(path: Path, name: str) -> Iterator[Contents]:
    """An .npy file is taken as an .npz of one array."""
    stored = path.stat().st_size
    if name.lower().endswith(".npy"):
        with open(path, "rb") as file:
            yield _sorted_out({"array": NpzArray(file, name, stored)})
        return
    with zipfile.ZipFile(path) as archive:
        members: dict[str, NpzArray | None] = dict.fromkeys(listed := _members(archive))
        for key, member in listed.items():
            if member.filename.endswith(".npy"):
                stream = archive.open(member)
                if member.file_size < _SMALL_BYTES:  # seeking in memory is far quicker
                    stream = io.BytesIO(stream.read(_SMALL_BYTES))
                members[key] = NpzArray(stream, f"{key!r} in {name}", stored)
        yield _sorted_out(members)
