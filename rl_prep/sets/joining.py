"""A merge as an episode set: its parents' streams, laid end to end."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from functools import cached_property
from math import prod

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.episodes import Episodes
from rl_prep.core.errors import DataError
from rl_prep.core.names import SOURCE, SOURCE_EPISODE, SOURCE_STEP
from rl_prep.core.ranges import Parts
from rl_prep.core.streams import Chain, InMemory, Stream
from rl_prep.disk.camera import Camera
from rl_prep.disk.column import Column
from rl_prep.disk.specs import MergeSpec, StoreSpec

SAME_RATE = 1.01  # so that 29.97 steps a second go with 30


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
        out[...] = np.where(rows < 0, 0, rows - self._episodes.starts[self._episodes.holding(rows)])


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
