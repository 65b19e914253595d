"""Finding a CSV file's header line and separator, below any title lines."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, pairwise

from rl_prep.core.errors import DataError
from rl_prep.sources.files.frames import is_path
from rl_prep.sources.files.text_options import usual_role

_HEAD_LINES = 50
_DELIMITERS = ",;\t|"
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)")
_VALUE = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?|\[.*", re.IGNORECASE)


@dataclass(frozen=True)
class Header:
    names: tuple[str, ...]  # empty for a column without one
    delimiter: str
    lines: int  # before the first row
    characters: int


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _values(cells: Sequence[str]) -> list[str]:
    return [cell for cell in cells if _VALUE.fullmatch(cell) or is_path(cell)]


def _known(cells: Sequence[str]) -> int:
    return len({usual_role(cell.lstrip("#")) for cell in cells} - {None})


def _could_be_names(cells: Sequence[str]) -> bool:
    """Words, or words among numbers that count up, as pandas names the columns of an array."""
    values, known = _values(cells), _known(cells)
    if not values or known > 1:
        return any(cells)
    counts = all(map(str.isdecimal, values)) and all(int(b) - int(a) == 1 for a, b in pairwise(values))
    return counts and bool(known or 2 <= len(values) <= len(cells) - 2)


@lru_cache(64)
def _plain_header(line: str) -> str | None:
    """The separator, if this line is a header beyond doubt."""
    splits = ((delimiter, _cells(line, delimiter)) for delimiter in _DELIMITERS)
    return next((delimiter for delimiter, cells in splits if _known(cells) > 2 and not _values(cells)), None)


def _likeliest(head: list[str], name: str) -> tuple[int, str]:
    """The place and the separator of the first line that looks most like a header."""
    scores = {}
    for delimiter in filter("".join(head).__contains__, _DELIMITERS):
        rows = [_cells(line, delimiter) for line in head]
        for place, cells in enumerate(rows):
            named = [cell for cell in cells if cell]
            if len(cells) > 1 and _could_be_names(named):
                below_rows = any(len(row) == len(cells) and len(_values(row)) * 2 >= len(row) for row in rows[:place])
                if (known := _known(named)) or not below_rows:
                    scores[place, delimiter] = (known, len(named) > 1, -place, len(named))
    lines = [(place, line.strip()) for place, line in enumerate(head) if line.strip()]
    for place, line in lines:  # a table of one column
        is_alone = not any(delimiter in other for _, other in lines for delimiter in _DELIMITERS)
        if usual_role(line.strip('"')) or (is_alone and place == lines[0][0] and not _values([line])):
            scores[place, ","] = (_known([line.strip('"')]), False, -place, 1)
            break
    if not scores:
        raise DataError(f"{name} has no header line. Name its columns with --names A,B,C, or add such a line.")
    return max(scores, key=scores.__getitem__)


def _first_row(head: list[str], name: str, names: tuple[str, ...]) -> tuple[int, str]:
    """The place and the separator of the first row, for --names. They replace a header that the file has."""
    has_separator = any(delimiter in head[-1] for delimiter in _DELIMITERS)
    for place, line in enumerate(head):
        splits = {delimiter: _cells(line, delimiter) for delimiter in (_DELIMITERS[::-1] if has_separator else " ")}
        for delimiter, cells in splits.items():
            if any(cells) and len(cells) >= len(names) and not any(cells[len(names) :]):
                return place + bool(_known(cells) and not _values(cells)), delimiter
        if len(_values(widest := max(splits.values(), key=len))) * 2 >= max(len(widest), 1):
            raise DataError(
                f"{name}, line {place + 1}, has {len(widest)} cells, but --names has {len(names)}. Name each column."
            )
    raise DataError(f"{name} has no line with the {len(names)} cells of --names. Give a name for each column.")


def find_header(text: str, name: str, given: tuple[str, ...]) -> Header:
    """`text` is the start of the file, and `given` is --names."""
    head = [line[0] for line in islice(_LINE.finditer(text), 1)]
    if not given and (delimiter := _plain_header(head[0])):
        place = 0
    else:
        head = [line[0] for line in islice(_LINE.finditer(text), _HEAD_LINES)]
        place, delimiter = _first_row(head, name, given) if given else _likeliest(head, name)
    if given:
        return Header(given, delimiter, place, sum(map(len, head[:place])))
    names = [cell.lstrip("#").strip() for cell in _cells(head[place], delimiter)]
    if twice := [column for column, times in Counter(filter(None, names)).items() if times > 1]:
        raise DataError(f"{name} has two columns named {twice[0]!r}. Rename one.")
    while not names[-1]:
        names.pop()
    return Header(tuple(names), delimiter, place + 1, sum(map(len, head[: place + 1])))
