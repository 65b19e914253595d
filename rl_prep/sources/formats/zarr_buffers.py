"""zarr replay buffers, as Diffusion Policy, UMI and DP3 write them: `data/KEY` beside `meta/episode_ends`."""

import posixpath
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np

from rl_prep.core import names
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import count, listing
from rl_prep.core.progress import note, warn
from rl_prep.sources.account import leave_out
from rl_prep.sources.files.arrays import Arrays
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.frames import are_float_frames
from rl_prep.sources.files.kinds import kind_of_name
from rl_prep.sources.files.zarr.arrays import ZarrArray
from rl_prep.sources.files.zarr.chunks import Place
from rl_prep.sources.files.zarr.codecs import library
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.places.base import Files
from rl_prep.sources.places.splits import select_split
from rl_prep.sources.readers.array_files import given_roles
from rl_prep.sources.readers.arrays import look_at
from rl_prep.sources.readers.bounds import Bounds
from rl_prep.sources.readers.choose_layout import choose_layout
from rl_prep.sources.readers.layout import Layout
from rl_prep.sources.readers.source import Source, Unit
from rl_prep.sources.readers.survey import Survey
from rl_prep.sources.readers.zarr_episodes import (
    OpenBuffer,
    ZarrEpisodes,
    bounds_of,
    chunks_of,
    cut,
    open_buffer,
    without_padding,
)
from rl_prep.sources.readers.zarr_listing import Buffer, buffers_in, find_stores
from rl_prep.sources.roles import BOUND_ROLES, KEYS, Roles, usual_roles

_MUCH_LARGER = 4  # than other data, for zarr not to be a cache of it
_MOST_UNITS, _ROWS_A_UNIT = 16, 4096  # each unit lists its zip again


@dataclass(frozen=True)
class _Part:
    """A buffer, with its episodes."""

    buffer: Buffer
    opened: OpenBuffer
    arrays: Arrays  # without their padding
    bounds: Bounds
    first_id: int

    @property
    def ids(self) -> range:
        return range(self.first_id, self.first_id + len(self.bounds.rows))


def recognises(survey: Survey) -> bool:
    sizes = survey.files.sizes
    own = {name for store in find_stores(survey.files).values() for name in store}
    others = sum(size for name, size in sizes.items() if name not in own and kind_of_name(name) not in (None, "text"))
    return bool(own) and sum(sizes[name] for name in own) >= _MUCH_LARGER * others


def _array_path(buffer: Buffer, name: str) -> str:
    """An array may be named as its column is, by its path in the buffer, or by that in the source."""
    described = buffer.described
    paths = [path for path in described if path and not any(other.startswith(f"{path}/") for other in described)]
    for spelling in (name, f"data/{name}", name.removeprefix(buffer.top)):
        if spelling in paths:
            return spelling
    raise OptionError(f"--fill-missing {name!r} names no array of the buffer. It has: {listing(paths, 40)}.")


def _buffers(files: Files, stores: dict[str, list[str]], options: FetchOptions) -> Iterator[Buffer]:
    packed = [name for name in stores if name.endswith(".zip") and name.removesuffix(".zip") in stores]
    leave_out("file", packed, "the folder of the same name is read instead", warning=False)
    chosen = [name for name in stores if name not in packed]
    if len(chosen) > 1 or options.split or options.config:
        chosen = select_split(files, chosen, options)
    for store in chosen:
        for buffer in buffers_in(files, store, stores[store], options.ignore):
            yield replace(buffer, filled=tuple(_array_path(buffer, name) for name in options.fill_missing))


def _open(files: Files, buffer: Buffer, first_id: int, given: Roles, stack: ExitStack) -> _Part:
    files.get([buffer.archive] if buffer.archive else buffer.metadata)
    opened = stack.enter_context(open_buffer(files, buffer))
    needed = [*(found[0] for found in usual_roles(opened.unread).values()), names.main_state(opened.unread)]
    for name in (name for name in opened.unread if name in (*needed, "meta/episode_ends")):
        raise DataError(
            f"{opened.name}: cannot read {name!r}: {opened.unread[name]}. Save it as plain numbers, or leave it out "
            "with --ignore."
        )
    arrays = without_padding(opened.arrays, given)
    if extra := [len(array) - len(arrays[name]) for name, array in opened.arrays.items() if arrays[name] is not array]:
        warn(f"{opened.name} goes on for {count(max(extra), 'row')} after its last episode's end. They are left out.")
    return _Part(buffer, opened, arrays, bounds_of(opened, arrays, given), first_id)


def _has_enough(episodes: int, options: FetchOptions) -> bool:
    if options.max_episodes and len(options.choose(range(episodes), strict=False)) == options.max_episodes:
        return True
    return bool(options.id_ranges) and max(last for _, last in options.id_ranges) < episodes


def _check_alike(files: Files, first: _Part, other: _Part) -> None:
    ours, theirs = (
        {(name, array.shape[1:]) for name, array in part.opened.arrays.items() if not name.startswith("meta/")}
        for part in (first, other)
    )
    if ours != theirs:
        raise OptionError(
            f"{files.label} holds several zarr buffers, and {first.opened.name} and {other.opened.name} differ in "
            f"{listing(sorted({name for name, _ in ours ^ theirs}))}. Choose one with --subdir, or use --ignore."
        )


def _layout(part: _Part, places: list[int], options: FetchOptions) -> Layout:
    """Arrays of uint8 pictures are known by their shape, so a camera that is not wanted is never read."""
    given = given_roles(options)
    blank = {
        name: np.broadcast_to(np.uint8(0), (len(part.arrays[name]), *array.shape[1:]))
        for name, array in part.opened.arrays.items()
        if array.dtype == np.uint8 and len(array.shape) > 3
    }
    episodes = cut({**part.arrays, **blank}, part.bounds, given)
    unused = dict.fromkeys(episodes.unused, "not one entry for each step or for each episode")
    sample = look_at(episodes[max(places, key=lambda at: part.bounds.rows[at])], unused, options)
    sample.account()
    for name, reason in part.opened.unread.items():
        leave_out("array", [name], reason, warning=True if "codec" in reason else None)
    if episodes.once:
        note(f"There is one value an episode in {listing(episodes.once)}. It is repeated on the episode's rows.")
    return choose_layout(
        "zarr replay buffer",
        sample.rows,
        replace(options, column={role: chosen for role, chosen in given.items() if role not in BOUND_ROLES}),
        alignment="from",
        whole_episodes=True,
        ignored_roles=(*BOUND_ROLES, *KEYS),
        use_next=not sample.has_last,
        float_frames=[name for name, rows in sample.rows.items() if are_float_frames(name, rows)],
    )


def _say_filled(array: ZarrArray, chunks: list[Place]) -> None:
    with reading(array.name):
        missing = sum(not array.chunks.has(place) for place in chunks)
    note(f"{array.name} lacks {missing:,} of {count(len(chunks), 'chunk')}, read as its fill value {array.fill_value}.")


def _get_chunks(files: Files, part: _Part, places: list[int], layout: Layout) -> None:
    """All are looked for before any is downloaded."""
    wanted = {*layout.shapes, *layout.cameras, *layout.next_columns.values()}
    needed = {
        array: chunks_of(array, len(part.arrays[name]), part.bounds, places)
        for name, array in part.opened.arrays.items()
        if name in wanted or name in part.bounds.names or len(array) == len(part.ids)
    }
    keys = [key for array, chunks in needed.items() for key in array.files(chunks)]
    if not part.buffer.archive:
        files.get(keys)
    for array, chunks in needed.items():
        if array.fills:
            _say_filled(array, chunks)


def _units(number: int, part: _Part, places: list[int]) -> list[Unit]:
    shares = min(int(part.bounds.rows[places].sum()) // _ROWS_A_UNIT + 1, _MOST_UNITS, len(places))
    return [
        Unit(part.buffer.file, tuple((part.first_id + at, f"{number}:{at}") for at in share.tolist()))
        for share in np.array_split(places, shares)
    ]


def _account_for_unread(files: Files, stores: dict[str, list[str]], parts: list[_Part]) -> None:
    """Chunks are too many to list, so their array or their buffer is entered for them."""
    read = [part.buffer for part in parts if not part.buffer.archive]
    arrays = [f"{buffer.top}{path}/" for buffer in read for path in buffer.described if path]
    whole = [f"{name}/" for name, own in stores.items() if files.used.isdisjoint(own)]
    unread: dict[str, None] = {}
    for name in [name for own in stores.values() for name in own if name not in files.used]:
        if folders := [folder for folder in (*arrays, *whole) if f"{name}/".startswith(folder)]:
            folder = max(folders, key=len)
            unread[name if folder == f"{name}/" else f"{folder}*"] = None
            files.sizes.pop(name, None)
    leave_out("file", unread, "only the chunks of the chosen episodes and columns are read", warning=False)


def _fps(part: _Part) -> float | None:
    for key in part.buffer.metadata:
        if key.removeprefix(part.buffer.top) in (".zattrs", "zarr.json"):
            stated = part.opened.keys.json(key)
            attributes = stated if posixpath.basename(key) == ".zattrs" else stated.get("attributes")
            fps = attributes.get("fps") if isinstance(attributes, dict) else None
            return float(fps) if isinstance(fps, int | float) and 0 < fps < float("inf") else None
    return None


def open_source(survey: Survey) -> Source:
    library("zarr")  # before anything large is downloaded
    files, options, given = survey.files, survey.options, given_roles(survey.options)
    stores, total = find_stores(files), 0
    parts: list[_Part] = []
    with ExitStack() as stack:
        for buffer in _buffers(files, stores, options):
            parts.append(_open(files, buffer, total, given, stack))
            if _has_enough(total := parts[-1].ids.stop, options):
                break
        ids = options.choose(range(total)).tolist()
        chosen = [(part, own) for part in parts if (own := [id - part.first_id for id in ids if id in part.ids])]
        layout, fps = _layout(*chosen[0], options), _fps(chosen[0][0])
        for part, places in chosen:
            _check_alike(files, chosen[0][0], part)
            _get_chunks(files, part, places, layout)
    if len(parts) > 1:
        note(f"The episodes are numbered through {listing(part.opened.name for part in parts)}, in that order.")
    _account_for_unread(files, stores, parts)
    reader = ZarrEpisodes(files.root, layout, tuple(part.buffer for part, _ in chosen), given)
    units = [unit for number, (part, places) in enumerate(chosen) for unit in _units(number, part, places)]
    return Source(files, reader, units, fps=fps, selected=True)
