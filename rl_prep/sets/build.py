"""`build`: save a recipe and a split as a dataset folder."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from rl_prep.core.errors import RlPrepError
from rl_prep.core.ids import Ids
from rl_prep.core.messages import count
from rl_prep.core.options import StrPath, as_path, whole
from rl_prep.core.progress import note, quiet
from rl_prep.disk.manifest import MANIFEST, DatasetManifest, Parent, digest, parents_of, read_manifest
from rl_prep.jobs.job import check_output, start_job
from rl_prep.recipes.base import Recipe
from rl_prep.sets.choice import Choice
from rl_prep.sets.dataset import Dataset, implied_later, open_dataset
from rl_prep.sets.growth import as_made_on, earlier_state
from rl_prep.sets.scaling import Scaling
from rl_prep.sets.split import Holdout


def _key(dataset: Dataset, pointer: Parent) -> str:
    store = {"store_path": pointer.path, "store_checksum": pointer.checksum}
    return digest(["build", dataset.fingerprint, dataset.val, store])


def _extends(out: Path, source: Dataset, made: Callable[[Dataset], Dataset]) -> bool:
    """Whether `out` holds what this command made when the store had fewer episodes."""
    if not (out / MANIFEST).exists() or not isinstance(found := read_manifest(out), DatasetManifest):
        return False
    (pointer,) = parents_of(found)
    then = earlier_state(source.store, pointer)
    if not then or then.spec.episodes == source.store.spec.episodes:
        return False
    try:
        with quiet(logging.ERROR):
            is_same = _key(made(as_made_on(source, then)), pointer) == found.job
    except RlPrepError:  # the command would have been refused then
        return False
    if is_same:
        note(f"Extending {out} by the store's {count(source.store.spec.episodes - then.spec.episodes, 'new episode')}.")
    return is_same


def build(
    store: StrPath,
    out: StrPath,
    recipe: Recipe,
    *,
    val: float | None = None,
    val_episodes: Ids | None = None,
    seed: int = 0,
    overwrite: bool = False,
    episodes: Ids | None = None,
    exclude: Ids | None = None,
    where: Sequence[str] = (),
    scaling: StrPath | Scaling | None = None,
    rows: Sequence[str] = (),
) -> Path:
    """Choose samples and labels from a store, holding out the share `val` of its episodes. Returns `out`.

    `store` may also be a dataset or compact shards. Their choice of episodes stands, and so does their split unless
    `val` or `val_episodes` is given. With `scaling`, batches are scaled by a checkpoint's saved numbers. `rows` adds to
    the recipe's own tests.
    The dataset holds no pixels. It points to the store by a relative path, so the two move together.
    """
    store, out = as_path("store", store), as_path("out", out)
    chosen = Choice(episodes=episodes, exclude=exclude, where=where)
    holdout = Holdout(val=val, val_episodes=val_episodes)
    if rows and isinstance(recipe, Recipe):
        recipe = replace(recipe, rows=[*recipe.rows, *replace(recipe, rows=rows).rows])
    given = Scaling.load(scaling) if not (scaling is None or isinstance(scaling, Scaling)) else scaling

    def made(source: Dataset) -> Dataset:
        dataset = source.narrowed(chosen).with_recipe(recipe).split_as(holdout, whole("--seed", seed))
        return dataset if given is None else dataset.with_scaling(given)

    dataset = made(source := open_dataset(store))
    recipe.check_savable()
    recipe.check_chosen(dataset.set)
    dataset.check_finite()
    check_output(out, dataset.paths)
    samples = {split: dataset.samples(split) for split in dataset.splits}
    pointer = dataset.store.pointer(out)
    overwrite = overwrite or _extends(out, source, made)
    with start_job(out, _key(dataset, pointer), overwrite, "build") as job:
        if job:
            dataset.save_scaling(job.space)
            saved = dataset.save(job.space, samples)
            job.finish(
                DatasetManifest(
                    format_version=dataset.format_version,
                    source=dataset.store.folder.manifest.source,
                    store_path=pointer.path,
                    store_checksum=pointer.checksum,
                    store_contents=pointer.contents,
                    selection=saved,
                    later=None if dataset.later == implied_later(saved) else dataset.later,
                )
            )
    return out
