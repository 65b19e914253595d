"""JSON Lines and JSON documents as columns."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from rl_prep.core.errors import DataError
from rl_prep.sources.files.limits import MOST_JSON_BYTES
from rl_prep.sources.files.text_options import Cells

Record = dict[str, Any]
IsId = Callable[[str], bool]

_DOCUMENT_ROWS = 8192
_NULL_FIRST = re.compile(r"\[\s*null")
_SPACE = re.compile(r"\s*")


class _Written(float):
    """A number that remembers its spelling, because the ids 1.1 and 1.10 differ."""

    def __init__(self, text: str) -> None:
        self.text = text


def arrow_lines(text: str) -> dict[str, pa.Array] | None:
    """The columns of JSON Lines. None where `pyarrow.json` cannot give them exactly, as for mixed types."""
    data, lines = text.encode(), text.count("\n")
    if not text.startswith("{") or text.count("\n{") != lines - 1:
        return None
    if "[" * 32 in text or _NULL_FIRST.search(text):  # Arrow recurses on the one, and may miscount the other
        return None
    try:
        options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
        table = pyarrow.json.read_json(pa.BufferReader(data), options)
    except pa.ArrowException:
        return None
    columns = {name: column.combine_chunks() for name, column in zip(table.column_names, table.columns, strict=True)}
    return columns if len(table) == lines and all(map(_is_exact, columns.values())) else None


def _is_exact(column: pa.Array) -> bool:
    """Arrow makes time stamps of dates, and floats of integers beyond 63 bits."""
    if "timestamp" in str(column.type):
        return False
    return column.type != pa.float64() or not 2**63 <= (pc.max(column).as_py() or 0) <= 2**64


def _column(cells: list[Any], is_id: bool) -> pa.Array:
    """JSON's own types where a column keeps to one, else text."""
    if is_id and any(isinstance(cell, _Written) and cell % 1 for cell in cells):
        cells = [getattr(cell, "text", cell) for cell in cells]
    try:
        return pa.array(cells)
    except (pa.ArrowException, OverflowError):
        if all(isinstance(cell, dict | None) for cell in cells):
            return _objects(cells)
        if all(cell is None or _is_object_list(cell) for cell in cells):
            return _object_lists(cells)
        return pa.array([cell if cell is None or isinstance(cell, str) else json.dumps(cell) for cell in cells])


def _objects(cells: list[Record | None]) -> pa.Array:
    """Field by field, so that one of mixed types leaves the others as they are."""
    fields = list(dict.fromkeys(name for cell in cells for name in cell or ()))
    columns = [_column([cell.get(name) if cell else None for cell in cells], is_id=False) for name in fields]
    return pa.StructArray.from_arrays(columns, fields)


def _is_object_list(cell: Any) -> bool:
    return isinstance(cell, list) and all(isinstance(item, dict) for item in cell)


def _object_lists(cells: list[list[Record] | None]) -> pa.Array:
    offsets = pa.array([0, *accumulate(len(cell or ()) for cell in cells)], pa.int32())
    items = _objects([item for cell in cells for item in cell or ()])
    return pa.ListArray.from_arrays(offsets, items, mask=pa.array([cell is None for cell in cells]))


def _cells(records: Sequence[Record], lines: Sequence[int], is_id: IsId) -> Cells:
    names = dict.fromkeys(name for record in records for name in record)
    return Cells(lines, {name: _column([record.get(name) for record in records], is_id(name)) for name in names})


def as_columns(records: Sequence[Record]) -> dict[str, pa.Array]:
    return _cells(records, (), lambda _: False).columns


def _line_by_line(text: str, name: str, first: int, is_id: IsId) -> Cells:
    records = {}
    for number, line in enumerate(io.StringIO(text, newline=None), first):
        if line.isspace() or (number == 1 and "{" not in line):  # blank, or a title
            continue
        try:
            records[number] = json.loads(line, parse_float=_Written)
        except ValueError as error:
            raise DataError(f"{name}, line {number}, is cut short or not JSON ({error}). Repair that line.") from None
        if not isinstance(records[number], dict):
            raise DataError(f"{name}, line {number}, is not a JSON object. Write one object a line.")
    return _cells(list(records.values()), list(records), is_id)


def _lines(pieces: Iterable[str], name: str, is_id: IsId) -> Iterator[Cells]:
    line = 1
    for piece in pieces:
        lines, columns = piece.count("\n") or piece.count("\r"), arrow_lines(piece)
        if columns is None or any(is_id(field) and cells.type == pa.float64() for field, cells in columns.items()):
            yield _line_by_line(piece, name, line, is_id)
        else:
            yield Cells(range(line, line + lines), columns)
        line += lines


def _is_index(keys: Iterable[str]) -> bool:
    return all(re.fullmatch(r"-?\d+", key) for key in keys)


def _rows(document: Any) -> list[Any]:
    """A list's items, the rows of a table that pandas wrote in any orientation with names, or else one row."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if document.keys() - {"index"} == {"columns", "data"}:
        return [dict(zip(map(str, document["columns"]), row, strict=True)) for row in document["data"]]
    if document.keys() == {"schema", "data"}:
        return list(document["data"])
    parts = list(document.values())
    if parts and all(isinstance(part, dict) and part for part in parts):
        if _is_index(parts[0]) and all(part.keys() == parts[0].keys() for part in parts):
            return [{name: part[row] for name, part in document.items()} for row in parts[0]]
        if _is_index(document):
            return parts
    return [document]


def _documents(pieces: Iterable[str], name: str, is_id: IsId) -> Iterator[Cells]:
    whole = io.StringIO()
    for piece in pieces:
        if whole.write(piece) and whole.tell() > MOST_JSON_BYTES:
            raise DataError(f"{name} is beyond the limit of 1 GiB for one JSON document. Save it as JSON Lines.")
    text, records, place = whole.getvalue().strip(), [], 0
    while place < len(text):
        try:
            document, place = json.JSONDecoder(parse_float=_Written).raw_decode(text, place)
        except json.JSONDecodeError as error:
            raise DataError(
                f"{name}, line {error.lineno}, is cut short or not JSON ({error.msg}). Repair that line."
            ) from None
        records += _rows(document)
        place = space.end() if (space := _SPACE.match(text, place)) else place
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise DataError(f"{name}: item {number} is not a JSON object. Write one object for each row.")
    for start in range(0, len(records), _DOCUMENT_ROWS):
        batch = records[start : start + _DOCUMENT_ROWS]
        yield _cells(batch, range(start + 1, start + 1 + len(batch)), is_id)


def json_cells(pieces: Iterator[str], name: str, is_id: IsId) -> Iterator[Cells]:
    first, second = next(pieces, ""), next(pieces, "")
    line, *others = re.split(r"[\r\n]", first.lstrip(), maxsplit=1)
    is_open = line.startswith("{") and line.count("{") > line.count("}") and ".jsonl" not in name.lower()
    is_only_line = not second and not "".join(others).strip()
    is_document = line.startswith("[") or line.strip() == "{" or is_open or is_only_line
    return (_documents if is_document else _lines)(filter(None, chain([first, second], pieces)), name, is_id)
