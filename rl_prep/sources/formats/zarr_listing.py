"""Finding the zarr buffers among a source's files, by their names."""

import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from zipfile import BadZipFile, ZipFile

from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import listing, natural
from rl_prep.sources.account import leave_out
from rl_prep.sources.files.errors import reading
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.places.base import ZARR_METADATA, Files, is_hidden, matching
from rl_prep.sources.places.splits import select_split

_METADATA = (*ZARR_METADATA, "zarr.json")
_OF_ARRAYS = (".zarray", "zarr.json")
_ENDS = re.compile(r"(.*/)?meta/episode_ends/(\.zarray|zarr\.json|0)")
_CHUNK = re.compile(r"((?:.*/)?(?:data|meta)/[^/]+)/(c[./])?0([./]0)*")  # the first of an array


@dataclass(frozen=True)
class Buffer:
    archive: str | None  # the zip that it is in
    top: str  # its folder with a final slash, there or in the source; or nothing
    metadata: tuple[str, ...]  # the keys of its metadata files
    size: int
    filled: tuple[str, ...] = ()  # the paths of the arrays whose missing chunks are read as their fill value

    @property
    def file(self) -> str:
        """One that stands for it."""
        return self.archive or self.metadata[0]

    @property
    def described(self) -> dict[str, str]:
        """The key of the metadata of each array, and in version 3 of each group too, by its path."""
        keys = (key for key in self.metadata if posixpath.basename(key) in _OF_ARRAYS)
        return {posixpath.dirname(key.removeprefix(self.top)): key for key in keys}


def tops(names: Collection[str]) -> list[str]:
    """The folders that have `meta/episode_ends`, or else the outermost that have zarr's metadata."""
    if found := [match[1] or "" for name in names if (match := _ENDS.fullmatch(name))]:
        return list(dict.fromkeys(found))
    folders = {name.removesuffix(last) for name in names if (last := name.rpartition("/")[2]) in _METADATA}
    outermost: list[str] = []
    for folder in sorted(folders):
        if not folder.startswith(tuple(outermost)):
            outermost.append(folder)
    return sorted(outermost, key=natural)


def _members(files: Files, archive: str) -> dict[str, int]:
    path = files.path(archive)
    with reading(archive), ZipFile(path) as zipped:
        return {item.filename: item.compress_size for item in zipped.infolist() if not is_hidden(item.filename)}


def _local_members(files: Files, name: str) -> list[str]:
    """A look into a zip that may never be read, so damage is no error here."""
    path = files.path(name) if files.single else files.root.folder / name
    with suppress(BadZipFile, OSError), ZipFile(path) as zipped:
        return zipped.namelist()
    return []


def _is_zarr_zip(files: Files, name: str) -> bool:
    """A zip that does not say so in its name is opened only if that downloads nothing in vain."""
    if not name.lower().endswith(".zip"):
        return False
    if "zarr" in name.lower():
        return True
    if files.remote and not files.single:
        return False
    return bool(tops(_local_members(files, name)))


def find_stores(files: Files) -> dict[str, list[str]]:
    """The files of each zip or folder, by its name. The source itself is `.`."""
    stores = {top.rstrip("/") or ".": [n for n in files.sizes if n.startswith(top)] for top in tops(files.sizes)}
    return stores | {name: [name] for name in files.sizes if _is_zarr_zip(files, name)}


def _matching(archive: str, keys: Iterable[str], patterns: Iterable[str]) -> set[str]:
    inside = {f"{archive}/{key}": key for key in keys}
    return {inside[name] for pattern in patterns for name in matching(pattern, inside)}


def may_match_in_zip(files: Files, pattern: str) -> bool:
    """Whether a pattern of --ignore names something in a zipped buffer. None is downloaded to find that out."""
    archives = [name for name in files.sizes if _is_zarr_zip(files, name)]
    return any(files.remote or _matching(name, _local_members(files, name), [pattern]) for name in archives)


def _not_ignored(archive: str, sizes: Mapping[str, int], patterns: Iterable[str]) -> dict[str, int]:
    """--ignore also names the arrays inside a zip."""
    ignored = _matching(archive, sizes, patterns)
    folders = sorted(posixpath.dirname(key) for key in ignored if posixpath.basename(key) in _OF_ARRAYS)
    leave_out("array", folders, "ignored on request", warning=False)
    return {key: size for key, size in sizes.items() if key not in ignored}


def _buffers_in(files: Files, store: str, names: list[str], ignore: Iterable[str]) -> list[Buffer]:
    archive = store if names == [store] else None
    sizes = _not_ignored(store, _members(files, store), ignore) if archive else {n: files.sizes[n] for n in names}
    buffers = []
    for top in tops(sizes) or [""]:
        own = [key for key in sizes if key.startswith(top)]
        metadata = [key for key in own if posixpath.basename(key) in _METADATA]
        metadata.sort(key=lambda key: (key.count("/"), natural(key)))
        buffers.append(Buffer(archive, top, tuple(metadata), sum(sizes[key] for key in own)))
        described = {top + path for path in buffers[-1].described}
        chunked = {match[1] for key in own if (match := _CHUNK.fullmatch(key))}
        if lost := sorted(chunked - described - set(map(posixpath.dirname, described))) if described else [store]:
            raise DataError(
                f"{lost[0]} has no .zarray or zarr.json that describes its chunks. Copy the buffer again with its "
                "hidden files, or leave that out with --ignore."
            )
    return buffers


def _array_path(buffer: Buffer, name: str) -> str:
    """An array may be named as its column is, by its path in the buffer, or by that in the source."""
    described = buffer.described
    paths = [path for path in described if path and not any(other.startswith(f"{path}/") for other in described)]
    for spelling in (name, f"data/{name}", name.removeprefix(buffer.top)):
        if spelling in paths:
            return spelling
    raise OptionError(f"--fill-missing {name!r} names no array of the buffer. It has: {listing(paths, 40)}.")


def chosen_buffers(files: Files, stores: dict[str, list[str]], options: FetchOptions) -> Iterator[Buffer]:
    packed = [name for name in stores if name.endswith(".zip") and name.removesuffix(".zip") in stores]
    leave_out("file", packed, "the folder of the same name is read instead", warning=False)
    chosen = [name for name in stores if name not in packed]
    if len(chosen) > 1 or options.split or options.config:
        chosen = select_split(files, chosen, options)
    for store in chosen:
        for buffer in _buffers_in(files, store, stores[store], options.ignore):
            yield replace(buffer, filled=tuple(_array_path(buffer, name) for name in options.fill_missing))


def account_for_unread(files: Files, read: Iterable[Buffer], needed: Iterable[str]) -> None:
    """Chunks are too many to list, so their array or their buffer is entered for them."""
    stores, used = find_stores(files), files.used.union(needed)
    arrays = [f"{buffer.top}{path}/" for buffer in read if not buffer.archive for path in buffer.described if path]
    whole = [f"{name}/" for name, own in stores.items() if used.isdisjoint(own)]
    unread: dict[str, None] = {}
    for name in [name for own in stores.values() for name in own if name not in used]:
        if folders := [folder for folder in (*arrays, *whole) if f"{name}/".startswith(folder)]:
            folder = max(folders, key=len)
            unread[name if folder == f"{name}/" else f"{folder}*"] = None
            files.sizes.pop(name, None)
    leave_out("file", unread, "only the chunks of the chosen episodes and columns are read", warning=False)
