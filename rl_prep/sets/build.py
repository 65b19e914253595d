"""`build`: save a recipe and a split as a dataset folder."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from rl_prep.core.ids import Ids
from rl_prep.core.options import StrPath, as_path, whole
from rl_prep.disk.manifest import DatasetManifest, digest
from rl_prep.jobs.job import check_output, start_job
from rl_prep.recipes.base import Recipe
from rl_prep.sets.choice import Choice
from rl_prep.sets.dataset import open_dataset


def build(
    store: StrPath,
    out: StrPath,
    recipe: Recipe,
    *,
    val: float = 0.0,
    seed: int = 0,
    overwrite: bool = False,
    episodes: Ids | None = None,
    exclude: Ids | None = None,
    where: Sequence[str] = (),
) -> Path:
    """Choose samples and labels from a store, holding out the share `val` of its episodes. Returns `out`.

    The dataset holds no pixels. It points to the store by a relative path, so the two move together.
    """
    store, out = as_path("store", store), as_path("out", out)
    chosen = Choice(episodes=episodes, exclude=exclude, where=where)
    dataset = open_dataset(store).narrowed(chosen).with_recipe(recipe).with_split(val, whole("--seed", seed))
    recipe.check_savable()
    source = dataset.store.folder
    check_output(out, [dataset.folder.path, *dataset.store.paths])
    samples = {split: dataset.samples(split) for split in dataset.splits}
    path, checksum = msgspec.structs.astuple(dataset.store.pointer(out))
    key = digest(["build", dataset.fingerprint, dataset.val, {"store_path": path, "store_checksum": checksum}])
    with start_job(out, key, overwrite) as job:
        if job:
            dataset.save_scaling(job.space)
            saved = dataset.save(job.space, samples)
            job.finish(
                DatasetManifest(
                    format_version=dataset.format_version,
                    source=source.manifest.source,
                    store_path=path,
                    store_checksum=checksum,
                    selection=saved,
                )
            )
    return out
