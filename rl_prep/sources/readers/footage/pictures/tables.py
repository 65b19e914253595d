"""An episode's tables as columns that have an entry for each of its pictures, or for all but the last."""

import posixpath
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError
from rl_prep.core.messages import count, listing
from rl_prep.sources.files.tables import Columns, as_arrays, table_batches
from rl_prep.sources.files.text_options import TextOptions
from rl_prep.sources.places.root import Root

if TYPE_CHECKING:
    import pyarrow as pa

Table = tuple[str, ...]  # files whose rows follow each other

_NEEDED = ("action", "reward", "state")


@dataclass
class Steps:
    columns: dict[str, Array] = field(default_factory=dict)
    left: list[str] = field(default_factory=list)  # the columns of another length


def table_parts(
    root: Root, table: Table, text: TextOptions, columns: Collection[str] | None = None
) -> Iterator["pa.Table"]:
    """A shared table's rows in batches. A document with a list of episode ids has a row for each."""
    import pyarrow as pa

    for name in table:
        for rows, found in table_batches(root.path(name), name, columns, text):
            lists = lists_of(found) if rows == 1 else {}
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


def lists_of(columns: Columns) -> Columns:
    """The lists in a table's first row. The fields of a lone list of objects go by their own names."""
    from rl_prep.sources.files.arrow_values import is_list, leaves

    lists = {name: values[:1].flatten() for name, values in columns.items() if is_list(values.type)}
    found = dict(leaf for pair in lists.items() for leaf in leaves(*pair))
    prefix = f"{next(iter(lists))}." if len(lists) == 1 else ""
    return {name.removeprefix(prefix): values for name, values in found.items()}


def is_document(table: Table, columns: Columns, pictures: int, text: TextOptions) -> bool:
    """Whether a table's only row stands for the whole episode, with lists for the steps, and is not one step."""
    if row_count(columns) != 1 or not (pictures > 2 or table[0].lower().endswith(".json")):
        return False
    actions = [name for name in columns if text.role(name) == "action"]
    return not actions or (actions[0] in lists_of(columns) and not table[0].lower().endswith((".csv", ".tsv")))


def _in_order(arrays: dict[str, Array], text: TextOptions) -> dict[str, Array]:
    """Sorted by the step column, unless that starts again."""
    steps = next((values for name, values in arrays.items() if text.role(name) == "step"), None)
    if steps is None or steps.ndim > 1 or steps.dtype == object or len(np.unique(steps)) < len(steps):
        return arrays
    order = np.argsort(steps)
    return {name: values[order] for name, values in arrays.items()}


def _mismatch(folder: str, pictures: int, table: Table, entries: str) -> DataError:
    return DataError(
        f"{folder} has {count(pictures, 'picture')}, but {listing(table, 2)} has {entries} for it. There must be a "
        "picture for each, and at most one more for the last state. Repair that, or leave it out with --episodes or "
        "--ignore."
    )


def _from_document(table: Table, columns: Columns, pictures: int, folder: str, text: TextOptions) -> Steps:
    """The lists that have an entry for each step, and the single values repeated. Those never have a role."""
    from rl_prep.sources.files.arrow_values import is_list

    steps = Steps()
    for name, values in as_arrays(lists_of(columns)).items():
        if len(values) and pictures - len(values) in (0, 1):
            steps.columns[name] = values
        elif text.role(name) in _NEEDED:
            raise _mismatch(folder, pictures, table, f"{count(len(values), 'step')} in {name!r}")
        else:
            steps.left.append(name)
    for name, value in as_arrays({name: one for name, one in columns.items() if not is_list(one.type)}).items():
        if text.role(name) is None:
            steps.columns[name] = value[np.zeros(pictures, int)]
        elif text.role(name) != "episode":
            steps.left.append(name)
    return steps


def step_columns(
    tables: Mapping[Table, Columns], pictures: int, folder: str, cameras: Collection[str], text: TextOptions
) -> Steps:
    """The tables side by side. One of another length is an error, unless it is only notes beside one that fits."""
    steps = Steps()
    fitting = [table for table, columns in tables.items() if pictures - row_count(columns) in (0, 1)]
    for table, columns in tables.items():
        if is_document(table, columns, pictures, text):
            own = _from_document(table, columns, pictures, folder, text)
        elif table in fitting:
            own = Steps(_in_order(as_arrays(columns), text))
        elif fitting and columns and not any(text.role(name) in _NEEDED for name in columns):
            own = Steps(left=list(columns))
        else:
            raise _mismatch(folder, pictures, table, count(row_count(columns), "row"))
        steps.left += own.left
        stem = posixpath.basename(table[0]).partition(".")[0].rstrip("0123456789_-") or "table"
        for name, values in own.columns.items():
            steps.columns[f"{stem}.{name}" if name in steps.columns or name in cameras else name] = values
    return steps
