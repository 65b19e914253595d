"""`verify`: compare a folder's files with its manifest."""

from functools import partial
from pathlib import Path

from rl_prep.core.errors import Changed, FolderError
from rl_prep.core.messages import count
from rl_prep.core.options import StrPath
from rl_prep.core.progress import track
from rl_prep.core.tasks import tick
from rl_prep.disk.folder import REPAIR, ListedFiles, read_state
from rl_prep.disk.manifest import linked_of, parents_of
from rl_prep.jobs.engine import Threads
from rl_prep.remote.address import Address, as_place
from rl_prep.remote.connect import pinned
from rl_prep.sets.store import open_parent, parent_path

_DOWNLOADS = 8


def _fault(files: ListedFiles, name: str) -> str | None:
    try:
        return None if files.hash(name, tick) == files.files[name].hash else f"{name} has changed (its hash differs)"
    except Changed:
        return f"{name} has changed, or is missing, at {files.remote[name]}"


def all_faults(files: ListedFiles) -> list[str]:
    """Every listed file that is missing, cut or changed."""
    whole = {name: entry.size for name, entry in files.files.items() if name not in files.faults}
    with track("Hashing", sum(whole.values()), "B") as advance:
        work = [(partial(_fault, files, name), size) for name, size in whole.items()]
        found = dict(zip(whole, Threads(_DOWNLOADS if files.remote else None).map(work, advance), strict=True))
    return [fault for _, fault in sorted((found | files.faults).items()) if fault]


def verify(path: StrPath | Address) -> int:
    """The number of files checked, with those of the stores that it points to. The error names every fault."""
    manifest, _ = read_state(place := pinned(as_place("path", path)))
    if faults := all_faults(ListedFiles(place, manifest.files, linked_of(manifest), refuse=False)):
        heading = f"{place} has {count(len(faults), 'damaged file')}:"
        raise FolderError(heading, *(f"  {fault}" for fault in faults), REPAIR)
    checked = len(manifest.files)
    for parent in parents_of(manifest):
        target = parent_path(place, parent)
        checked += 0 if isinstance(target, Path) and not target.exists() else verify(target)
        open_parent(place, manifest, parent)  # refuses a store that is gone, or is another one now
    return checked
