"""Joining episode sets: which of their streams are the same one, and laying those end to end."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from math import prod

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.episode_set import EpisodeSet, column_chunks
from rl_prep.core.episodes import Episodes
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import count, listing, shape_text
from rl_prep.core.mixes import Own
from rl_prep.core.names import SOURCE, SOURCE_EPISODE, SOURCE_STEP
from rl_prep.core.ranges import Parts
from rl_prep.core.streams import Chain, InMemory, Stream
from rl_prep.disk.camera import Camera
from rl_prep.disk.column import Column
from rl_prep.disk.specs import MergeSpec, StoreSpec

SAME_RATE = 1.01  # so that 29.97 steps a second go with 30


class _Mismatch(Exception):
    """Why some streams cannot be one."""


@dataclass
class Matching:
    """Each list has an entry for each of the stores, which go by labels."""

    stores: Mapping[str, EpisodeSet]
    rename: Mapping[str, str]
    pad: bool = False
    pad_to: int | None = None
    streams: dict[str, list[str | None]] = field(default_factory=dict)  # as in `MergeSpec`, and so are the next two
    dimensions: dict[str, tuple[str, ...]] = field(default_factory=dict)
    places: dict[str, list[tuple[int, ...]]] = field(default_factory=dict)
    widths: dict[str, int] = field(default_factory=dict)
    owns: dict[str, list[Own]] = field(default_factory=dict)  # with `pad`, each store's part of a vector or camera
    roles: dict[str, str] = field(default_factory=dict)
    unmatched: dict[str, str] = field(default_factory=dict)  # with the reason
    needed: list[str] = field(default_factory=list)  # those of them that batches hold unasked

    def match(self, drop: Collection[str]) -> None:
        """Actions, rewards, terminals and lone cameras go together whatever they are called, and others by name."""
        sets = list(self.stores.values())
        free = [[name for name in own.streams if not {name, self._named(name)} & set(drop)] for own in sets]
        for role in ("action", "reward", "terminal"):
            own = [one.roles.get(role) for one in sets]
            own = [name if name in left else None for name, left in zip(own, free, strict=True)]
            if any(own) and (name := self._join(own, free, role)) in self.streams:
                self.roles[role] = name
        for role in ("state", "task") if self.pad else ():
            own = [one.state if role == "state" else one.task.name if one.task else None for one in sets]
            if any(own := [name if name in left else None for name, left in zip(own, free, strict=True)]):
                self._join(own, free, role)
        for is_depth in (False, True):
            cameras = [
                [name for name in left if name in own.cameras and own.cameras[name].is_depth == is_depth]
                for own, left in zip(sets, free, strict=True)
            ]
            is_renamed = self.pad and any(name in self.rename for names in cameras for name in names)
            if (
                any(cameras)
                and all(len(names) == 1 or (self.pad and not names) for names in cameras)
                and not is_renamed
            ):
                self._join([names[0] if names else None for names in cameras], free)
        by_name = [{self._named(name): name for name in left} for left in free]
        for name in dict.fromkeys(name for names in by_name for name in names):
            self._join([names.get(name) for names in by_name], free)

    def _named(self, name: str) -> str:
        return self.rename.get(name, name)

    def _join(self, own: list[str | None], free: list[list[str]], role: str | None = None) -> str:
        name, sets = self._named(next(filter(None, own))), list(self.stores.values())
        for part, left in zip(own, free, strict=True):
            left[:] = [other for other in left if other != part]
        try:
            if name in self.streams or name in (SOURCE, SOURCE_EPISODE):
                raise _Mismatch("the merge has another stream of that name, so keep it with --rename")
            present = {label: part for label, part in zip(self.stores, own, strict=True) if part}
            is_camera = any(part in self.stores[label].cameras for label, part in present.items())
            # A store without terminals inside its episodes has none set, and an unedited one has its own steps.
            has_stand_in = role in ("terminal", "state", "task") or name == SOURCE_STEP or (self.pad and is_camera)
            if not has_stand_in and (lacking := [label for label in self.stores if label not in present]):
                raise _Mismatch(
                    f"missing from {listing(lacking, 3)}" + ", or under a name that needs --rename" * (not role)
                )
            if self.pad:
                self._pad(name, present, role)
            else:
                self._line_up(name, present, role == "action")
            self.streams[name] = own
        except _Mismatch as reason:
            self.unmatched[name] = str(reason)
            if role not in (None, "task") or any(
                part and (part in one.cameras or part == one.state) for part, one in zip(own, sets, strict=True)
            ):
                self.needed.append(name)
        return name

    def _pad(self, name: str, own: Mapping[str, str], role: str | None) -> None:
        """Vectors that do not line up start at place 0."""
        streams = {label: self.stores[label].streams[part] for label, part in own.items()}
        first, is_padded = next(iter(streams.values())), any(own[label] in self.stores[label].padded for label in own)
        are_vectors = all(
            len(stream.shape) < 2 and not stream.texts for stream in streams.values() if not stream.is_camera
        )
        owns = {
            label: Own(1) if stream.is_camera else Own(prod(stream.shape), stream.dimensions)
            for label, stream in streams.items()
        }
        try:
            if not first.is_camera and (is_padded or (role == "state" and are_vectors and len(own) < len(self.stores))):
                raise _Mismatch
            self._line_up(name, own, role == "action")
            if not (first.is_camera or (role in ("action", "state") and are_vectors and first.shape)):
                return
            if united := self.dimensions.get(name):
                owns = dict.fromkeys(own, Own(len(united), united))
        except _Mismatch:
            forms = {_form(stream, role == "action", sized=False): label for label, stream in streams.items()}
            if len(forms) > 1:
                raise _Mismatch(listing(f"{label} has {form}" for form, label in forms.items())) from None
            if first.is_camera or not are_vectors or any(stream.padding.any() for stream in streams.values()):
                raise
        self.owns[name], widest = (
            [owns.get(label, Own(0)) for label in self.stores],
            max(own.width for own in owns.values()),
        )
        if first.is_camera:
            return
        self.widths[name] = self.pad_to if self.pad_to and role in ("action", "state") else widest
        if self.widths[name] < widest:
            label = next(label for label, one in owns.items() if one.width == widest)
            raise OptionError(
                f"--pad-to {self.pad_to} is below the {widest} values of {own[label]!r} in {label}. Give at least that."
            )
        if self.widths[name] > widest:
            self.dimensions.pop(name, None)

    def _line_up(self, name: str, own: Mapping[str, str], is_action: bool) -> None:
        """Components go by their names where stores have such, and else by their places."""
        streams = {label: self.stores[label].streams[part] for label, part in own.items()}
        named = {
            label: tuple(map(self._named, stream.dimensions))
            for label, stream in streams.items()
            if stream.dimensions and len(stream.shape) == 1
        }
        orders = list(dict.fromkeys(named.values()))
        by_name = len(orders) > 1 and len(named) == len(streams)
        forms = {_form(stream, is_action, sized=not by_name): label for label, stream in reversed(streams.items())}
        if len(forms) > 1:
            raise _Mismatch(listing(f"{label} has {form}" for form, label in reversed(forms.items())))
        if len(orders) > 1:
            self.dimensions[name] = united = self._united(own, named)
            self.places[name] = [() if order == united else tuple(map(united.index, order)) for order in named.values()]
            return
        paddings = [stream.padding.astype(np.float64) for stream in streams.values() if not stream.is_camera]
        if not all(np.allclose(padding, paddings[0], rtol=0.02, atol=0.02) for padding in paddings):
            raise _Mismatch("the stores' values for a black frame differ, so different functions made them")
        if orders:
            self.dimensions[name] = orders[0]

    def _united(self, own: Mapping[str, str], named: Mapping[str, tuple[str, ...]]) -> tuple[str, ...]:
        """The names of all components, in the first store's order where it has them all."""
        everything = tuple(dict.fromkeys(name for order in named.values() for name in order))
        shared = set(everything).intersection(*named.values())
        is_clear = len(named) == len(own) and all(len(set(order)) == len(order) for order in named.values())
        extra = {label: [at for at, name in enumerate(order) if name not in shared] for label, order in named.items()}
        if is_clear and all(_are_keys(self.stores[label], own[label], at) for label, at in extra.items() if at):
            is_kept = everything in named.values() or any("+" in part for part in own.values())
            return everything if is_kept else tuple(sorted(everything))  # as `fetch` orders keys
        orders = {named.get(label): label for label in own}
        found = "; ".join(
            f"{label} has {listing(order, 20) if order else 'no names'}" for order, label in orders.items()
        )
        raise _Mismatch(f"its components differ ({found}). Where two names mean the same, say so with --rename OLD=NEW")


def _form(stream: Stream, is_action: bool, sized: bool) -> str:
    """Streams can be joined where this is equal."""
    if isinstance(stream, Camera):
        return "depth" if stream.is_depth else f"frames of {count(stream.channels, 'channel')}"
    numbers = "numbers" if not is_action else "floats" if stream.dtype.kind == "f" else "integers"
    return ("text" if stream.texts else numbers) + f" of shape {shape_text(stream.shape)}" * sized


def _are_keys(chosen: EpisodeSet, name: str, places: list[int]) -> bool:
    """Whether these components belong to a multi-hot column, so that a store without them never had them set.

    A column that `fetch` joined from several has their names between plus signs, and so have its lone numbers.
    """
    column, parts = chosen.columns[name], name.split("+")
    is_joined = len(parts) > 1 and not any(column.dimensions[at] in parts for at in places)
    may_be_keys = is_joined or column.dtype.kind in "biu"
    return may_be_keys and all(np.isin(values[:, places], (0, 1)).all() for _, values in column_chunks(chosen, name))


def common_rate(rates: Sequence[float | None]) -> float | None:
    """None unless all are known, and are the same."""
    known = [rate for rate in rates if rate]
    return known[0] if len(known) == len(rates) and max(known) <= min(known) * SAME_RATE else None


class _PerEpisode(Stream):
    def __init__(self, name: str, values: Array, stops: Array, texts: tuple[str, ...] = ()) -> None:
        self.name, self.dtype, self.texts = name, values.dtype, texts
        self._values, self._stops = values, stops

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    def read(self, rows: Array, out: Array) -> None:
        out[...] = np.where(rows < 0, 0, self._values[self._stops.searchsorted(rows, side="right")])


class _Recoded(Stream):
    """A column of text under the numbers of another list."""

    def __init__(self, column: Stream, codes: Mapping[str, int]) -> None:
        self.name, self.dtype, self.files, self._column = column.name, np.dtype(np.int64), column.files, column
        self._codes = np.array([codes[text] for text in column.texts])

    @property
    def shape(self) -> tuple[int, ...]:
        return self._column.shape

    def read(self, rows: Array, out: Array) -> None:
        own = self._column.take(rows).astype(np.int64)
        if own.size and not 0 <= own.min() <= own.max() < len(self._codes):
            raise DataError(
                f"{self.name!r} has a number that stands for no text, so it cannot be merged. Repair its source."
            )
        out[...] = self._codes[own]
        out[rows < 0] = 0


class _Placed(Stream):
    """A column of vectors whose components stand at other places, with zeros at the rest."""

    def __init__(self, column: Stream, places: Sequence[int], width: int) -> None:
        self.name, self.dtype, self.files, self.texts = column.name, column.dtype, column.files, column.texts
        self._column, self._places, self._width = column, list(places), width

    @property
    def shape(self) -> tuple[int, ...]:
        return (self._width,)

    def read(self, rows: Array, out: Array) -> None:
        out[...] = 0
        out[:, self._places] = self._column.take(rows)


class _Steps(Stream):
    """Each row's step."""

    name, dtype, shape = SOURCE_STEP, np.dtype(np.int64), ()

    def __init__(self, episodes: Episodes) -> None:
        self._episodes = episodes

    def read(self, rows: Array, out: Array) -> None:
        out[...] = np.where(
            rows < 0, 0, rows - self._episodes.starts[self._episodes.stops.searchsorted(rows, side="right")]
        )


class _Padded(Chain):
    """Vectors of several widths, filled with zeros to one."""

    def __init__(self, columns: Sequence[Stream], counts: Sequence[int], width: int) -> None:
        super().__init__(columns, counts, np.result_type(*{column.dtype for column in columns}))
        self._width, self.derived = width, False

    @property
    def shape(self) -> tuple[int, ...]:
        return (self._width,)

    @cached_property
    def padding(self) -> Array:
        return np.zeros(self.shape, self.dtype)

    def read(self, rows: Array, out: Array) -> None:
        out[...] = 0
        for column, slots, own in self.sources(rows):
            out[slots, : prod(column.shape)] = column.take(own).reshape(len(own), prod(column.shape))


def _stand_in(name: str, like: Stream, parent: EpisodeSet) -> Stream:
    """For a parent that lacks the column: its own steps, an empty text, or zeros."""
    if name == SOURCE_STEP:
        return _Steps(parent.episodes)
    zeros = InMemory(
        name, np.broadcast_to(np.zeros((), like.dtype if like.texts else bool), (parent.rows, *like.shape))
    )
    zeros.texts = ("",) * bool(like.texts)
    return zeros


def _episodes(parents: Sequence[EpisodeSet], id_shifts: Sequence[int]) -> Episodes:
    firsts, parts = Parts([parent.rows for parent in parents]).starts, []
    for parent, first, shift in zip(parents, firsts, id_shifts, strict=False):
        parts.append(replace(parent.episodes.moved(first), ids=parent.episodes.ids + shift))
    return Episodes(*(np.concatenate([getattr(part, spec.name) for part in parts]) for spec in fields(Episodes)))


def _column(name: str, columns: list[Stream], rows: list[int], merge: MergeSpec) -> Stream:
    first = columns[0]
    known, dimensions = set(first.texts), merge.dimensions.get(name, () if name in merge.widths else first.dimensions)
    texts = first.texts + tuple(dict.fromkeys(text for column in columns for text in column.texts if text not in known))
    codes = {text: code for code, text in enumerate(texts)}
    parts = [column if column.texts == texts[: len(column.texts)] else _Recoded(column, codes) for column in columns]
    for at, places in enumerate(merge.places.get(name, ())):
        if places:
            parts[at] = _Placed(parts[at], places, len(dimensions) or merge.widths[name])
    stored = [part for part in parts if isinstance(part, Column) and part.carrier == first.carrier]
    joined: Stream
    if (width := merge.widths.get(name)) and any(part.shape != (width,) for part in parts):
        joined = _Padded(parts, rows, width)
    elif len(stored) == len(parts):  # one table of files, so that a read does not go through each parent
        joined = Column.joined(stored)
    else:
        joined = Chain(parts, rows, np.result_type(*{part.dtype for part in parts}))
    joined.name, joined.texts, joined.dimensions = name, texts, dimensions
    joined.parts = first.parts if all(part.parts == first.parts for part in parts) and not width else {}
    joined.filler = any(column.filler for column in columns)
    joined.is_bfloat16 = all(column.is_bfloat16 for column in columns)
    return joined


def merged_set(parents: Sequence[EpisodeSet], merge: MergeSpec, spec: StoreSpec, origins: Array | None) -> EpisodeSet:
    """Without a table of `origins`, each parent is a source."""
    episodes, rows = _episodes(parents, merge.id_shifts), [parent.rows for parent in parents]
    columns, cameras = {}, {}
    for name, own in merge.streams.items():
        pairs = list(zip(parents, own, strict=True))
        like = next(parent.streams[part] for parent, part in pairs if part)
        if like.is_camera:
            cameras[name] = Camera.joined(
                name, [parent.cameras[part] if part else None for parent, part in pairs], rows, episodes
            )
            continue
        parts = [parent.columns[part] if part else _stand_in(name, like, parent) for parent, part in pairs]
        columns[name] = _column(name, parts, rows, merge)
    if origins is None:
        sources = np.repeat(np.arange(len(parents)), [len(parent.episodes) for parent in parents])
        own_ids = np.concatenate([parent.episodes.ids for parent in parents])
    else:
        sources, own_ids = origins["source"].copy(), origins["source_episode"].copy()
    columns[SOURCE] = _PerEpisode(SOURCE, sources, episodes.stops, tuple(merge.sources))
    columns[SOURCE_EPISODE] = _PerEpisode(SOURCE_EPISODE, own_ids, episodes.stops)
    fps = common_rate([parent.fps for parent in parents])
    return EpisodeSet(episodes, sum(rows), columns, cameras, spec.roles, fps, spec.state, spec.padded)
