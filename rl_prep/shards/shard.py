"""`shard`: write a store or a dataset as .pt files."""

from pathlib import Path
from typing import Any

from rl_prep.core.options import StrPath, as_path
from rl_prep.disk.manifest import StoreManifest, digest
from rl_prep.jobs.engine import open_engine
from rl_prep.jobs.job import check_output, start_job
from rl_prep.loading.batcher import Batcher
from rl_prep.shards.compact import write_compact
from rl_prep.shards.options import ShardOptions
from rl_prep.shards.ready_made import write_ready_made
from rl_prep.shards.request import Request


def shard(path: StrPath, out: StrPath, **options: Any) -> Path:
    """Write ready-made batches, or with `compact=True` decoded frames for a `Loader`. Returns `out`.

    The options are those of `rl-prep shard`, with underscores. Calling it again resumes an interrupted job.
    """
    chosen, out = ShardOptions.of(options), as_path("out", out)
    request = Request(as_path("path", path), chosen)
    dataset, is_built = request.dataset, not isinstance(request.dataset.folder.manifest, StoreManifest)
    check_output(out, [dataset.folder.path, *dataset.store.paths])
    # Making the batchers refuses whatever could not be loaded.
    batchers = {split: Batcher(dataset, split, request.normalizer, request.cropping) for split in dataset.splits}
    if not is_built:
        dataset.check_finite()
    decisions = [dataset.recipe.decisions] if is_built and dataset.recipe.decisions else []
    key = digest(["shard", dataset.fingerprint, dataset.store.link.checksum, chosen.changed(), *decisions])
    with open_engine(chosen) as engine, start_job(out, key, chosen.overwrite, "shard") as job:
        if job:
            dataset.save_scaling(job.space)
            job.finish((write_compact if chosen.compact else write_ready_made)(job, engine, request, batchers))
    return out
