"""What a loader deals out: the samples of a dataset in some order, or the batches of ready-made shards."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from math import prod
from typing import Any, Protocol

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.draws import Draws
from rl_prep.core.errors import OptionError
from rl_prep.core.options import StrPath, as_path, whole
from rl_prep.core.plans import Aliases, Plan
from rl_prep.disk.folder import MOST_MAPS, ListedFiles
from rl_prep.disk.manifest import ReadyMadeManifest, digest, read_manifest
from rl_prep.loading.batcher import Batcher, Made, Pending, TorchNormalizer
from rl_prep.loading.dataset import EpisodeDataset, batcher_of, overrides_getitem
from rl_prep.loading.order import Groups, Order, Weights
from rl_prep.loading.ready_made import FromReadyMade, ReadyMade
from rl_prep.loading.schedule import Schedule

_AHEAD_SAMPLES, _AHEAD_VALUES, _AHEAD_BATCHES = 16_384, 2 << 20, 64
_GROUP_BYTES, _GROUP_BATCHES = 32 << 20, 8
_ORDERS = ("step", "episode")  # any other `sample_by` names a column

Shares = Mapping[Any, float] | None


class BatchMaker(Protocol):
    """What a loader's threads run: it makes one rank's numbered batches."""

    schedule: Schedule
    normalizer: TorchNormalizer
    aliases: Aliases
    group: int  # batches to make in one go

    def make(self, epoch: int, first: int, count: int, late: bool) -> Made:
        """One of the schedule's groups of batches. With `late`, frames may stay uint8."""

    def read_ahead(self, epoch: int, first: int, count: int) -> None:
        """Have the disk start on batches that `make` will be asked for later."""


class FromSamples:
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


class Supply(ABC):
    dataset: EpisodeDataset | None = None
    weights: Weights | None = None
    sample_by = "step"
    fingerprint: str
    shuffle: bool
    size: int  # the positions in an epoch
    batch_size: int  # the positions in one rank's batch

    @property
    @abstractmethod
    def is_held_out(self) -> bool: ...

    @property
    def samples(self) -> tuple[int, int]:
        """The samples in an epoch, and in one rank's batch."""
        return self.size, self.batch_size

    @abstractmethod
    def maker(self, schedule: Schedule) -> BatchMaker: ...

    def set_weights(self, weights: Weights) -> None:
        raise OptionError("Ready-made shards cannot be sampled by weight. Make them with --compact.")


class _Samples(Supply):
    def __init__(
        self, data: EpisodeDataset, batch_size: int | None, shuffle: bool, weights: Any, sample_by: str, shares: Shares
    ) -> None:
        if overrides_getitem(data):
            raise OptionError(
                f"A Loader makes whole batches, so it would never call {type(data).__name__}.__getitem__. Move that "
                "code into Loader(transform=...), or use a torch DataLoader."
            )
        batcher = batcher_of(data)
        self.dataset = self._data = data
        self.fingerprint, self.size = batcher.fingerprint, len(data)
        self.shuffle = shuffle
        default = batcher.dataset.store.batches.batch_size
        self.batch_size = default if batch_size is None else whole("batch_size", batch_size, 1)
        self.weights = None if weights is None else Weights(weights, self.size)
        counts = batcher.samples.ranges.counts if sample_by == "episode" else None
        groups = None if sample_by in _ORDERS else Groups(batcher.samples, sample_by, shares)
        self.sample_by = groups.identity if groups else sample_by
        self._order = Order(self.size, shuffle, self.weights, counts, groups)

    @property
    def is_held_out(self) -> bool:
        return batcher_of(self._data).split == "val"

    def maker(self, schedule: Schedule) -> BatchMaker:
        return FromSamples(batcher_of(self._data), self._order, schedule)

    def set_weights(self, weights: Weights) -> None:
        self.weights = self._order.weights = weights


class _Batches(Supply):
    batch_size = 1

    def __init__(self, shards: ReadyMade, split: str, shuffle: bool, drop_last: bool) -> None:
        self._shards, self.shuffle, self.fingerprint = shards, shuffle, digest([shards.manifest.checksum, split])
        self._counts = np.array([file.batches for file in shards.files])
        if drop_last and shards.files[-1].samples % shards.manifest.batches.batch_size:
            self._counts[-1] -= 1
        self.size = int(self._counts.sum())

    @property
    def is_held_out(self) -> bool:
        return self._shards.files == self._shards.manifest.shards.get("val")

    @property
    def samples(self) -> tuple[int, int]:
        return sum(file.samples for file in self._shards.files), self._shards.manifest.batches.batch_size

    def maker(self, schedule: Schedule) -> BatchMaker:
        return FromReadyMade(self._shards, self._counts, self.shuffle, schedule)


def open_supply(
    data: EpisodeDataset | StrPath,
    opening: dict[str, Any],
    batch_size: int | None,
    shuffle: bool,
    drop_last: bool,
    weights: Any,
    sample_by: str,
    shares: Shares,
) -> Supply:
    """`opening` has the arguments for an EpisodeDataset that were given."""
    if not isinstance(sample_by, str):
        raise OptionError(f'sample_by is "step", "episode" or the name of a column, not {sample_by!r}.')
    if shares is not None and sample_by in _ORDERS:
        raise OptionError('shares needs a column to sample by, such as sample_by="source".')
    by_group = sample_by != "step"
    if (weights is not None) + by_group + (not shuffle) > 1:
        raise OptionError("weights, sample_by and shuffle=False each decide the order. Give only one.")
    if isinstance(data, EpisodeDataset):
        if opening:
            raise OptionError(f"Give {next(iter(opening))} to the EpisodeDataset, not to a Loader that is handed one.")
        return _Samples(data, batch_size, shuffle, weights, sample_by, shares)
    path = as_path("data, unless it is an EpisodeDataset,", data)
    if not isinstance(manifest := read_manifest(path), ReadyMadeManifest):
        return _Samples(EpisodeDataset(path, **opening), batch_size, shuffle, weights, sample_by, shares)
    split = opening.pop("split", "train")
    shards = ReadyMade(ListedFiles(path, manifest.files), manifest, split)
    shards.check({**opening, "batch_size": batch_size, "weights": weights, "sample_by": by_group or None})
    return _Batches(shards, split, shuffle, drop_last)
