"""Opening a store, compact shards, or the store behind a dataset, as an episode set."""

import os
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import msgspec
import numpy as np

from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.errors import FolderError
from rl_prep.core.options import as_path
from rl_prep.core.streams import Stream
from rl_prep.disk.camera import Camera
from rl_prep.disk.column import Column
from rl_prep.disk.episode_table import EPISODES_FILE, episodes_of
from rl_prep.disk.folder import Folder, ListedFiles
from rl_prep.disk.journal import Journal
from rl_prep.disk.manifest import (
    DEFAULT_BATCHES,
    MANIFEST,
    BatchSpec,
    CompactManifest,
    DatasetManifest,
    ExportManifest,
    Manifest,
    Parent,
    ReadyMadeManifest,
    StoreManifest,
    carried_name,
    contents,
    digest,
    parents_of,
)
from rl_prep.disk.specs import EditSpec, MergeSpec, Origin, StoreSpec
from rl_prep.remote.address import Address, Place
from rl_prep.remote.connect import read_small
from rl_prep.remote.service import together
from rl_prep.sets.edited import edited_set
from rl_prep.sets.joining import merged_set
from rl_prep.sets.origins import ORIGINS_FILE, Origins, plain_path
from rl_prep.sets.split import Selection


@dataclass(frozen=True)
class Store:
    """The stores that it points to are opened when they are first needed."""

    folder: Folder
    link: Parent  # what tells this state of the folder from others; its path is not used
    spec: StoreSpec  # its columns and cameras are only those in its own folder
    pointers: list[Parent]
    merge: MergeSpec | None
    selection: Selection  # that of the folder that was named, which may be a dataset

    @cached_property
    def parents(self) -> list["Store"]:
        opening = partial(open_parent, self.folder.path, self.folder.manifest)
        return (
            together(opening, self.pointers)
            if isinstance(self.folder.path, Address)
            else list(map(opening, self.pointers))
        )

    @property
    def edit(self) -> EditSpec | None:
        return self.folder.manifest.edit if isinstance(self.folder.manifest, StoreManifest) else None

    @property
    def lineage(self) -> list["Store"]:
        """This store and all that it reads, each before its parents, in the order of the episodes."""
        found, waiting = [], [self]
        while waiting:
            found.append(waiting.pop())
            waiting += reversed(found[-1].parents)
        return found

    @property
    def first_sources(self) -> list[Origin]:
        """Where the stores that it reads were fetched from."""
        return [store.folder.manifest.source for store in self.lineage if not store.pointers]

    @cached_property
    def set(self) -> EpisodeSet:
        """All its episodes, also those that the selection leaves out."""
        if not self.pointers:
            return open_set(self.folder, self.spec, self.folder.journal)
        parents = [parent.set for parent in self.parents]
        if self.edit:
            return edited_set(self.folder, self.spec, self.edit, parents[0], _columns(self.folder, self.spec))
        if not self.merge:
            columns = {**parents[0].columns, **_columns(self.folder, self.spec)}
            return replace(parents[0], columns=columns, roles=self.spec.roles)
        return merged_set(parents, self.merge, self.spec, self.origins.table if self.merge.is_flat else None)

    @property
    def chosen(self) -> EpisodeSet:
        kept = self.selection.kept
        return self.set if kept is None else self.set.where(np.isin(self.set.episodes.ids, kept))

    @cached_property
    def origins(self) -> Origins:
        manifest = self.folder.manifest
        if ORIGINS_FILE in manifest.files:
            names = (
                manifest.sources
                if isinstance(manifest, CompactManifest)
                else (made := self.merge or self.edit) and made.sources
            )
            table = self.folder.array(ORIGINS_FILE)[: self.spec.episodes]
            return Origins(names or [], table, plain_path(self.folder))
        if not self.pointers:
            return Origins.first_held(self.folder, self.spec.fingerprint, self.set.episodes.ids)
        if not self.merge:
            return self.parents[0].origins
        # A merge of format version 2 keeps the split that it always had, which is that of one store.
        leaves = [store.origins for store in self.lineage if not store.pointers]
        return Origins.joined(leaves, [0] * len(leaves)).as_one_part(self.spec.fingerprint, self.set.episodes.ids)

    @property
    def format_version(self) -> int:
        """That of a store which is made from this one, and takes over its selection."""
        return 3 if self.selection.key else self.folder.manifest.format_version

    @property
    def batches(self) -> BatchSpec:
        """The loader's defaults, which compact shards remember."""
        return self.folder.manifest.batches if isinstance(self.folder.manifest, CompactManifest) else DEFAULT_BATCHES

    @property
    def paths(self) -> list[Path]:
        """Every folder on this machine that it reads."""
        return [path for store in self.lineage if isinstance(path := store.folder.path, Path)]

    def keep_on_disk(self, bound: int) -> None:
        """Keep up to so many bytes of what it downloads."""
        for store in self.lineage:
            store.folder.keep_on_disk(bound)

    @property
    def contents(self) -> str:
        """Tells this state of its rows from any other."""
        return self.link.contents or contents(self.folder.manifest)

    def with_selection(self, selection: Selection) -> "Store":
        """What is already open stays so."""
        vars(store := copy(self))["selection"] = selection
        return store

    def pointer(self, out: Path) -> Parent:
        """How the folder `out` refers to this store."""
        own = as_path("The store", str(self.folder.path)).resolve()
        pointer = Parent(os.path.relpath(own, out.resolve()), self.link.checksum, self.contents)
        if parent_path(out, pointer) != own:
            raise FolderError(f"{out} was downloaded with a store of its own. Choose another folder.")
        return pointer

    def as_it_was(self, link: Parent) -> "Store | None":
        """A merged store before its later parents were added, or a derived one before it was extended.

        An empty link names the first state.
        """
        manifest, is_first = self.folder.manifest, not (link.checksum or link.contents)
        for earlier in self.merge.earlier if self.merge else ():
            if self.merge and (is_first or earlier.fingerprint == link.contents):
                link = Parent("", link.checksum, earlier.fingerprint)
                merge = self.merge.first(earlier.parents)
                merge.sources = merge.sources[: self.origins.table["source"][: earlier.episodes].max() + 1]
                pointers = self.pointers[: earlier.parents]
                return Store(self.folder, link, self.spec.with_counts(earlier), pointers, merge, self.selection)
        for then in manifest.earlier if isinstance(manifest, StoreManifest) else ():
            if is_first or then.link.checksum == link.checksum or then.link.contents == link.contents:
                return Store(self.folder, then.link, self.spec.with_counts(then), [then.parent], None, self.selection)
        return None


def parent_path(path: Place, parent: Parent) -> Place:
    """A pointer's path is never followed at an address, so it cannot lead outside that folder."""
    if isinstance(path, Address):
        return path / carried_name(parent)
    carried = path.resolve() / carried_name(parent)
    return carried if carried.is_dir() else Path(os.path.normpath(path.resolve() / parent.path))


def _fingerprint_holds(path: Place, child: Manifest) -> bool:
    """A pointer of release 0.2 has no `contents`. But that release made a store's fingerprint of its parents'."""
    if not isinstance(child, StoreManifest):
        return False
    parents = [find_store(Folder(parent_path(path, parent), "")).spec.fingerprint for parent in child.parents]
    spec = msgspec.structs.replace(child.store, fingerprint=parents[0]).without_descriptions()
    return child.store.fingerprint == digest([parents, child.merge, spec.roles] if child.merge else [spec, child.files])


def store_as_linked(folder: Folder, link: Parent) -> Store | None:
    """The store in the state that `link` names, if it is or was in that one. Open the folder with those contents."""
    if not isinstance(folder.manifest, StoreManifest | CompactManifest):
        return None
    store = find_store(folder)
    is_current = folder.manifest.checksum == link.checksum or store.contents == link.contents
    return store if is_current else store.as_it_was(link)


def open_parent(path: Place, child: Manifest, parent: Parent) -> Store:
    """The store that the folder at `path` points to. It may have been written again, as long as it has those rows."""
    target = parent_path(path, parent)
    if isinstance(target, Path) and not target.exists():
        raise FolderError(
            f"The store behind {path} should be at {target}, but is not there. Move the two together, or make "
            f"{path.name} again."
        )
    try:
        folder = Folder(target, parent.contents)
    except FolderError:
        if isinstance(target, Address) and read_small(target / MANIFEST) is None:
            raise FolderError(f"{path} was uploaded without its store. `rl-prep push` takes that along.") from None
        raise
    if store := store_as_linked(folder, parent):
        return store
    is_fetched = isinstance(folder.manifest, StoreManifest) and not folder.manifest.parents
    if is_fetched and not parent.contents and _fingerprint_holds(path, child):
        return find_store(folder)
    raise FolderError(
        f"The store {target} has changed since {path} was made from it. Make that again, with --overwrite."
    )


def _columns(files: ListedFiles, spec: StoreSpec) -> dict[str, Stream]:
    return {column.name: Column(files, column) for column in spec.columns}


def open_set(files: ListedFiles, spec: StoreSpec, journal: Journal | None = None) -> EpisodeSet:
    fetched = journal.manifest.store if journal else spec
    tables = [files.array(EPISODES_FILE)] if fetched.episodes or not journal else []
    tables += [journal.table] if journal else []
    episodes = episodes_of(tables[0] if len(tables) == 1 else np.concatenate(tables), spec.alignment)
    cameras = {camera.name: Camera(files, camera, episodes, spec.rows - fetched.rows) for camera in spec.cameras}
    return EpisodeSet(
        episodes, spec.rows, _columns(files, spec), cameras, spec.roles, spec.fps, spec.state, spec.padded
    )


def find_store(folder: Folder) -> Store:
    """Without opening the stores that it points to."""
    manifest = folder.manifest
    if isinstance(manifest, ReadyMadeManifest):
        raise FolderError(
            f"{folder.path} holds ready-made shards, which are only finished batches. Use the store or dataset that "
            "they came from, or make shards with --compact."
        )
    if isinstance(manifest, ExportManifest):
        raise FolderError(
            f"{folder.path} is an export, for other programs. Use the store or dataset that it came from"
            + ("." if manifest.parents else ", or read it into a store with `rl-prep fetch`.")
        )
    pointers, selection = parents_of(manifest), Selection.of(folder)
    if isinstance(manifest, DatasetManifest):
        return replace(open_parent(folder.path, manifest, pointers[0]), selection=selection)
    merge = manifest.merge if isinstance(manifest, StoreManifest) else None
    return Store(folder, Parent("", manifest.checksum), manifest.store, pointers, merge, selection)


def opened(store: Store) -> Store:
    """With all that it reads. The parents come first, since a chain can be longer than Python's stack is deep."""
    for own in reversed(store.lineage):
        _ = own.set
    return store


def open_store(folder: Folder, contents: str | None = None) -> Store:
    """With `contents`, a store that has grown since is opened as it was. A dataset names its store's state itself."""
    if contents is None or not isinstance(folder.manifest, StoreManifest):
        return opened(find_store(folder))
    store = store_as_linked(folder, Parent("", "", contents)) or find_store(folder)
    ids = opened(store).set.episodes.ids
    return (
        store if store.link.checksum == folder.manifest.checksum else store.with_selection(store.selection.within(ids))
    )
