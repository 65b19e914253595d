"""Reading the episodes of zarr buffers."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rl_prep.core.errors import DataError
from rl_prep.sources.files.arrays import Arrays, LazyArray, Unread
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.limits import check_array
from rl_prep.sources.files.views import Stretch
from rl_prep.sources.files.zarr.arrays import ZarrArray, why_unread
from rl_prep.sources.files.zarr.chunks import Place
from rl_prep.sources.files.zarr.keys import Folder, Keys, open_keys
from rl_prep.sources.readers.array_files import end_flags
from rl_prep.sources.readers.arrays import ArrayReader
from rl_prep.sources.readers.bounded_episodes import BoundedEpisodes
from rl_prep.sources.readers.bounds import Bounds, find_bounds
from rl_prep.sources.readers.source import Unit
from rl_prep.sources.readers.zarr_listing import Buffer
from rl_prep.sources.roles import BOUND_ROLES, Roles

_ENDS = "meta/episode_ends"


@dataclass(frozen=True)
class OpenBuffer:
    name: str
    keys: Keys
    arrays: Mapping[str, ZarrArray]  # without the prefix `data/`
    unread: Unread


@contextmanager
def open_buffer(folder: Folder, buffer: Buffer) -> Iterator[OpenBuffer]:
    """Each array's own metadata is read. Consolidated metadata only repeats it, and may be out of date."""
    with open_keys(folder, buffer.archive) as keys, ExitStack() as stack:
        arrays, unread, described = {}, {}, buffer.described
        for path, key in described.items():
            name = path if path.removeprefix("data/") in described else path.removeprefix("data/")
            with reading(keys.prefix + key):
                if (metadata := keys.json(key)).get("node_type") == "group":
                    continue
                if reason := why_unread(metadata):
                    unread[name] = reason
                    continue
                arrays[name] = array = ZarrArray(keys, key, metadata, path in buffer.filled)
            stack.callback(array.chunks.close)
            check_array(array.name, array.shape, array.dtype.itemsize, buffer.size)
        yield OpenBuffer((keys.prefix + buffer.top).rstrip("/") or "The buffer", keys, arrays, unread)


def without_padding(arrays: Mapping[str, ZarrArray], given: Roles) -> dict[str, LazyArray]:
    """Arrays that were made in advance, or whose recording broke off, go on after the last episode's end.

    They have one length, or are filled up to whole chunks. One more row is no padding, since that is what ends that
    count inclusively would leave, and they must not shift every episode.
    """
    ends = arrays.get(_ENDS)
    if ends is None or not len(ends) or ends.dtype.kind not in "iuf" or any(role in given for role in BOUND_ROLES):
        return dict(arrays)
    total = int(ends[-1:].max())
    long = {name: array for name, array in arrays.items() if len(array) >= total and not name.startswith("meta/")}
    if total < 1 or min(map(len, long.values()), default=0) <= total + 1:
        return dict(arrays)
    usual = Counter(map(len, long.values())).most_common(1)[0][0]
    padded = [name for name, array in long.items() if len(array) in (usual, total + -total % array.chunk[0])]
    return {**arrays, **{name: Stretch(arrays[name], 0, total) for name in padded}}


def bounds_of(opened: OpenBuffer, arrays: Arrays, given: Roles) -> Bounds:
    with reading(opened.name):
        if bounds := find_bounds(opened.name, arrays, given):
            return bounds
    raise DataError(
        f"{opened.name} has no meta/episode_ends. Name the array that gives the episodes' bounds with --column "
        "episode_starts=, episode_ends= or episode_lengths=."
    )


def cut(arrays: Arrays, bounds: Bounds, given: Roles) -> BoundedEpisodes:
    return BoundedEpisodes(arrays, bounds, end_flags(arrays, given), hold=False)


def chunks_of(array: ZarrArray, length: int, bounds: Bounds, places: list[int]) -> list[Place]:
    """The chunks that hold some episodes of an array. `length` is without padding."""
    each = next((each for each in (bounds.steps, bounds.steps + 1) if each.sum() == length), None)
    stops = np.cumsum(bounds.steps if each is None else each).tolist()
    spans = [(0, length)] if each is None else [(stops[at] - int(each[at]), stops[at]) for at in places]
    return list(dict.fromkeys(place for span in spans for place in array.places(*span)))


@dataclass(frozen=True)
class ZarrEpisodes(ArrayReader):
    """An episode's place in a unit is `B:E`: its buffer's number, and its own number there."""

    buffers: tuple[Buffer, ...]
    given: Roles

    def has(self, name: str) -> bool:
        return self.root.path(name).is_file()

    def path(self, name: str) -> Path:
        return self.root.path(name)

    def episodes(self, unit: Unit) -> Iterator[tuple[int | None, Arrays]]:
        with open_buffer(self, self.buffers[int(unit.episodes[0][1].partition(":")[0])]) as opened:
            arrays = without_padding(opened.arrays, self.given)
            episodes = cut(arrays, bounds_of(opened, arrays, self.given), self.given)
            for episode, place in unit.episodes:
                yield episode, episodes[int(place.partition(":")[2])]
