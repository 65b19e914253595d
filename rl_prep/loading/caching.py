"""How much memory a loader keeps decoded frames in, and when blocks would serve it better."""

import os
from functools import cache

import numpy as np

from rl_prep.batches.cache import FrameCache, Room
from rl_prep.batches.memory import memory
from rl_prep.batches.pool import Caches
from rl_prep.core.messages import size_text
from rl_prep.core.progress import warn
from rl_prep.loading.batcher import Batcher
from rl_prep.loading.schedule import local_ranks

_CACHE_SHARE = 4  # by default, the caches of a machine's ranks take a quarter of its memory
_WORTH_CACHING = 10  # and nothing for a set so many times larger, where the page cache has more use for it
_FULL_AT = 50  # a cache with less than this part left
_SEVERAL_TIMES, _PROBED_ROWS = 3, 4096


@cache
def _shared_room(process: int, size: int) -> Room:
    """For all the loaders of a process that were given no `cache`."""
    return Room(size)


def _frame_bytes(batcher: Batcher) -> int:
    """At most, of all the frames that have to be decoded."""
    samples, reach = batcher.samples, batcher.samples.reach
    rows = len(samples.episodes.rows())
    rows = rows if samples.reads_anywhere else min(rows, len(samples) * reach.length)
    return rows * sum(camera.row_bytes for camera in batcher.encoded)


def advise_blocks(batcher: Batcher, room: int) -> None:
    """By the frames that are decoded for a sample. The first rows tell how far apart a video's key frames are."""
    samples, reach, size = batcher.samples, batcher.samples.reach, _frame_bytes(batcher)
    rows = next(samples.episodes.rows().chunks(_PROBED_ROWS))[1]
    apart = max(len(rows) / np.count_nonzero(camera.cheap_starts(rows)) for camera in batcher.encoded)
    each = (reach.rows + (apart - 1) / 2) * (1 - room / size)
    in_blocks = len(samples.episodes.rows()) / len(samples)
    if each >= _SEVERAL_TIMES * in_blocks and each >= _SEVERAL_TIMES and not samples.reads_anywhere:
        warn(
            f"The decoded frames take {size_text(size)}, which is more than the cache holds. So the loader decodes "
            f'about {each:.0f} for each sample, where order="blocks" would decode each frame once an epoch.'
        )


def room_for(batcher: Batcher, asked: int | None) -> int:
    if asked is not None:
        return asked
    size = int(memory() / _CACHE_SHARE / local_ranks())
    return size if size * _WORTH_CACHING >= _frame_bytes(batcher) else 0


class Caching:
    """One process's caches for a batcher. A forked child begins anew, since it has none of the decoding threads."""

    def __init__(self, batcher: Batcher, asked: int | None, before: "Caching | None" = None) -> None:
        """It takes over the frames from `before`, which were decoded for another state of the same store."""
        self.process, size = os.getpid(), room_for(batcher, asked)
        before = before if before and before.process == self.process and before.room.size == size else None
        self.room: Room = before.room if before else _shared_room(self.process, size) if asked is None else Room(size)
        earlier = {camera.name: own for camera, own in before.caches.items()} if before else {}
        self.caches: Caches = {
            camera: FrameCache(camera, batcher.samples, self.room) for camera in batcher.encoded if size
        }
        for camera, own in self.caches.items():
            if camera.name in earlier:
                own.adopt(earlier[camera.name])

    @property
    def is_full(self) -> bool:
        return self.room.left * _FULL_AT < self.room.size
