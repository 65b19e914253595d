"""The files that go along when a folder is pushed or downloaded: its own, its linked videos, and its stores'."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from rl_prep.core.errors import FolderError
from rl_prep.disk.folder import REPAIR, Folder
from rl_prep.disk.journal import JOURNAL
from rl_prep.disk.manifest import MANIFEST, FileEntry, carried_name, entry_of, linked_of, parents_of, seal
from rl_prep.disk.workspace import Workspace
from rl_prep.remote.connect import read_small
from rl_prep.sets.store import open_parent, parent_path


@dataclass(frozen=True)
class Carried:
    source: bytes | tuple[Folder, str]
    entry: FileEntry

    def copy(self, name: str, space: Workspace) -> None:
        if isinstance(self.source, bytes):
            space.put(name, self.source)
            return
        folder, own = self.source
        space.copy(name, folder.remote.get(own) or folder.file(own), self.entry.size)
        if space.written[name].hash != self.entry.hash:
            (space.root / name).unlink()
            raise FolderError(f"{folder.path} is damaged: {own} has changed (its hash differs). {REPAIR}")

    def on_disk(self, space: Workspace, name: str) -> Path:
        """The file itself where it lies here just so, and else a copy."""
        if not (isinstance(self.source, bytes) or self.entry.grows or self.source[1] in self.source[0].remote):
            return Path(str(self.source[0].file(self.source[1])))
        self.copy(name, space)
        return space.root / name


def _manifest(folder: Folder) -> bytes:
    """The very bytes, since its checksum is what older folders know it by."""
    manifest = folder.journal.manifest if folder.journal else folder.manifest
    if linked_of(manifest):
        return seal(msgspec.structs.replace(manifest, linked=None))
    if manifest.checksum.encode() not in (data := read_small(folder.path / MANIFEST) or b""):
        raise FolderError(f"{folder.path} changed while it was being read. Run the command again.")
    return data


def carried_files(folder: Folder) -> dict[str, Carried]:
    """By their names in the copy."""
    made = {MANIFEST: _manifest(folder)} | ({JOURNAL: folder.journal.entries.tobytes()} if folder.journal else {})
    files = {name: Carried((folder, name), entry) for name, entry in folder.files.items()}
    files |= {name: Carried(data, entry_of(data)) for name, data in made.items()}
    for parent in parents_of(folder.manifest):
        open_parent(folder.path, folder.manifest, parent)  # refuses a store that is gone, or is another one now
        own = carried_files(Folder(parent_path(folder.path, parent)))
        files |= {f"{carried_name(parent)}/{name}": file for name, file in own.items()}
    return files
