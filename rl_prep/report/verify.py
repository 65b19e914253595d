"""`verify`: compare a folder's files with its manifest."""

from pathlib import Path

from rl_prep.errors import FolderError
from rl_prep.folders.folder import REPAIR, Folder, all_faults
from rl_prep.folders.manifest import read_manifest
from rl_prep.selection import open_store, store_path
from rl_prep.text import count


def verify(path: Path) -> int:
    """The number of files checked, with those of a dataset's store. The error names every fault."""
    manifest = read_manifest(path)
    if faults := all_faults(path, manifest["files"]):
        lines = "".join(f"\n  {fault}" for fault in faults)
        raise FolderError(f"{path} has {count(len(faults), 'damaged file')}:{lines}\n{REPAIR}")
    checked = len(manifest["files"])
    if manifest["kind"] == "dataset":
        store = store_path(path, manifest)
        checked += verify(store) if store.exists() else 0
        open_store(Folder(path))  # refuses a store that is gone, or is another one now
    return checked
