"""Giving types to the cells of a text file. A first pass over the file settles each column's type and decimal
mark, so that no value's meaning depends on where a batch happens to begin."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from rl_prep.core import names
from rl_prep.core.errors import DataError
from rl_prep.sources.files.arrow_values import leaves
from rl_prep.sources.files.text_bytes import WESTERN, TextFile
from rl_prep.sources.files.text_csv import csv_cells
from rl_prep.sources.files.text_json import json_cells
from rl_prep.sources.files.text_kinds import GAP, NUMBERS, Decimals, Kinds, matches
from rl_prep.sources.files.text_options import Cells, Remarks, TextOptions
from rl_prep.sources.files.text_vectors import is_vector, vectors

Converter = Callable[[pa.Array, Sequence[int]], pa.Array]  # takes cells and their lines


def _cells(file: TextFile, options: TextOptions) -> Iterator[Cells]:
    pieces = file.pieces()
    first = next(pieces, "")
    pieces = chain([first] if first else [], pieces)
    if not (re.search(r"\.(nd)?jsonl?(\.|$)", file.name.lower()) or re.match(r"\s*\{", first)):
        yield from csv_cells(pieces, file.name, options, file.is_one_piece)
        return
    for cells in json_cells(pieces, file.name, lambda column: options.role(column) == "episode"):
        yield replace(cells, columns=dict(leaf for column in cells.columns.items() for leaf in leaves(*column)))


def _without_nulls(column: pa.Array) -> pa.Array:
    column = pc.utf8_trim_whitespace(column)
    return pc.if_else(matches(column, "null"), None, column)


def _to_vectors(file: str, name: str, role: str | None, column: pa.Array, lines: Sequence[int]) -> pa.Array:
    cells = _without_nulls(column)
    if (lists := vectors(cells)) is not None:
        return lists
    if role is None:
        return column
    place = next((place for place, cell in enumerate(cells.to_pylist()) if cell and not is_vector(cell)), 0)
    raise DataError(
        f"{file}, line {lines[place]}: {name!r} is {str(cells[place])[:40]!r}, which is not a whole vector like the "
        "column's others. Write each as [1, 2], with all its numbers."
    )


def _to_numbers(kinds: set[str], mark: str, column: pa.Array, _: Sequence[int]) -> pa.Array:
    column = pc.replace_substring(_without_nulls(column), "\u2212", "-")
    if "bool" in kinds:
        column = pc.if_else(matches(column, "true|yes"), "1", pc.if_else(matches(column, "false|no"), "0", column))
        if kinds <= {"bool", "int"} and pc.all(matches(column, "[01]"), min_count=0).as_py():
            return pc.equal(column, "1")
    thousands, grouped = (",", "comma?") if mark == "point" else (r"\.", "point?")
    column = pc.replace_substring(pc.replace_substring_regex(column, rf"^\+|{thousands}|{GAP}", ""), ",", ".")
    if not kinds <= {"int", "spaced", "bool", grouped}:
        return column.cast(pa.float64())
    for kind in (pa.int64(), pa.uint64()):
        with suppress(pa.ArrowInvalid):
            return column.cast(kind)
    return column  # digits beyond 64 bits stay text


def _converter(decimals: Decimals, name: str) -> Converter | None:
    """None for a column that stays text."""
    column = decimals.columns[name]
    kinds = column.first.keys() - {"null"}
    if "text" in kinds or {"list", "bool"} <= kinds:
        if "text" in kinds and len(kinds) > 1 and name == names.main_state(decimals.columns):
            line, cell = column.first["text"]
            raise DataError(
                f"{decimals.file}, line {line}: {name!r} is {cell!r}, which is not a number. Repair that line."
            )
        return None
    reading = "list" if "list" in kinds else decimals.reading(name) if kinds & NUMBERS else "point"
    if reading == "list":
        return partial(_to_vectors, decimals.file, name, column.role)
    if column.plain:
        return lambda cells, _: cells.cast(pa.float64() if "point" in kinds else pa.int64())
    return None if reading == "text" else partial(_to_numbers, kinds, reading)


def _typed(cells: Cells, rows: slice, converters: dict[str, Converter | None]) -> pa.RecordBatch:
    lines, arrays = cells.lines[rows], {}
    for name, convert in converters.items():
        column = cells.columns[name] if name in cells.columns else pa.nulls(len(cells.lines))
        column = column if len(lines) == len(column) else column[rows]
        arrays[name] = convert(column, lines) if convert and pa.types.is_string(column.type) else column
    arrays = arrays or {"": pa.nulls(len(lines))}  # the rows count even where no column is wanted
    return pa.RecordBatch.from_arrays(list(arrays.values()), list(arrays))


def text_batches(
    path: Path, name: str, wanted: Callable[[str], bool], options: TextOptions, most: int, remarks: Remarks
) -> Iterator[pa.RecordBatch]:
    """Every batch has all the wanted columns of the file, also those that first appear further down."""
    file = TextFile(path, name, options.encoding)
    if file.encoding == WESTERN and not options.encoding:
        remarks.western.append(name)
    columns: dict[str, Kinds] = {}
    only_piece, delimiter = None, ""
    for number, cells in enumerate(_cells(file, options)):
        only_piece, delimiter = None if number else [cells], cells.delimiter
        remarks.unnamed += cells.unnamed
        for column, values in cells.columns.items():
            kinds = columns.setdefault(column, Kinds(options.role(column)))
            if pa.types.is_string(values.type):  # unwanted ones too: a value must not depend on what else is read
                kinds.add(values, cells.lines)
            elif cells.delimiter and pa.types.is_floating(values.type):
                kinds.first["point"] = (cells.lines[0], "")
    decimals = Decimals(name, delimiter, columns, options.decimal)
    converters = {column: _converter(decimals, column) for column in filter(wanted, columns)}
    for cells in only_piece or _cells(file, options):
        for start in range(0, len(cells.lines), most):
            yield _typed(cells, slice(start, start + most), converters)
