"""The columns of all the tables beside videos: a sample of each, and the keys that its lists name."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.core.messages import natural
from rl_prep.sources.files.arrow_values import is_list, to_numpy
from rl_prep.sources.files.key_lists import MOST_KEYS, as_key_lists, keys_in, multi_hot
from rl_prep.sources.readers.source import SAMPLE_ROWS

_NUMBER = re.compile(r"(?i)\s*[-+]?([\d.,]*\d[\d.,]*(e[-+]?\d+)?|nan|inf)\s*")


def as_steps(name: str, values: Any, keys: Mapping[str, Sequence[str]]) -> Array:
    """Some rows of an Arrow or NumPy array as NumPy's, and multi-hot where the column has `keys`."""
    if not isinstance(values, pa.Array):
        return np.asarray(values)
    lists = as_key_lists(name, values) if name in keys else None
    return to_numpy(values) if lists is None else multi_hot(lists, keys[name])


@dataclass
class ColumnSample:
    name: str
    sample: Any = None  # its first rows that have values
    tables: int = 0  # how many have it
    lengths: set[int] = field(default_factory=set)  # of its lists
    keys: set[str] | None = field(default_factory=set)  # None once it cannot be lists of keys
    _table: str = ""

    def add(self, table: str, values: Any) -> None:
        self.tables, self._table = self.tables + (table != self._table), table
        if not isinstance(values, pa.Array):
            self.sample, self.keys = values[:1] if self.sample is None else self.sample, None
        elif len(present := values.drop_null()):
            if self.sample is None:
                self.sample = present.take(np.arange(min(len(present), SAMPLE_ROWS)))
            self._add_keys(present)

    def _add_keys(self, present: pa.Array) -> None:
        lists = None if self.keys is None else as_key_lists(self.name, present)
        if lists is not None or is_list(present.type):
            self.lengths.update(pc.unique(pc.list_value_length(present if lists is None else lists)).to_pylist())
        if lists is None or self.keys is None:
            self.keys = None
            return
        found = pc.unique(keys_in(lists)).drop_null().to_pylist()
        self.keys = self.keys.union(found) if len(self.keys.union(found)) <= MOST_KEYS else None

    def take_keys(self, other: "ColumnSample") -> None:
        if self.keys is not None and other.keys:
            self.keys |= other.keys
            self.lengths |= other.lengths

    @property
    def is_empty(self) -> bool:
        return self.sample is None or self.lengths == {0}

    @property
    def key_order(self) -> list[str]:
        """Nothing for other columns. Numbers that are always equally many are a vector, perhaps multi-hot already."""
        keys = sorted(sorted(self.keys or ()), key=natural)
        is_vector = len(self.lengths) == 1 and all(map(_NUMBER.fullmatch, keys))
        return [] if is_vector and (len(keys), self.lengths) != (1, {1}) else keys


class ColumnSamples(dict[str, ColumnSample]):
    """Names that differ only in their spelling are one column."""

    def add(self, table: str, columns: Mapping[str, Any]) -> None:
        for name, values in columns.items():
            own = name if name in self else names.first_of([name], self.keys() - columns.keys()) or name
            self.setdefault(own, ColumnSample(own)).add(table, values)
