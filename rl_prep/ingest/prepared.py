"""A folder that rl-prep wrote, found at an address. It needs no reading, and is downloaded as it is."""

from functools import partial
from pathlib import Path

from rl_prep.core.errors import FolderError, OptionError
from rl_prep.core.messages import listing
from rl_prep.core.options import flag_of
from rl_prep.disk.folder import Folder, size_faults
from rl_prep.disk.journal import JOURNAL
from rl_prep.disk.manifest import MANIFEST, digest, entry_of
from rl_prep.jobs.engine import Threads
from rl_prep.jobs.job import Task, start_job
from rl_prep.jobs.output import command_of, replace_files
from rl_prep.remote.address import Address
from rl_prep.sets.carrying import carried_files
from rl_prep.sources.options import FetchOptions

_DOWNLOADS = 4


def download(address: Address, out: Path, options: FetchOptions) -> None:
    if unused := [flag_of(name) for name in options.changed() if name not in ("revision", "subdir")]:
        raise OptionError(
            f"rl-prep wrote {address}, so it is downloaded as it is. Leave out {listing(unused)}. To train on it "
            "where it lies, give the Loader its address."
        )
    files = carried_files(folder := Folder(address))
    manifest, overwrite = files.pop(MANIFEST).source, options.overwrite
    assert isinstance(manifest, bytes)
    beside = [
        name for name in files if name not in (folder.journal.manifest if folder.journal else folder.manifest).files
    ]
    for name in (
        name for name in files if name.endswith(JOURNAL) and (out / name).exists() and (out / MANIFEST).exists()
    ):
        if entry_of((out / name).read_bytes()) != files[name].entry:
            raise FolderError(
                f"{out} has other recorded episodes than {address}, and not even --overwrite replaces those. Choose "
                "another folder, or delete this one first."
            )
    if (out / MANIFEST).exists() and (out / MANIFEST).read_bytes() == manifest:
        overwrite = overwrite or bool(size_faults(out, {name: files[name].entry for name in beside}))
    with start_job(out, folder.manifest.job, overwrite, command_of(folder.manifest)) as job:
        if job:
            job.need_room(sum(file.entry.size for file in files.values()), "Choose another disk.")
            tasks = [
                Task(f"copy-{digest(name)}", file.entry.size, partial(file.copy, name), file.entry.hash)
                for name, file in files.items()
            ]
            job.run(Threads(options.workers or _DOWNLOADS), "Downloading", "B", tasks)
            replace_files(job.space.root, out, beside, ())
            job.put_in_place(manifest, files.keys() - set(beside))
