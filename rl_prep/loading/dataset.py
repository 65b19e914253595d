"""The map-style dataset."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike

from rl_prep.core.arrays import Array
from rl_prep.core.draws import Draws
from rl_prep.core.errors import FolderError
from rl_prep.core.ids import Ids
from rl_prep.core.options import StrPath, parse_resize, whole
from rl_prep.core.plans import convert
from rl_prep.loading.batcher import Batch, Batcher, remembered_cropping
from rl_prep.loading.collate import as_samples
from rl_prep.loading.epoch import NumberInEpoch, SharedEpoch
from rl_prep.loading.normalize import TorchNormalizer
from rl_prep.recipes.base import Recipe
from rl_prep.sets.choice import Choice
from rl_prep.sets.dataset import open_dataset
from rl_prep.sets.scaling import Scaling


class EpisodeDataset(torch.utils.data.Dataset[Batch]):
    """The samples of a store, a dataset or compact shards. An integer gives one; a slice or a list gives a batch.

    `recipe` defaults to the folder's own, and for a bare store to `Windows(context=9)`. `normalize` and `dtype`
    default to what compact shards were made with, else to "symmetric" and torch.float32.
    """

    def __init__(
        self,
        path: StrPath,
        recipe: Recipe | None = None,
        *,
        split: str = "train",
        resize: int | str | Sequence[int] | None = None,
        normalize: str | None = None,
        dtype: torch.dtype | DTypeLike | None = None,
        seed: int = 0,
        fit: str | None = None,
        crop: int | str | Sequence[int] | None = None,
        shift: int | None = None,
        draw_per: str | None = None,
        episodes: Ids | None = None,
        exclude: Ids | None = None,
        where: Sequence[str] = (),
    ) -> None:
        self._seed = whole("seed", seed)
        dataset = open_dataset(path, self._seed)
        dataset = dataset if recipe is None else dataset.with_recipe(recipe)
        chosen = Choice(episodes=episodes, exclude=exclude, where=where)
        dataset = dataset.narrowed(chosen, split)
        defaults = dataset.store.batches
        normalizer = TorchNormalizer.of(normalize or defaults.normalize, dtype or defaults.dtype)
        size = None if resize is None else parse_resize(resize)
        cropping = remembered_cropping(dataset).overridden(crop, shift, draw_per)
        self._batcher = Batcher(dataset.resized(size, fit), split, normalizer, cropping)
        self._fingerprint = self._batcher.fingerprint
        self._epochs = SharedEpoch() if self._batcher.draws else None
        self._reopen = partial(
            EpisodeDataset.__init__,
            path=dataset.folder.path,
            recipe=recipe,
            split=split,
            resize=size,
            normalize=normalize,
            dtype=dtype,
            seed=seed,
            fit=fit,
            crop=crop,
            shift=shift,
            draw_per=draw_per,
            **asdict(chosen),
        )

    @cached_property  # not a property, so that a subclass can still have an attribute of this name
    def recipe(self) -> Recipe:
        return self._batcher.dataset.recipe

    @cached_property
    def fps(self) -> float | None:
        """Steps a second, where the source or `fetch` said."""
        return self._batcher.dataset.set.fps

    @cached_property
    def statistics(self) -> dict[str, dict[str, Array]]:
        """For each column of numbers, and for `action`, `reward` and `state`: the training split's mean, std, min, max,
        q01, q10, q50, q90 and q99, before scaling. Those that the folder did not save are computed on first use.
        """
        return self._batcher.dataset.measures.statistics()

    @cached_property
    def scaling(self) -> Scaling | None:
        """What the recipe's `scale` does to the batches. None where nothing is scaled."""
        return self._batcher.dataset.measures.scaling

    @property
    def num_actions(self) -> int | None:
        """The largest integer action in the store, plus one. None where the actions are not integers."""
        return self._batcher.dataset.store.spec.num_actions

    @property
    def texts(self) -> dict[str, tuple[str, ...]]:
        """For each column whose numbers stand for text, such as `task_index`, the text of each number."""
        return {name: column.texts for name, column in self._batcher.dataset.set.columns.items() if column.texts}

    def set_epoch(self, epoch: int) -> None:
        """Make other random draws. It reaches a DataLoader's workers, also persistent ones."""
        epoch = whole("epoch", epoch)
        if self._epochs:
            self._epochs.set(epoch)

    def __len__(self) -> int:
        return len(self._batcher.samples)

    def __iter__(self) -> Iterator[Batch]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int | slice | Sequence[int] | Array | torch.Tensor) -> Batch:
        size = len(self)
        numbers = np.arange(*index.indices(size)) if isinstance(index, slice) else np.asarray(index)
        if numbers.ndim == 0:
            return convert(self._batch(numbers.reshape(1), index), lambda tensor: tensor[0], self._batcher.aliases)
        if numbers.ndim == 1 and not numbers.size:
            return convert(self._batch(np.zeros(1, int)), lambda tensor: tensor[:0], self._batcher.aliases)
        return self._batch(numbers)

    def __getitems__(self, indices: Sequence[Any]) -> list[Batch]:
        """What a DataLoader calls: the samples, as views of one batch that is made in one go."""
        epochs = {getattr(index, "epoch", None) for index in indices}
        if self._epochs and epochs == {None} and self._batcher.split == "train":
            self._epochs.count(len(indices), len(self))
        if (
            len(epochs) != 1
            or overrides_getitem(self)
            or not all(isinstance(index, int | np.integer) for index in indices)
        ):
            return [self[index] for index in indices]
        batch = self._batch(np.asarray(indices), indices[0])
        return as_samples(batch | {key: batch[key].clone() for key in self._batcher.aliases if key in batch})

    def _batch(self, numbers: Array, first: object = None) -> Batch:
        """The draws are those of `set_epoch`, or of the sampler that gave `first`, whichever is further on."""
        epoch = max(self._epochs.get() if self._epochs else 0, first.epoch if isinstance(first, NumberInEpoch) else 0)
        size, batcher = len(self._batcher.samples), self._batcher
        if numbers.ndim > 1 or numbers.dtype.kind not in "iu":
            raise TypeError("Index the dataset with an integer, a slice or a flat list of integers.")
        if len(outside := numbers[(numbers < -size) | (numbers >= size)]):
            raise IndexError(f"There is no sample {outside[0]}: the dataset has {size:,}.")
        numbers = numbers.astype(np.int64) % size
        plan = batcher.plan(numbers, Draws(self._seed, epoch, numbers))
        return batcher.batches(batcher.prepare(plan), len(numbers))[0]

    def __getstate__(self) -> dict[str, Any]:
        """Spawned workers open the folder again, instead of being sent its mapped files."""
        return {name: value for name, value in vars(self).items() if name != "_batcher"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state["_reopen"](self)
        if self._fingerprint != state["_fingerprint"]:
            raise FolderError(
                f"{self._batcher.dataset.folder.path} changed after the dataset was opened. Open it again."
            )
        vars(self).update(state)
        if "_epochs" not in state:  # release 0.1 pickled a plain number
            self.set_epoch(state["_epoch"])


def overrides_getitem(data: EpisodeDataset) -> bool:
    classes = type(data).__mro__
    return any("__getitem__" in vars(kind) for kind in classes[: classes.index(EpisodeDataset)])


def batcher_of(data: EpisodeDataset) -> Batcher:
    """For the loader. A public attribute could clash with those of users' subclasses."""
    return data._batcher
