"""What a loader's threads run: making one rank's numbered batches."""

import threading
from abc import ABC, abstractmethod
from math import prod

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.draws import Draws
from rl_prep.core.plans import Aliases, Plan
from rl_prep.disk.folder import MOST_MAPS
from rl_prep.loading.batcher import Batch, Batcher, Pending
from rl_prep.loading.normalize import TorchNormalizer
from rl_prep.loading.order import Order
from rl_prep.loading.schedule import Schedule

_AHEAD_SAMPLES, _AHEAD_VALUES, _AHEAD_BATCHES = 16_384, 2 << 20, 64
_GROUP_BYTES, _GROUP_BATCHES = 32 << 20, 8

Made = tuple[list[Batch], list[str]]  # batches, and the keys whose frames are still to be normalized


class BatchMaker(ABC):
    schedule: Schedule
    normalizer: TorchNormalizer
    aliases: Aliases
    group = 1  # batches to make in one go

    @abstractmethod
    def make(self, epoch: int, first: int, count: int, late: bool) -> Made:
        """`count` batches, which lie between two multiples of `group`. With `late`, frames may stay uint8."""

    def read_ahead(self, epoch: int, first: int, count: int) -> None:
        """Have the disk start on batches that `make` will be asked for later."""
        return


class FromSamples(BatchMaker):
    """Python's part of a batch costs more in calls than in arithmetic, and holds the GIL. So one plan serves many
    batches, and small batches are filled a few at a time. Every draw goes by its position, so that changes no
    result."""

    def __init__(self, batcher: Batcher, order: Order, schedule: Schedule) -> None:
        self.batcher, self.order, self.schedule = batcher, order, schedule
        self.normalizer, self.aliases = batcher.normalizer, batcher.aliases
        ahead = self._batches_a_plan()
        self._has_bulk = any(stream.is_camera or stream.derived for stream in batcher.samples.streams)
        self.group = min(ahead, self._batches_a_fill()) if self._has_bulk else ahead
        self._ahead = ahead - ahead % self.group
        self._lock = threading.Lock()
        self._latest: dict[tuple[object, ...], Pending] = {}

    def _batches_a_plan(self) -> int:
        samples = self.batcher.samples
        # New weights would throw the work away, and a plan keeps each file that it touches mapped.
        if not samples.plans_ahead or self.order.weights or sum(stream.files for stream in samples.streams) > MOST_MAPS:
            return 1
        plan = self.batcher.first_plan()
        values = sum(prod(part.shape) for key, part in plan.keys.items() if key not in plan.bulk)
        return int(np.clip(min(_AHEAD_SAMPLES, _AHEAD_VALUES // values) // self.schedule.batch_size, 1, _AHEAD_BATCHES))

    def _batches_a_fill(self) -> int:
        samples = self.batcher.samples
        if not (samples.plans_ahead and all(samples.set.cameras[name].is_decoded for name in samples.cameras)):
            return 1
        reads, pixel = self.batcher.first_plan().bulk.values(), self.normalizer.carrier
        size = sum(
            prod(read.shape) * (pixel if read.stream.is_camera else read.stream.carrier).itemsize for read in reads
        )
        size = max(size, 1) * self.schedule.batch_size
        return int(np.clip(_GROUP_BYTES // size, 1, _GROUP_BATCHES))

    def plan(self, epoch: int, positions: Array) -> Plan:
        schedule = self.schedule
        draws = Draws(schedule.seed, epoch, positions % schedule.size, schedule.global_batch)
        plan = self.batcher.plan(self.order.samples(draws), draws)
        return plan | {"repeat": positions >= schedule.size} if schedule.marks_repeats else plan

    def _prepare(self, epoch: int, first: int, count: int) -> Pending:
        return self.batcher.prepare(self.plan(epoch, self.schedule.positions(first, count)))

    def pending(self, epoch: int, number: int, count: int = 1) -> Pending:
        if self._ahead == self.group:
            return self._prepare(epoch, number, count)
        first, before = number - number % self._ahead, self.schedule.before
        wanted = epoch, first, self.order.weights
        with self._lock:
            if wanted not in self._latest:  # the one before stays, for a thread that is behind
                self._latest = dict([*self._latest.items()][-1:]) | {wanted: self._prepare(epoch, first, self._ahead)}
            pending = self._latest[wanted]
        return self.batcher.part(pending, slice(before(number) - before(first), before(number + count) - before(first)))

    def read_ahead(self, epoch: int, first: int, count: int) -> None:
        if self._has_bulk and self.batcher.samples.plans_ahead:  # planning twice must not call the user's code twice
            for read in self.plan(epoch, self.schedule.positions(first, count)).bulk.values():
                read.stream.read_ahead(read.rows)

    def make(self, epoch: int, first: int, count: int, late: bool) -> Made:
        pending = self.pending(epoch, first, count)
        return self.batcher.batches(pending, self.schedule.batch_size, late), pending.frame_keys if late else []
