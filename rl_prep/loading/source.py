"""What an `EpisodeDataset` was asked for, so that the same can be made over another state of its store."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from rl_prep.batches.cropping import Cropping
from rl_prep.core.arrays import Sizes
from rl_prep.core.errors import FolderError
from rl_prep.disk.manifest import MANIFEST, WORK
from rl_prep.loading.batcher import Batcher, TorchNormalizer
from rl_prep.sets.choice import Choice
from rl_prep.sets.dataset import Dataset
from rl_prep.sets.growth import as_made_on, grown, has_been, newest, store_at


@dataclass(frozen=True)
class Source:
    made: Dataset  # as it was built or opened, which is where it was measured and decided
    whole: Dataset  # that, with the episodes that it has taken in since
    split: str
    chosen: Choice
    rows: Sequence[str]
    size: Sizes | None
    fit: str | None
    normalizer: TorchNormalizer
    cropping: Cropping
    recent: int | None = None
    disk_cache: int | None = None

    def batcher(self) -> Batcher:
        if self.disk_cache is not None:
            self.whole.store.keep_on_disk(self.disk_cache)
        dataset = self.whole.narrowed(self.chosen, self.split)
        dataset = newest(dataset, self.split, self.recent) if self.recent else dataset
        batcher = Batcher(dataset.resized(self.size, self.fit), self.split, self.normalizer, self.cropping)
        return batcher.with_samples(batcher.samples.passing(self.rows), sorted(self.rows)) if self.rows else batcher

    @cached_property
    def states(self) -> list[str]:
        """The store's contents, as `made` and `whole` have it."""
        return [self.made.store.contents, self.whole.store.contents]

    def at(self, states: Sequence[str]) -> "Source | None":
        """None where the store never had those. An empty one stands for a store before it first grew."""
        if list(states) == self.states:
            return self
        first = self.made.store if states[0] == self.states[0] else store_at(self.made.store, states[0])
        now = first if states[1] == states[0] else store_at(self.made.store, states[1])
        if not (first and now):
            return None
        made = as_made_on(self.made, first)
        is_ahead = made is self.made and now.spec.episodes >= self.whole.store.spec.episodes
        return replace(self, made=made, whole=grown(self.whole if is_ahead else made, now))

    def refreshed(self) -> "Source":
        path = self.whole.store.folder.path
        if isinstance(path, Path) and (path / WORK).is_dir() and not (path / MANIFEST).exists():
            return self  # a command is just moving its files into place
        store = store_at(self.whole.store)
        if not (store and has_been(store, self.states[1])):
            raise FolderError(f"{path} was replaced, and no longer has this loader's episodes. Open it anew.")
        return self if store.contents == self.states[1] else replace(self, whole=grown(self.whole, store))
