"""The samples that `preview` and `view` show. They are what a model would get, with the frames as bytes."""

import operator
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from rl_prep.core.arrays import Array
from rl_prep.core.draws import Draws
from rl_prep.core.errors import OptionError
from rl_prep.core.messages import count, listing
from rl_prep.core.names import SOURCE
from rl_prep.core.progress import note
from rl_prep.disk.folder import Folder
from rl_prep.disk.manifest import ReadyMadeManifest
from rl_prep.loading.batcher import Batch, Batcher, Pending, TorchNormalizer, remembered_cropping
from rl_prep.loading.ready_made import ReadyMade
from rl_prep.recipes.base import Recipe
from rl_prep.recipes.cards import Sample
from rl_prep.recipes.windows import Windows
from rl_prep.remote.address import Place
from rl_prep.sets.dataset import Dataset, open_dataset

_SEARCHED_BATCHES, _MOST_SAVED_STEPS, _STEPS_AT_ONCE = 2000, 1000, 16
_MIX_KEY = re.compile(r".*_mask$|(camera|depth)_valid")

Spot = tuple[int, int]  # an episode and a step


@dataclass(frozen=True)
class Shown:
    recipe: Recipe
    frame_keys: list[str]  # with those of depth
    groups: dict[str, list[Sample]]  # by heading


@dataclass(frozen=True)
class Played:
    """An episode's samples in the order of their steps."""

    recipe: Recipe
    frame_keys: list[str]
    numbers: list[Sample]  # each sample, where the frames may be missing
    samples: Iterable[Sample]
    fps: float | None = None


def _samples(arrays: Mapping[str, Array]) -> list[Sample]:
    """What a mix says of a sample's source is not drawn."""
    masks = [key for key, part in arrays.items() if part.dtype == bool and _MIX_KEY.match(key)]
    drawn = [key for key in arrays if SOURCE not in arrays or key not in (SOURCE, *masks)]
    return [{key: arrays[key][place] for key in drawn} for place in range(len(arrays["index"]))]


def _no_episode(episode: int | None, ids: Array) -> OptionError:
    return OptionError(f"There is no episode {episode} here. Give --episode one of: {listing(ids, 20)}.")


def _in_order(found: Mapping[Spot, Sample], spots: list[Spot]) -> dict[str, list[Sample]]:
    if absent := [f"{episode}:{step}" for episode, step in spots if (episode, step) not in found]:
        raise OptionError(
            f"There is no sample at {listing(absent)}. Give --at an episode and a step as batches have them. "
            "Ready-made shards have only the rows that were drawn, and their dataset has all."
        )
    return {"": [found[spot] for spot in spots]}


def _batcher(dataset: Dataset, split: str) -> Batcher:
    """Frames are resized only where their sizes may differ."""
    cameras = [dataset.set.cameras[name] for name in dataset.samples(split).cameras]
    mixed = [camera.sizes[0] for camera in cameras if len(camera.sizes) > 1 or dataset.pool]
    resized = dataset.resized(next(iter(mixed), None))
    return Batcher(resized, split, TorchNormalizer("none", "uint8"), remembered_cropping(dataset))


def _prepared(batcher: Batcher, index: Array, seed: int) -> Pending:
    return batcher.prepare(batcher.plan(index, Draws(seed, 0, index)))


def _made(batcher: Batcher, index: Array, seed: int) -> list[Sample]:
    return _samples(batcher.arrays(_prepared(batcher, index, seed)))


class MadeSamples:
    """Of a store, a dataset or compact shards."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._drawn = cache(partial(_batcher, dataset))
        self._every_row = cache(partial(_batcher, dataset.on_every_row()))

    def some(self, split: str, count: int, seed: int) -> Shown:
        chosen = (batcher := self._drawn(split)).samples.showcase(count, seed)
        groups = {heading: _made(batcher, index, seed) for heading, index in chosen.items() if len(index)}
        return Shown(batcher.dataset.recipe, list(batcher.first_plan().pictures), groups)

    def at(self, spots: list[Spot], seed: int) -> Shown:
        found: dict[Spot, Sample] = {}
        for batcher in map(self._every_row, self._dataset.splits):
            for episode, step in spots:
                if len(index := batcher.samples.of_episode(episode)):
                    for at in index[batcher.samples.only(index).table(["step"])["step"] == step]:
                        found[episode, step] = _made(batcher, np.array([at]), seed)[0]
        return Shown(batcher.dataset.recipe, list(batcher.first_plan().pictures), _in_order(found, spots))

    def episode(self, split: str, episode: int | None) -> Played:
        dataset = self._dataset
        split = "val" if episode is not None and episode in dataset.val_ids else split
        batcher = _batcher(dataset.with_recipe(Windows(context=0, obs=dataset.recipe.obs)), split)
        ids = batcher.samples.episodes.ids
        if not len(index := batcher.samples.of_episode(ids[0] if episode is None else episode)):
            raise _no_episode(episode, ids)
        numbers = {
            key: part for key, part in _prepared(batcher, index, 0).prepared.items() if isinstance(part, np.ndarray)
        }
        parts = np.split(index, range(_STEPS_AT_ONCE, len(index), _STEPS_AT_ONCE))
        samples = (sample for part in parts for sample in _made(batcher, part, 0))
        return Played(
            batcher.dataset.recipe, list(batcher.first_plan().pictures), _samples(numbers), samples, dataset.set.fps
        )


def _numbers(tensor: torch.Tensor) -> Array:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _saved_spots(batch: Batch) -> list[Spot]:
    """Those of a pair are its first window's."""
    episodes, steps = (batch[key].reshape(len(batch[key]), -1)[:, 0].tolist() for key in ("episode", "step"))
    return list(zip(episodes, steps, strict=True))


class SavedSamples:
    """Of ready-made shards, which have only the samples that were drawn."""

    def __init__(self, folder: Folder, manifest: ReadyMadeManifest) -> None:
        self._manifest, self._split = manifest, cache(partial(ReadyMade, folder, manifest))
        self._train = self._split("train")
        # The manifest lists only the frames that are normalized.
        keys = ((name, key) for name, key in manifest.keys.items() if "depth" in name)
        self._frame_keys = [
            *manifest.frame_keys,
            *(name for name, key in keys if len(key.shape) > 2 and key.dtype == "float32"),
        ]

    def _batches(self, split: str, first_file: int = 0) -> Iterator[Batch]:
        """Without their texts, which are not drawn."""
        files = (shards := self._split(split)).files
        for file in files[first_file % len(files) :] + files[: first_file % len(files)]:
            for batch in shards.load(file):
                yield {name: part for name, part in batch.items() if torch.is_tensor(part)}

    def _sample(self, batch: Batch, place: int) -> Sample:
        undo, normalized = self._train.normalizer.undo, self._manifest.frame_keys
        arrays = {
            name: (undo if name in normalized else _numbers)(own[place : place + 1]) for name, own in batch.items()
        }
        return _samples(arrays)[0]

    def some(self, split: str, count: int, seed: int) -> Shown:
        """Each seed passes over as many samples as it shows, through the files in turn."""
        waiting: dict[str, deque[tuple[Batch, int]]] = {}
        passed, seen = seed // len(self._split(split).files) * count, Counter[str]()
        for batch in islice(self._batches(split, seed), _SEARCHED_BATCHES):
            flat = {name: _numbers(tensor) for name, tensor in batch.items() if name in ("index", "labels")}
            for heading, places in self._train.recipe.groups(flat).items():
                places = places[: passed + count - seen[heading]]
                waiting.setdefault(heading, deque(maxlen=count)).extend((batch, place) for place in places.tolist())
                seen[heading] += len(places)
            if all(number == passed + count for number in seen.values()):
                break
        groups = {heading: [self._sample(*found) for found in own] for heading, own in waiting.items()}
        return Shown(self._train.recipe, self._frame_keys, groups)

    def at(self, spots: list[Spot], seed: int) -> Shown:
        found = {
            spot: self._sample(batch, place)
            for split in self._manifest.shards
            for batch in self._batches(split)
            for place, spot in enumerate(_saved_spots(batch))
            if spot in spots
        }
        return Shown(self._train.recipe, self._frame_keys, _in_order(found, spots))

    def episode(self, split: str, episode: int | None) -> Played:
        by_step: dict[int, Sample] = {}
        ids, steps = set[int](), set[int]()
        for batch in chain.from_iterable(map(self._batches, [split] if episode is None else self._manifest.shards)):
            for place, (id, step) in enumerate(_saved_spots(batch)):
                episode = id if episode is None else episode
                ids.add(id)
                if id == episode:
                    by_step[step] = self._sample(batch, place)
                    steps.add(step)
                    if len(by_step) > _MOST_SAVED_STEPS:
                        del by_step[max(by_step)]
        if not by_step:
            raise _no_episode(episode, np.array(sorted(ids)))
        if len(steps) > len(by_step):
            most = count(_MOST_SAVED_STEPS, "step")
            note(f"Of ready-made shards, only the first {most} can be played. Their dataset has them all.")
        samples = [by_step[step] for step in sorted(by_step)]
        return Played(self._train.recipe, self._frame_keys, samples, samples)


def open_samples(path: Place) -> MadeSamples | SavedSamples:
    if isinstance(manifest := (folder := Folder(path)).manifest, ReadyMadeManifest):
        return SavedSamples(folder, manifest)
    return MadeSamples(open_dataset(folder.path))


def parse_spots(value: Any) -> list[Spot]:
    try:
        pairs = [map(int, item.split(":")) for item in value.split(",")] if isinstance(value, str) else value
        spots = [(operator.index(episode), operator.index(step)) for episode, step in pairs]
    except (TypeError, ValueError):
        spots = []
    if not spots:
        raise OptionError(f"--at takes episodes with their steps, such as 3:17,5:0, not {value!r}.")
    return spots
