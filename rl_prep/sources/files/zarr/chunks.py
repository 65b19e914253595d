"""The stored bytes of a zarr array's chunks."""

from collections.abc import Callable, Sequence
from math import prod
from typing import IO

import numpy as np

from rl_prep.core.arrays import Array, Json
from rl_prep.sources.files.zarr.codecs import codecs_of, library
from rl_prep.sources.files.zarr.keys import Keys, read_at_most

Place = Sequence[int]  # of a chunk in its array's grid

_ABSENT = 2**64 - 1
_MOST_CHUNKS_A_SHARD = 1 << 22


class Chunks:
    """A file for each chunk."""

    def __init__(self, keys: Keys, folder: str, encode: Callable[[tuple[int, ...]], str]) -> None:
        self._keys, self._folder, self._encode = keys, folder, encode

    def key(self, place: Place) -> str:
        return f"{self._folder}/{self._encode(tuple(place))}"

    def name(self, place: Place) -> str:
        return self._keys.prefix + self.key(place)

    def has_file(self, place: Place) -> bool:
        return self._keys.has(self.key(place))

    def has(self, place: Place) -> bool:
        return self.has_file(place)

    def read(self, place: Place, most: int) -> bytes:
        with self._keys.open(self.key(place)) as file:
            return read_at_most(file, most)

    def close(self) -> None:
        pass


class Shards(Chunks):
    """Version 3's files of several chunks, with an index of each one's offset and length. One is open at a time."""

    def __init__(
        self, keys: Keys, folder: str, encode: Callable[[tuple[int, ...]], str], shape: Sequence[int], sharding: Json
    ) -> None:
        super().__init__(keys, folder, encode)
        self._grid = [outer // inner for outer, inner in zip(shape, sharding["chunk_shape"], strict=True)]
        layout, *checks = codecs_of({"zarr_format": 3, "codecs": sharding["index_codecs"]})
        if layout["id"] != "bytes" or checks not in ([], [{"id": "crc32c"}]):
            raise ValueError("the codecs of its shards' index are not bytes and crc32c")
        if not 0 < prod(self._grid) <= _MOST_CHUNKS_A_SHARD:
            raise ValueError(f"it claims {prod(self._grid):,} chunks a shard")
        self._type, self._checked = ">u8" if layout.get("endian") == "big" else "<u8", bool(checks)
        self._index_first = sharding.get("index_location") == "start"
        self._open: tuple[str, IO[bytes]] | None = None
        self._index: Array = np.zeros(0)

    def key(self, place: Place) -> str:
        return super().key([at // each for at, each in zip(place, self._grid, strict=True)])

    def name(self, place: Place) -> str:
        return f"{list(place)} in the shard {super().name(place)}"

    def _shard(self, key: str) -> IO[bytes]:
        if self._open is None or self._open[0] != key:
            self.close()
            self._open = key, (file := self._keys.open(key))
            size = 16 * prod(self._grid) + 4 * self._checked
            file.seek(0 if self._index_first else max(file.seek(0, 2) - size, 0))
            data = file.read(size)
            data = library("numcodecs").get_codec({"id": "crc32c"}).decode(data) if self._checked else data
            self._index = np.frombuffer(data, self._type).reshape(*self._grid, 2)
        return self._open[1]

    def _entry(self, place: Place) -> tuple[IO[bytes], int, int]:
        """The open shard, and the chunk's offset and length in it."""
        file = self._shard(self.key(place))
        offset, length = self._index[tuple(np.mod(place, self._grid))].tolist()
        return file, offset, length

    def has(self, place: Place) -> bool:
        return self.has_file(place) and self._entry(place)[1:] != (_ABSENT, _ABSENT)

    def read(self, place: Place, most: int) -> bytes:
        file, offset, length = self._entry(place)
        if length > most:
            raise ValueError("the index claims more bytes than the chunk's shape holds, so it is corrupt")
        if not length or offset + length > file.seek(0, 2):
            raise EOFError("the shard is shorter than its index claims")
        file.seek(offset)
        return file.read(length)

    def close(self) -> None:
        if self._open:
            self._open[1].close()
        self._open = None
