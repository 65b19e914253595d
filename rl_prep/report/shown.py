"""The samples that a preview shows. They are what a model would get, with the frames as bytes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from rl_prep.core.arrays import Array
from rl_prep.core.draws import Draws
from rl_prep.core.errors import OptionError
from rl_prep.core.messages import listing
from rl_prep.core.names import SOURCE
from rl_prep.disk.depth import as_grey
from rl_prep.disk.folder import Folder
from rl_prep.disk.manifest import ReadyMadeManifest
from rl_prep.loading.batcher import Batch, Batcher, TorchNormalizer, remembered_cropping
from rl_prep.loading.ready_made import ReadyMade
from rl_prep.recipes.base import Recipe
from rl_prep.recipes.cards import Sample
from rl_prep.recipes.windows import Windows
from rl_prep.remote.address import Address
from rl_prep.sets.dataset import Dataset, open_dataset

MOST_GIF_FRAMES = 1000
_SEARCHED_BATCHES = 2000
_MIX_KEY = re.compile(r".*_mask$|(camera|depth)_valid")

Place = tuple[int, int]  # an episode and a step


@dataclass(frozen=True)
class Shown:
    recipe: Recipe
    frame_keys: list[str]
    groups: dict[str, list[Sample]]  # by heading


def _shown(recipe: Recipe, frame_keys: list[str], groups: dict[str, list[Sample]]) -> Shown:
    """Depth becomes a grey frame. What a mix says of a sample's source is not drawn."""
    first = {key: np.asarray(part) for key, part in next(own[0] for own in groups.values() if own).items()}
    depths = [key for key, part in first.items() if "depth" in key and part.ndim > 2 and part.dtype == np.float32]
    masks = [key for key, part in first.items() if part.dtype == bool and _MIX_KEY.match(key)]
    hidden = {SOURCE, *masks} if SOURCE in first else set()

    def drawn(sample: Sample) -> Sample:
        return {key: as_grey(part) if key in depths else part for key, part in sample.items() if key not in hidden}

    return Shown(recipe, [*frame_keys, *depths], {heading: list(map(drawn, own)) for heading, own in groups.items()})


def _batcher(dataset: Dataset, split: str) -> Batcher:
    """Frames are resized only where their sizes may differ."""
    cameras = [dataset.set.cameras[name] for name in dataset.samples(split).cameras]
    mixed = [camera.sizes[0] for camera in cameras if len(camera.sizes) > 1 or dataset.pool]
    resized = dataset.resized(next(iter(mixed), None))
    return Batcher(resized, split, TorchNormalizer("none", "uint8"), remembered_cropping(dataset))


def _made(batcher: Batcher, index: Array, seed: int) -> list[Sample]:
    arrays = batcher.arrays(batcher.prepare(batcher.plan(index, Draws(seed, 0, index))))
    return [{name: array[place] for name, array in arrays.items()} for place in range(len(index))]


def _no_episode(episode: int | None, ids: Array) -> OptionError:
    return OptionError(f"There is no episode {episode} here. Give --episode one of: {listing(ids, 20)}.")


def _ready_made(path: Path | Address, split: str) -> ReadyMade | None:
    folder = Folder(path)
    return ReadyMade(folder, folder.manifest, split) if isinstance(folder.manifest, ReadyMadeManifest) else None


def _saved_batches(shards: ReadyMade) -> Iterator[Batch]:
    """Without their texts, which a preview does not draw."""
    for batch in (batch for file in shards.files for batch in shards.load(file)):
        yield {name: part for name, part in batch.items() if torch.is_tensor(part)}


def _numbers(tensor: torch.Tensor) -> Array:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _saved_sample(shards: ReadyMade, batch: Batch, place: int) -> Sample:
    return {
        name: shards.normalizer.undo(tensor[place]) if name in shards.manifest.frame_keys else _numbers(tensor[place])
        for name, tensor in batch.items()
    }


def _sheet_of_shards(shards: ReadyMade, count: int) -> Shown:
    groups: dict[str, list[Sample]] = {}
    for batch in islice(_saved_batches(shards), _SEARCHED_BATCHES):
        flat = {name: _numbers(tensor) for name, tensor in batch.items() if name in ("index", "labels")}
        for heading, places in shards.recipe.groups(flat).items():
            shown = groups.setdefault(heading, [])
            shown += [_saved_sample(shards, batch, place) for place in places[: count - len(shown)].tolist()]
        if all(len(shown) == count for shown in groups.values()):
            break
    return _shown(shards.recipe, shards.manifest.frame_keys, groups)


def for_sheet(path: Path | Address, split: str, count: int, seed: int) -> Shown:
    if shards := _ready_made(path, split):
        return _sheet_of_shards(shards, count)
    batcher = _batcher(open_dataset(path), split)
    chosen = batcher.samples.showcase(count, seed)
    groups = {heading: _made(batcher, index, seed) for heading, index in chosen.items() if len(index)}
    return _shown(batcher.dataset.recipe, list(batcher.first_plan().frames), groups)


def _saved_places(batch: Batch) -> tuple[Array, Array]:
    """Each sample's episode and step. Those of a pair are its first window's."""
    episodes, steps = (batch[key].numpy().reshape(len(batch[key]), -1)[:, 0] for key in ("episode", "step"))
    return episodes, steps


def _in_order(recipe: Recipe, frame_keys: list[str], found: dict[Place, Sample], places: list[Place]) -> Shown:
    if absent := [f"{episode}:{step}" for episode, step in places if (episode, step) not in found]:
        raise OptionError(
            f"There is no sample at {listing(absent)}. Give --at an episode and a step as batches have them. "
            "Ready-made shards have only the rows that were drawn, and their dataset has all."
        )
    return _shown(recipe, frame_keys, {"": [found[place] for place in places]})


def for_places(path: Path | Address, places: list[Place], seed: int) -> Shown:
    found: dict[Place, Sample] = {}
    if isinstance(manifest := Folder(path).manifest, ReadyMadeManifest):
        for shards in filter(None, (_ready_made(path, split) for split in manifest.shards)):
            for batch in _saved_batches(shards):
                saved = enumerate(zip(*(part.tolist() for part in _saved_places(batch)), strict=True))
                found |= {place: _saved_sample(shards, batch, at) for at, place in saved if place in places}
        return _in_order(shards.recipe, manifest.frame_keys, found, places)
    dataset = open_dataset(path).on_every_row()
    for batcher in (_batcher(dataset, split) for split in dataset.splits):
        for episode, step in places:
            if len(index := batcher.samples.of_episode(episode)):
                for at in index[batcher.samples.only(index).table(["step"])["step"] == step]:
                    found[episode, step] = _made(batcher, np.array([at]), seed)[0]
    return _in_order(dataset.recipe, list(batcher.first_plan().frames), found, places)


def _episode_of_shards(shards: ReadyMade, episode: int | None) -> Shown:
    by_step: dict[int, Sample] = {}
    ids: set[int] = set()
    for batch in _saved_batches(shards):
        episodes, steps = _saved_places(batch)
        episode = int(episodes[0]) if episode is None else episode
        ids.update(episodes.tolist())
        for place in np.flatnonzero((episodes == episode) & (steps < MOST_GIF_FRAMES)).tolist():
            by_step[int(steps[place])] = _saved_sample(shards, batch, place)
    if not by_step:
        raise _no_episode(episode, np.array(sorted(ids)))
    return _shown(shards.recipe, shards.manifest.frame_keys, {"": [by_step[step] for step in sorted(by_step)]})


def for_gif(path: Path | Address, split: str, episode: int | None) -> Shown:
    """An episode's samples in the order of their steps. Only ready-made shards keep their own recipe."""
    if shards := _ready_made(path, split):
        return _episode_of_shards(shards, episode)
    dataset = open_dataset(path)
    batcher = _batcher(dataset.with_recipe(Windows(context=0, obs=dataset.recipe.obs)), split)
    ids = batcher.samples.episodes.ids
    if not len(index := batcher.samples.of_episode(ids[0] if episode is None else episode)):
        raise _no_episode(episode, ids)
    samples = _made(batcher, index[:MOST_GIF_FRAMES], 0)
    return _shown(batcher.dataset.recipe, list(batcher.first_plan().frames), {"": samples})
