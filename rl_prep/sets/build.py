"""`build`: save a recipe and a split as a dataset folder."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rl_prep.core.ids import Ids
from rl_prep.core.options import StrPath, as_path, whole
from rl_prep.disk.manifest import DatasetManifest, digest
from rl_prep.jobs.job import check_output, start_job
from rl_prep.recipes.base import Recipe
from rl_prep.sets.choice import Choice
from rl_prep.sets.dataset import open_dataset
from rl_prep.sets.scaling import Scaling
from rl_prep.sets.split import Holdout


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
    dataset = open_dataset(store).narrowed(chosen).with_recipe(recipe).split_as(holdout, whole("--seed", seed))
    recipe.check_savable()
    recipe.check_chosen(dataset.set)
    if scaling is not None:
        dataset = dataset.with_scaling(scaling if isinstance(scaling, Scaling) else Scaling.load(scaling))
    dataset.check_finite()
    source = dataset.store.folder
    check_output(out, [dataset.folder.path, *dataset.store.paths])
    samples = {split: dataset.samples(split) for split in dataset.splits}
    pointer = dataset.store.pointer(out)
    path, checksum = pointer.path, pointer.checksum
    key = digest(["build", dataset.fingerprint, dataset.val, {"store_path": path, "store_checksum": checksum}])
    with start_job(out, key, overwrite, "build") as job:
        if job:
            dataset.save_scaling(job.space)
            saved = dataset.save(job.space, samples)
            job.finish(
                DatasetManifest(
                    format_version=dataset.format_version,
                    source=source.manifest.source,
                    store_path=path,
                    store_checksum=checksum,
                    store_contents=pointer.contents,
                    selection=saved,
                )
            )
    return out
