"""A first pass over the tables beside videos, for where their episodes lie and which videos they name."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.core.progress import track
from rl_prep.sources.account import leave_out
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.tables import Columns, as_arrays, table_batches
from rl_prep.sources.files.text_options import TextOptions
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.places.base import Files
from rl_prep.sources.readers.footage.documents import documents, path_columns, video_paths
from rl_prep.sources.readers.footage.videos.names import Cameras
from rl_prep.sources.roles import FLAGS, usual_roles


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


def find_roles(columns: Collection[str], options: FetchOptions) -> dict[str, tuple[str, ...]]:
    given = {
        role: tuple(found for name in chosen if (found := names.match(name, columns)))
        for role, chosen in options.roles.items()
    }
    return {role: found for role, found in (usual_roles(columns) | given).items() if found}


def _label(cells: Collection[Any]) -> str | None:
    cells = [cell[0] if isinstance(cell, list) and len(cell) == 1 else cell for cell in cells]
    words = (str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip() for cell in cells)
    return "_".join(words) if cells else None


class _Restarts:
    """Counts the episodes of a table without ids, which start with its first step again, or after an end flag."""

    def __init__(self) -> None:
        self._count, self._ended, self._first_step = 0, False, None

    def parts(self, rows: int, columns: Columns, roles: dict[str, tuple[str, ...]]) -> Array:
        starts = np.zeros(rows, bool)
        if "step" in roles:
            steps = columns[roles["step"][0]].to_pylist()
            self._first_step = steps[0] if self._first_step is None else self._first_step
            starts = np.array([step == self._first_step for step in steps])
        elif flags := as_arrays({name: columns[name] for role in FLAGS for name in roles.get(role, ())}):
            ended = np.any([np.ma.filled(values == 1, False).reshape(rows, -1).any(1) for values in flags.values()], 0)
            starts, self._ended = np.append(self._ended, ended[:-1]), ended[-1]
            for name in roles.get("action", ()):  # a row without one holds the last state
                starts &= ~columns[name].is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
        parts: Array = self._count + np.cumsum(starts)
        self._count = int(parts[-1])
        return parts


class Scan:
    def __init__(self, files: Files, options: FetchOptions, has_documents: bool) -> None:
        from rl_prep.sources.readers.footage import samples  # it imports Arrow

        self.files, self.options, self.has_documents = files, options, has_documents
        self.columns = samples.ColumnSamples()  # with an entry for each step
        self.values = samples.ColumnSamples()  # with one for a whole episode
        self._text = TextOptions.of(options)

    def _steps(self, table: str) -> Iterator[Span]:
        restarts, pointers = _Restarts(), list[str]()
        for rows, columns in table_batches(self.files.path(table), table, None, self._text):
            pointers, roles = pointers or path_columns(columns), find_roles(columns, self.options)
            self.columns.add(table, {name: values for name, values in columns.items() if name not in pointers})
            ids = roles.get("episode", ())
            parts = [0] * rows if ids else restarts.parts(rows, columns, roles).tolist()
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
            self.columns.add(table, document.lists)
            self.values.add(table, document.values)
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
