"""Reading the steps that go with videos, whose episodes were found before."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.tables import as_arrays, table_batches
from rl_prep.sources.files.text_options import TextOptions
from rl_prep.sources.readers.footage.documents import Document, documents
from rl_prep.sources.readers.footage.videos.recordings import Recording
from rl_prep.sources.readers.source import Block, Reader, Unit

TASK = "task_index"

_BLOCK_ROWS = 4096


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
    pieces: tuple[EpisodeRows, ...] = ()


def paired_units(recordings: list[Recording], chosen: list[Recording], tasks: list[str]) -> list[PairedUnit]:
    """The tables that hold the chosen episodes."""
    codes = {text: code for code, text in enumerate(tasks)}
    pieces: dict[str, dict[int, EpisodeRows]] = {span.table: {} for each in chosen for span in each.spans}
    for each in recordings:
        for span in (span for span in each.spans if span.table in pieces):
            piece = EpisodeRows(span.rows, each.id, each.frames, each.steps, codes.get(span.task))
            pieces[span.table][span.place] = piece
    return [
        PairedUnit(table, continues=True, pieces=tuple(found[place] for place in sorted(found)))
        for table, found in pieces.items()
    ]


@dataclass(frozen=True)
class VideosAlone(Reader):
    def blocks(self, unit: Unit) -> Iterator[Block]:
        for piece in cast(PairedUnit, unit).pieces:
            yield Block(piece.frames, {}, piece.episode)

    def frames(self, unit: Unit, column: str) -> Iterator[Any]:
        """None, since every camera is a video."""
        return iter(())


@dataclass(frozen=True)
class StepsBesideVideos(VideosAlone):
    text: TextOptions = field(default_factory=TextOptions)
    keys: Mapping[str, Sequence[str]] = field(default_factory=dict)  # for each multi-hot column

    def blocks(self, unit: Unit) -> Iterator[Block]:
        from rl_prep.sources.readers.footage.samples import as_steps  # it imports Arrow

        pieces, done = cast(PairedUnit, unit).pieces, 0
        ids, stops = np.array([each.episode for each in pieces]), np.cumsum([each.rows for each in pieces])
        with reading(unit.name):
            path, wanted = self.root.path(unit.name), list(self.layout.shapes)
            for rows, columns in table_batches(path, unit.name, wanted, self.text):
                episodes = ids[stops.searchsorted(np.arange(done, done + rows), side="right")]
                yield Block(
                    rows, {name: as_steps(name, values, self.keys) for name, values in columns.items()}, episodes
                )
                done += rows


def _with_last_row(values: Array, rows: int) -> Array:
    """A filler for the last state. It repeats a value, so that its type and shape fit."""
    return values if len(values) == rows else values[np.minimum(np.arange(rows), len(values) - 1)]


@dataclass(frozen=True)
class DocumentsBesideVideos(StepsBesideVideos):
    def _episode(self, document: Document, piece: EpisodeRows) -> Iterator[Block]:
        from rl_prep.sources.readers.footage.samples import as_steps

        spelled = {name: names.first_of([name], [*document.lists, *document.values]) for name in self.layout.shapes}
        lists = {name: document.lists[own] for name, own in spelled.items() if own in document.lists}
        values = as_arrays({name: document.values[own] for name, own in spelled.items() if own in document.values})
        values |= {} if piece.task is None else {TASK: np.array([piece.task])}
        short = frozenset(name for name, items in lists.items() if len(items) < piece.frames)
        steps = piece.frames if piece.steps is None else piece.steps
        for start in range(0, steps, _BLOCK_ROWS):
            stop = start + _BLOCK_ROWS if start + _BLOCK_ROWS < steps else piece.frames
            columns = {
                name: as_steps(name, items[start:stop], self.keys) for name, items in lists.items() if len(items)
            }
            columns = {name: _with_last_row(rows, stop - start) for name, rows in (columns | values).items()}
            yield Block(stop - start, columns, piece.episode, no_action=np.arange(start, stop) >= steps, padded=short)

    def blocks(self, unit: Unit) -> Iterator[Block]:
        with reading(unit.name):
            found = documents(self.root, unit.name, self.text)
            for document, piece in zip(found, cast(PairedUnit, unit).pieces, strict=True):
                yield from self._episode(document, piece) if piece.frames else ()
