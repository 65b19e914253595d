"""Exact ranges of a remote folder's files, downloaded many at once, and each only once while someone wants it.

The files are counted as if they lay end to end, each from a page of its own, so that a range is two numbers.
"""

import os
import threading
import weakref
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from queue import SimpleQueue

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.errors import FolderError
from rl_prep.core.ranges import Ranges, spans
from rl_prep.core.streams import Addresses
from rl_prep.disk.disk_cache import PAGE, DiskCache, cache_home
from rl_prep.disk.manifest import digest
from rl_prep.remote.address import Address
from rl_prep.remote.connect import service
from rl_prep.remote.service import IN_FLIGHT, Service, Stat

REQUEST_BYTES = 4 << 20  # at most
_REMEMBERED_BYTES = 128 << 20


class Span:
    """Bytes that are here, or on their way. Once nothing refers to it, they go, or are never asked for."""

    __slots__ = "__weakref__", "arriving", "data", "fault", "start", "stop"
    data: Array

    def __init__(self, start: int, stop: int) -> None:
        self.start, self.stop, self.arriving = start, stop, threading.Lock()  # which is held until then
        self.fault: Exception | None = None

    def part(self, start: int, stop: int) -> Array:
        with self.arriving:
            if self.fault:
                raise self.fault
        return self.data[max(start - self.start, 0) : stop - self.start]


class _Process:
    """What a forked child begins anew, since it has none of the threads.

    With an executor and its futures, a request would take nearly twice the CPU.
    """

    def __init__(self) -> None:
        self.lock, self.started = threading.RLock(), 0
        self.remembered, self.remembered_bytes = OrderedDict[Span, None](), 0
        self.live = weakref.WeakKeyDictionary[Downloads, _Live]()
        self._waiting = SimpleQueue[tuple[weakref.ref[Span], Callable[[Span], Array]]]()

    def start(self, span: Span, download: Callable[[Span], Array]) -> None:
        span.arriving.acquire()
        self._waiting.put((weakref.ref(span), download))
        self.started += 1
        if self.started <= IN_FLIGHT:
            threading.Thread(target=self._work, name="rl-prep-download", daemon=True).start()

    def _work(self) -> None:
        while True:
            self._download(*self._waiting.get())

    @staticmethod
    def _download(wanted: weakref.ref[Span], download: Callable[[Span], Array]) -> None:
        if span := wanted():
            try:
                span.data = download(span)
            except Exception as error:
                span.fault = error
            finally:
                span.arriving.release()


class _Live:
    """The spans of one folder that something refers to. They never overlap."""

    def __init__(self, client: Service) -> None:
        self.client, self._starts, self._spans = client, list[int](), weakref.WeakValueDictionary[int, Span]()

    def _at(self, place: int) -> Span | None:
        if (span := self._spans.get(self._starts[place])) and not span.fault:
            return span
        self._spans.pop(self._starts.pop(place), None)
        return None

    def exactly(self, start: int, stop: int) -> Span | None:
        span = self._spans.get(start)
        return span if span and span.stop == stop and not span.fault else None

    def first_within(self, start: int, stop: int) -> Span | None:
        place = bisect_right(self._starts, start)
        while place and not (span := self._at(place - 1)):
            place -= 1
        if place and span and span.stop > start:
            return span
        while place < len(self._starts) and self._starts[place] < stop:
            if span := self._at(place):
                return span
        return None

    def add(self, span: Span) -> None:
        if len(self._starts) > 2 * len(self._spans) + 1024:
            self._starts = sorted(self._spans)
        self._starts.insert(bisect_right(self._starts, span.start), span.start)
        self._spans[span.start] = span


def started() -> int:
    """How many downloads this process has begun."""
    return _process.started


def remember(held: Sequence[Span]) -> None:
    """Keep these in memory while they are among the latest, for what is read again at times that nobody foresees."""
    with _process.lock:
        for span in held:
            _process.remembered_bytes += (span.stop - span.start) * (span not in _process.remembered)
            _process.remembered[span] = None
            _process.remembered.move_to_end(span)
        while _process.remembered_bytes > _REMEMBERED_BYTES:
            span, _ = _process.remembered.popitem(last=False)
            _process.remembered_bytes -= span.stop - span.start


def joined(held: Sequence[Span], start: int, stop: int) -> Array:
    """The bytes of a range, from the spans that cover it. It waits for them."""
    if len(held) == 1:
        return held[0].part(start, stop)
    parts = (span.part(start, stop) for span in held if span.start < stop and span.stop > start)
    return np.concatenate([np.empty(0, np.uint8), *parts])


def _runs(starts: Array, stops: Array) -> list[tuple[int, int]]:
    """The ranges in order, with those that touch as one."""
    order = starts.argsort()
    starts, reach = starts.take(order), np.maximum.accumulate(stops.take(order))
    gaps = np.flatnonzero(starts[1:] > reach[:-1])
    return list(
        zip(
            [*starts[:1].tolist(), *starts[gaps + 1].tolist()],
            [*reach[gaps].tolist(), *reach[-1:].tolist()],
            strict=True,
        )
    )


class Downloads:
    cache: DiskCache | None = None

    def __init__(self, address: Address, stats: Mapping[str, Stat]) -> None:
        """`stats` has the files by their names below the address."""
        self.address, self._files = address, [((address / name).key, stat) for name, stat in stats.items()]
        rooms = [(stat.size // PAGE + 1) * PAGE for stat in stats.values()]  # so no file touches the next
        self._firsts: list[int] = np.cumsum([0, *rooms]).tolist()
        self.firsts: dict[str, int] = dict(zip(stats, self._firsts, strict=False))

    def keep_on_disk(self, bound: int) -> None:
        if bound == (self.cache.bound if self.cache else 0):
            return
        try:
            name = digest([self.address.root, self._files])
            self.cache = DiskCache(name, self._firsts[-1], bound) if bound else None
        except OSError as error:
            raise FolderError(
                f"Cannot keep a cache in {cache_home()} ({error.strerror}). Name another folder in RL_PREP_CACHE, or "
                "leave out disk_cache."
            ) from error

    def _download(self, client: Service, file: int, span: Span) -> Array:
        (key, stat), first, start, stop = self._files[file], self._firsts[file], span.start, span.stop
        data = np.frombuffer(client.read(key, start - first, stop - first, stat), np.uint8)
        if (cache := self.cache) and cache.has_room:
            padded = np.append(data, np.zeros(-stop % PAGE, np.uint8)) if stop == first + stat.size else data
            if (low := -(-start // PAGE)) < (high := (start + len(padded)) // PAGE):
                cache.keep(low, padded[low * PAGE - start : high * PAGE - start])
        return data

    def _stretches(self, start: int, stop: int) -> Iterator[tuple[int, int, bool]]:
        """A range cut by whether its parts are on the disk."""
        if not self.cache:
            yield start, stop, False
            return
        found = self.cache.has(np.arange(first := start // PAGE, -(-stop // PAGE)))
        for low, high in spans(found[1:] != found[:-1]):
            yield max((first + low) * PAGE, start), min((first + high) * PAGE, stop), bool(found[low])

    def _new(self, live: _Live, file: int, start: int, stop: int) -> Iterator[Span]:
        for low, high, is_here in self._stretches(start, stop):
            for at in range(low, high, step := high - low if is_here else REQUEST_BYTES):
                span = Span(at, min(at + step, high))
                if is_here and self.cache:
                    span.data = self.cache.data[low:high]
                else:
                    _process.start(span, partial(self._download, live.client, file))
                    live.add(span)
                yield span

    def _live(self) -> _Live:
        return _process.live.get(self) or _process.live.setdefault(self, _Live(service(self.address)))

    def cover(self, start: int, stop: int) -> list[Span]:
        """The spans of a range inside one file, in order. Those that are missing start downloading."""
        file, live = bisect_right(self._firsts, start) - 1, self._live()
        if not start <= stop <= (end := self._firsts[file] + self._files[file][1].size):
            raise FolderError(f"A file of {self.address} is too small for what it should hold. Push it again.")
        if self.cache and self.cache.has_room and start < stop:
            start, stop = start - start % PAGE, min(stop + -stop % PAGE, end)
        held: list[Span] = []
        with _process.lock:
            while start < stop:
                known = live.first_within(start, stop)
                if start < (gap := known.start if known else stop):
                    held += self._new(live, file, start, gap)
                held += [known] if known else []
                start = known.stop if known else stop
        return held

    def at_hand(self, start: int, stop: int) -> Array | None:
        """The first bytes of a range, as far as they need no further request."""
        with _process.lock:
            known = self._live().first_within(start, start + 1)
        if known:
            return known.part(start, stop)
        _, high, is_here = next(self._stretches(start, stop))
        return self.cache.data[start:high] if is_here and self.cache else None

    def _covers(self, runs: list[tuple[int, int]]) -> list[list[Span]]:
        """Most runs were reserved just so."""
        exactly = self._live().exactly
        return [[span] if (span := exactly(*run)) else self.cover(*run) for run in runs]

    def _is_on_disk(self, starts: Array, stops: Array) -> bool:
        if not self.cache:
            return False
        return bool(self.cache.has(Ranges(starts // PAGE, -(-stops // PAGE) - starts // PAGE).numbers()).all())

    def reserve(self, starts: Array, stops: Array) -> object:
        """Start downloading. The bytes stay for as long as the result is held."""
        return None if self._is_on_disk(starts, stops) else self._covers(_runs(starts, stops))

    def _find(self, starts: Array, stops: Array) -> tuple[list[Array], Array, Array]:
        """Some buffers, and for each range the one that it is in, and where it begins there."""
        if self.cache and self._is_on_disk(starts, stops):
            return [self.cache.data], np.zeros_like(starts), starts
        runs = _runs(starts, stops)
        held, firsts = self._covers(runs), np.array([start for start, _ in runs], np.int64)
        places = firsts.searchsorted(starts, side="right") - 1
        return [joined(own, *run) for own, run in zip(held, runs, strict=True)], places, starts - firsts.take(places)

    def read(self, starts: Array, stops: Array) -> list[memoryview]:
        buffers, places, offsets = self._find(starts, stops)
        views, ranges = (
            [buffer.data for buffer in buffers],
            (places.tolist(), offsets.tolist(), (offsets + stops - starts).tolist()),
        )
        return [views[place][start:stop] for place, start, stop in zip(*ranges, strict=True)]

    def locate(self, starts: Array, stops: Array) -> Addresses:
        buffers, places, offsets = self._find(starts, stops)
        firsts = np.array([buffer.ctypes.data for buffer in buffers], np.int64)
        return Addresses(firsts.take(places) + offsets, [buffers, self.cache])


_process = _Process()
os.register_at_fork(after_in_child=lambda: _Process.__init__(_process))
