"""The episodes that were recorded into a store, and the store as it was after any number of them.

    recorded/journal           one entry of a fixed size for each episode
    recorded/SEGMENT/NNN.rows  a stream's rows, bare and end to end: the columns, then the cameras
    recorded/SEGMENT/texts     a line of JSON for each new text, with its column

Files only ever grow, and an episode exists once its entry does. So a reader needs no lock, and takes whatever the
last whole entry describes. The manifest stays as it is. `Journal.snapshot` gives the one that would list it all.
"""

import json
from collections import defaultdict
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash

from rl_prep.core.arrays import Array
from rl_prep.core.errors import FolderError
from rl_prep.disk.episode_table import EPISODE
from rl_prep.disk.manifest import FileEntry, Listing, StoreManifest
from rl_prep.disk.specs import ArrayFile, ColumnFile, StoreSpec
from rl_prep.disk.system import map_growing
from rl_prep.remote.address import Place
from rl_prep.remote.connect import read_small

FOLDER = "recorded"
JOURNAL = f"{FOLDER}/journal"
ROWS_SUFFIX = ".rows"
CHECK_BYTES = 8


def entry_type(store: StoreSpec) -> np.dtype[Any]:
    """`text_bytes` and the `hashes` are of the segment's files so far, and `check` is of the whole journal up to it."""
    hashes = len(store.names) + 1
    numbers = [(name, "<i8") for name in ("rows", "segment", "num_actions", "text_bytes")]
    return np.dtype(
        [*numbers, ("terminal", "?"), ("has_filler", "?"), ("hashes", "u1", (hashes, 16)), ("check", "<u8")]
    )


def segment_files(store: StoreSpec, segment: int) -> list[str]:
    """In the order of an entry's hashes."""
    streams = range(len(store.names))
    return [f"{FOLDER}/{segment:05d}/{name}" for name in (*(f"{at:03d}{ROWS_SUFFIX}" for at in streams), "texts")]


def frame_shapes(store: StoreSpec) -> list[tuple[int, int, int]]:
    return [(camera.channels, *camera.sizes[0]) for camera in store.cameras]


def row_bytes(store: StoreSpec) -> list[int]:
    columns = [prod(column.shape) * np.dtype(column.dtype).itemsize for column in store.columns]
    return [*columns, *map(prod, frame_shapes(store))]


def check_seed(store: StoreSpec) -> int:
    """It ties the journal to the fetched episodes, and to the streams' names."""
    return xxhash.xxh3_64_intdigest(json.dumps([store.fingerprint, store.names]).encode())


def recorded_in(contents: str) -> int:
    """How many recorded episodes a store had, by its fingerprint then."""
    number = contents.partition("+")[2]
    return int(number) if number.isdecimal() else 0


def _damaged(path: Place, name: str) -> FolderError:
    return FolderError(f"{path} is damaged: {name} is missing or has changed. Restore it from a copy.")


@dataclass(frozen=True)
class Journal:
    path: Place
    manifest: StoreManifest  # as it is on disk
    entries: Array

    @classmethod
    def read(cls, path: Place, manifest: StoreManifest, most: int | None = None) -> "Journal":
        """With at `most` so many episodes. The last entry may be under way, or cut short by a crash."""
        kind, seed = entry_type(manifest.store), check_seed(manifest.store)
        if isinstance(file := path / JOURNAL, Path) and file.is_file():
            data = map_growing(file)
        else:
            data = np.frombuffer(read_small(file) or b"", np.uint8)
        data = data[: None if most is None else most * kind.itemsize]
        entries = data[: len(data) - len(data) % kind.itemsize].view(kind)
        for count in range(len(entries), max(len(entries) - 2, 0), -1):
            checked = data[: count * kind.itemsize - CHECK_BYTES].data
            if xxhash.xxh3_64_intdigest(checked, seed) == entries["check"][count - 1]:
                return cls(path, manifest, entries[:count])
        if most != 0:  # the manifest is written after the first entry
            raise _damaged(path, JOURNAL)
        return cls(path, manifest, entries)

    @property
    def table(self) -> Array:
        """What follows in the store's table of episodes."""
        assert self.manifest.recording
        table = np.zeros(len(self.entries), EPISODE)
        table["id"] = self.manifest.recording.first_id + np.arange(len(table))
        table["rows"], table["terminal"] = self.entries["rows"], self.entries["terminal"]
        table["first_filler" if self.manifest.store.alignment == "into" else "last_filler"] = self.entries["has_filler"]
        return table

    def fingerprint(self, count: int) -> str:
        """The store's, after so many recorded episodes."""
        return f"{int(self.entries['check'][count - 1]):016x}+{count}"

    def segments(self) -> list[tuple[int, Listing]]:
        """The rows and the files of each."""
        store, found = self.manifest.store, []
        lasts = np.flatnonzero(np.diff(self.entries["segment"], append=-1))
        counts = np.diff(np.cumsum(self.entries["rows"])[lasts], prepend=0)
        for entry, rows in zip(self.entries[lasts], counts.tolist(), strict=True):
            sizes = [*(rows * size for size in row_bytes(store)), int(entry["text_bytes"])]
            parts = zip(segment_files(store, int(entry["segment"])), sizes, entry["hashes"], strict=True)
            found.append((rows, {name: FileEntry(size, own.tobytes().hex(), True) for name, size, own in parts}))
        return found

    def _texts(self, segments: list[tuple[int, Listing]]) -> dict[str, list[str]]:
        texts = defaultdict(list)
        for name, entry in (list(files.items())[-1] for _, files in segments):
            data = (read_small(self.path / name) or b"")[: entry.size] if entry.size else b""
            if xxhash.xxh3_128_hexdigest(data) != entry.hash:
                raise _damaged(self.path, name)
            for column, text in json.loads(b"[%s]" % b",".join(data.splitlines())):
                texts[column].append(text)
        return texts

    def snapshot(self) -> StoreManifest:
        replace, manifest, fetched = msgspec.structs.replace, self.manifest, self.manifest.store
        assert manifest.recording
        if not len(self.entries):
            return replace(manifest, recording=None, checksum=manifest.recording.fetched)
        segments, last = self.segments(), self.entries[-1]
        texts, parts = self._texts(segments), [(rows, list(files)) for rows, files in segments]
        columns = [
            replace(
                column,
                texts=(*column.texts, *texts[column.name]),
                files=[*column.files, *(ColumnFile(file=names[at], count=rows, offset=0) for rows, names in parts)],
            )
            for at, column in enumerate(fetched.columns)
        ]
        cameras = []
        for at, (camera, shape) in enumerate(zip(fetched.cameras, frame_shapes(fetched), strict=True), len(columns)):
            files = [ArrayFile(file=names[at], count=rows, offset=0, shape=shape) for rows, names in parts]
            cameras.append(replace(camera, files=[*camera.files, *files]))
        store = replace(
            fetched,
            episodes=fetched.episodes + len(self.entries),
            rows=fetched.rows + sum(rows for rows, _ in parts),
            num_actions=int(last["num_actions"]) or None,
            fingerprint=self.fingerprint(len(self.entries)),
            columns=columns,
            cameras=cameras,
        )
        listed = manifest.files | {name: entry for _, own in segments for name, entry in own.items()}
        return replace(manifest, store=store, files=listed, checksum=store.fingerprint)
