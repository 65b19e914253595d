"""Making one rank's numbered batches from samples, which is what a loader's threads run."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice, starmap, tee, zip_longest
from math import prod
from typing import Protocol

import numpy as np

from rl_prep.batches.buffers import Buffers
from rl_prep.batches.executor import Executor
from rl_prep.batches.pool import Aside, Block, Caches, Pool, from_caches, reserve
from rl_prep.core.arrays import Array
from rl_prep.core.draws import Draws
from rl_prep.core.plans import Plan, Read
from rl_prep.disk import downloads
from rl_prep.disk.folder import MOST_MAPS, maps_are_scarce
from rl_prep.disk.read_ahead import disk_is_busy
from rl_prep.loading.augment import Frames
from rl_prep.loading.batcher import Batcher, Made, Pending, TorchNormalizer
from rl_prep.loading.blocks import BlockOrder
from rl_prep.loading.order import Order
from rl_prep.loading.schedule import Schedule
from rl_prep.loading.streams import StreamOrder
from rl_prep.remote.service import soon

_AHEAD_SAMPLES, _AHEAD_VALUES, _AHEAD_BATCHES = 16_384, 2 << 20, 64
_GROUP_BYTES, _GROUP_BATCHES = 32 << 20, 8
_FEWEST_AHEAD = 16
_GROUPS_AHEAD = 3  # how far asking the disk runs ahead of making batches
REQUESTS_AHEAD, _BYTES_AHEAD = 512, 1 << 30
_IDLE_GROUPS = 8  # after so many without a download, all is taken to be in the caches, until there is one

Group = tuple[int, int, int]  # an epoch, a first batch and a count
Work = Callable[[], Made]


class BatchMaker(Protocol):
    schedule: Schedule
    normalizer: TorchNormalizer

    @property
    def frames(self) -> Frames: ...

    @property
    def group(self) -> int:
        """The batches to make in one go."""

    def work(self, groups: Iterator[Group], aside: Aside | None) -> Iterator[Work]:
        """The call that makes each group."""


def _sample_bytes(read: Read) -> int:
    return read.rows.size * read.stream.row_bytes


def _holding(held: object, make: Callable[..., Made], group: Group) -> Made:
    return make(*group)


def downloading_ahead(
    groups: Iterator[Group], reserve: Callable[..., object], make: Callable[..., Made], requests: int, size: int
) -> Iterator[Work]:
    """Each group's work, whose downloads began some groups before. A batch takes about `requests`, and at most `size`
    bytes. The lead grows from none, so that the first batch waits behind no other."""
    most = max(min(REQUESTS_AHEAD // requests, _BYTES_AHEAD // max(size, 1)), 1) + 1
    coming: deque[tuple[object, Group]] = deque()
    lead, seen, idle = 0, downloads.started(), 0
    for group in groups:
        seen, idle = downloads.started(), idle + 1 if seen == downloads.started() else 0
        coming.append((soon(reserve, *group) if idle < most + _IDLE_GROUPS else None, group))
        while sum(count for _, (*_, count) in coming) > min(lead, most):
            lead += 2
            yield partial(_holding, coming[0][0], make, coming.popleft()[1])
    while coming:
        yield partial(_holding, coming[0][0], make, coming.popleft()[1])


class FromSamples:
    """Python's part of a batch costs more in calls than in arithmetic, and holds the GIL. So one plan serves many
    batches, and small batches are filled a few at a time. Every draw goes by its position, so that changes no
    result. With `late`, frames stay uint8."""

    def __init__(
        self,
        batcher: Batcher,
        order: Order | BlockOrder | StreamOrder,
        schedule: Schedule,
        caches: Caches | None = None,
        buffers: Buffers | None = None,
        late: bool = False,
        pace: int | None = None,
    ) -> None:
        """`pace` is how many batches are likely to be used before the data changes."""
        self.batcher, self.order, self.schedule, self.normalizer = batcher, order, schedule, batcher.normalizer
        self._caches, self._late, plain = caches or {}, late, batcher.executor
        self._decoded = partial(from_caches, self._caches, plain.decode)
        self._executor = replace(plain, buffers=buffers or plain.buffers, decoded=self._decoded if caches else None)
        ahead = min(self._batches_a_plan(), max(pace or _AHEAD_BATCHES, _FEWEST_AHEAD))
        self._has_bulk = any(stream.is_camera or stream.derived for stream in batcher.samples.streams)
        self._is_remote = any(stream.is_remote for stream in batcher.samples.streams)
        self._group = min(ahead, self._batches_a_fill()) if self._has_bulk and ahead > 1 else ahead
        self._ahead = ahead - ahead % self._group
        self._lock = threading.Lock()
        self._latest: dict[tuple[int, int], Pending] = {}

    @cached_property
    def frames(self) -> Frames:
        keys = {key: read.stream.name for key, read in self.batcher.first_plan().frames.items()}
        return Frames(self.normalizer.mode, keys, getattr(self.batcher.dataset.recipe, "stack", 1))

    def _batches_a_plan(self) -> int:
        samples = self.batcher.samples
        # New weights would throw the work away, and a plan keeps each file that it touches mapped.
        if not samples.plans_ahead or self.order.weights or sum(stream.files for stream in samples.streams) > MOST_MAPS:
            return 1
        plan = self.batcher.first_plan()
        values = sum(prod(part.shape) for key, part in plan.keys.items() if key not in plan.bulk)
        return int(np.clip(min(_AHEAD_SAMPLES, _AHEAD_VALUES // values) // self.schedule.batch_size, 1, _AHEAD_BATCHES))

    def _batches_a_fill(self) -> int:
        reads, pixel = self.batcher.first_plan().bulk.values(), self.normalizer.carrier
        size = sum(
            prod(read.shape)
            * (pixel if read.stream.is_camera and not read.stream.is_depth else read.stream.carrier).itemsize
            for read in reads
        )
        size = max(size, 1) * self.schedule.batch_size
        return int(np.clip(_GROUP_BYTES // size, 1, _GROUP_BATCHES))

    @property
    def group(self) -> int:
        """While batches have to decode their frames, each thread takes one."""
        caches = map(self._caches.get, self.batcher.encoded)
        return self._group if all(cache and cache.is_warm for cache in caches) else 1

    def plan(self, epoch: int, positions: Array) -> Plan:
        schedule = self.schedule
        draws = Draws(schedule.seed, epoch, self._wrapped(positions), schedule.global_batch)
        plan = self.batcher.plan(index := self.order.samples(draws), draws)
        if isinstance(self.order, StreamOrder):
            plan |= {"continues": schedule.stay_in_place(positions) & self.batcher.samples.follows(index)}
        return plan | {"repeat": positions >= schedule.size} if schedule.marks_repeats else plan

    def _wrapped(self, positions: Array) -> Array:
        return positions % self.schedule.size

    def _prepare(self, epoch: int, first: int, count: int) -> Pending:
        return self.batcher.prepare(self.plan(epoch, self.schedule.positions(first, count)))

    def pending(self, epoch: int, number: int, count: int = 1) -> Pending:
        if count == self._ahead or maps_are_scarce():
            return self._prepare(epoch, number, count)
        first, before = number - number % self._ahead, self.schedule.before
        with self._lock:
            if (wanted := (epoch, first)) not in self._latest:  # the one before stays, for a thread that is behind
                self._latest = dict([*self._latest.items()][-1:]) | {wanted: self._prepare(epoch, first, self._ahead)}
            pending = self._latest[wanted]
        return self.batcher.part(pending, slice(before(number) - before(first), before(number + count) - before(first)))

    def _read_ahead(self, epoch: int, first: int, count: int) -> None:
        """A fault here comes up again when the batches are made."""
        for read in self.plan(epoch, self.schedule.positions(first, count)).bulk.values():
            cache = self._caches.get(read.stream)
            read.stream.read_ahead(cache.missing(read.rows) if cache else read.rows)

    def _make(self, executor: Executor, epoch: int, first: int, count: int) -> Made:
        pending = self.pending(epoch, first, count)
        batches = self.batcher.batches(pending, self.schedule.batch_size, self._late, executor)
        return batches, pending.frame_keys if self._late else []

    def _reserve(self, epoch: int, first: int, count: int) -> object:
        """A fault here comes up again when the batches are made."""
        parts = self.plan(epoch, self.schedule.positions(first, count)).keys.values()
        reads = [read for read in parts if isinstance(read, Read) and read.stream.is_remote]
        found = (source for read in reads for source in read.stream.sources(read.rows.reshape(-1)))
        return [reserve(self._caches, stream, rows) for stream, _, rows in found]

    def work(self, groups: Iterator[Group], aside: Aside | None) -> Iterator[Work]:
        make = partial(self._make, self._executor)
        if self._is_remote and self.batcher.samples.plans_ahead:
            size = self.schedule.batch_size * sum(map(_sample_bytes, self.batcher.first_plan().bulk.values()))
            return downloading_ahead(groups, self._reserve, make, self.schedule.batch_size, size)
        return self._reading_ahead(groups, aside)

    def _reading_ahead(self, groups: Iterator[Group], aside: Aside | None) -> Iterator[Work]:
        groups, later = tee(groups)
        can_plan_twice = self._has_bulk and self.batcher.samples.plans_ahead  # that must not call the user's code twice
        for group, coming in zip_longest(groups, islice(later, _GROUPS_AHEAD, None)):
            if aside and coming and can_plan_twice and disk_is_busy():
                aside(partial(self._read_ahead, *coming))
            yield partial(self._make, self._executor, *group)


class FromBlocks(FromSamples):
    """It follows the order ahead of the batches, so that each block is decoded before it is needed, and only once."""

    order: BlockOrder

    @property
    def group(self) -> int:
        return self._group

    def _wrapped(self, positions: Array) -> Array:
        return self.order.wrapped(positions)

    def _needs(self, group: Group) -> tuple[Group, Array, Array]:
        """Validation shares out its last batch across the lanes. Those few samples are decoded on their own."""
        (epoch, first, count), schedule = group, self.schedule
        positions = self._wrapped(schedule.positions(first, count))
        own = positions[positions % schedule.global_batch // schedule.batch_size == schedule.rank]
        found = self.order.find(schedule.seed, epoch, own)
        return group, found.strands, found.blocks

    def _from(self, pool: Pool, group: Group, blocks: list[Block]) -> Work:
        executor = replace(self._executor, decoded=partial(pool.find, blocks, self._decoded))
        return partial(self._make, executor, *group)

    def work(self, groups: Iterator[Group], aside: Aside | None) -> Iterator[Work]:
        if not (self.batcher.encoded or self._is_remote):
            return super().work(groups, aside)
        pool = Pool(self.batcher.samples, self.order.blocks.bounds, [*self.batcher.encoded], self._caches, soon)
        ahead = self.order.blocks.ahead(self.schedule.world_size) if aside or self._is_remote else 0
        return starmap(partial(self._from, pool), pool.serve(map(self._needs, groups), ahead, aside))
