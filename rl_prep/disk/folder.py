"""A folder, opened for reading. A store that is being recorded stays as it was at that moment."""

import io
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import xxhash

from rl_prep.core.arrays import Array
from rl_prep.core.errors import FolderError
from rl_prep.core.messages import listing
from rl_prep.core.options import StrPath
from rl_prep.disk.journal import ROWS_SUFFIX, Journal, recorded_in
from rl_prep.disk.manifest import (
    MANIFEST,
    Linked,
    Listing,
    Manifest,
    StoreManifest,
    hash_state,
    linked_of,
    own_files,
    read_manifest,
    seal,
)
from rl_prep.disk.npy import MOST_HEADER_BYTES, read_header
from rl_prep.disk.remote_file import File, RemoteFile, remote_files
from rl_prep.disk.system import growing_map, map_file, map_growing
from rl_prep.remote.address import Address, Place, as_address, as_place, is_address
from rl_prep.remote.connect import pinned, service
from rl_prep.remote.service import Stat

REPAIR = "Restore it from a copy, or run the command that made the folder again with --overwrite."

# Linux allows a process 65,530 maps. This many stay, and any further file is mapped only while it is read.
MOST_MAPS = 32_768
_kept: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()

# What opening a folder may spend on hashing. Opening a file costs about as much as hashing `_OPEN_BYTES` does.
_HASHED_BYTES, _OPEN_BYTES = 64 << 20, 128 << 10
_DOWNLOADED_BYTES = 256 << 10  # of a remote file that costs less to take along on opening than to ask for later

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
    """Opening checks every file's size. Files are mapped when they are first read, or downloaded if they are remote."""

    def __init__(self, path: Place, files: Listing, linked: Linked | None = None, refuse: bool = True) -> None:
        """Without `refuse`, files that are missing or have another size are only named in `faults`."""
        self.path, self.files = path.absolute() if isinstance(path, Path) else path, files
        self.remote, self._linked_paths = elsewhere(self.path, files, linked)
        self._growing = {name for name, entry in files.items() if entry.grows and name not in self.remote}
        self._is_linked = set(linked.files if linked else ())
        found = {name: self._status(name) for name in files if name not in self.remote}
        self._stamps = {name: self._stamp(name, status) for name, status in found.items()}
        sizes = {name: status.st_size for name, status in found.items() if status}
        self.faults = _faults(files, sizes | {name: file.size for name, file in self.remote.items()})
        if refuse and (lost := [name for name in self.faults if name in self._linked_paths]):
            raise FolderError(
                f"{path} links to the video {self._linked_paths[lost[0]]}, which is missing or has changed. Put it "
                "back, and move the two together. Or fetch again, with --overwrite."
            )
        if refuse and self.faults:
            raise FolderError(f"{path} is damaged: {listing(self.faults.values(), 3)}. {REPAIR}")
        self._earlier_maps = [growing_map(self._stamps[name]) for name in self._growing]
        self._maps: dict[str, Array] = {}

    def _local(self, name: str) -> str:
        return self._linked_paths.get(name) or os.path.join(str(self.path), name)

    def _status(self, name: str) -> os.stat_result | None:
        return _status(self._local(name)) if isinstance(self.path, Path) else None

    def _stamp(self, name: str, status: os.stat_result | None) -> tuple[int, int] | None:
        if status is None:
            return None
        return (status.st_dev, status.st_ino) if name in self._growing else (status.st_size, status.st_mtime_ns)

    def file(self, name: str) -> File:
        """A listed file, which must still be the one that was there on opening."""
        if name not in self.files:
            raise FolderError(f"{self.path} is damaged: its manifest does not list {name}. {REPAIR}")
        return self.remote.get(name) or self._path(name)

    def _path(self, name: str) -> Path:
        if self._stamp(name, self._status(name)) != self._stamps[name]:
            raise FolderError(f"{self._local(name)} changed after the folder was opened. Open the folder again.")
        return Path(self._local(name))

    def hash(self, name: str, advance: Callable[[int], None] = lambda _: None) -> str:
        size = self.files[name].size
        if name in self.remote:
            return self.remote[name].hash(size, advance)
        if name not in self._growing:
            return hash_state(self._path(name), size, advance).hexdigest()
        # Appending leaves small pages in the cache, which are slower to copy than to map.
        self._earlier_maps.append(data := map_growing(self._path(name)))
        return xxhash.xxh3_128_hexdigest(data[:size].data)

    def _check_hash(self, name: str, found: str) -> None:
        if found != self.files[name].hash:
            raise FolderError(f"{self.path} is damaged: {name} has changed (its hash differs). {REPAIR}")

    def reserve(self, name: str) -> object:
        """Start downloading a file that `map` will be asked for."""
        return self.remote[name].cover() if name in self.remote and name not in self._maps else None

    def map(self, name: str) -> Array:
        if (mapped := self._maps.get(name)) is not None:
            return mapped
        if name in self.remote:
            mapped = self.remote[name].part(0, self.files[name].size)
            self._check_hash(name, xxhash.xxh3_128_hexdigest(mapped.data))
            return self._maps.setdefault(name, mapped)
        path = self.file(name)
        assert isinstance(path, Path)
        mapped = (map_growing if name in self._growing else map_file)(path)
        if not maps_are_scarce():
            mapped = _kept[id(mapped)] = self._maps.setdefault(name, mapped)  # another thread may have been first
        return mapped

    def keeps(self, name: str) -> bool:
        """Whether the file stays where `map` now gives it, for as long as this object lives."""
        return name in self._maps

    def array(self, name: str) -> Array:
        """A listed .npy file, mapped."""
        data = self.map(name)
        try:
            shape, _, dtype = read_header(header := io.BytesIO(data[:MOST_HEADER_BYTES].data))
            array: Array = data[header.tell() :].view(dtype)
            return array.reshape(shape)
        except (ValueError, TypeError) as error:
            raise FolderError(f"{self.path / name} is damaged. {REPAIR}") from error

    def keep_on_disk(self, bound: int) -> None:
        for downloads in {file.downloads for file in self.remote.values()}:
            downloads.keep_on_disk(bound)


def elsewhere(path: Place, files: Listing, linked: Linked | None) -> tuple[dict[str, RemoteFile], dict[str, str]]:
    """The files that are remote, each pinned to its version, and the paths of the videos that are linked locally."""
    if isinstance(path, Address):
        keys = {name: (path / name).key for name in files}
        stats = service(path).stats(path.key, list(keys.values()))
        return remote_files(path, {name: stats[key] for name, key in keys.items() if key in stats}), {}
    if not linked:
        return {}, {}
    if not is_address(linked.place):
        source = os.path.join(path.resolve(), linked.place)
        return {}, {name: os.path.normpath(os.path.join(source, own.name)) for name, own in linked.files.items()}
    stats = {own.name: Stat(files[name].size, own.version) for name, own in linked.files.items()}
    videos = remote_files(as_address("A link", linked.place), stats)
    return {name: videos[own.name] for name, own in linked.files.items()}, {}


def _small_files(files: Listing) -> Iterable[str]:
    """The arrays and the scaling, as far as is cheap: first those of the steps, and the smallest first."""
    arrays, spent = [name for name in files if name.endswith((".npy", ".json", ROWS_SUFFIX))], 0
    for name in sorted(arrays, key=lambda name: (name.startswith("frames/"), files[name].size)):
        if spent + (cost := files[name].size + _OPEN_BYTES) <= _HASHED_BYTES:
            spent += cost
            yield name


def read_state(path: Place, contents: str | None = None) -> tuple[Manifest, Journal | None]:
    """A manifest that lists the recorded episodes too: all, or those of the state with these `contents`."""
    manifest = read_manifest(path)
    if not (isinstance(manifest, StoreManifest) and manifest.recording):
        return manifest, None
    most = None if contents is None else recorded_in(contents) or (0 if manifest.store.episodes else None)
    journal = Journal.read(path, manifest, most)
    return journal.snapshot(), journal if len(journal.entries) else None


class Folder(ListedFiles):
    """Opening also checks the hashes of the small files. Of a remote folder, it downloads the smallest."""

    def __init__(self, path: StrPath | Address, contents: str | None = None) -> None:
        path = pinned(as_place("path", path))
        self.manifest, self.journal = read_state(path, contents)
        super().__init__(path, self.manifest.files, linked_of(self.manifest))
        # A linked file was hashed when it was linked, and each answer from its server shows that it is still that one.
        self._sound = set(self._is_linked).intersection(self.remote)
        self._checking: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        if isinstance(path, Address):
            self._take_smallest(path)
        for name in () if _is_again.get() or isinstance(path, Address) else _small_files(self.files):
            self._check(name)

    def _take_smallest(self, path: Address) -> None:
        small = [name for name in _small_files(self.files) if self.files[name].size <= _DOWNLOADED_BYTES]
        held = list(map(self.reserve, small))
        # Had a push begun to replace the files by the time that they were pinned, this would be gone or differ.
        if not path.repo and self.manifest.job != read_manifest(path).job:
            raise service(path).changed((path / MANIFEST).key)
        for name, _ in zip(small, held, strict=True):
            self.map(name)

    def _check(self, name: str) -> None:
        with self._checking[name]:
            if name in self.files and name not in self._sound:
                self._check_hash(name, self.hash(name))
                self._sound.add(name)

    def file(self, name: str) -> File:
        if _checkers and name not in self._sound:
            self._check(name)
        return super().file(name)

    def map(self, name: str) -> Array:
        if _checkers and name not in self._sound and name not in self.remote:  # it may have been mapped before
            self._check(name)
        return super().map(name)

    @property
    def size(self) -> tuple[int, int]:
        """Its own files and their bytes, with the manifest."""
        sizes = [entry.size for entry in own_files(self.manifest).values()]
        sizes += (
            [len(seal(self.journal.manifest)), self.journal.entries.nbytes]
            if self.journal
            else [len(seal(self.manifest))]
        )
        return len(sizes), sum(sizes)


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _faults(files: Listing, sizes: Mapping[str, int]) -> dict[str, str]:
    faults = {}
    for name, entry in files.items():
        if (size := sizes.get(name)) is None:
            faults[name] = f"{name} is missing"
        elif size < entry.size or (size > entry.size and not entry.grows):
            fault = "is cut short" if size < entry.size else "has changed"
            faults[name] = f"{name} {fault} ({size:,} bytes, not {entry.size:,})"
    return faults


def size_faults(path: Path, files: Listing) -> dict[str, str]:
    return _faults(files, {name: status.st_size for name in files if (status := _status(os.path.join(path, name)))})
