"""`shard`: write a store or a dataset as .pt files."""

import os
from pathlib import Path
from typing import Any, overload

from rl_prep.core.errors import FolderError
from rl_prep.core.options import StrPath
from rl_prep.core.tasks import cores
from rl_prep.disk.episode_table import EPISODES_FILE
from rl_prep.disk.manifest import StoreManifest, digest
from rl_prep.jobs.engine import Engine, open_engine
from rl_prep.jobs.job import Job, check_output, start_job
from rl_prep.jobs.upload import open_upload
from rl_prep.loading.batcher import Batcher
from rl_prep.remote.address import Address, as_place
from rl_prep.sets.origins import ORIGINS_FILE
from rl_prep.sets.scaling import SCALING_FILE
from rl_prep.shards.compact import write_compact
from rl_prep.shards.options import ShardOptions
from rl_prep.shards.ready_made import write_ready_made
from rl_prep.shards.request import Request
from rl_prep.sharing.card import write_card

_FILES = [
    "train/shard-*.pt",
    "val/shard-*.pt",
    "frames/*/shard-*",
    "frames/*/rows.npy",
    "columns/*.npy",
    "samples/*.npy",
    "pool/*.npy",
]


@overload
def shard(path: StrPath, out: os.PathLike[str], **options: Any) -> Path: ...
@overload
def shard(path: StrPath | Address, out: StrPath | Address, **options: Any) -> Path | str: ...
def shard(path: StrPath | Address, out: StrPath | Address, **options: Any) -> Path | str:
    """Write ready-made batches, or with `compact=True` decoded frames for a `Loader`. Returns `out`.

    Either may be an address. The options are those of `rl-prep shard`, with underscores. Calling it again resumes an
    interrupted job.
    """
    chosen, target = ShardOptions.of(options), as_place("out", out)
    request = Request(as_place("path", path), chosen)
    dataset, is_built = request.dataset, not isinstance(request.dataset.folder.manifest, StoreManifest)
    if isinstance(target, Path):
        check_output(target, dataset.paths)
    elif isinstance(own := dataset.folder.path, Address) and (own.root, own.key) == (target.root, target.key):
        raise FolderError(f"The output {target} is this command's own input. Choose another address.")
    # Making the batchers refuses whatever could not be loaded.
    batchers = {split: Batcher(dataset, split, request.normalizer, request.cropping) for split in dataset.splits}
    if not is_built:
        dataset.check_finite()
    decisions = [dataset.recipe.decisions] if is_built and dataset.recipe.decisions else []
    key = digest(["shard", dataset.fingerprint, dataset.store.link.checksum, chosen.changed(), *decisions])

    def write(job: Job, engine: Engine) -> None:
        dataset.save_scaling(job.space)
        job.finish((write_compact if chosen.compact else write_ready_made)(job, engine, request, batchers))

    if isinstance(target, Path):
        with open_engine(chosen) as engine, start_job(target, key, chosen.overwrite, "shard") as job:
            if job:
                write(job, engine)
        return target
    with open_engine(chosen) as engine, open_upload(target, key, "shard") as upload:
        is_same = bool(upload.finished and upload.finished.job == key)
        if not upload.is_done(is_same and not chosen.overwrite):
            upload.under_way = 2 * (chosen.workers or cores()) * int(chosen.shard_size)
            upload.claim([*_FILES, EPISODES_FILE, ORIGINS_FILE, SCALING_FILE], chosen.overwrite or is_same)
            write(upload, engine)
        write_card(upload, target)
        upload.send.commit()
    return str(target)
