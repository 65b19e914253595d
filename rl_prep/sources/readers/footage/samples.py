"""The columns of all the tables beside footage: a sample of each, and the keys that its lists name."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.core.messages import natural
from rl_prep.core.progress import warn
from rl_prep.sources.files.tables import table_batches
from rl_prep.sources.files.text_options import TextOptions
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.places.base import Files
from rl_prep.sources.readers.footage.documents import Document, list_entries
from rl_prep.sources.readers.source import SAMPLE_ROWS

_NUMBER = re.compile(r"(?i)\s*[-+]?([\d.,]*\d[\d.,]*(e[-+]?\d+)?|nan|inf)\s*")


def as_steps(values: Any, keys: Sequence[str] | None = None, name: str = "") -> Array:
    """Some rows of an Arrow or NumPy array as NumPy's. The column `name` becomes multi-hot where it has `keys`."""
    from rl_prep.sources.files.arrow_values import to_numpy
    from rl_prep.sources.files.key_lists import as_key_lists, multi_hot

    if isinstance(values, np.ndarray):
        return values
    if keys and (lists := as_key_lists(name, values)) is not None:
        return multi_hot(lists, keys)
    return to_numpy(values)


@dataclass
class ColumnSample:
    name: str
    rows: Any = None  # its first ones that have values
    tables: int = 0  # how many have it
    lengths: set[int] = field(default_factory=set)  # of its lists
    keys: set[str] | None = field(default_factory=set)  # None once it cannot be lists of keys
    _table: str = ""

    def add(self, table: str, values: Any) -> None:
        import pyarrow as pa

        self.tables, self._table = self.tables + (table != self._table), table
        if not isinstance(values, pa.Array):
            self.rows, self.keys = values[:1] if self.rows is None else self.rows, None
        elif len(present := values.drop_null()):
            if self.rows is None:
                self.rows = present.take(np.arange(min(len(present), SAMPLE_ROWS)))
            self._add_keys(present)

    def _add_keys(self, present: Any) -> None:
        from rl_prep.sources.files.key_lists import MOST_KEYS, as_key_lists, distinct_keys, list_lengths

        lists = None if self.keys is None else as_key_lists(self.name, present)
        self.lengths |= list_lengths(present if lists is None else lists)
        if lists is None or self.keys is None:
            self.keys = None
        else:
            keys = self.keys | distinct_keys(lists)
            self.keys = keys if len(keys) <= MOST_KEYS else None

    def take_keys(self, values: Any) -> None:
        """Add the keys of rows that are not stored."""
        other = ColumnSample(self.name)
        other.add("", values)
        if self.keys is not None and other.keys:
            self.keys |= other.keys
            self.lengths |= other.lengths

    @property
    def is_empty(self) -> bool:
        return self.rows is None or self.lengths == {0}

    @property
    def key_order(self) -> list[str]:
        """Nothing for other columns. Numbers that are always equally many are a vector, perhaps multi-hot already."""
        keys = sorted(sorted(self.keys or ()), key=natural)
        is_vector = len(self.lengths) == 1 and all(map(_NUMBER.fullmatch, keys))
        return [] if is_vector and (len(keys), self.lengths) != (1, {1}) else keys


def _add(samples: dict[str, ColumnSample], table: str, columns: Mapping[str, Any]) -> None:
    """Names that differ only in their spelling are one column."""
    for name, values in columns.items():
        own = name if name in samples else names.first_of([name], samples.keys() - columns.keys()) or name
        samples.setdefault(own, ColumnSample(own)).add(table, values)


def _all_columns(files: Files, tables: list[str], text: TextOptions) -> Iterator[tuple[str, Any]]:
    """In batches, and both as step tables and as documents have them."""
    files.get(tables)
    for table in tables:
        for _, columns in table_batches(files.path(table), table, None, text):
            yield from (*columns.items(), *list_entries(columns).items())


@dataclass
class ColumnSamples:
    lists: dict[str, ColumnSample] = field(default_factory=dict)  # the columns with an entry for each step
    values: dict[str, ColumnSample] = field(default_factory=dict)  # those with one for a whole episode

    def add(self, table: str, document: Document) -> None:
        _add(self.lists, table, document.lists)
        _add(self.values, table, document.values)

    def key_order(self, name: str) -> list[str]:
        return self.lists[name].key_order if name in self.lists else []

    def add_keys_of(self, files: Files, tables: Iterable[str], options: FetchOptions, may_download: bool) -> None:
        """The splits and episodes of a set must agree on what each multi-hot column means, so other `tables` count."""
        keyed = {name: sample for name, sample in self.lists.items() if sample.key_order}
        if keyed and not may_download:
            warn("So as not to download every table, the multi-hot columns have only the keys of the chosen episodes.")
        elif keyed and not options.config:
            for name, values in _all_columns(files, list(tables), TextOptions.of(options)):
                if own := names.first_of([name], keyed):
                    keyed[own].take_keys(values)
