"""CSV files as people save them, cut into cells of text by `pyarrow.csv`."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from rl_prep.core.errors import DataError
from rl_prep.sources.files.limits import MOST_ROW_BYTES
from rl_prep.sources.files.text_header import Header, find_header
from rl_prep.sources.files.text_options import Cells, TextOptions

_TEXT, _FLOAT = pa.string(), pa.float64()
_EXACT = (pa.int64(), pa.bool_(), _TEXT)
_FRACTION = re.compile(r"-?\d+\.\d+\r?")
_PLUS = re.compile(r"\+(?<![eE]\+)")  # Arrow takes +1 for a float


@lru_cache(64)
def _settings(types: tuple[pa.DataType | None, ...], delimiter: str) -> tuple[list[str], Any, Any]:
    places = [str(place) for place in range(len(types))]
    parse = pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False)
    convert = pyarrow.csv.ConvertOptions(
        column_types={place: kind for place, kind in zip(places, types, strict=True) if kind is not None},
        null_values=[""],
        strings_can_be_null=True,
        check_utf8=False,
    )
    return places, parse, convert


def _parse(text: str, header: Header, types: tuple[pa.DataType | None, ...] | None = None) -> list[pa.Array]:
    """As text, or as `types`, where None leaves a column's type to Arrow."""
    data = text.encode()
    places, parse, convert = _settings(types or (_TEXT,) * len(header.names), header.delimiter)
    read = pyarrow.csv.ReadOptions(column_names=places, use_threads=False, block_size=len(data) + 1)
    table = pyarrow.csv.read_csv(pa.BufferReader(data), read, parse, convert)
    return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]


def _first_types(text: str, width: int) -> tuple[pa.DataType | None, ...]:
    """A column that starts with a fraction is of floats or of text. Arrow would first try six other types."""
    cells = text[: text.find("\n")].split(",")
    return (
        tuple(_FLOAT if _FRACTION.fullmatch(cell) else None for cell in cells)
        if len(cells) == width
        else (None,) * width
    )


def _is_exact(column: pa.Array, is_id: bool) -> bool:
    """Whether Arrow's own type keeps all that the cells say. It loses the spelling of dates and of the id 1.10, and
    makes floats of integers that are beside a NaN or very large."""
    if column.type != _FLOAT:
        return column.type in _EXACT
    return not is_id and bool(abs(column.to_numpy(zero_copy_only=False)).max() < 2**53)


def _typed(text: str, header: Header, options: TextOptions) -> list[pa.Array]:
    """Arrow types the columns of a whole file, unless a point may separate thousands."""
    if header.delimiter == "," and options.decimal != "comma" and not ("+" in text and _PLUS.search(text)):
        with suppress(pa.ArrowInvalid):
            columns = _parse(text, header, _first_types(text, len(header.names)))
            if all(map(_is_exact, columns, (options.role(name) == "episode" for name in header.names))):
                return columns
    return _parse(text, header)


def _regular(text: str, header: Header, options: TextOptions, whole_file: bool) -> list[pa.Array] | None:
    """The columns, if each line is a row of the header's width with nothing around its cells."""
    delimiter = header.delimiter
    if " " in text and any(padding in text for padding in (f'{delimiter} "', f"{delimiter}  ", '\n "')):
        return None
    if text.count('"', text.rfind("\n", 0, -1) + 1) % 2 or header.delimiter.join(header.names) in text:
        return None
    try:
        columns = _typed(text, header, options) if whole_file else _parse(text, header)
    except pa.ArrowInvalid:
        return None
    if len(columns[0]) != text.count("\n"):
        return None
    if any(space in text for space in " \t\xa0".replace(delimiter, "")):
        columns = [_trimmed(column) if column.type == _TEXT else column for column in columns]
    may_be_blank = all(column.null_count for column in columns)
    repeats_header = columns[0].type == _TEXT and columns[0].index(header.names[0]).as_py() >= 0
    return None if may_be_blank or repeats_header else columns


def _trimmed(column: pa.Array) -> pa.Array:
    trimmed = pc.utf8_trim_whitespace(column)
    return column if trimmed.equals(column) else pc.if_else(pc.equal(trimmed, ""), None, trimmed)


def _unclosed(name: str, line: int) -> DataError:
    return DataError(f"{name}, line {line}, opens a quote that its cell does not close. Close or remove the quote.")


def _is_closed(lines: list[str], delimiter: str, name: str, number: int) -> bool:
    """Whether a row that spans lines ends with them. A lenient parser lets a stray quote swallow the rows below."""
    try:
        next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error as error:
        if "end of data" in str(error):
            return False
        raise _unclosed(name, number) from None
    return True


def _tidy(text: str, header: Header, name: str, first: int) -> tuple[str, list[int], str, int]:
    """The rows without padding, blank rows and repeated headers, and the line of each, counted from `first`.
    Then the text of a last row that goes on in the next piece, and the number of lines before it."""
    lines, width = io.StringIO(text, newline="").readlines(), len(header.names)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
    writer = csv.writer(tidy := io.StringIO(), delimiter=header.delimiter)
    numbers: list[int] = []
    done = 0
    for row in reader:
        start, done = done, reader.line_num
        may_be_open = done - start > 1 or (row and row[-1].endswith(("\n", "\r")))
        if may_be_open and not _is_closed(lines[start:done], header.delimiter, name, first + start):
            return tidy.getvalue(), numbers, "".join(lines[start:]), start
        cells = [cell.strip() for cell in row]
        if not any(cells) or tuple(cells[:width]) == header.names:
            continue
        if len(cells) < width or any(cells[width:]):
            raise DataError(
                f"{name}, line {first + start}, has {len(cells)} cells, but the header has {width}. Complete or "
                f"remove that line, and put quotes around cells that hold {header.delimiter!r}."
            )
        writer.writerow(cells[:width])
        numbers.append(first + start)
    return tidy.getvalue(), numbers, "", done


def _cells(columns: list[pa.Array], lines: Sequence[int], header: Header) -> Cells:
    pairs = list(zip(header.names, columns, strict=True))
    unnamed = (place for place, (name, cells) in enumerate(pairs, 1) if not name and cells.null_count < len(cells))
    return Cells(lines, {name: cells for name, cells in pairs if name}, header.delimiter, tuple(unnamed))


def csv_cells(pieces: Iterable[str], name: str, options: TextOptions, is_one_piece: bool) -> Iterator[Cells]:
    csv.field_size_limit(max(csv.field_size_limit(), MOST_ROW_BYTES))
    header, line, rest = None, 1, ""
    for piece in pieces:
        if header is None:
            if piece.isspace():
                continue
            header = find_header(piece, name, options.names)
            piece, line = piece[header.characters :], header.lines + 1
        if (text := rest + piece) and (columns := _regular(text, header, options, is_one_piece)):
            yield _cells(columns, range(line, line + len(columns[0])), header)
            line, rest = line + len(columns[0]), ""
            continue
        text, numbers, rest, used = _tidy(text, header, name, line)
        line += used
        if len(rest) > MOST_ROW_BYTES:
            break
        if numbers:
            yield _cells(_parse(text, header), numbers, header)
    if rest:
        raise _unclosed(name, line)
