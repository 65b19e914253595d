"""The manifest.json that every finished folder has. It is read, checked and written here, and nowhere else."""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import ClassVar

import msgspec
import numpy as np
import xxhash

from rl_prep.core.arrays import Array, Json, Size, Sizes
from rl_prep.core.counts import SplitCounts
from rl_prep.core.errors import FolderError
from rl_prep.core.messages import shell_path
from rl_prep.core.tasks import tick
from rl_prep.disk.specs import Counts, EditSpec, Field, LeftOut, MergeSpec, Origin, Spec, StoreSpec
from rl_prep.remote.address import Address, Place
from rl_prep.remote.connect import read_small

FORMAT = "rl-prep"
FORMAT_VERSION = 3
MANIFEST = "manifest.json"
WORK = ".rl-prep-unfinished"
RECORDING = "recording"  # a file in that folder, while a writer has the store open
UPLOAD = f"{WORK}/upload.json"  # at an address, while a command writes there


class FileEntry(Spec):
    size: int
    hash: str
    grows: bool = False  # whether these are only its first bytes, to which a writer may add


Listing = dict[str, FileEntry]


class ScaledSpec(Spec, kw_only=True):
    """How a column was scaled. The numbers themselves are in scaling.json."""

    method: str
    rows: int
    sampled_rows: int | None = None  # those that the quantiles come from, if not all
    only_centred: list[int] = []  # noqa: RUF012
    not_finite: int = 0
    far: dict[str, float] = {}  # noqa: RUF012 (the largest scaled value of the dimensions that reach farthest, if far)
    given: bool = False  # whether the numbers came from --scaling
    sources: dict[str, "ScaledSpec"] = {}  # noqa: RUF012 (in a padded mix, where the rest is the sum of these)


class SamplesSpec(Spec, kw_only=True):
    """A recipe and its splits. The last three name files, which ready-made shards do not have."""

    recipe: str
    options: Json
    val: float
    seed: int
    splits: dict[str, SplitCounts]
    scaled: dict[str, ScaledSpec] = {}  # noqa: RUF012
    episodes: str | None = None  # the ids that were kept, where some were chosen
    val_episodes: str | None = None
    fixed: dict[str, dict[str, str]] | None = None
    pool: dict[str, str] | None = None


class BatchSpec(Spec, kw_only=True):
    batch_size: int
    normalize: str
    dtype: str
    resize: Size | None
    sizes: dict[str, Size] = {}  # noqa: RUF012 (in place of that, where it was given by camera)
    fit: str = "stretch"
    crop: Size | None = None
    shift: int = 0
    draw_per: str = "sample"

    @property
    def resized_to(self) -> Sizes | None:
        return self.sizes or self.resize

    @property
    def format_version(self) -> int:
        return 1 if (self.fit, self.crop, self.shift) == ("stretch", None, 0) else 2


DEFAULT_BATCHES = BatchSpec(batch_size=32, normalize="symmetric", dtype="float32", resize=None)


class Parent(Spec):
    """A store that a folder reads from, by a relative path."""

    path: str
    checksum: str
    contents: str = ""  # what `contents` gave, which still holds where only its descriptions have changed


class LinkedFile(Spec):
    name: str  # at the source
    version: str = ""  # its ETag, or its hash on the Hub


class Linked(Spec):
    """The videos that a store lists, but left at their source."""

    place: str  # an address, or a relative path
    files: dict[str, LinkedFile]


class Recording(Spec, kw_only=True):
    """That a store has further episodes, which its journal lists."""

    first_id: int
    fetched: str = ""  # the manifest's checksum from before the first of them, where the store was fetched


class Derivation(Counts, kw_only=True):
    """What a derived store was before it was extended."""

    link: Parent  # how folders pointed to it; the path is not used
    parent: Parent


class Later(Spec, kw_only=True):
    """What becomes of the episodes that a dataset's store gains. Without a share, they have the store's own split."""

    choices: list[Json] = []  # noqa: RUF012
    val: float | None = None
    seed: int = 0


class KeySpec(Spec):
    dtype: str
    shape: tuple[int, ...]


class ShardFile(Spec):
    file: str
    batches: int
    samples: int


class _Manifest(Spec, kw_only=True, tag_field="kind"):
    title: ClassVar[str]

    format_version: int = 1
    source: Origin
    job: str = ""  # these three are filled in when the job finishes
    files: Listing = {}  # noqa: RUF012 (msgspec copies it)
    checksum: str = ""

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)


class StoreManifest(_Manifest, kw_only=True, tag="store"):
    title = "a store"

    options: Json
    store: StoreSpec
    parents: list[Parent] = []  # noqa: RUF012
    merge: MergeSpec | None = None
    edit: EditSpec | None = None
    mapping: Json = {}  # noqa: RUF012 (how a fetched store's source was read)
    left_out: list[LeftOut] = []  # noqa: RUF012
    recording: Recording | None = None
    earlier: list[Derivation] = []  # noqa: RUF012
    linked: Linked | None = None


class DatasetManifest(_Manifest, kw_only=True, tag="dataset"):
    title = "a dataset"

    store_path: str
    store_checksum: str
    store_contents: str = ""
    selection: SamplesSpec
    later: Later | None = None  # unless the selection implies it


class CompactManifest(_Manifest, kw_only=True, tag="compact"):
    title = "compact shards"

    options: Json
    batches: BatchSpec
    store: StoreSpec
    selection: SamplesSpec
    sources: list[str] = []  # noqa: RUF012 (the names of the stores that first held the episodes)


class ReadyMadeManifest(_Manifest, kw_only=True, tag="shards"):
    title = "ready-made shards"

    options: Json
    batches: BatchSpec
    origin: Counts
    selection: SamplesSpec
    keys: dict[str, KeySpec]
    frame_keys: list[str]
    texts: dict[str, tuple[str, ...]]
    shards: dict[str, list[ShardFile]]


class ExportedSplit(Spec):
    episodes: int
    rows: int


class ExportManifest(_Manifest, kw_only=True, tag="export"):
    title = "an export"

    options: Json
    layout: str  # lerobot or parquet
    fps: float | None
    fit: str
    fields: list[Field]
    splits: dict[str, ExportedSplit]
    origins: list[Origin]  # of the stores that first held the episodes
    changes: list[str]  # a sentence for each way in which it differs from the store
    parents: list[Parent] = []  # noqa: RUF012 (the store that has its rows, where it is only linked)


Manifest = StoreManifest | DatasetManifest | CompactManifest | ReadyMadeManifest | ExportManifest


def parents_of(manifest: Manifest) -> list[Parent]:
    if isinstance(manifest, DatasetManifest):
        return [Parent(manifest.store_path, manifest.store_checksum, manifest.store_contents)]
    return manifest.parents if isinstance(manifest, StoreManifest | ExportManifest) else []


def carried_name(parent: Parent) -> str:
    """Where `push` puts a store, inside the folder that points to it."""
    name = parent.path.rpartition("/")[2]
    return f"parents/{digest(parent.path)[:8]}/{name if _stays_inside(name) else 'store'}"


def linked_of(manifest: Manifest) -> Linked | None:
    return manifest.linked if isinstance(manifest, StoreManifest) else None


def own_files(manifest: Manifest) -> Listing:
    """Those that lie in the folder itself."""
    linked = linked_of(manifest)
    return {name: entry for name, entry in manifest.files.items() if not (linked and name in linked.files)}


def contents(manifest: Manifest) -> str:
    """Changes with the rows of a store or of compact shards, but not with a description such as the frame rate."""
    assert isinstance(manifest, StoreManifest | CompactManifest)
    if isinstance(manifest, StoreManifest) and (not manifest.parents or (manifest.merge and manifest.merge.is_flat)):
        return manifest.store.fingerprint
    # Compact shards keep the fingerprint of their store, whichever episodes and frame size they have.
    parents = [parent.contents or parent.checksum for parent in parents_of(manifest)]
    return digest([manifest.store.without_descriptions(), manifest.files, parents])


def seal(manifest: Manifest) -> bytes:
    body = {"format": FORMAT, "format_version": manifest.format_version, **msgspec.to_builtins(manifest)}
    return (json.dumps({**body, "checksum": _checksum(body)}, indent=1) + "\n").encode()


def _checksum(body: Json) -> str:
    return digest({name: value for name, value in body.items() if name != "checksum"})


@lru_cache(2)  # a command reads its output's manifest several times, and a merge of many stores has a long one
def _parsed(data: bytes) -> tuple[object, bool]:
    """A manifest's JSON, and whether its checksum holds."""
    body = json.loads(data)
    return body, isinstance(body, dict) and body.get("checksum") == _checksum(body)


def is_manifest(data: bytes) -> bool:
    return f'"format": "{FORMAT}"'.encode() in data[:64]


def is_export(data: bytes) -> bool:
    """Whether the manifest is that of an export with rows of its own, which `fetch` reads as it reads anyone's."""
    with suppress(ValueError):
        body = _parsed(data)[0] if is_manifest(data) else None
        return isinstance(body, dict) and body.get("kind") == "export" and "parents" not in body
    return False


def is_output(path: Path) -> bool:
    """Whether rl-prep wrote this folder or is writing it. A manifest that was cut short still counts."""
    try:
        with open(path / MANIFEST, "rb") as file:
            ours = is_manifest(file.read(64))
    except OSError:
        ours = False
    return ours or (path / WORK).is_dir()


def _lacks_manifest(path: Place) -> FolderError:
    if isinstance(path, Path) and (path / WORK / RECORDING).exists():
        return FolderError(f"{path} has no episode yet. Open it once its writer has added the first.")
    if read_small(path / UPLOAD) if isinstance(path, Address) else (path / WORK).is_dir():
        return FolderError(f"{path} is unfinished. Run the command that was writing it again, to finish it.")
    if isinstance(path, Address):
        return FolderError(
            f"{path} has no {MANIFEST}. Give the address that `rl-prep push` or `shard` wrote to. For episode data, "
            "start with `rl-prep fetch`."
        )
    problem = "is not a folder that rl-prep wrote" if path.exists() else "does not exist"
    return FolderError(f"{path} {problem}. Give the output folder of `rl-prep fetch`, `build-*` or `shard`.")


def _stays_inside(name: str) -> bool:
    return not {"", ".", ".."} & set(name.split("/")) and "\0" not in name


def read_manifest(path: Place) -> Manifest:
    if (data := read_small(file := path / MANIFEST)) is None:
        raise _lacks_manifest(path)
    damaged = FolderError(f"{file} is damaged or edited. Restore it from a copy, or delete {path} and make it again.")
    try:
        body, is_sound = _parsed(data)
    except ValueError:
        raise damaged from None
    if not isinstance(body, dict) or body.get("format") != FORMAT:
        raise FolderError(
            f"{file} was not written by rl-prep. For episode data, start with `rl-prep fetch {shell_path(path)}`."
        )
    version = body.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise FolderError(
            f"{path} has format version {version}, which is newer than this rl-prep reads ({FORMAT_VERSION}). "
            "Upgrade rl-prep."
        )
    if not is_sound:
        raise damaged
    try:
        manifest: Manifest = msgspec.convert(body, Manifest)
    except msgspec.ValidationError:
        raise damaged from None
    if not all(map(_stays_inside, manifest.files)):
        raise damaged
    if isinstance(path, Address) and linked_of(manifest):
        raise FolderError(
            f"{path} links to videos elsewhere, and a remote folder may not lead outside itself. Upload it with "
            "`rl-prep push`, which takes them along."
        )
    return manifest


def digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=msgspec.to_builtins).encode())


def entry_of(data: bytes) -> FileEntry:
    return FileEntry(len(data), xxhash.xxh3_128_hexdigest(data))


def array_digest(array: Array) -> str:
    return f"{array.shape}{xxhash.xxh3_128_hexdigest(np.ascontiguousarray(array).data)}"


def hash_state(path: Path, size: int, advance: Callable[[int], None] = lambda _: None) -> xxhash.xxh3_128:
    """After a file's first `size` bytes."""
    state, buffer = xxhash.xxh3_128(), memoryview(bytearray(min(size, 1 << 18)))
    with open(path, "rb", buffering=0) as file:
        while done := file.readinto(buffer[:size]):
            state.update(buffer[:done])
            advance(done)
            size -= done
    return state


def hash_file(path: Path) -> str:
    return hash_state(path, sys.maxsize, tick).hexdigest()
