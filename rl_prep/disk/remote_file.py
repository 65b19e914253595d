"""One file of a remote folder: by ranges, from start to end, or as a file object for a library."""

import io
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from rl_prep.core.arrays import Array
from rl_prep.core.errors import FolderError
from rl_prep.core.tasks import tick
from rl_prep.disk.downloads import REQUEST_BYTES, Downloads, Span, joined, remember
from rl_prep.remote.address import Address
from rl_prep.remote.service import Stat

_CHUNKS_AHEAD = 8
_FEWEST_BYTES = 16 << 10  # to ask for, where a library reads what nobody foresaw


@dataclass(frozen=True)
class RemoteFile:
    downloads: Downloads
    name: str
    stat: Stat

    def __str__(self) -> str:
        return str(self.downloads.address / self.name)

    @property
    def size(self) -> int:
        return self.stat.size

    @property
    def first(self) -> int:
        return self.downloads.firsts[self.name]

    def _placed(self, starts: Array, stops: Array) -> tuple[Array, Array]:
        """They come from the folder's own files, and must not lead into another."""
        if len(starts) and not (starts.min() >= 0 and stops.max() <= self.size and (starts <= stops).all()):
            raise FolderError(f"{self} is too small for what it should hold. Push it again.")
        return starts + self.first, stops + self.first

    def reserve(self, starts: Array, stops: Array) -> object:
        return self.downloads.reserve(*self._placed(starts, stops))

    def read(self, starts: Array, stops: Array) -> list[memoryview]:
        return self.downloads.read(*self._placed(starts, stops))

    def cover(self, start: int = 0, stop: int | None = None) -> list[Span]:
        stop = self.size if stop is None else min(stop, self.size)
        return self.downloads.cover(self.first + min(max(start, 0), stop), self.first + stop)

    def part(self, start: int = 0, stop: int | None = None) -> Array:
        return np.frombuffer(self.read(np.array([start]), np.array([self.size if stop is None else stop]))[0], np.uint8)

    def chunks(self) -> Iterator[Array]:
        starts, coming = range(0, self.size, REQUEST_BYTES), deque[list[Span]]()
        for number, start in enumerate(starts):
            coming += (
                self.cover(at, at + REQUEST_BYTES) for at in starts[number + len(coming) : number + _CHUNKS_AHEAD]
            )
            yield joined(coming.popleft(), self.first + start, self.first + min(start + REQUEST_BYTES, self.size))

    def hash(self, size: int, advance: Callable[[int], None] = tick) -> str:
        """Of its first `size` bytes."""
        state = xxhash.xxh3_128()
        for chunk in self.chunks():
            state.update(chunk[:size].data)
            advance(min(size, len(chunk)))
            size = max(size - len(chunk), 0)
        return state.hexdigest()

    def open(self) -> "Reader":
        return Reader(self)


File = Path | RemoteFile


def remote_files(address: Address, stats: Mapping[str, Stat]) -> dict[str, RemoteFile]:
    downloads = Downloads(address, stats)
    return {name: RemoteFile(downloads, name, stat) for name, stat in stats.items()}


class Reader(io.RawIOBase):
    """C libraries take an error for the file's end, or for damage. So it is kept, and `checked` raises it."""

    def __init__(self, file: RemoteFile) -> None:
        self._file, self._position, self._fault = file, 0, list[BaseException]()
        self._missed = range(0)  # what was last asked for on demand

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = max(offset + (0, self._position, self._file.size)[whence], 0)
        return self._position

    def _some(self, start: int, stop: int) -> Array:
        """At least the first byte. A reader that goes on and on gets ever more at once."""
        file = self._file
        if (data := file.downloads.at_hand(file.first + start, file.first + stop)) is None:
            size = min(2 * len(self._missed), REQUEST_BYTES) if start == self._missed.stop else 0
            self._missed = range(start, min(start + max(size, _FEWEST_BYTES), file.size))
            remember(held := file.cover(start, self._missed.stop))
            data = joined(held, file.first + start, file.first + min(stop, self._missed.stop))
        return data

    def readinto(self, buffer: Any, /) -> int:
        if self._fault or self._position >= (stop := min(self._position + len(buffer), self._file.size)):
            return 0
        try:
            data = self._some(self._position, stop)
        except BaseException as error:
            self._fault.append(error)
            return 0
        buffer[: len(data)] = data.data
        self._position += len(data)
        return len(data)

    @contextmanager
    def checked(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self._fault:
                raise self._fault[0] from None


class Passing(Reader):
    """For reading a file nearly in order, which hashes it on the way. Only its latest chunks are held."""

    def __init__(self, file: RemoteFile) -> None:
        super().__init__(file)
        self._chunks, self._latest, self._passed = file.chunks(), deque[Array](maxlen=2), 0
        self._state = xxhash.xxh3_128()

    def _pass(self) -> None:
        self._latest.append(chunk := next(self._chunks))
        self._state.update(chunk.data)
        self._passed += len(chunk)
        tick(len(chunk))

    def _some(self, start: int, stop: int) -> Array:
        if self._passed <= start < self._passed + REQUEST_BYTES:
            self._pass()
        end = self._passed
        for chunk in reversed(self._latest):
            if (first := end - len(chunk)) <= start < end:
                return chunk[start - first : stop - first]
            end = first
        return super()._some(start, stop)

    def hash(self) -> str:
        while self._passed < self._file.size:
            self._pass()
        return self._state.hexdigest()
