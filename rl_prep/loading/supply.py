"""What a loader deals out: the samples of a dataset in some order, or the batches of ready-made shards."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from math import prod
from typing import Any

import numpy as np

from rl_prep.batches.buffers import Buffers
from rl_prep.batches.cache import FrameCache, Room
from rl_prep.batches.memory import memory
from rl_prep.batches.pool import Caches
from rl_prep.core.errors import OptionError, TooLarge
from rl_prep.core.messages import count, size_option, size_text
from rl_prep.core.options import StrPath, as_path, choice, parse_bytes, whole
from rl_prep.core.plans import Aliases
from rl_prep.core.progress import warn
from rl_prep.disk.folder import ListedFiles
from rl_prep.disk.manifest import ReadyMadeManifest, digest, read_manifest
from rl_prep.loading.batcher import Batcher, TorchNormalizer
from rl_prep.loading.blocks import BlockOrder, Blocks
from rl_prep.loading.dataset import EpisodeDataset, batcher_of, overrides_getitem
from rl_prep.loading.device import Mover
from rl_prep.loading.makers import BatchMaker, FromBlocks, FromSamples
from rl_prep.loading.order import Groups, Order, Shares, Weights, column_weights
from rl_prep.loading.ready_made import FromReadyMade, ReadyMade
from rl_prep.loading.schedule import Schedule, local_ranks
from rl_prep.loading.streams import StreamOrder
from rl_prep.recipes.samples import Samples

_BY_PLACE = ("step", "episode")  # any other `sample_by` names a column
_CACHE_SHARE = 4  # by default, the caches of a machine's ranks take a quarter of its memory
_WORTH_CACHING = 10  # and nothing for a set so many times larger, where the page cache has more use for it
_SEVERAL_TIMES, _PROBED_ROWS = 3, 4096


def _size(name: str, value: Any) -> int:
    try:
        return 0 if name == "cache" and str(value) in ("0", "False") else parse_bytes(value)
    except ValueError:
        raise OptionError(f'{name} must be a size in bytes, or one such as "4GB", not {value!r}.') from None


def _check_memory(name: str, size: int, ranks: int = 1) -> None:
    """`size` is shared by `ranks`, of which this machine has some."""
    if (needed := size / ranks * local_ranks()) > memory():
        each = f" for {count(local_ranks(), 'rank')}" * (local_ranks() > 1)
        fitting = size_option(memory() / 2 * ranks / local_ranks(), math.floor)
        raise TooLarge(
            f"The {name} would take {size_text(needed)}{each}, and there is {size_text(memory())} of memory. "
            f'Give {name}="{fitting}" or less.'
        )


@dataclass(frozen=True)
class Drawing:
    """The loader's options that decide its order, and its memory for decoded frames."""

    shuffle: bool
    weights: Any
    sample_by: str
    shares: Mapping[Any, float] | None
    order: str
    pool: int | str
    cache: int | str | None

    def __post_init__(self) -> None:
        if not isinstance(self.sample_by, str):
            raise OptionError(f'sample_by is "step", "episode" or the name of a column, not {self.sample_by!r}.')
        if self.shares is not None and self.sample_by in _BY_PLACE:
            raise OptionError('shares needs a column to sample by, such as sample_by="source".')
        if (self.weights is not None) + (self.sample_by != "step") + (not self.shuffle) > 1:
            raise OptionError("weights, sample_by and shuffle=False each decide the order. Give only one.")
        is_drawn = self.weights is not None or self.sample_by != "step"
        if choice("order", self.order, ("global", "blocks", "streams")) == "streams" and is_drawn:
            raise OptionError('order="streams" gives each sample once and in order. Leave out weights and sample_by.')
        if self.order == "blocks" and self.weights is not None:
            raise OptionError(
                'weights draw from all the samples at once, which order="blocks" cannot. Use order="global", or give '
                "groups of episodes their share with sample_by and shares."
            )
        _size("pool", self.pool)
        _check_memory("cache", _size("cache", self.cache or 0))

    def check(self, samples: Samples) -> None:
        if samples.is_redrawn and self.weights is not None:
            raise OptionError(
                "These samples are drawn afresh each epoch, so a weight would go to another one each time. Leave out "
                "weights, or fix the samples with dataset.select."
            )
        by_place = f"sample_by={self.sample_by!r}" if self.sample_by != "step" else f'order="{self.order}"'
        if samples.disorder and (self.sample_by, self.order) != ("step", "global"):
            raise OptionError(f"{by_place} needs samples in the order of their rows, but {samples.disorder}.")
        if self.order == "streams" and "continues" in samples.keep | samples.keep_with_action | samples.keep_exact:
            raise OptionError('order="streams" adds the key `continues`, which a kept column has. Leave that out.')


@cache
def _shared_room(process: int, size: int) -> Room:
    """For all the loaders of a process that were given no `cache`."""
    return Room(size)


def _frame_bytes(batcher: Batcher) -> int:
    """At most, of all the frames that have to be decoded."""
    samples, reach = batcher.samples, batcher.samples.reach
    rows = len(samples.episodes.rows())
    rows = rows if samples.reads_anywhere else min(rows, len(samples) * reach.length)
    return rows * sum(prod(camera.shape) for camera in batcher.encoded)


def _advise_blocks(batcher: Batcher, room: int) -> None:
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

    def check(self, schedule: Schedule) -> None:
        """Refuse what cannot be done with this many ranks."""
        return

    @abstractmethod
    def maker(self, schedule: Schedule, mover: Mover) -> BatchMaker: ...

    def set_weights(self, values: Any, index: Any = None) -> None:
        raise OptionError("Ready-made shards cannot be sampled by weight. Make them with --compact.")


class _Samples(Supply):
    _pool: int | None = None  # for the order "blocks"
    _in_streams = False
    _cache: int | None = None
    _caches: tuple[int, Caches] | None = None  # with the process that they belong to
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
        self._in_streams = drawing.order == "streams"
        weights = None if drawing.weights is None else Weights(self._numbers(drawing.weights), self.size)
        counts = batcher.samples.sizes if sample_by == "episode" else None
        groups = None if sample_by in _BY_PLACE else Groups(batcher.samples, sample_by, drawing.shares)
        self.sample_by = groups.identity if groups else sample_by
        self._order = Order(self.size, self.shuffle, weights, counts, groups)
        self._cache = None if drawing.cache is None else _size("cache", drawing.cache)
        if drawing.order == "blocks":
            self._pool = _size("pool", drawing.pool)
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
            _check_memory("pool", self._blocks.size * self.decodes, schedule.world_size)

    def _room(self) -> int:
        if self._cache is not None:
            return self._cache
        size = int(memory() / _CACHE_SHARE / local_ranks())
        return size if size * _WORTH_CACHING >= _frame_bytes(batcher_of(self._data)) else 0

    def _own_caches(self) -> Caches:
        """A forked child begins anew, since it has none of the threads that were decoding."""
        if self._caches is None or self._caches[0] != os.getpid():
            batcher, size = batcher_of(self._data), self._room()
            room = _shared_room(os.getpid(), size) if self._cache is None else Room(size)
            cameras = batcher.encoded if size else []
            self._caches = os.getpid(), {camera: FrameCache(camera, batcher.samples, room) for camera in cameras}
        return self._caches[1]

    def _advise(self, schedule: Schedule) -> None:
        if self._blocks and (pool := self._blocks.pool_for_own_lanes(schedule.global_batch, schedule.world_size)):
            warn(
                f"The pool holds too few blocks to give each of {schedule.world_size} ranks its own, so several decode "
                f'the same. With pool="{size_option(pool)}" each block is decoded once.'
            )
        elif not self._blocks and not self._order.weights and not self._in_streams:
            _advise_blocks(batcher_of(self._data), self._room())

    def maker(self, schedule: Schedule, mover: Mover) -> BatchMaker:
        if self.decodes and self.shuffle and not schedule.rank and not self._has_advised:
            self._has_advised = True
            self._advise(schedule)
        batcher, rest = batcher_of(self._data), (schedule, self._own_caches(), mover.buffers, not mover.is_cpu)
        if self._blocks:
            return FromBlocks(batcher, BlockOrder(self._blocks, schedule.global_batch, self.shuffle), *rest)
        if self._in_streams:
            return FromSamples(batcher, StreamOrder(batcher.samples, schedule.global_batch, self.shuffle), *rest)
        return FromSamples(batcher, self._order, *rest)

    def set_weights(self, values: Any, index: Any = None) -> None:
        self._order.set_weights(self._numbers(values), index)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_caches", "_blocks")}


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

    def maker(self, schedule: Schedule, mover: Mover) -> BatchMaker:
        return FromReadyMade(self._shards, self._counts, self.shuffle, schedule, mover.buffers or Buffers())


def open_supply(
    data: EpisodeDataset | StrPath, opening: dict[str, Any], batch_size: int | None, drop_last: bool, drawing: Drawing
) -> Supply:
    """`opening` has the arguments for an EpisodeDataset that were given."""
    if isinstance(data, EpisodeDataset):
        if opening:
            raise OptionError(f"Give {next(iter(opening))} to the EpisodeDataset, not to a Loader that is handed one.")
        return _Samples(data, batch_size, drawing)
    path = as_path("data, unless it is an EpisodeDataset,", data)
    if not isinstance(manifest := read_manifest(path), ReadyMadeManifest):
        return _Samples(EpisodeDataset(path, **opening), batch_size, drawing)
    split = opening.pop("split", "train")
    shards = ReadyMade(ListedFiles(path, manifest.files), manifest, split)
    others = {"sample_by": drawing.sample_by != "step" or None, "order": drawing.order != "global" or None}
    shards.check({**opening, "batch_size": batch_size, "weights": drawing.weights, **others})
    return _Batches(shards, split, drawing.shuffle, drop_last)
