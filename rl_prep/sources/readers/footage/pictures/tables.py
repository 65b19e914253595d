"""An episode's tables as one document, whose lists have an entry for each of its pictures, or for all but the last."""

import posixpath
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from rl_prep.core.errors import DataError
from rl_prep.core.messages import count, listing
from rl_prep.sources.files.frames import first_value, is_path
from rl_prep.sources.files.tables import Columns, table_batches
from rl_prep.sources.files.text_options import TextOptions
from rl_prep.sources.places.root import Root
from rl_prep.sources.readers.footage.documents import Document, as_document, first_lists
from rl_prep.sources.readers.footage.frame_counts import fits, mismatch
from rl_prep.sources.readers.footage.samples import as_steps

if TYPE_CHECKING:
    import pyarrow as pa

Table = tuple[str, ...]  # files whose rows follow each other

_NEEDED = ("action", "reward", "state")


def table_parts(
    root: Root, table: Table, text: TextOptions, columns: Collection[str] | None = None
) -> Iterator["pa.Table"]:
    """A shared table's rows in batches. A document with a list of episode ids has a row for each."""
    import pyarrow as pa

    for name in table:
        for rows, found in table_batches(root.path(name), name, columns, text):
            lists = first_lists(found) if rows == 1 else {}
            yield pa.table(lists if any(text.role(column) == "episode" for column in lists) else found)


def joined(parts: Sequence["pa.Table"]) -> Columns:
    import pyarrow as pa

    whole = pa.concat_tables(parts or [pa.table({})], promote_options="permissive")
    return {name: whole[name].combine_chunks() for name in whole.column_names}


def read_table(root: Root, table: Table, text: TextOptions) -> Columns:
    import pyarrow as pa

    return joined([pa.table(found) for name in table for _, found in table_batches(root.path(name), name, None, text)])


def row_count(columns: Columns) -> int:
    return max(map(len, columns.values()), default=0)


def is_document(table: Table, columns: Columns, pictures: int, text: TextOptions) -> bool:
    """Whether a table's only row stands for the whole episode, with lists for the steps, and is not one step."""
    if row_count(columns) != 1 or not (pictures > 2 or table[0].lower().endswith(".json")):
        return False
    actions = [name for name in columns if text.role(name) == "action"]
    return not actions or (actions[0] in first_lists(columns) and not table[0].lower().endswith((".csv", ".tsv")))


def _in_order(columns: Columns, text: TextOptions) -> Columns:
    """Sorted by the step column, unless that starts again."""
    steps = next((as_steps(values) for name, values in columns.items() if text.role(name) == "step"), None)
    if steps is None or steps.ndim > 1 or steps.dtype == object or len(np.unique(steps)) < len(steps):
        return columns
    order = np.asarray(np.argsort(steps))
    return {name: values.take(order) for name, values in columns.items()}


class EpisodeSteps:
    """Gathers an episode's tables side by side in `document`, and holds each against the number of pictures."""

    def __init__(self, folder: str, pictures: int, cameras: Collection[str], text: TextOptions) -> None:
        self._folder, self._pictures, self._cameras, self._text = folder, pictures, cameras, text
        self.document = Document({})
        self.unfit: list[str] = []  # the columns of another length

    def add_tables(self, tables: Mapping[Table, Columns]) -> None:
        """A step table of another length is an error, unless it is only notes beside one that fits."""
        fitting = [table for table, columns in tables.items() if fits(self._pictures, row_count(columns))]
        for table, columns in tables.items():
            if is_document(table, columns, self._pictures, self._text):
                self.add_document(table, as_document(columns))
            elif table in fitting:
                self.add_document(table, Document(_in_order(columns, self._text)))
            elif fitting and columns and not any(self._text.role(name) in _NEEDED for name in columns):
                self.unfit += columns
            else:
                raise self._mismatch(table, count(row_count(columns), "row"))

    def add_document(self, table: Table, document: Document) -> None:
        for name, entries in document.lists.items():
            if len(entries) and fits(self._pictures, len(entries)):
                if not (name in self._cameras and is_path(first_value(as_steps(entries[:1])))):
                    self.document.lists[self._free_name(table, name)] = entries[:]
            elif self._text.role(name) in _NEEDED:
                raise self._mismatch(table, f"{count(len(entries), 'step')} in {name!r}")
            else:
                self.unfit.append(name)
        for name, value in document.values.items():
            if self._text.role(name) is None:
                self.document.values[self._free_name(table, name)] = value
            elif self._text.role(name) != "episode":  # the folder gives the id
                self.unfit.append(name)
        self.document = replace(self.document, task=self.document.task or document.task)

    def _free_name(self, table: Table, name: str) -> str:
        """A name that is taken gets that of its table in front."""
        if name not in (*self.document.lists, *self.document.values, *self._cameras):
            return name
        stem = posixpath.basename(table[0]).partition(".")[0].rstrip("0123456789_-") or "table"
        return f"{stem}.{name}"

    def _mismatch(self, table: Table, steps: str) -> DataError:
        return mismatch(self._folder, self._pictures, "picture", listing(table, 2), steps)
