"""A folder that rl-prep wrote, found on the Hub. It needs no reading, and is downloaded as it is."""

from functools import partial
from pathlib import Path

from rl_prep.core.errors import DataError
from rl_prep.disk.manifest import MANIFEST, Manifest, StoreManifest, is_output, parents_of, read_manifest
from rl_prep.disk.workspace import Workspace
from rl_prep.jobs.engine import Threads
from rl_prep.jobs.job import Task, start_job
from rl_prep.jobs.output import command_of
from rl_prep.sources.places.base import Files


def prepared_manifest(files: Files) -> Manifest | None:
    is_ours = files.remote and MANIFEST in files.sizes and is_output(files.path(MANIFEST).parent)
    return read_manifest(files.root.folder) if is_ours else None


def _copy(name: str, path: Path, space: Workspace) -> None:
    space.copy(name, path)


def download(files: Files, manifest: Manifest, out: Path, overwrite: bool) -> None:
    if parents := parents_of(manifest):
        raise DataError(
            f"{files.label} is {manifest.title} that only points to {parents[0].path}. Download the two together, with "
            "`hf download --repo-type dataset`."
        )
    if isinstance(manifest, StoreManifest) and manifest.recording:
        raise DataError(f"{files.label} is a recorded store. Download it with `hf download --repo-type dataset`.")
    with start_job(out, manifest.job, overwrite, command_of(manifest)) as job:
        if job:
            files.get(manifest.files)
            job.need_room(sum(entry.size for entry in manifest.files.values()), "Choose another disk.")
            tasks = [
                Task(f"copy-{number}", entry.size, partial(_copy, name, files.root.path(name)), entry.hash)
                for number, (name, entry) in enumerate(manifest.files.items())
            ]
            job.run(Threads(), "Copying", "B", tasks)
            if wrong := [name for name, entry in job.files.items() if entry != manifest.files[name]]:
                raise DataError(
                    f"{wrong[0]} in {files.label} is not what its manifest says. It has to be uploaded again."
                )
            job.finish(manifest)
