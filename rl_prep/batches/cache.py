"""Frames that stay decoded for a loader's whole life.

Nothing is ever evicted. A shuffle wants each frame as often as any other, so the first that fit serve as well as any,
and an address that was handed out stays good.
"""

import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError
from rl_prep.core.ranges import Ranges, spans_of_about
from rl_prep.core.streams import Addresses, addresses_in
from rl_prep.recipes.samples import Samples

if TYPE_CHECKING:
    from rl_prep.disk.camera import Camera

_ABSENT, _CLAIMED = 0, 1  # in place of an address
_PIECE_ROWS = 64  # a thread claims about this many at a time, and leaves the rest of its batch to the others
_CHUNK = 1 << 20


class Room:
    """The bytes that some caches share. What one had is free again once it is gone."""

    def __init__(self, size: int) -> None:
        self.size, self.changed = size, threading.Condition()
        self.caches: weakref.WeakSet[FrameCache] = weakref.WeakSet()

    @property
    def left(self) -> int:
        with self.changed:
            return self.size - sum(cache.size for cache in self.caches)


def _all_in_reach(samples: Samples) -> Array:
    if samples.reads_anywhere:
        return samples.episodes.rows().numbers()
    chunks = (samples.rows_in_reach(at, min(at + _CHUNK, len(samples))) for at in range(0, len(samples), _CHUNK))
    rows = np.maximum.accumulate(np.concatenate(list(chunks)))  # a chunk may begin with the last rows of the one before
    distinct: Array = rows[np.diff(rows, prepend=-1) > 0]
    return distinct


class FrameCache:
    """One camera's. A video's frame is kept with the others from its key frame to the next, where samples use them."""

    def __init__(self, camera: "Camera", samples: Samples, room: Room) -> None:
        self._camera, self._room, self.size = camera, room, 0
        self._kept = [camera.padding]
        self._addresses = np.zeros(samples.set.rows + 1, np.int64)
        self._addresses[-1] = self._addresses[camera.black_rows] = camera.padding.ctypes.data
        self._used = _all_in_reach(samples) if "video" in camera.kinds else None
        if self._used is not None:
            self._groups = np.append(np.flatnonzero(camera.cheap_starts(self._used)), len(self._used))
        self.is_warm = False  # whether it had all that it was last asked for
        with room.changed:
            room.caches.add(self)

    def adopt(self, other: "FrameCache") -> None:
        """Take over the frames of the same camera in another state of its store."""
        with self._room.changed:
            theirs = other._addresses[: min(len(self._addresses), len(other._addresses)) - 1]
            self._addresses[: len(theirs)] = np.where(theirs == _CLAIMED, _ABSENT, theirs)
            self._kept, self.size, other.size = [*self._kept, *other._kept], other.size, 0

    def missing(self, rows: Array) -> Array:
        missing: Array = rows[self._addresses.take(rows) == _ABSENT]
        return missing

    def _pieces(self, rows: Array, whole_groups: bool) -> Iterator[Array]:
        """`rows` are distinct and in order."""
        if self._used is None:
            yield from np.split(rows, range(_PIECE_ROWS, len(rows), _PIECE_ROWS))
        elif whole_groups:
            places = self._used.searchsorted(rows).clip(max=len(self._used) - 1)
            groups = np.unique(self._groups.searchsorted(places, side="right") - 1)
            firsts, counts = self._groups[groups], self._groups[groups + 1] - self._groups[groups]
            for start, stop in spans_of_about(counts, _PIECE_ROWS):
                yield self._used[Ranges(firsts[start:stop], counts[start:stop]).numbers()]
        else:
            yield rows

    def reserve(self, rows: Array, whole_groups: bool = True) -> object:
        """Start downloading what `find` will decode."""
        if not (self._camera.is_remote and len(rows := np.unique(self.missing(rows)))):
            return None
        has_room = self._room.left >= len(rows) * self._camera.row_bytes
        pieces = self._pieces(rows, whole_groups and has_room)
        return self._camera.reserve(self.missing(np.concatenate(list(pieces))))

    def _keep(self, rows: Array) -> bool:
        """Decode those that no other thread has taken on. Returns whether there was room."""
        with self._room.changed:
            rows = self.missing(rows)
            if (size := len(rows) * self._camera.row_bytes) > self._room.left:
                return False
            self._addresses[rows], self.size = _CLAIMED, self.size + size
        found = np.zeros(len(rows), np.int64)
        try:
            with suppress(DataError):  # a damaged frame is an error only for a batch that shows it
                if len(rows):
                    self._kept.append(frames := self._camera.take(rows))
                    found, size = addresses_in(frames).values, 0
        finally:
            with self._room.changed:
                self._addresses[rows], self.size = found, self.size - size
                self._room.changed.notify_all()
        return True

    def find(self, rows: Array, whole_groups: bool = True) -> Addresses:
        """The address is 0 for each row that cannot be kept."""
        found = self._addresses.take(rows)
        self.is_warm = is_complete = bool((found > _CLAIMED).all())
        if not is_complete:
            if len(missing := np.unique(rows[found == _ABSENT])):
                self._camera.read_ahead(missing)
                coming = self.reserve(missing, whole_groups)
                all(map(self._keep, self._pieces(missing, whole_groups)))
                del coming
            with self._room.changed:
                while ((found := self._addresses.take(rows)) == _CLAIMED).any():
                    self._room.changed.wait()
        return Addresses(found, [self._kept])
