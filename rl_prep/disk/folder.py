"""A folder, opened for reading. A store that is being recorded stays as it was at that moment."""

import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import xxhash

from rl_prep.core.arrays import Array
from rl_prep.core.errors import FolderError
from rl_prep.core.messages import listing
from rl_prep.core.options import StrPath, as_path
from rl_prep.disk.journal import JOURNAL, ROWS_SUFFIX, Journal, recorded_in
from rl_prep.disk.manifest import MANIFEST, Listing, Manifest, StoreManifest, hash_state, read_manifest
from rl_prep.disk.npy import load_array
from rl_prep.disk.system import growing_map, map_file, map_growing

REPAIR = "Restore it from a copy, or run the command that made the folder again with --overwrite."

# Linux allows a process 65,530 maps. This many stay, and any further file is mapped only while it is read.
MOST_MAPS = 32_768
_kept: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()

# What opening a folder may spend on hashing. Opening a file costs about as much as hashing `_OPEN_BYTES` does.
_HASHED_BYTES, _OPEN_BYTES = 64 << 20, 128 << 10

_checkers: list[None] = []  # an entry for each `checked_reading` that is under way, on any thread
_is_again = ContextVar("opening again", default=False)


@contextmanager
def checked_reading() -> Iterator[None]:
    """Meanwhile, each file of a `Folder` is hashed before it is first read.

    It is for commands that write. They would give damaged values a fresh hash, which no `verify` could see through.
    """
    _checkers.append(None)
    try:
        yield
    finally:
        _checkers.pop()


@contextmanager
def opening_again() -> Iterator[None]:
    """Meanwhile this thread hashes nothing on opening. It is for a look at what folders that are open have gained."""
    token = _is_again.set(True)
    try:
        yield
    finally:
        _is_again.reset(token)


def reading_is_checked() -> bool:
    return bool(_checkers)


def maps_are_scarce() -> bool:
    return len(_kept) >= MOST_MAPS


class ListedFiles:
    """Opening checks every file's size. Files are mapped when they are first read."""

    def __init__(self, path: Path, files: Listing) -> None:
        self.path = path.absolute()
        if faults := size_faults(self.path, files):
            raise FolderError(f"{path} is damaged: {listing(faults.values(), 3)}. {REPAIR}")
        self._growing = {name for name, entry in files.items() if entry.grows}
        self._stamps = {name: self._stamp(name) for name in files}
        self._earlier_maps = [growing_map(self._stamps[name]) for name in self._growing]
        self._maps: dict[str, Array] = {}

    def _stamp(self, name: str) -> tuple[int, int] | None:
        try:
            status = os.stat(os.path.join(self.path, name))
        except FileNotFoundError:
            return None
        return (status.st_dev, status.st_ino) if name in self._growing else (status.st_size, status.st_mtime_ns)

    def file(self, name: str) -> Path:
        """The path of a listed file, which must still be the one that was there on opening."""
        if self._stamp(name) != self._stamps[name]:
            raise FolderError(f"{self.path / name} changed after the folder was opened. Open the folder again.")
        return self.path / name

    def map(self, name: str) -> Array:
        mapped = self._maps.get(name)
        if mapped is None:
            mapped = (map_growing if name in self._growing else map_file)(self.file(name))
            if not maps_are_scarce():
                mapped = _kept[id(mapped)] = self._maps.setdefault(name, mapped)  # another thread may have been first
        return mapped

    def keeps(self, name: str) -> bool:
        """Whether the file stays where `map` now gives it, for as long as this object lives."""
        return name in self._maps

    def array(self, name: str) -> Array:
        """A listed .npy file, mapped."""
        try:
            header = load_array(self.file(name))
        except ValueError as error:
            raise FolderError(f"{self.path / name} is damaged. {REPAIR}") from error
        array: Array = self.map(name)[header.offset :].view(header.dtype)
        return array.reshape(header.shape)


def _small_files(files: Listing) -> Iterable[str]:
    """The arrays and the scaling, as far as is cheap: first those of the steps, and the smallest first."""
    arrays, spent = [name for name in files if name.endswith((".npy", ".json", ROWS_SUFFIX))], 0
    for name in sorted(arrays, key=lambda name: (name.startswith("frames/"), files[name].size)):
        if spent + (cost := files[name].size + _OPEN_BYTES) <= _HASHED_BYTES:
            spent += cost
            yield name


def read_state(path: Path, contents: str | None = None) -> tuple[Manifest, Journal | None]:
    """A manifest that lists the recorded episodes too: all, or those of the state with these `contents`."""
    manifest = read_manifest(path)
    if not (isinstance(manifest, StoreManifest) and manifest.recording):
        return manifest, None
    most = None if contents is None else recorded_in(contents) or (0 if manifest.store.episodes else None)
    journal = Journal.read(path, manifest, most)
    return journal.snapshot(), journal if len(journal.entries) else None


class Folder(ListedFiles):
    """Opening also checks the hashes of the small files."""

    def __init__(self, path: StrPath, contents: str | None = None) -> None:
        path = as_path("path", path)
        self.manifest, self.journal = read_state(path, contents)
        super().__init__(path, self.manifest.files)
        self._sound: set[str] = set()
        for name in () if _is_again.get() else _small_files(self.manifest.files):
            self._check(name)

    def _check(self, name: str) -> None:
        entry = self.manifest.files[name]
        if entry.grows:  # appending leaves small pages in the cache, which are slower to copy than to map
            self._earlier_maps.append(data := map_growing(super().file(name)))
            state = xxhash.xxh3_128(data[: entry.size].data)
        else:
            state = hash_state(super().file(name), entry.size)
        if state.hexdigest() != entry.hash:
            raise FolderError(f"{self.path} is damaged: {name} has changed (its hash differs). {REPAIR}")
        self._sound.add(name)

    def file(self, name: str) -> Path:
        if _checkers and name not in self._sound:
            self._check(name)
        return super().file(name)

    def map(self, name: str) -> Array:
        if _checkers and name not in self._sound:  # it may have been mapped before
            self._check(name)
        return super().map(name)

    @property
    def size(self) -> tuple[int, int]:
        """Its files and their bytes, with the manifest."""
        files = self.manifest.files
        others = [(self.path / name).stat().st_size for name in (MANIFEST, *[JOURNAL] * bool(self.journal))]
        return len(files) + len(others), sum(entry.size for entry in files.values()) + sum(others)


def size_faults(path: Path, files: Listing) -> dict[str, str]:
    faults = {}
    for name, entry in files.items():
        try:
            size = os.stat(os.path.join(path, name)).st_size
        except (FileNotFoundError, NotADirectoryError):
            faults[name] = f"{name} is missing"
            continue
        if size < entry.size or (size > entry.size and not entry.grows):
            fault = "is cut short" if size < entry.size else "has changed"
            faults[name] = f"{name} {fault} ({size:,} bytes, not {entry.size:,})"
    return faults
