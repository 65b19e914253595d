"""A first pass over the tables beside videos, for where their episodes lie and which videos they name."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np

from rl_prep.core.progress import track
from rl_prep.sources.account import leave_out
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.tables import table_batches
from rl_prep.sources.files.text_options import TextOptions
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.places.base import Files
from rl_prep.sources.readers.footage.columns import find_roles
from rl_prep.sources.readers.footage.documents import Document, documents, path_columns, video_paths
from rl_prep.sources.readers.footage.file_names import Cameras
from rl_prep.sources.readers.footage.restarts import Restarts
from rl_prep.sources.readers.footage.samples import ColumnSamples


@dataclass
class Span:
    """Consecutive rows of one episode. A document is one row."""

    table: str
    rows: int
    label: str | None = None  # the table's own id
    part: int = 0  # how many episodes ended before it in its table, where that has no ids
    videos: Cameras = field(default_factory=dict)
    lists: dict[str, int] = field(default_factory=dict)  # the lengths of a document's
    task: str = ""
    place: int = 0  # among all that were read


def _label(cells: Collection[Any]) -> str | None:
    cells = [cell[0] if isinstance(cell, list) and len(cell) == 1 else cell for cell in cells]
    words = (str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip() for cell in cells)
    return "_".join(words) if cells else None


class Scan:
    def __init__(self, files: Files, options: FetchOptions, has_documents: bool) -> None:
        self.files, self.options, self.has_documents = files, options, has_documents
        self.samples = ColumnSamples()
        self._text = TextOptions.of(options)

    def _steps(self, table: str) -> Iterator[Span]:
        restarts, pointers, last_part = Restarts(), list[str](), 0
        for rows, columns in table_batches(self.files.path(table), table, None, self._text):
            pointers, roles = pointers or path_columns(columns), find_roles(columns, self.options)
            self.samples.add(table, Document({name: columns[name] for name in columns if name not in pointers}))
            ids = roles.get("episode", ())
            parts = [0] * rows if ids else (last_part + np.cumsum(restarts.among(rows, columns, roles))).tolist()
            last_part = parts[-1]
            marks = zip(parts, *(columns[name].to_pylist() for name in (*ids, *pointers)), strict=True)
            for (part, *cells), same in groupby(marks):
                paths = video_paths(dict(zip(pointers, cells[len(ids) :], strict=True)))
                yield Span(table, sum(1 for _ in same), _label(cells[: len(ids)]), part, paths)

    def _documents(self, table: str) -> Iterator[Span]:
        self.files.get([table])
        for place, document in enumerate(documents(self.files.root, table, self._text)):
            for name, reason in document.unread.items():
                leave_out("array", [name], reason)
            lengths = {name: len(items) for name, items in document.lists.items()}
            self.samples.add(table, document)
            ids = find_roles(document.values, self.options).get("episode", ())
            label = _label([document.values[name][0].as_py() for name in ids])
            yield Span(table, 1, label, place, document.paths, lengths, document.task)

    def spans(self, tables: list[str]) -> list[Span]:
        """Read these tables, and take note of their columns."""
        self.files.get(tables)
        found: list[Span] = []
        with track("Looking at the tables", len(tables) if len(tables) > 1 else 0, "files") as advance:
            for table in tables:
                with reading(table):
                    found += self._documents(table) if self.has_documents else self._steps(table)
                advance(1)
        for place, span in enumerate(found):
            span.place = place
        return found
