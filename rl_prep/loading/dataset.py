"""The map-style dataset."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import DTypeLike

from rl_prep.batches.cropping import Cropping
from rl_prep.core.arrays import Array
from rl_prep.core.draws import Draws
from rl_prep.core.errors import FolderError, OptionError
from rl_prep.core.ids import Ids
from rl_prep.core.messages import count, listing, shape_text
from rl_prep.core.options import Resize, StrPath, as_names, parse_sizes, whole
from rl_prep.core.plans import convert
from rl_prep.core.progress import quiet, warn
from rl_prep.disk.manifest import CompactManifest, StoreManifest, array_digest
from rl_prep.loading.batcher import Batch, Batcher, TorchNormalizer, remembered_cropping
from rl_prep.loading.collation import as_samples
from rl_prep.loading.drawing import parse_size
from rl_prep.loading.epoch import NumberInEpoch, SharedEpoch, is_forwarded
from rl_prep.loading.source import Source
from rl_prep.recipes.base import Recipe
from rl_prep.remote.address import Address
from rl_prep.sets.choice import Choice
from rl_prep.sets.dataset import open_dataset
from rl_prep.sets.scaling import Scaling


class EpisodeDataset(torch.utils.data.Dataset[Batch]):
    """The samples of a store, a dataset or compact shards. An integer gives one; a slice or a list gives a batch.

    `recipe` defaults to the folder's own, and for a bare store to `Windows(context=9)`. `normalize` and `dtype`
    default to what compact shards were made with, else to "symmetric" ("unit" under LeRobot's keys) and float32.
    """

    _reopen: Callable[..., None]
    _batch_source: Source
    _batcher: Batcher
    _fingerprint: str
    _form: dict[str, Any]
    _selections: tuple[tuple[Array, int], ...] = ()  # each with the epoch whose rows it keeps

    def __init__(
        self,
        path: StrPath | Address,
        recipe: Recipe | None = None,
        *,
        split: str = "train",
        resize: Resize | None = None,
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
        rows: Sequence[str] = (),
        disk_cache: int | str | None = None,
    ) -> None:
        self._seed = whole("seed", seed)
        is_again, states = "_reopen" in vars(self), vars(self).get("_store_states")
        dataset = open_dataset(path, self._seed, (states or [""])[0] if is_again else None)
        dataset = dataset if recipe is None else dataset.with_recipe(recipe)
        chosen, rows = Choice(episodes=episodes, exclude=exclude, where=where), as_names("--rows", rows or ())
        defaults = dataset.batches
        normalizer = TorchNormalizer.of(normalize or defaults.normalize, dtype or defaults.dtype)
        size = None if resize is None else parse_sizes(resize)
        cropping = remembered_cropping(dataset).overridden(crop, shift, draw_per)
        recent, kept = (
            vars(self).get("_recent_rows"),
            None if disk_cache is None else parse_size("disk_cache", disk_cache),
        )
        source = Source(dataset, dataset, split, chosen, rows, size, fit, normalizer, cropping, recent, kept)
        _open(self, (states and source.at(states)) or source)
        if recipe is not None and not is_again:
            recipe.check_chosen(self._batcher.dataset.set)
        if recipe is not None or isinstance(dataset.folder.manifest, StoreManifest):  # else `build` has said them
            for message in () if is_again else self._batcher.samples.warnings:
                warn(message)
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
            rows=rows,
            disk_cache=disk_cache,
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

    @cached_property
    def label_names(self) -> tuple[str, ...] | None:
        """What a critic set's labels are of, in the order of their last axis where there are several."""
        return self._batcher.dataset.recipe.label_names

    @cached_property
    def prior(self) -> dict[str, float] | None:
        """Each class's share of this split's rows before oversampling. None where labels have no classes."""
        dataset = self._batcher.dataset
        if dataset.recipe.label_names is None:
            return None
        labels = dataset.natural_samples(self._batcher.split).table(["labels"])["labels"]
        return {name: len(places) / len(labels) for name, places in dataset.recipe.classes(labels).items()} or None

    def table(self, *columns: str) -> dict[str, Array]:
        """A value for each sample, without decoding a frame: `index`, `episode`, `step`, `labels` or a column's."""
        names = as_names("--columns", columns or ("episode", "step"))
        return self._batcher.samples.table(names, Draws(self._seed, self.__named_epoch(), np.empty(0)))

    def select(self, indices: slice | Sequence[int] | Array | torch.Tensor) -> Self:
        """A dataset of these samples, in this order. A mask chooses the samples at which it is true."""
        size = len(self._batcher.samples)
        numbers = np.arange(*indices.indices(size)) if isinstance(indices, slice) else np.asarray(indices)
        if numbers.dtype == bool:
            if numbers.shape != (size,):
                raise OptionError(f"A mask needs a value for each of the {size:,} samples, but has {numbers.shape}.")
            numbers = np.flatnonzero(numbers)
        if not numbers.size:
            raise OptionError("select was given no sample. Loosen the choice.")
        chosen, own = object.__new__(type(self)), vars(self)
        vars(chosen).update(own, _epochs=own["_epochs"] and SharedEpoch())
        chosen.__select(_checked(numbers.reshape(-1) if not numbers.ndim else numbers, size), self.__named_epoch())
        return chosen

    def __named_epoch(self) -> int:
        return self._epochs.get() if self._epochs else 0

    def __select(self, numbers: Array, epoch: int) -> None:
        samples = self._batcher.samples
        identity = [array_digest(numbers), *[self._seed, epoch] * samples.is_redrawn]
        self._batcher = self._batcher.with_samples(samples.only(numbers, Draws(self._seed, epoch, numbers)), identity)
        self._selections += ((numbers, epoch),)

    @cached_property
    def _every_row(self) -> Batcher:
        return self._batcher.on_every_row()

    def episode(self, id: int) -> Batch:
        """One batch with a sample for each row of an episode, in order, whichever of them this dataset has."""
        batcher = self._every_row
        if not len(numbers := batcher.samples.of_episode(whole("id", id))):
            known = listing(batcher.samples.episodes.ids[batcher.samples.sizes > 0], 20)
            raise OptionError(f"The {batcher.split} split has no sample of episode {id}. Its episodes are: {known}.")
        plan = batcher.plan(numbers, Draws(self._seed, self.__named_epoch(), numbers))
        return batcher.batches(batcher.prepare(plan), len(numbers))[0]

    def __repr__(self) -> str:
        dataset, samples = self._batcher.dataset, self._batcher.samples
        options = ", ".join(f"{name}={value!r}" for name, value in dataset.recipe.changed().items())
        observed = listing(f"{name} {shape_text(samples.set.streams[name].shape)}" for name in samples.obs)
        return (
            f"<{type(self).__name__} of {dataset.folder.path}: {type(dataset.recipe).__name__}({options}), "
            f"{self._batcher.split} split, {count(len(samples), 'sample')}, observing {observed}>"
        )

    def set_epoch(self, epoch: int) -> None:
        """Make this epoch's draws from now on, also in a DataLoader's workers, instead of fresh ones in each pass."""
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

    @property
    def __getitems__(self) -> Callable[[Sequence[Any]], list[Batch]] | None:
        """What a DataLoader calls. A wrapper that passes attributes on gets None, so its own `__getitem__` runs."""
        return None if is_forwarded() else self.__samples

    def __samples(self, indices: Sequence[Any]) -> list[Batch]:
        """Views of one batch that is made in one go."""
        epochs = {getattr(index, "epoch", None) for index in indices}
        if (
            len(epochs) != 1
            or overrides_getitem(self)
            or not all(isinstance(index, int | np.integer) for index in indices)
        ):
            return [self[index] for index in indices]
        batch = self._batch(np.asarray(indices), indices[0])
        return as_samples(batch | {key: batch[key].clone() for key in self._batcher.aliases if key in batch})

    def _batch(self, numbers: Array, first: object = None) -> Batch:
        numbers, batcher = _checked(numbers, len(self._batcher.samples)), self._batcher
        plan = batcher.plan(numbers, Draws(self._seed, self.__epoch(numbers, first), numbers))
        return batcher.batches(batcher.prepare(plan), len(numbers))[0]

    def __epoch(self, numbers: Array, first: object) -> int:
        """The later of `set_epoch`'s and that of the sampler that gave `first`. Validation does not count passes."""
        if self._epochs is None:
            return 0
        if isinstance(first, NumberInEpoch):
            return max(self._epochs.get(), first.epoch)
        if self._batcher.split == "val":
            return self._epochs.get()
        return self._epochs.of_pass(numbers, len(self._batcher.samples))

    def __getstate__(self) -> dict[str, Any]:
        """Spawned workers open the folder again, instead of being sent its mapped files."""
        state = {
            name: value for name, value in vars(self).items() if name not in ("_batch_source", "_batcher", "_every_row")
        }
        return state | {"_store_states": self._batch_source.states, "_recent_rows": self._batch_source.recent}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # These tell `__init__` which episodes it had, and that the warnings were said before.
        vars(self).update({name: state[name] for name in ("_reopen", "_store_states", "_recent_rows") if name in state})
        self._reopen(self)
        changes = ["its episodes, recipe or split are others"] * (self._fingerprint != state["_fingerprint"]) or [
            f"{name} was {before} and is now {self._form.get(name)}"
            for name, before in state.get("_form", {}).items()
            if self._form.get(name) != before
        ]
        if changes:
            raise FolderError(
                f"{self._batcher.dataset.folder.path} changed after the dataset was opened: {', '.join(changes)}. "
                "Open it again, or make the folder as it was."
            )
        for numbers, epoch in state.get("_selections", ()):
            self.__select(numbers, epoch)
        vars(self).update(state)
        if "_epochs" not in state:  # release 0.1 pickled a plain number
            self.set_epoch(state["_epoch"])


def _open(data: EpisodeDataset, source: Source) -> None:
    data._batch_source, data._batcher = source, source.batcher()
    data._fingerprint, data._form = data._batcher.fingerprint, _form(data._batcher, source.cropping)


def source_of(data: EpisodeDataset) -> Source:
    return data._batch_source


def is_selection(data: EpisodeDataset) -> bool:
    return bool(data._selections)


def with_source(data: EpisodeDataset, source: Source) -> EpisodeDataset:
    """A dataset of the same class and with the same attributes, over other episodes."""
    cached = [name for name in vars(data) if isinstance(getattr(type(data), name, None), cached_property)]
    other = object.__new__(type(data))
    vars(other).update({name: value for name, value in vars(data).items() if name not in cached})
    with quiet():
        _open(other, source)
    return other


def _checked(numbers: Array, size: int) -> Array:
    if numbers.ndim > 1 or numbers.dtype.kind not in "iu":
        raise TypeError("Index the dataset with an integer, a slice or a flat list of integers.")
    if len(outside := numbers[(numbers < -size) | (numbers >= size)]):
        raise IndexError(f"There is no sample {outside[0]}: the dataset has {size:,}.")
    return numbers.astype(np.int64) % size


def _form(batcher: Batcher, cropping: Cropping) -> dict[str, Any]:
    """What a folder decides about the batches besides the fingerprint, which compact shards share with their store."""
    form: dict[str, Any] = {"the length": len(batcher.samples)}
    if cameras := [batcher.dataset.set.cameras[name] for name in batcher.samples.cameras]:
        manifest = batcher.dataset.store.folder.manifest
        form |= {"dtype": batcher.normalizer.dtype_name, "normalize": batcher.normalizer.mode, **asdict(cropping)}
        form |= {"the frames' shape": [camera.shape for camera in cameras]}
        if isinstance(manifest, CompactManifest):
            form |= {"resize": manifest.batches.resized_to, "fit": manifest.batches.fit}
            form |= {name: manifest.options.get(name) for name in ("codec", "quality")}
    return form


def overrides_getitem(data: EpisodeDataset) -> bool:
    classes = type(data).__mro__
    return any("__getitem__" in vars(kind) for kind in classes[: classes.index(EpisodeDataset)])


def batcher_of(data: EpisodeDataset) -> Batcher:
    """For the loader. A public attribute could clash with those of users' subclasses."""
    return data._batcher
