"""An episode's identity: the store that first held it, and its id there. Merging and sharding carry it along."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

import numpy as np
import xxhash

from rl_prep.core.arrays import Array
from rl_prep.core.draws import bits, key
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.errors import DataError
from rl_prep.disk.folder import Folder
from rl_prep.disk.manifest import StoreManifest, digest

ORIGINS_FILE = "origins.npy"
ORIGIN = np.dtype(
    [
        ("id", "<i8"),
        ("source", "<i8"),  # the store that first held it, as a place in the list of names
        ("source_episode", "<i8"),  # its id there
        ("recording", "<u8"),  # a hash of the files that were fetched into that store, or of all recorded up to it
        ("part", "<u8"),  # a hash of the store with which --val splits it, which is that one too
        ("part_episode", "<i8"),  # its id in that one; a recorded episode's number counts from FIRST_RECORDED
        ("content", "<u8"),  # a hash of some of its rows, or 0 until it is first merged
    ]
)

FIRST_RECORDED = -(1 << 62)

_HASHED_ROWS, _CHUNK_VALUES = 8, 1 << 21


def plain_path(folder: Folder) -> Path:
    """For naming a source after its folder, wherever that lies."""
    path = folder.path
    return Path(os.path.abspath(path) if isinstance(path, Path) else f"{path.root}/{path.key}")


@dataclass(frozen=True)
class Origins:
    names: Sequence[str]
    table: Array  # an ORIGIN for each episode
    above: Path  # the folders that tell these names from others of the same spelling

    @staticmethod
    def first_held(folder: Folder, fingerprint: str, ids: Array) -> "Origins":
        manifest, path = folder.manifest, plain_path(folder)
        # On the Hub, the source's fingerprint is that of all its splits, each of which counts its episodes from 0.
        files: object = fingerprint
        if isinstance(manifest, StoreManifest):
            files = [manifest.options.get(name) or None for name in ("config", "split", "subdir", "ignore")]
        table = np.zeros(len(ids), ORIGIN)
        table["id"] = table["source_episode"] = ids
        table["recording"] = key(manifest.source.fingerprint, digest(files))
        journal = folder.journal
        table["part"], table["part_episode"] = key(journal.manifest.store.fingerprint if journal else fingerprint), ids
        if journal:
            recorded, checks = table[-len(journal.entries) :], journal.entries["check"]
            recorded["recording"], recorded["part_episode"] = checks, FIRST_RECORDED + np.arange(len(checks))
            if len(recorded) == len(table):
                table["part"] = checks[0]
        return Origins([path.name], table, path.parent)

    @staticmethod
    def joined(parts: Sequence["Origins"], id_shifts: Sequence[int]) -> "Origins":
        """End to end. A source that two of them share stays one source."""
        numbers: dict[tuple[int, str], int] = {}
        sources, tables = [], []
        for part, shift in zip(parts, id_shifts, strict=True):
            present, firsts, places = np.unique(part.table["source"], return_index=True, return_inverse=True)
            own = list(zip(part.table["part"][firsts].tolist(), (part.names[at] for at in present), strict=True))
            sources += [(source[1], part) for source in own if source not in numbers]
            tables.append(table := part.table.copy())
            table["source"] = np.array([numbers.setdefault(source, len(numbers)) for source in own])[places]
            table["id"] += shift
        return Origins(_told_apart(sources), np.concatenate(tables), parts[0].above)

    def as_one_part(self, fingerprint: str, ids: Array) -> "Origins":
        """The same episodes, as those of a store that has these ids and is split as a whole."""
        table = self.table.copy()
        table["id"], table["part"], table["part_episode"] = ids, key(fingerprint), ids
        return replace(self, table=table)

    def of(self, ids: Array) -> Array:
        """The table's entries for some of its episodes, in its own order."""
        return self.table[np.isin(self.table["id"], ids)]

    def with_contents(self, chosen: EpisodeSet) -> "Origins":
        """With the `content` of the chosen episodes."""
        table = self.table.copy()
        unknown = np.isin(table["id"], chosen.episodes.ids) & (table["content"] == 0)
        table["content"][unknown] = list(_contents(chosen.where(np.isin(chosen.episodes.ids, table["id"][unknown]))))
        return replace(self, table=table)


def _told_apart(sources: list[tuple[str, Origins]]) -> list[str]:
    """Names from an earlier merge stay. The others get as many of the folders above as it takes."""
    kept: dict[str, int] = {}
    for place, (name, part) in enumerate(sources):
        if len(part.names) > 1:
            kept.setdefault(name, place)
    paths = {at: (*part.above.parts, name) for at, (name, part) in enumerate(sources) if kept.get(name) != at}
    taken = {*kept, *(name.rpartition("/")[2] for name in kept)}
    for depth in range(1, max(map(len, paths.values()), default=1) + 1):
        new = {at: "/".join(path[-depth:]) for at, path in paths.items()}
        if len(set(new.values()) - taken) == len(new):
            break
    else:
        new = {at: f"{path[-1]}-{at}" for at, path in paths.items()}
    return [new.get(at, name) for at, (name, _) in enumerate(sources)]


def _contents(chosen: EpisodeSet) -> Iterator[int]:
    """They do not depend on the alignment or on the columns' names and types. A frame counts where nothing else can."""
    episodes = chosen.episodes
    state, action = chosen.columns.get(chosen.state or ""), chosen.columns.get(chosen.roles.get("action", ""))
    camera = None if state or action else next(iter(chosen.cameras.values()), None)
    size = _HASHED_ROWS * sum(prod(column.shape) for column in (state, action) if column)
    step = max(_CHUNK_VALUES // max(size, 1), 1)
    for start in range(0, len(episodes), step):
        places = np.arange(start, min(start + step, len(episodes)))[:, None]
        lengths = episodes.lengths[places]
        rows = episodes.starts[places] + np.arange(_HASHED_ROWS) * lengths // _HASHED_ROWS
        values = [lengths, *([state.take(rows)] if state else [])]
        values += [action.take(episodes.action_rows(places, rows, "from"))] if action else []
        with np.errstate(over="ignore"):
            lines = np.hstack([own.reshape(len(places), -1).astype(np.float32) for own in values])
        for line, middle in zip(lines, rows[:, _HASHED_ROWS // 2], strict=True):
            try:
                frame = np.ascontiguousarray(next(camera.decode(middle[None]))).tobytes() if camera else b""
            except DataError:  # `inspect` names such frames, and they need not stop a merge
                frame = b""
            yield xxhash.xxh3_64_intdigest(line.tobytes() + frame) | 1


def are_recorded(table: Array) -> Array:
    return np.asarray(table["part_episode"] < FIRST_RECORDED // 2)


def episode_keys(table: Array, field: str) -> Array:
    """A number for each episode, made of its first id and its `recording` or its `content`."""
    keys: Array = bits(0, table["source_episode"]) ^ table[field]
    return keys


def _repeats(table: Array, owners: Array, field: str) -> Iterator[tuple[Array, Array]]:
    """For each pair of sources, the places of episodes that have the key of an earlier owner's, and of those."""
    _, firsts, places = np.unique(episode_keys(table, field), return_index=True, return_inverse=True)
    earlier = firsts[places]
    later = np.flatnonzero(owners[earlier] != owners)
    pairs = table["source"][later] * len(table) + table["source"][earlier[later]]
    for pair in np.unique(pairs):
        yield later[pairs == pair], earlier[later[pairs == pair]]


def copies(table: Array, owners: Array) -> Iterator[tuple[Array, Array, bool]]:
    """Places of episodes that an earlier owner has too, the places of those, and whether that is certain.

    It is where they have one id in the same files. A source that has grown or was copied shows only in the contents,
    and as short episodes can agree by chance, it takes most of the ids that two stores share.
    """
    for later, earlier in _repeats(table, owners, "recording"):
        yield later, earlier, True
    for later, earlier in _repeats(table, owners, "content"):
        one, other = (table["source_episode"][table["source"] == table["source"][at[0]]] for at in (later, earlier))
        if 2 * len(later) > len(np.intersect1d(one, other)):
            yield later, earlier, False
