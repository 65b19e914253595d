"""Reading episodes whose frames are picture files, with row i of their tables for picture i."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError
from rl_prep.disk import images
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.text_options import TextOptions
from rl_prep.sources.places.root import Root
from rl_prep.sources.readers.footage.pictures.tables import Steps, Table, joined, read_table, step_columns, table_parts
from rl_prep.sources.readers.source import Block, Reader, Unit
from rl_prep.sources.roles import FLAGS, KEYS


@dataclass(frozen=True)
class PictureEpisode:
    id: int | None  # None where only the table can tell the episodes apart
    folder: str  # for messages
    pictures: Mapping[str, Sequence[str]]  # by camera
    tables: Sequence[Table] = ()  # those that hold this episode alone
    shared: Table = ()  # one that holds other episodes too
    rows: Array = field(default_factory=lambda: np.zeros(0, np.int64))  # its rows in `shared`, rising

    @property
    def length(self) -> int:
        return max(map(len, self.pictures.values()))

    @property
    def files(self) -> list[str]:
        """Those of its tables."""
        return [name for table in (self.shared, *self.tables) for name in table]


@dataclass(frozen=True)
class PictureUnit(Unit):
    """An episode, or those that share a table. It goes by its first table, or else by its first picture."""

    members: Sequence[PictureEpisode] = ()


def picture_units(episodes: Sequence[PictureEpisode]) -> list[PictureUnit]:
    groups = [list(group) for _, group in groupby(episodes, lambda episode: episode.shared or episode.folder)]
    return [
        PictureUnit(
            (group[0].files or next(iter(group[0].pictures.values())))[0],
            tuple((episode.id or 0, episode.folder) for episode in group),
            members=group,
        )
        for group in groups
    ]


def _shared_rows(root: Root, members: Sequence[PictureEpisode], text: TextOptions) -> Iterator[Any]:
    """Each episode's part of the shared table, from one pass that holds only the rows of unfinished episodes."""
    owners = np.full(max(episode.rows[-1] for episode in members) + 1, -1)
    for place, episode in enumerate(members):
        owners[episode.rows] = place
    waiting, start, done = defaultdict(list), 0, 0
    for part in table_parts(root, members[0].shared, text):
        own = owners[start : start + len(part)]
        order = np.argsort(own, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(own[order])) + 1):
            if own[rows[0]] >= 0:
                waiting[own[rows[0]]].append(part.take(rows))
        start += len(part)
        while members[done].rows[-1] < start:
            yield joined(waiting.pop(done))
            if (done := done + 1) == len(members):
                return


def episode_steps(root: Root, unit: Unit, text: TextOptions) -> Iterator[tuple[PictureEpisode, Steps]]:
    assert isinstance(unit, PictureUnit)
    shared = _shared_rows(root, unit.members, text)
    for episode in unit.members:
        with reading(unit.name):
            tables = {episode.shared: next(shared)} if episode.shared else {}
            tables |= {table: read_table(root, table, text) for table in episode.tables}
            steps = step_columns(tables, episode.length, episode.folder, list(episode.pictures), text)
        yield episode, steps


@dataclass(frozen=True)
class PictureReader(Reader):
    text: TextOptions

    def _with_last_state(self, name: str, values: Array) -> Array:
        values = values[np.append(np.arange(len(values)), -1)]
        if values.dtype.kind in "biuf" and name == self.layout.role("step"):
            values[-1] += 1
        elif not any(name in self.layout.roles.get(role, ()) for role in KEYS):
            values[-1] = None if values.dtype == object else 0
        return values

    def _starts(self, columns: Mapping[str, Array], rows: int, steps: int) -> Array:
        """A folder may hold several episodes. Its table shows that by a new id, a restart, or an end flag."""
        starts, ended = np.arange(rows) == 0, np.zeros(steps, bool)
        for role in ("episode", "step", *FLAGS):
            if (name := self.layout.role(role)) is None or name not in columns:
                continue
            values = np.ma.filled(columns[name][:steps], 0).reshape(steps)
            if role == "episode":
                starts[1:steps] |= values[1:] != values[:-1]
            elif role == "step":
                starts[1:steps] |= (values[1:] == values[0]) & (values[:-1] != values[0])
            elif values.dtype != object and not (self.layout.role("episode") or self.layout.role("step")):
                ended |= np.nan_to_num(values) != 0
        starts[1:steps] |= ended[:-1] & ~ended[1:]
        return starts

    def blocks(self, unit: Unit) -> Iterator[Block]:
        for episode, steps in episode_steps(self.root, unit, self.text):
            spelled = {name: names.first_of([name], steps.columns) for name in self.layout.shapes}
            columns = {name: steps.columns[own] for name, own in spelled.items() if own}
            rows = episode.length
            short = frozenset(name for name, values in columns.items() if len(values) < rows)
            acting = {self.layout.role("reward"), *self.layout.roles.get("action", ())} & columns.keys()
            no_action = (np.arange(rows) == rows - 1) & bool(short & acting if acting else short)
            starts = self._starts(columns, rows, rows - bool(short))
            columns |= {name: self._with_last_state(name, columns[name]) for name in short}
            if short and not no_action[-1]:
                raise DataError(
                    f"{episode.folder} has {rows} pictures and as many actions or rewards, but {rows - 1} entries in "
                    f"{min(short)!r}. Repair that, or leave the episode out with --episodes."
                )
            yield Block(rows, columns, episode.id, starts, no_action, short)

    def frames(self, unit: Unit, column: str) -> Iterator[str]:
        assert isinstance(unit, PictureUnit)
        return (f"./{name}" for episode in unit.members for name in episode.pictures[column])

    def picture_names(self, unit: Unit, path: str) -> list[str]:
        return [self.root.name(path)]

    def read_picture(self, unit: Unit, path: str) -> bytes:
        """A bad picture is named here, since the unit's name is that of another file."""
        data = super().read_picture(unit, path)
        try:
            images.measure(data)
        except images.BadFrame as problem:
            raise DataError(
                f"Cannot decode {self.root.name(path)}: {problem}. Repair it, or leave its episode out with --episodes."
            ) from None
        return data
