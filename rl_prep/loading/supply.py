"""What a loader deals out: the samples of a dataset in some order, or the batches of ready-made shards."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from rl_prep.core.errors import OptionError
from rl_prep.core.options import StrPath, as_path, whole
from rl_prep.disk.folder import ListedFiles
from rl_prep.disk.manifest import ReadyMadeManifest, digest, read_manifest
from rl_prep.loading.dataset import EpisodeDataset, batcher_of, overrides_getitem
from rl_prep.loading.groups import Groups
from rl_prep.loading.makers import BatchMaker, FromSamples
from rl_prep.loading.order import Order, Weights
from rl_prep.loading.ready_made import FromReadyMade, ReadyMade
from rl_prep.loading.schedule import Schedule

_ORDERS = ("step", "episode")  # any other `sample_by` names a column

Shares = Mapping[Any, float] | None


class Supply(ABC):
    dataset: EpisodeDataset | None = None
    weights: Weights | None = None
    sample_by = "step"
    fingerprint: str
    split: str
    shuffle: bool
    size: int  # the positions in an epoch
    batch_size: int  # the positions in one rank's batch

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
        self.split, self.shuffle = batcher.split, shuffle
        default = batcher.dataset.store.batches.batch_size
        self.batch_size = default if batch_size is None else whole("batch_size", batch_size, 1)
        self.weights = None if weights is None else Weights(weights, self.size)
        counts = batcher.samples.ranges.counts if sample_by == "episode" else None
        groups = None if sample_by in _ORDERS else Groups(batcher.samples, sample_by, shares)
        self.sample_by = groups.identity if groups else sample_by
        self._order = Order(self.size, shuffle, self.weights, counts, groups)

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
        self.split, self.size = split, int(self._counts.sum())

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
