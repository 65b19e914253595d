"""What a loader deals out: the samples of a dataset in some order, or the batches of ready-made shards."""

import os
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from rl_prep.batches.buffers import Buffers
from rl_prep.batches.pool import Caches
from rl_prep.core.arrays import Array
from rl_prep.core.errors import OptionError
from rl_prep.core.messages import size_option
from rl_prep.core.options import StrPath, whole
from rl_prep.core.plans import Aliases
from rl_prep.core.progress import quiet, warn
from rl_prep.disk.folder import ListedFiles
from rl_prep.disk.manifest import ReadyMadeManifest, digest, read_manifest
from rl_prep.loading.batcher import TorchNormalizer
from rl_prep.loading.blocks import BlockOrder, Blocks
from rl_prep.loading.caching import Caching, advise_blocks, room_for
from rl_prep.loading.dataset import EpisodeDataset, batcher_of, is_selection, overrides_getitem, source_of, with_source
from rl_prep.loading.device import Mover
from rl_prep.loading.drawing import BY_PLACE, Drawing, check_memory, parse_size
from rl_prep.loading.makers import BatchMaker, FromBlocks, FromSamples
from rl_prep.loading.order import Groups, Order, Shares, Weights, column_weights
from rl_prep.loading.ready_made import FromReadyMade, ReadyMade
from rl_prep.loading.schedule import Schedule
from rl_prep.loading.source import Source
from rl_prep.loading.streams import StreamOrder
from rl_prep.recipes.samples import Samples
from rl_prep.remote.address import as_place
from rl_prep.remote.connect import pinned


class Supply(ABC):
    dataset: EpisodeDataset | None = None
    sample_by = "step"
    fingerprint: str
    shuffle: bool
    size: int  # the positions in an epoch
    batch_size: int  # the positions in one rank's batch

    @property
    @abstractmethod
    def is_held_out(self) -> bool: ...

    @property
    @abstractmethod
    def form(self) -> tuple[TorchNormalizer, Aliases]: ...

    @property
    def samples(self) -> tuple[int, int]:
        """The samples in an epoch, and in one rank's batch."""
        return self.size, self.batch_size

    @property
    def decodes(self) -> bool:
        return False

    @property
    def current_weights(self) -> Weights | None:
        return None

    @property
    def order_settings(self) -> dict[str, Any]:
        """What else a saved state must share with this loader."""
        return {}

    @property
    def movable(self) -> "_Samples | None":
        """Itself, if it can move to another state of its store."""
        return None

    def check(self, schedule: Schedule) -> None:
        """Refuse what cannot be done with this many ranks."""
        return

    @abstractmethod
    def maker(self, schedule: Schedule, mover: Mover, pace: int | None) -> BatchMaker: ...

    def set_weights(self, values: Any, index: Any = None) -> None:
        raise OptionError("Ready-made shards cannot be sampled by weight. Make them with --compact.")


class _Samples(Supply):
    _pool: int | None = None  # for the order "blocks"
    _in_streams = False
    _cache: int | None = None
    _caching: Caching | None = None
    _drawing: Drawing | None = None  # with the name of its weights, if they have one
    _has_advised = False

    def __init__(self, data: EpisodeDataset, batch_size: int | None, drawing: Drawing) -> None:
        if overrides_getitem(data):
            raise OptionError(
                f"A Loader makes whole batches, so it would never call {type(data).__name__}.__getitem__. Move that "
                "code into Loader(transform=...), or use a torch DataLoader."
            )
        batcher, sample_by = batcher_of(data), drawing.sample_by
        self.dataset = self._data = data
        self.fingerprint, self.size, self.shuffle = batcher.fingerprint, len(data), drawing.shuffle
        default = batcher.dataset.store.batches.batch_size
        self.batch_size = default if batch_size is None else whole("batch_size", batch_size, 1)
        drawing.check(batcher.samples)
        self._drawing = replace(drawing, weights=drawing.weights if isinstance(drawing.weights, str) else None)
        self._in_streams = drawing.order == "streams"
        weights = drawing.weights
        if not (weights is None or isinstance(weights, Weights)):
            weights = Weights(self._numbers(weights), self.size)
        counts = batcher.samples.sizes if sample_by == "episode" else None
        is_recent = bool(source_of(data).recent)
        groups = None if sample_by in BY_PLACE else Groups(batcher.samples, sample_by, drawing.shares, is_recent)
        self.sample_by = groups.identity if groups else sample_by
        self._order = Order(self.size, self.shuffle, weights, counts, groups)
        self._cache = None if drawing.cache is None else parse_size("cache", drawing.cache)
        if drawing.order == "blocks":
            self._pool = parse_size("pool", drawing.pool)
            by_episode = None if counts is None else Shares(np.arange(len(counts)), (counts > 0).astype(float))
            self._shares = groups.shares if groups else by_episode

    def _numbers(self, weights: Any) -> Any:
        return column_weights(batcher_of(self._data).samples, weights) if isinstance(weights, str) else weights

    @property
    def is_held_out(self) -> bool:
        return batcher_of(self._data).split == "val"

    @property
    def form(self) -> tuple[TorchNormalizer, Aliases]:
        return batcher_of(self._data).normalizer, batcher_of(self._data).aliases

    @property
    def decodes(self) -> bool:
        return bool(batcher_of(self._data).encoded)

    @property
    def current_weights(self) -> Weights | None:
        return self._order.weights

    @cached_property
    def _blocks(self) -> Blocks | None:
        return Blocks(batcher_of(self._data).samples, self._pool, self._shares) if self._pool else None

    @property
    def order_settings(self) -> dict[str, Any]:
        if self._in_streams:
            return {"order": "streams"}
        return {"order": "blocks", "pool": self._pool, "blocks": self._blocks.identity} if self._blocks else {}

    def check(self, schedule: Schedule) -> None:
        if self._blocks:
            self._blocks.check(schedule.global_batch)
            check_memory("pool", self._blocks.size * self.decodes, schedule.world_size)

    def _own_caches(self) -> Caches:
        if self._caching is None or self._caching.process != os.getpid():
            self._caching = Caching(batcher_of(self._data), self._cache)
        return self._caching.caches

    @property
    def movable(self) -> "_Samples | None":
        return self if self._drawing and not is_selection(self._data) else None

    @property
    def source(self) -> Source:
        return source_of(self._data)

    def over(self, source: Source) -> "_Samples":
        """The same order over other episodes. The samples that stay keep their weights."""
        assert self._drawing
        data, drawing = with_source(self._data, source), self._drawing
        if self._order.weights:
            drawing = replace(drawing, weights=self._carried(self._order.weights, batcher_of(data).samples))
        with quiet():
            other = _Samples(data, self.batch_size, drawing)
        other._has_advised, other._drawing = self._has_advised, self._drawing
        if self._caching and not (source.recent and self._caching.is_full):  # else it holds rows that are now too old
            other._caching = Caching(batcher_of(data), self._cache, self._caching)
        return other

    def _carried(self, weights: Weights, samples: Samples) -> Weights:
        """A new sample starts at the largest weight, or at its column's."""
        named, before = self._drawing and self._drawing.weights, batcher_of(self._data).samples

        def first_weights(index: Array) -> Array:
            if named and len(index):
                return column_weights(samples.only(index), named)
            return np.full(len(index), weights.values.max())

        if samples.begins_with(before):
            return weights.extended(first_weights(np.arange(len(before), len(samples))))
        values = weights.values.take(numbers := samples.numbers_in(before))
        values[numbers < 0] = first_weights(np.flatnonzero(numbers < 0))
        return Weights(values)

    def _advise(self, schedule: Schedule) -> None:
        if self._blocks and (pool := self._blocks.pool_for_own_lanes(schedule.global_batch, schedule.world_size)):
            warn(
                f"The pool holds too few blocks to give each of {schedule.world_size} ranks its own, so several decode "
                f'the same. With pool="{size_option(pool)}" each block is decoded once.'
            )
        elif not self._blocks and not self._order.weights and not self._in_streams:
            advise_blocks(batcher_of(self._data), room_for(batcher_of(self._data), self._cache))

    def maker(self, schedule: Schedule, mover: Mover, pace: int | None) -> BatchMaker:
        if self._drawing and self._drawing.disk_cache is not None:
            batcher_of(self._data).dataset.store.keep_on_disk(self._drawing.disk_cache)
        if self.decodes and self.shuffle and not schedule.rank and not self._has_advised:
            self._has_advised = True
            self._advise(schedule)
        batcher, rest = batcher_of(self._data), (schedule, self._own_caches(), mover.buffers, not mover.is_cpu, pace)
        if self._blocks:
            return FromBlocks(batcher, BlockOrder(self._blocks, schedule.global_batch, self.shuffle), *rest)
        if self._in_streams:
            return FromSamples(batcher, StreamOrder(batcher.samples, schedule.global_batch, self.shuffle), *rest)
        return FromSamples(batcher, self._order, *rest)

    def set_weights(self, values: Any, index: Any = None) -> None:
        self._order.set_weights(self._numbers(values), index)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_caching", "_blocks")}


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
    def form(self) -> tuple[TorchNormalizer, Aliases]:
        return self._shards.normalizer, self._shards.recipe.aliases

    @property
    def samples(self) -> tuple[int, int]:
        return sum(file.samples for file in self._shards.files), self._shards.manifest.batches.batch_size

    def maker(self, schedule: Schedule, mover: Mover, pace: int | None) -> BatchMaker:
        return FromReadyMade(self._shards, self._counts, self.shuffle, schedule, mover.buffers or Buffers())


def _recent(data: EpisodeDataset, batch_size: int | None, drawing: Drawing, rows: int | None) -> Supply:
    """Weights are given for the whole dataset."""
    supply = _Samples(data, batch_size, drawing)
    if rows is None:
        return supply
    if not supply.movable:
        raise OptionError("A selection has fixed samples, so `recent` cannot apply. Leave out one or the other.")
    return supply.over(replace(supply.source, recent=whole("recent", rows, 1)))


def open_supply(
    data: EpisodeDataset | StrPath,
    opening: dict[str, Any],
    batch_size: int | None,
    drop_last: bool,
    drawing: Drawing,
    recent: int | None,
) -> Supply:
    """`opening` has the arguments for an EpisodeDataset that were given."""
    if isinstance(data, EpisodeDataset):
        if opening:
            raise OptionError(f"Give {next(iter(opening))} to the EpisodeDataset, not to a Loader that is handed one.")
        return _recent(data, batch_size, drawing, recent)
    path = pinned(as_place("data, unless it is an EpisodeDataset,", data))
    if not isinstance(manifest := read_manifest(path), ReadyMadeManifest):
        return _recent(EpisodeDataset(path, **opening), batch_size, drawing, recent)
    split = opening.pop("split", "train")
    (files := ListedFiles(path, manifest.files)).keep_on_disk(drawing.disk_cache or 0)
    shards = ReadyMade(files, manifest, split)
    others = {"sample_by": drawing.sample_by != "step" or None, "order": drawing.order != "global" or None}
    shards.check({**opening, "batch_size": batch_size, "weights": drawing.weights, "recent": recent, **others})
    return _Batches(shards, split, drawing.shuffle, drop_last)
