"""Lists of the keys that are held down, such as ["w", "space"], as multi-hot rows."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rl_prep.core.arrays import Array
from rl_prep.sources.files.arrow_values import is_list

MOST_KEYS = 1024

_NAMED_KEYS = re.compile(r"(?i)(keys|buttons|keycodes)([-_ ]?(down|held|pressed))?$")
_QUOTED = r"""'[^']*'|"[^"]*\""""
_PRINTED = rf"^\s*\[\s*(({_QUOTED})\s*,?\s*)*\]\s*$"


def as_key_lists(name: str, column: pa.Array) -> pa.Array | None:
    """The column as lists, if it may hold keys: words, also as Python prints them, or numbers named like keys."""
    if pa.types.is_string(column.type) and pc.all(pc.match_substring_regex(column, _PRINTED)).as_py():
        cells = [cell and [word[1:-1] for word in re.findall(_QUOTED, cell)] for cell in column.to_pylist()]
        return pa.array(cells, pa.list_(pa.string()))
    if not is_list(column.type):
        return None
    kind = column.type.value_type
    numbered = (pa.types.is_integer(kind) or pa.types.is_floating(kind)) and _NAMED_KEYS.search(name)
    return column if numbered or kind in (pa.string(), pa.large_string(), pa.null()) else None


def _keys_in(lists: pa.Array) -> pa.Array:
    return lists.flatten().cast(pa.string())


def distinct_keys(lists: pa.Array) -> set[str]:
    return set(pc.unique(_keys_in(lists)).drop_null().to_pylist())


def list_lengths(column: pa.Array) -> set[int]:
    """Nothing for a column that does not hold lists."""
    return set(pc.unique(pc.list_value_length(column)).to_pylist()) if is_list(column.type) else set()


def multi_hot(lists: pa.Array, keys: Sequence[str]) -> Array:
    """uint8 [rows, keys], masked where a row is null."""
    rows = np.repeat(np.arange(len(lists)), pc.list_value_length(lists).fill_null(0).to_numpy())
    places = pc.index_in(_keys_in(lists), pa.array(keys, pa.string())).fill_null(-1).to_numpy()
    hot = np.zeros((len(lists), len(keys)), np.uint8)
    hot[rows[places >= 0], places[places >= 0]] = 1  # a null among the keys names none
    if not lists.null_count:
        return hot
    return np.ma.array(hot, mask=np.repeat(lists.is_null().to_numpy(zero_copy_only=False), len(keys)))
