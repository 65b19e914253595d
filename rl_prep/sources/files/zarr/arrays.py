"""A zarr array that is read a chunk at a time. zarr is given only metadata and chunks that were checked."""

import posixpath
from collections.abc import Iterable, Iterator
from itertools import product
from math import prod
from typing import Any

import numpy as np

from rl_prep.core.arrays import Array, Json
from rl_prep.core.errors import DataError
from rl_prep.core.messages import shape_text, shell_word
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.npz import SINGLE_VALUE
from rl_prep.sources.files.zarr.chunks import Chunks, Place, Shards
from rl_prep.sources.files.zarr.codecs import check_claim, codecs_of, decode_image, is_image, library, refusal
from rl_prep.sources.files.zarr.keys import Keys

_MOST_CHUNK_BYTES = 1 << 30
_WINDOW_BYTES = 128 << 20  # the most that is held of rows that span several chunks
_HEADER_BYTES = 1 << 16
_RAW: dict[int, Json] = {2: {"compressor": None, "filters": None, "order": "C"}, 3: {"codecs": [{"name": "bytes"}]}}


def _sharding(metadata: Json) -> Json | None:
    codecs = codecs_of(metadata)
    return codecs[0] if metadata["zarr_format"] == 3 and [c["id"] for c in codecs] == ["sharding_indexed"] else None


def _unsharded(metadata: Json) -> Json:
    """The same array with a file for each chunk."""
    if not (sharding := _sharding(metadata)):
        return metadata
    grid = {"name": "regular", "configuration": {"chunk_shape": sharding["chunk_shape"]}}
    return metadata | {"chunk_grid": grid, "codecs": sharding["codecs"]}


def why_unread(metadata: Json) -> str | None:
    if not metadata["shape"]:
        return SINGLE_VALUE
    return refusal(codecs_of(_unsharded(metadata))) or ("it holds objects" if metadata.get("dtype") == "|O" else None)


class ZarrArray:
    """The rows that were decoded last are kept, so reading in order decodes each chunk once."""

    def __init__(self, keys: Keys, key: str, metadata: Json, fills: bool = False) -> None:
        """`key` is that of the metadata, which must have passed `why_unread`.

        zarr reads a missing chunk as the fill value. Here that is an error, unless the array `fills`.
        """
        zarr, plain, folder = library("zarr"), _unsharded(metadata), posixpath.dirname(key)
        self.name, self._codecs = keys.prefix + folder, codecs_of(plain)
        self._folder, self.fills = folder, fills
        self._given: dict[str, Any] = {}
        self._buffer = library("zarr.core.buffer").default_buffer_prototype().buffer
        self._array = zarr.Array.from_dict(
            zarr.storage.StorePath(zarr.storage.MemoryStore(self._given, read_only=True)),
            plain | _RAW[plain["zarr_format"]] if is_image(self._codecs) else plain,
        )
        self.shape: tuple[int, ...] = self._array.shape
        self.chunk: tuple[int, ...] = self._array.chunks
        self.dtype: np.dtype[Any] = self._array.dtype.newbyteorder("=")
        self.fill_value = self._array.fill_value or 0
        self.nbytes = prod(self.shape) * self.dtype.itemsize
        if not 0 < prod(self.chunk) * self.dtype.itemsize <= _MOST_CHUNK_BYTES:
            raise DataError(
                f"{self.name} claims chunks of shape {shape_text(self.chunk)}, and the limit is 1 GiB a chunk. Save it "
                "in smaller chunks, or leave it out with --ignore."
            )
        self._encode = self._array.metadata.encode_chunk_key
        self.chunks = (
            Shards(keys, folder, self._encode, metadata["chunk_grid"]["configuration"]["chunk_shape"], sharding)
            if (sharding := _sharding(metadata))
            else Chunks(keys, folder, self._encode)
        )
        self._first, self._held = 0, np.empty(0)

    def __len__(self) -> int:
        return self.shape[0]

    def places(self, start: int, stop: int) -> Iterator[Place]:
        """The chunks that hold these rows."""
        across = [range(-(-size // each)) for size, each in zip(self.shape[1:], self.chunk[1:], strict=True)]
        for along in range(start // self.chunk[0], -(-stop // self.chunk[0])):
            yield from product([along], *across)

    def _missing(self, place: Place) -> DataError:
        name = shell_word(self._folder)
        problem = (
            f"The chunk {self.chunks.name(place)} is missing. Get it again, choose episodes before it with "
            f"--max-episodes, or leave the array out with --ignore {name}"
        )
        if len(self.shape) > 3 or (len(self.shape) == 3 and self.dtype == np.uint8):
            return DataError(f"{problem} (all cameras: --column frames=none).")
        if self._folder.endswith("episode_ends"):
            return DataError(f"The chunk {self.chunks.name(place)} is missing, and with it the bounds. Get it again.")
        return DataError(
            f"{problem}. By default, zarr 3 does not write a chunk that holds only the fill value, here "
            f"{self.fill_value}. If you know that none was lost, say --fill-missing {name}."
        )

    def files(self, places: Iterable[Place]) -> Iterator[str]:
        """The keys of the files that hold these chunks. None is opened."""
        for place in places:
            if self.chunks.has_file(place):
                yield self.chunks.key(place)
            elif not self.fills:
                raise self._missing(place)

    def _checked_bytes(self, place: Place) -> bytes:
        most = prod(self.chunk) * max(self.dtype.itemsize, 8) + _HEADER_BYTES  # a filter may store a wider type
        data = self.chunks.read(place, most + most // 8)
        if is_image(self._codecs):
            return decode_image(self._codecs[0], data, self.chunk, self._array.dtype).tobytes()
        check_claim(self._codecs, data, most)
        return data

    def _decode(self, place: Place, part: tuple[slice, ...]) -> Array:
        with reading(f"the chunk {self.chunks.name(place)}"):
            if self.chunks.has(place):
                self._given[self._encode(place)] = self._buffer.from_bytes(self._checked_bytes(place))
            elif not self.fills:
                raise self._missing(place)
            values: Array = self._array[part]
        self._given.clear()
        return values

    def _hold(self, row: int) -> None:
        """Decode from `row` to the end of its chunk, or as much of that as fits the window."""
        stop = min(row - row % self.chunk[0] + self.chunk[0], len(self))
        if any(each < size for each, size in zip(self.chunk[1:], self.shape[1:], strict=True)):
            stop = min(stop, row + max(_WINDOW_BYTES * len(self) // max(self.nbytes, 1), 1))
        self._first, self._held = row, np.empty(0)
        held = np.empty((stop - row, *self.shape[1:]), self.dtype)
        for place in self.places(row, stop):
            across = [slice(at * each, (at + 1) * each) for at, each in zip(place[1:], self.chunk[1:], strict=True)]
            held[:, *across] = self._decode(place, (slice(row, stop), *across))
        self._held = held

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(len(self))
        values, row = np.empty((max(stop - start, 0), *self.shape[1:]), self.dtype), start
        while row < stop:
            if not self._first <= row < self._first + len(self._held):
                self._hold(row)
            end = min(stop, self._first + len(self._held))
            values[row - start : end - start] = self._held[row - self._first : end - self._first]
            row = end
        return values
