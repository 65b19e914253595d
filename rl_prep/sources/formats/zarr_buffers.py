"""zarr replay buffers, as Diffusion Policy, UMI and DP3 write them: `data/KEY` beside `meta/episode_ends`."""

import posixpath
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from rl_prep.core import names
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import count, listing
from rl_prep.core.progress import note, warn
from rl_prep.sources.episodes import Part, Reader, Source, Steps
from rl_prep.sources.files.arrays import LazyArray, Unread, as_rate
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.kinds import kind_of_name
from rl_prep.sources.files.limits import check_array
from rl_prep.sources.files.views import Stretch
from rl_prep.sources.files.zarr.arrays import ZarrArray, why_unread
from rl_prep.sources.files.zarr.chunks import Place
from rl_prep.sources.files.zarr.codecs import library
from rl_prep.sources.files.zarr.keys import Folder, Keys, open_keys
from rl_prep.sources.formats.contents import Contents
from rl_prep.sources.formats.groups import WHOLE_EPISODES
from rl_prep.sources.formats.zarr_listing import Buffer, account_for_unread, chosen_buffers, find_stores
from rl_prep.sources.mapping import Mapping, roles_as_entries
from rl_prep.sources.offsets import Bounds, find_bounds
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.places.base import Files
from rl_prep.sources.roles import OFFSETS, Roles, usual_roles

_ENDS = "meta/episode_ends"
_MUCH_LARGER = 4  # than other data, for zarr not to be a cache of it
_MOST_UNITS, _ROWS_A_UNIT = 16, 4096  # each unit lists its zip again


@dataclass(frozen=True)
class _Open:
    name: str
    keys: Keys
    stored: dict[str, ZarrArray]  # without the prefix `data/`
    arrays: dict[str, LazyArray]  # and without their padding
    unread: Unread
    bounds: Bounds

    def spans(self, name: str, places: Sequence[int]) -> list[tuple[int, int]] | None:
        """The rows of some episodes in an array. None unless it has one for each step or each observation."""
        fitting = (own for own in (self.bounds.rows, self.bounds.steps) if own.sum() == len(self.arrays[name]))
        if (lengths := next(fitting, None)) is None or name in self.bounds.names:
            return None
        return [
            (int(stop - lengths[at]), int(stop)) for at, stop in zip(places, np.cumsum(lengths)[places], strict=True)
        ]

    def chunks(self, name: str, places: Sequence[int]) -> list[Place]:
        spans = self.spans(name, places) or [(0, len(self.arrays[name]))]
        return list(dict.fromkeys(place for span in spans for place in self.stored[name].places(*span)))


def _without_padding(arrays: dict[str, ZarrArray], given: Roles) -> dict[str, LazyArray]:
    """Arrays that were made in advance, or whose recording broke off, go on after the last episode's end.

    They have one length, or are filled up to whole chunks. One more row is no padding, since that is what ends that
    count inclusively would leave, and they must not shift every episode.
    """
    ends, has_other_bounds = arrays.get(_ENDS), any(given.get(role, (_ENDS,)) != (_ENDS,) for role in OFFSETS)
    if ends is None or not len(ends) or ends.dtype.kind not in "iuf" or has_other_bounds:
        return dict(arrays)
    total = int(ends[-1:].max())
    long = {name: array for name, array in arrays.items() if len(array) >= total and not name.startswith("meta/")}
    if total < 1 or min(map(len, long.values()), default=0) <= total + 1:
        return dict(arrays)
    usual = Counter(map(len, long.values())).most_common(1)[0][0]
    padded = [name for name, array in long.items() if len(array) in (usual, total + -total % array.chunk[0])]
    return {**arrays, **{name: Stretch(arrays[name], 0, total) for name in padded}}


@contextmanager
def _opened(folder: Folder, buffer: Buffer, given: Roles) -> Iterator[_Open]:
    """Each array's own metadata is read. Consolidated metadata only repeats it, and may be out of date."""
    with open_keys(folder, buffer.archive) as keys, ExitStack() as stack:
        stored, unread, described = {}, {}, buffer.described
        for path, key in described.items():
            name = path if path.removeprefix("data/") in described else path.removeprefix("data/")
            with reading(keys.prefix + key):
                if (metadata := keys.json(key)).get("node_type") == "group":
                    continue
                if reason := why_unread(metadata):
                    unread[name] = reason
                    continue
                stored[name] = array = ZarrArray(keys, key, metadata, path in buffer.filled)
            stack.callback(array.chunks.close)
            check_array(array.name, array.shape, array.dtype.itemsize, buffer.size)
        where = (keys.prefix + buffer.top).rstrip("/") or "The buffer"
        needed = [*(found[0] for found in usual_roles(unread).values()), names.main_state(unread), _ENDS]
        for name in (name for name in unread if name in needed):
            raise DataError(
                f"{where}: cannot read {name!r}: {unread[name]}. Save it as plain numbers, or leave it out with "
                "--ignore."
            )
        with reading(where):
            bounds = find_bounds(where, arrays := _without_padding(stored, given), given)
        if not bounds:
            raise DataError(
                f"{where} has no {_ENDS}. Name the array that gives the episodes' bounds with --column "
                "episode_starts=, episode_ends= or episode_lengths=."
            )
        yield _Open(where, keys, stored, arrays, unread, bounds)


@dataclass(frozen=True)
class _Downloaded:
    reader: Reader

    def has(self, name: str) -> bool:
        return self.path(name).is_file()

    def path(self, name: str) -> Path:
        return self.reader.root.path(name)


def _episodes(opened: _Open, parts: Sequence[Part]) -> Iterator[Steps]:
    places, total = [part.place[1] for part in parts], len(opened.bounds.rows)
    spans = {name: opened.spans(name, places) for name in opened.arrays if name not in opened.bounds.names}
    once = {name: opened.arrays[name] for name in spans if not spans[name] and len(opened.arrays[name]) == total}
    unfit = dict.fromkeys(spans.keys() - once.keys(), "not one entry for each step or for each episode")
    unread = {**opened.unread, **{name: reason for name, reason in unfit.items() if not spans[name]}}
    for at, part in enumerate(parts):
        stretches = {name: own[at] for name, own in spans.items() if own}
        arrays = {name: Stretch(opened.arrays[name], start, stop - start) for name, (start, stop) in stretches.items()}
        yield Steps(part, arrays, {name: array[places[at] : places[at] + 1] for name, array in once.items()}, unread)


@dataclass(frozen=True)
class Buffers(Reader):
    """A part's place is its buffer, and its number there."""

    given: Roles

    def read(self, parts: Sequence[Part], wanted: Collection[str] | None) -> Iterator[Steps]:
        with _opened(_Downloaded(self), parts[0].place[0], self.given) as opened:
            yield from _episodes(opened, parts)


def _look(files: Files, given: Roles, part: Part) -> Iterator[Steps]:
    """Arrays of uint8 pictures are known by their shape, so a camera that is not wanted is never read."""
    with _opened(files, part.place[0], given) as opened:
        blank = {
            name: np.broadcast_to(np.uint8(0), (len(opened.arrays[name]), *array.shape[1:]))
            for name, array in opened.stored.items()
            if array.dtype == np.uint8 and len(array.shape) > 3
        }
        yield from _episodes(replace(opened, arrays=opened.arrays | blank), [part])


def _chunk_files(files: Files, given: Roles, parts: Sequence[Part], wanted: Collection[str]) -> list[str]:
    """All are looked for before any is downloaded. Those of a zip come with it."""
    keys, buffers = [], list(dict.fromkeys(part.place[0] for part in parts))
    for buffer in buffers:
        places = [part.place[1] for part in parts if part.place[0] == buffer]
        with _opened(files, buffer, given) as opened:
            for name, array in opened.stored.items():
                if name in (*wanted, *opened.bounds.names) or len(array) == len(opened.bounds.rows):
                    found = list(array.files(chunks := opened.chunks(name, places)))
                    keys += [] if buffer.archive else found
                    if array.fills:
                        with reading(array.name):
                            missing = sum(not array.chunks.has(place) for place in chunks)
                        share = f"{missing:,} of {count(len(chunks), 'chunk')}"
                        note(f"{array.name} lacks {share}, read as its fill value {array.fill_value}.")
    account_for_unread(files, buffers, keys)
    return keys


def _has_enough(episodes: int, options: FetchOptions) -> bool:
    if options.max_episodes and len(options.choose(range(episodes), strict=False)) == options.max_episodes:
        return True
    return bool(options.id_ranges) and max(last for _, last in options.id_ranges) < episodes


def _fps(opened: _Open, buffer: Buffer) -> float | None:
    for key in buffer.metadata:
        if key.removeprefix(buffer.top) in (".zattrs", "zarr.json"):
            stated = opened.keys.json(key)
            attributes = stated if posixpath.basename(key) == ".zattrs" else stated.get("attributes")
            return as_rate(attributes.get("fps")) if isinstance(attributes, dict) else None
    return None


def open_source(contents: Contents) -> Source | None:
    files, options = contents.files, contents.options
    given, stores = options.roles, find_stores(files)
    own = {name for store in stores.values() for name in store}
    others = sum(
        size for name, size in files.sizes.items() if name not in own and kind_of_name(name) not in (None, "text")
    )
    if not own or (sum(files.sizes[name] for name in own) < _MUCH_LARGER * others and "format" not in options.entries):
        return None
    library("zarr")  # before anything large is downloaded
    mapping = Mapping().offer(WHOLE_EPISODES | {"alignment": "from"}, "format", "a replay buffer")
    parts, rows, forms = list[Part](), 0, dict[str, set[tuple[str, tuple[int, ...]]]]()
    for buffer in chosen_buffers(files, stores, options):
        files.get([buffer.archive] if buffer.archive else buffer.metadata)
        with _opened(files, buffer, given) as opened:
            if extra := max(len(array) - len(opened.arrays[name]) for name, array in opened.stored.items()):
                warn(
                    f"{opened.name} goes on for {count(extra, 'row')} after its last episode's end. They are left out."
                )
            forms[opened.name] = {
                (name, array.shape[1:]) for name, array in opened.stored.items() if "meta/" not in name
            }
            mapping.offer(roles_as_entries(dict.fromkeys(OFFSETS, ()) | opened.bounds.roles), "name")
            mapping.offer({"fps": fps} if (fps := _fps(opened, buffer)) else {}, "name")
            parts += [Part(buffer.file, (buffer, at), len(parts) + at) for at in range(len(opened.bounds.rows))]
            rows += int(opened.bounds.rows.sum())
        if differing := forms[opened.name] ^ next(iter(forms.values())):
            raise OptionError(
                f"{files.label} holds several zarr buffers, and {next(iter(forms))} and {opened.name} differ in "
                f"{listing(sorted({name for name, _ in differing}))}. Choose one with --subdir, or use --ignore."
            )
        if _has_enough(len(parts), options):
            break
    if len(forms) > 1:
        note(f"The episodes are numbered through {listing(forms)}, in that order.")
    return Source(
        title="zarr replay buffer",
        files=files,
        reader=Buffers(files.root, given),
        parts=parts,
        mapping=mapping,
        listed=True,
        per_unit=-(-len(parts) // min(rows // _ROWS_A_UNIT + 1, _MOST_UNITS)),
        look=partial(_look, files, given),
        needs=partial(_chunk_files, files, given),
    )
