"""Reading episodes whose frames are picture files, with row i of their tables for picture i."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, groupby
from typing import Any

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError
from rl_prep.disk import images
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.text_options import TextOptions
from rl_prep.sources.places.root import Root
from rl_prep.sources.readers.footage.documents import documents
from rl_prep.sources.readers.footage.pictures.tables import (
    EpisodeSteps,
    Table,
    joined,
    read_table,
    table_parts,
)
from rl_prep.sources.readers.footage.reader import FootageReader
from rl_prep.sources.readers.footage.restarts import Restarts
from rl_prep.sources.readers.footage.samples import as_steps
from rl_prep.sources.readers.source import Block, Unit


@dataclass(frozen=True)
class PictureEpisode:
    id: int | None  # None where only the table can tell the episodes apart
    folder: str  # for messages
    pictures: Mapping[str, Sequence[str]]  # by camera
    tables: Sequence[Table] = ()  # those that hold this episode alone
    shared: Table = ()  # one that holds other episodes too
    rows: Array = field(default_factory=lambda: np.zeros(0, np.int64))  # its rows in `shared`, rising
    arrays: Sequence[str] = ()  # its .npy files

    @property
    def length(self) -> int:
        return max(map(len, self.pictures.values()))

    @property
    def files(self) -> list[str]:
        """Those of its steps."""
        return [name for table in (self.shared, *self.tables, self.arrays) for name in table]


@dataclass(frozen=True)
class PictureUnit(Unit):
    """An episode, or those that share a table. It goes by its first table, or else by its first picture."""

    members: Sequence[PictureEpisode] = ()
    task_codes: Mapping[str, int] = field(default_factory=dict)  # for the members' texts


def picture_units(episodes: Sequence[PictureEpisode]) -> list[PictureUnit]:
    groups = [list(group) for _, group in groupby(episodes, lambda episode: episode.shared or episode.folder)]
    return [
        PictureUnit(
            next(chain(group[0].files, *group[0].pictures.values())),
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


def episode_steps(root: Root, unit: Unit, text: TextOptions) -> Iterator[tuple[PictureEpisode, EpisodeSteps]]:
    assert isinstance(unit, PictureUnit)
    shared = _shared_rows(root, unit.members, text)
    for episode in unit.members:
        steps = EpisodeSteps(episode.folder, episode.length, list(episode.pictures), text)
        with reading(unit.name):
            tables = {episode.shared: next(shared)} if episode.shared else {}
            steps.add_tables(tables | {table: read_table(root, table, text) for table in episode.tables})
        for name in episode.arrays:
            with reading(name):
                for document in documents(root, name, text):
                    steps.add_document((name,), document)
        yield episode, steps


@dataclass(frozen=True)
class PictureReader(FootageReader):
    def _count_steps(self, episode: PictureEpisode, lists: Mapping[str, Any]) -> int:
        """One fewer than the pictures where the lists are short, which the actions or rewards must then be too."""
        rows = episode.length
        short = {name for name, entries in lists.items() if len(entries) < rows}
        acting = {self.layout.role("reward"), *self.layout.roles.get("action", ())} & lists.keys()
        if short and acting and not short & acting:
            raise DataError(
                f"{episode.folder} has {rows} pictures and as many actions or rewards, but {rows - 1} entries in "
                f"{min(short)!r}. Repair that, or leave the episode out with --episodes."
            )
        return rows - bool(short)

    def _starts(self, lists: Mapping[str, Any], rows: int, steps: int) -> Array:
        """A folder may hold several episodes. Its table shows that by a new id, or as `Restarts` finds them."""
        roles = {role: found for role, found in self.layout.roles.items() if lists.keys() >= set(found)}
        starts = np.zeros(rows, bool)
        if "step" in roles or "episode" not in roles:
            starts[:steps] = Restarts(marks_linger=True).among(steps, lists, roles)
        if "episode" in roles:
            ids = np.ma.filled(as_steps(lists[roles["episode"][0]][:steps]), 0).reshape(steps)
            starts[1:steps] |= ids[1:] != ids[:-1]
        starts[0] = True
        return starts

    def blocks(self, unit: Unit) -> Iterator[Block]:
        assert isinstance(unit, PictureUnit)
        for episode, found in episode_steps(self.root, unit, self.text):
            document = self.stored_part(found.document)
            steps, task = self._count_steps(episode, document.lists), unit.task_codes.get(document.task)
            starts = self._starts(document.lists, episode.length, steps)
            for block in self.document_blocks(document, episode.id, episode.length, steps, task):
                yield replace(block, starts=starts[: block.rows])
                starts = starts[block.rows :]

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
