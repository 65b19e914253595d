"""Opening a store, compact shards, or the store behind a dataset, as an episode set."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.errors import FolderError
from rl_prep.core.streams import Stream
from rl_prep.disk.camera import Camera
from rl_prep.disk.column import Column
from rl_prep.disk.episode_table import EPISODES_FILE, episodes_of
from rl_prep.disk.folder import Folder, ListedFiles
from rl_prep.disk.manifest import (
    DEFAULT_BATCHES,
    BatchSpec,
    CompactManifest,
    DatasetManifest,
    Parent,
    ReadyMadeManifest,
    StoreManifest,
    parents_of,
)
from rl_prep.disk.specs import StoreSpec
from rl_prep.sets.merged import merged_set


@dataclass(frozen=True)
class Store:
    folder: Folder
    spec: StoreSpec  # its columns and cameras are only those in its own folder
    set: EpisodeSet
    parents: Sequence["Store"] = ()

    @property
    def batches(self) -> BatchSpec:
        """The loader's defaults, which compact shards remember."""
        return self.folder.manifest.batches if isinstance(self.folder.manifest, CompactManifest) else DEFAULT_BATCHES

    @property
    def paths(self) -> list[Path]:
        """Every folder that it reads."""
        return [self.folder.path, *(path for parent in self.parents for path in parent.paths)]

    def pointer(self, out: Path) -> Parent:
        """How the folder `out` refers to this store."""
        return Parent(os.path.relpath(self.folder.path.resolve(), out.resolve()), self.folder.manifest.checksum)


def parent_path(path: Path, parent: Parent) -> Path:
    return Path(os.path.normpath(path.resolve() / parent.path))


def open_parent(path: Path, parent: Parent) -> Folder:
    target = parent_path(path, parent)
    if not target.exists():
        raise FolderError(
            f"The store behind {path} should be at {target}, but is not there. Move the two together, or make "
            f"{path.name} again."
        )
    folder = Folder(target)
    if folder.manifest.checksum != parent.checksum:
        raise FolderError(
            f"The store {target} has changed since {path} was made from it. Make that again, with --overwrite."
        )
    return folder


def _columns(files: ListedFiles, spec: StoreSpec) -> dict[str, Stream]:
    return {column.name: Column(files, column) for column in spec.columns}


def open_set(files: ListedFiles, spec: StoreSpec) -> EpisodeSet:
    episodes = episodes_of(files.array(EPISODES_FILE), spec.alignment)
    cameras = {camera.name: Camera(files, camera, episodes) for camera in spec.cameras}
    return EpisodeSet(episodes, spec.rows, _columns(files, spec), cameras, spec.roles, spec.fps, spec.state)


def open_store(folder: Folder) -> Store:
    manifest = folder.manifest
    if isinstance(manifest, ReadyMadeManifest):
        raise FolderError(
            f"{folder.path} holds ready-made shards, which are only finished batches. Use the store or dataset that "
            "they came from, or make shards with --compact."
        )
    parents = [open_store(open_parent(folder.path, parent)) for parent in parents_of(manifest)]
    if isinstance(manifest, DatasetManifest):
        return parents[0]
    spec = manifest.store
    if not parents:
        return Store(folder, spec, open_set(folder, spec))
    if isinstance(manifest, StoreManifest) and manifest.merge:
        return Store(folder, spec, merged_set([parent.set for parent in parents], manifest.merge, spec), parents)
    inherited = parents[0].set
    return Store(
        folder,
        spec,
        replace(inherited, columns={**inherited.columns, **_columns(folder, spec)}, roles=spec.roles),
        parents,
    )
