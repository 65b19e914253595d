"""Episode sets laid end to end, as a merged store's manifest describes them."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.episodes import Episodes
from rl_prep.core.errors import DataError
from rl_prep.core.ranges import Parts
from rl_prep.core.streams import Chain, InMemory, Stream
from rl_prep.disk.camera import Camera
from rl_prep.disk.column import Column
from rl_prep.disk.specs import MergeSpec, StoreSpec

SOURCE, SOURCE_EPISODE = "source", "source_episode"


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


def _episodes(parents: Sequence[EpisodeSet], id_shifts: Sequence[int]) -> Episodes:
    firsts, parts = Parts([parent.rows for parent in parents]).starts, []
    for parent, first, shift in zip(parents, firsts, id_shifts, strict=False):
        parts.append(replace(parent.episodes.moved(first), ids=parent.episodes.ids + shift))
    return Episodes(*(np.concatenate([getattr(part, spec.name) for part in parts]) for spec in fields(Episodes)))


def _column(name: str, columns: list[Stream], rows: list[int]) -> Stream:
    first = columns[0]
    known = set(first.texts)
    texts = first.texts + tuple(dict.fromkeys(text for column in columns for text in column.texts if text not in known))
    codes = {text: code for code, text in enumerate(texts)}
    parts = [column if column.texts == texts[: len(column.texts)] else _Recoded(column, codes) for column in columns]
    stored = [part for part in parts if isinstance(part, Column) and part.carrier == first.carrier]
    joined: Stream
    if len(stored) == len(parts):  # one table of files, so that a read does not go through each parent
        joined = Column.joined(stored)
    else:
        joined = Chain(parts, rows, np.result_type(*{part.dtype for part in parts}))
    joined.name, joined.texts, joined.dimensions = name, texts, first.dimensions
    joined.filler = any(column.filler for column in columns)
    joined.is_bfloat16 = all(column.is_bfloat16 for column in columns)
    return joined


def merged_set(parents: Sequence[EpisodeSet], merge: MergeSpec, spec: StoreSpec) -> EpisodeSet:
    episodes, rows = _episodes(parents, merge.id_shifts), [parent.rows for parent in parents]
    columns, cameras = {}, {}
    for name, own in merge.streams.items():
        pairs = list(zip(parents, own, strict=True))
        if own[0] in parents[0].cameras:
            cameras[name] = Camera.joined(name, [parent.cameras[str(part)] for parent, part in pairs], rows, episodes)
            continue
        absent = (InMemory(name, np.broadcast_to(False, (parent.rows,))) for parent in parents)
        parts = [parent.columns[part] if part else unset for (parent, part), unset in zip(pairs, absent, strict=True)]
        columns[name] = _column(name, parts, rows)
    origins = np.repeat(np.arange(len(parents)), [len(parent.episodes) for parent in parents])
    own_ids = np.concatenate([parent.episodes.ids for parent in parents])
    columns[SOURCE] = _PerEpisode(SOURCE, origins, episodes.stops, tuple(merge.sources))
    columns[SOURCE_EPISODE] = _PerEpisode(SOURCE_EPISODE, own_ids, episodes.stops)
    return EpisodeSet(episodes, sum(rows), columns, cameras, spec.roles, spec.fps, spec.state)
