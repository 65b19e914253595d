"""Where a loader's threads find decoded frames: in the open blocks, else in the cache, else by decoding them."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice, starmap
from typing import TypeVar

import numpy as np

from rl_prep.batches.cache import FrameCache
from rl_prep.batches.executor import Decoded
from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError
from rl_prep.core.streams import Addresses, Stream, addresses_in
from rl_prep.recipes.samples import Samples

_MOST_BATCHES = 1024  # how far to look for new blocks, of which a pool that holds them all has none

T = TypeVar("T")
Caches = Mapping[Stream, FrameCache]
Aside = Callable[[Callable[[], object]], object]  # starts work that no batch waits for yet


def _completed(found: Addresses, decode: Decoded, camera: Stream, rows: Array) -> Addresses:
    """With the rows that have no address yet."""
    if found.values.all():
        return found
    rest = decode(camera, rows[lacking := found.values == 0])
    found.values[lacking] = rest.values
    return Addresses(found.values, [found.owners, rest.owners])


def read_now(decode: Decoded, camera: Stream, rows: Array) -> Addresses:
    camera.read_ahead(rows)
    return decode(camera, rows)


def from_caches(caches: Caches, decode: Decoded, camera: Stream, rows: Array, whole_groups: bool = True) -> Addresses:
    if camera not in caches:
        return read_now(decode, camera, rows)
    return _completed(caches[camera].find(rows, whole_groups), partial(read_now, decode), camera, rows)


def reserve(caches: Caches, stream: Stream, rows: Array, whole_groups: bool = True) -> object:
    """Start downloading those of the rows that no cache has."""
    return caches[stream].reserve(rows, whole_groups) if stream in caches else stream.reserve(rows)


def _taken(camera: Stream, rows: Array) -> Addresses:
    return addresses_in(camera.take(rows))


class Block:
    """The frames that some consecutive samples observe. They go when the last reference to it does."""

    is_started = False

    def __init__(
        self, rows: Callable[[], Array], cameras: Iterable[Stream], caches: Caches, remote: Sequence[Stream]
    ) -> None:
        """Its rows of the `remote` streams are downloaded in one go. A camera's are held until they are decoded."""
        self._find_rows, self._caches = rows, caches
        self._downloads: dict[Stream, object] = dict.fromkeys(remote)
        self._locks = {camera: threading.Lock() for camera in cameras}
        self._frames: dict[Stream, tuple[Array, Addresses]] = {}

    def frames(self, camera: Stream) -> tuple[Array, Addresses]:
        """Its rows, and where they lie."""
        with self._locks[camera]:
            if camera not in self._frames:
                rows = self._find_rows()
                try:
                    self._frames[camera] = rows, from_caches(self._caches, _taken, camera, rows, whole_groups=False)
                except DataError:  # a damaged frame is an error only for a batch that shows it
                    self._frames[camera] = rows[:0], Addresses(rows[:0], [])
                self._downloads.pop(camera, None)
            return self._frames[camera]

    def start(self, aside: Aside | None, soon: Aside) -> None:
        if not self.is_started:
            self.is_started = True
            for stream in [*self._downloads]:
                self._downloads[stream] = soon(partial(reserve, self._caches, stream, self._find_rows(), False))
            if aside:
                for camera in self._locks:
                    aside(partial(_decode_if_wanted, weakref.ref(self), camera))


def _decode_if_wanted(reference: weakref.ref[Block], camera: Stream) -> None:
    if block := reference():
        block.frames(camera)


class Pool:
    """Each row is looked up, so a block that lacks one costs time, and never gives a wrong frame."""

    def __init__(self, samples: Samples, bounds: Array, cameras: list[Stream], caches: Caches, soon: Aside) -> None:
        """`soon` starts work that only waits for downloads."""
        self._samples, self._bounds, self._cameras, self._caches, self._soon = samples, bounds, cameras, caches, soon
        self._remote = [stream for stream in samples.streams if stream.is_remote]

    def find(self, blocks: list[Block], otherwise: Decoded, camera: Stream, rows: Array) -> Addresses:
        if camera not in self._cameras:
            return otherwise(camera, rows)
        held = [block.frames(camera) for block in blocks]
        known = np.concatenate([[-1], *(own for own, _ in held)])
        addresses = np.concatenate([[camera.padding.ctypes.data], *(found.values for _, found in held)])
        order = known.argsort(kind="stable")
        places = order.take(known.searchsorted(rows, sorter=order), mode="clip")
        values = np.where(known.take(places) == rows, addresses.take(places), 0)
        return _completed(Addresses(values, [camera.padding, held]), otherwise, camera, rows)

    def _opened(self, needs: Iterable[tuple[T, Array, Array]]) -> Iterator[tuple[T, list[Block], list[Block]]]:
        """Each item with its blocks, and with those of them that are new. A strand keeps its latest block open."""
        live: weakref.WeakValueDictionary[int, Block] = weakref.WeakValueDictionary()
        latest: dict[int, Block] = {}

        def open_blocks(strands: Array, numbers: Array) -> tuple[list[Block], list[Block]]:
            blocks = {number: live.get(number) for number in np.unique(numbers).tolist()}
            new = {number: self._block(number) for number, block in blocks.items() if block is None}
            live.update(new)
            latest.update(zip(strands.tolist(), map(live.__getitem__, numbers.tolist()), strict=True))
            return [live[number] for number in blocks], list(new.values())

        for item, strands, numbers in needs:
            yield item, *open_blocks(strands, numbers)

    def _block(self, number: int) -> Block:
        rows = partial(self._samples.rows_in_reach, *self._bounds[number : number + 2].tolist())
        return Block(rows, self._cameras, self._caches, self._remote)

    def serve(
        self, needs: Iterable[tuple[T, Array, Array]], ahead: int, aside: Aside | None
    ) -> Iterator[tuple[T, list[Block]]]:
        """`needs` has each batch in turn, with the strands and the blocks of its samples.

        When a batch is given out, decoding has begun on its blocks, and on the next `ahead` new ones.
        """
        coming: deque[tuple[T, list[Block], int]] = deque()
        unseen: deque[Block] = deque()  # the new blocks of the batches in `coming`

        def take_in(item: T, blocks: list[Block], new: list[Block]) -> None:
            coming.append((item, blocks, len(new)))
            unseen.extend(new)

        def give_out() -> tuple[T, list[Block]]:
            item, blocks, new = coming.popleft()
            for block in islice(unseen, new + ahead):
                block.start(aside, self._soon)
            for _ in range(new):
                unseen.popleft()
            return item, blocks

        for _ in starmap(take_in, self._opened(needs)):  # a variable here would keep blocks beyond their last batch
            while coming and (len(unseen) - coming[0][2] >= ahead or len(coming) > _MOST_BATCHES):
                yield give_out()
        while coming:
            yield give_out()
