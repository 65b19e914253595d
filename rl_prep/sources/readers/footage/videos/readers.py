"""Reading the steps that go with videos, whose episodes were found before."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.tables import table_batches
from rl_prep.sources.readers.footage.documents import documents
from rl_prep.sources.readers.footage.reader import FootageReader
from rl_prep.sources.readers.footage.samples import as_steps
from rl_prep.sources.readers.footage.videos.recordings import Recording
from rl_prep.sources.readers.source import Block, Unit


@dataclass(frozen=True)
class EpisodeRows:
    """Rows of a table that belong to one episode."""

    rows: int
    episode: int
    frames: int = 0  # 0 for an episode that is not chosen
    steps: int | None = None
    task: int | None = None


@dataclass(frozen=True)
class PairedUnit(Unit):
    members: tuple[EpisodeRows, ...] = ()


def paired_units(
    recordings: list[Recording], chosen: list[Recording], task_codes: Mapping[str, int]
) -> list[PairedUnit]:
    """The tables that hold the chosen episodes."""
    members: dict[str, dict[int, EpisodeRows]] = {span.table: {} for each in chosen for span in each.spans}
    for each in recordings:
        for span in (span for span in each.spans if span.table in members):
            own = EpisodeRows(span.rows, each.id, each.frames, each.steps, task_codes.get(span.task))
            members[span.table][span.place] = own
    return [
        PairedUnit(table, continues=True, members=tuple(found[place] for place in sorted(found)))
        for table, found in members.items()
    ]


@dataclass(frozen=True)
class VideosAlone(FootageReader):
    def blocks(self, unit: Unit) -> Iterator[Block]:
        for own in cast(PairedUnit, unit).members:
            yield Block(own.frames, {}, own.episode)

    def frames(self, unit: Unit, column: str) -> Iterator[Any]:
        """None, since every camera is a video."""
        return iter(())


@dataclass(frozen=True)
class StepsBesideVideos(VideosAlone):
    def blocks(self, unit: Unit) -> Iterator[Block]:
        members, done = cast(PairedUnit, unit).members, 0
        ids, stops = np.array([each.episode for each in members]), np.cumsum([each.rows for each in members])
        with reading(unit.name):
            path, wanted = self.root.path(unit.name), list(self.layout.shapes)
            for rows, columns in table_batches(path, unit.name, wanted, self.text):
                episodes = ids[stops.searchsorted(np.arange(done, done + rows), side="right")]
                steps = {name: as_steps(values, self.keys.get(name), name) for name, values in columns.items()}
                yield Block(rows, steps, episodes)
                done += rows


@dataclass(frozen=True)
class DocumentsBesideVideos(VideosAlone):
    def blocks(self, unit: Unit) -> Iterator[Block]:
        with reading(unit.name):
            found = documents(self.root, unit.name, self.text)
            for document, own in zip(found, cast(PairedUnit, unit).members, strict=True):
                if own.frames:
                    steps = own.frames if own.steps is None else own.steps
                    yield from self.document_blocks(
                        self.stored_part(document), own.episode, own.frames, steps, own.task
                    )
