"""Parquet, Arrow and text files, all as streams of Arrow columns of bounded size."""

import os
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import listing
from rl_prep.core.options import TableSource
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.kinds import kind_of_content, kind_of_name
from rl_prep.sources.files.text_options import Remarks, TextOptions
from rl_prep.sources.roles import usual_roles

if TYPE_CHECKING:
    import pyarrow as pa

Columns = dict[str, "pa.Array"]


def _record_batches(
    path: TableSource, name: str, wanted: Callable[[str], bool], text: TextOptions, most: int, remarks: Remarks
) -> Iterator["pa.RecordBatch"]:
    from rl_prep.sources.files.columnar import arrow_batches, parquet_batches
    from rl_prep.sources.files.text_values import text_batches

    if not isinstance(path, Path):
        return (batch for batch in path.to_batches(most))
    kind = kind_of_content(path) or kind_of_name(name)
    if kind == "tar":
        from rl_prep.sources.files.tars import tar_batches  # it imports pyarrow

        return tar_batches(path, name, wanted, most)
    if kind == "text" or (not kind and name.lower().endswith(".txt")):
        return text_batches(path, name, wanted, text, most, remarks)
    return parquet_batches(path, name, wanted, most) if kind == "parquet" else arrow_batches(path, name, most)


def table_name(table: TableSource) -> str:
    """For messages. Refuses a path that is no file."""
    if not isinstance(table, Path):
        return "the DataFrame"
    if not table.is_file():
        raise OptionError(f"The table {table} is not a file. Give a Parquet, Arrow, CSV or JSON file.")
    return table.name


def table_batches(
    path: TableSource,
    name: str,
    columns: Collection[str] | None = None,
    text: TextOptions | None = None,
    most: int = 65536,
    remarks: Remarks | None = None,
) -> Generator[tuple[int, Columns], None, None]:
    """Row counts and columns, with structs taken apart. `columns`, in any spelling, limits and names them."""
    from rl_prep.sources.files.arrow_values import leaves

    spellings = {names.plain(column): column for column in columns or ()}

    def own(found: str) -> str | None:
        return found if columns is None or found in columns else spellings.get(names.plain(found))

    def wanted(field: str) -> bool:
        return own(field) is not None or any(column.lower().startswith(f"{field.lower()}.") for column in columns or ())

    with reading(name):
        for batch in filter(
            len, _record_batches(path, name, wanted, text or TextOptions(), most, remarks or Remarks())
        ):
            fields = batch.schema.names
            if len(set(fields)) < len(fields):
                raise DataError(f"{name} has two columns of one name. Rename one.")
            found = dict(
                leaf for pair in zip(fields, batch.columns, strict=True) if wanted(pair[0]) for leaf in leaves(*pair)
            )
            respelled = {column: values for leaf, values in found.items() if (column := own(leaf))}
            yield len(batch), respelled | {leaf: values for leaf, values in found.items() if own(leaf) == leaf}


def column_names(path: Path, name: str) -> list[str]:
    """Of a Parquet file, without reading a row."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with reading(name), pa.OSFile(os.fsencode(path)) as file:
        return list(pq.read_schema(file).names)


def as_arrays(columns: Columns) -> dict[str, Array]:
    from rl_prep.sources.files.arrow_values import to_numpy

    return {name: to_numpy(values) for name, values in columns.items()}


def number_columns(table: TableSource, wanted: Collection[str]) -> dict[str, Array]:
    """Those of the `wanted` columns that a small table has, with NaN for each cell that is no number."""
    import numpy as np

    def number(cell: Any) -> float:
        for kind in (int, float) if isinstance(cell, str) else ():
            with suppress(ValueError):
                return kind(cell)
        return cell if isinstance(cell, int | float) else np.nan

    return {column: np.array(list(map(number, own))) for column, own in _cells(table, wanted).items()}


def _cells(table: TableSource, wanted: Collection[str]) -> dict[str, list[Any]]:
    name, cells, rows = table_name(table), dict[str, list[Any]](), 0
    for length, columns in table_batches(table, name, wanted):
        for column in (*cells, *(column for column in columns if column in wanted and column not in cells)):
            cells.setdefault(column, [None] * rows).extend(
                columns[column].to_pylist() if column in columns else [None] * length
            )
        rows += length
    if not rows:
        raise DataError(f"There are no rows in {name}, or none of the columns {listing(wanted, 10)}.")
    return cells


def small_table(table: TableSource, wanted: Collection[str]) -> dict[str, list[Any]]:
    """The cells of these columns, which it must all have. `episode` may have any of its usual names."""
    first = next(table_batches(table, table_name(table)), (0, dict[str, Any]()))[1]
    own = {name: name for name in wanted} | {"episode": usual_roles(first).get("episode", ["episode"])[0]}
    cells = _cells(table, list(own.values()))
    if missing := [name for name in wanted if own[name] not in cells]:
        raise DataError(
            f"{table_name(table)} has no column {missing[0]!r}. "
            f"It needs {listing(wanted)}, and has {listing(first, 20)}."
        )
    return {name: cells[own[name]] for name in wanted}


def whole_table(path: Path, name: str, skip: str = "\0") -> list[dict[str, object]]:
    """A small table of metadata as records, without the columns whose names start with `skip`."""
    records = []
    for rows, columns in table_batches(path, name):
        lists = {column: values.to_pylist() for column, values in columns.items() if not column.startswith(skip)}
        records += [{column: values[row] for column, values in lists.items()} for row in range(rows)]
    return records
