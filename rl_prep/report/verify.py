"""`verify`: compare a folder's files with its manifest."""

from functools import partial
from pathlib import Path

from rl_prep.core.errors import FolderError
from rl_prep.core.messages import count
from rl_prep.core.options import StrPath, as_path
from rl_prep.core.progress import track
from rl_prep.disk.folder import REPAIR, read_state, size_faults
from rl_prep.disk.manifest import Listing, hash_file, parents_of
from rl_prep.jobs.engine import Threads
from rl_prep.sets.store import open_parent, parent_path


def all_faults(path: Path, files: Listing) -> list[str]:
    """Every listed file that is missing, cut or changed."""
    faults = size_faults(path, files)
    whole = [name for name in files if name not in faults]
    work = [(partial(hash_file, path / name, files[name].size), files[name].size) for name in whole]
    with track("Hashing", sum(weight for _, weight in work), "B") as advance:
        hashes = Threads().map(work, advance)
    for name, found in zip(whole, hashes, strict=True):
        if found != files[name].hash:
            faults[name] = f"{name} has changed (its hash differs)"
    return [faults[name] for name in sorted(faults)]


def verify(path: StrPath) -> int:
    """The number of files checked, with those of the stores that it points to. The error names every fault."""
    manifest, _ = read_state(path := as_path("path", path))
    if faults := all_faults(path, manifest.files):
        heading = f"{path} has {count(len(faults), 'damaged file')}:"
        raise FolderError(heading, *(f"  {fault}" for fault in faults), REPAIR)
    checked = len(manifest.files)
    for parent in parents_of(manifest):
        checked += verify(parent_path(path, parent)) if parent_path(path, parent).exists() else 0
        open_parent(path, manifest, parent)  # refuses a store that is gone, or is another one now
    return checked
