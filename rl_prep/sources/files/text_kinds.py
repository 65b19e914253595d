"""The kinds of cell that a column of text holds, gathered over the whole file, and what its points and commas mean."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rl_prep.core.errors import DataError
from rl_prep.sources.files.text_vectors import VECTOR

GAP = "[ \u00a0\u202f'\u2019]"  # between thousands
_SIGN, _EXPONENT = "[-+\u2212]?", r"(e[-+]?\d+)?"
# The first pattern that matches decides. 1.234 and 1,234 could each be a fraction or a thousand and more.
_KINDS = {
    "int": rf"{_SIGN}\d+",
    "spaced": rf"{_SIGN}[1-9]\d{{0,2}}({GAP}\d{{3}})+",
    "point?": rf"{_SIGN}[1-9]\d{{0,2}}\.\d{{3}}",
    "comma?": rf"{_SIGN}[1-9]\d{{0,2}},\d{{3}}",
    "point": rf"{_SIGN}((\d*\.\d+|\d+\.){_EXPONENT}|\d{{1,3}}((,|{GAP})\d{{3}})+\.\d+|\d{{1,3}}(,\d{{3}}){{2,}})",
    "comma": rf"{_SIGN}(\d*,\d+{_EXPONENT}|\d{{1,3}}((\.|{GAP})\d{{3}})+,\d+|\d{{1,3}}(\.\d{{3}}){{2,}})",
    "float": rf"{_SIGN}(\d+e[-+]?\d+|inf|infinity)",
    "null": r"|nan|na|n/a|#n/a|<na>|null|none",
    "bool": "true|false|yes|no",
    "list": VECTOR,
}
_PATTERNS = {kind: re.compile(pattern, re.IGNORECASE | re.DOTALL | re.ASCII) for kind, pattern in _KINDS.items()}
NUMBERS = {"int", "spaced", "point?", "comma?", "point", "comma", "float"}
_WHOLE = rf"{_SIGN}(\d+([.,]0+)?|[1-9]\d{{0,2}}(([.,]|{GAP})\d{{3}})+)|{_KINDS['null']}"
_PEEK = 16
_VECTOR_ROLES = ("action", "state")


def matches(column: pa.Array, pattern: str) -> pa.Array:
    """`pattern` may be the name of a kind."""
    return pc.match_substring_regex(column, f"(?is)^({_KINDS.get(pattern, pattern)})$")


def _kind(cell: str) -> str:
    return next((kind for kind, pattern in _PATTERNS.items() if pattern.fullmatch(cell)), "text")


def _casts(column: pa.Array, kind: pa.DataType) -> bool:
    try:
        values = column.cast(kind)
    except pa.ArrowInvalid:
        return False
    return bool(kind != pa.float64() or np.isnan(values.to_numpy(zero_copy_only=False)).sum() == values.null_count)


@dataclass
class Kinds:
    role: str | None
    first: dict[str, tuple[int, str]] = field(default_factory=dict)  # the line and the text of each kind's first cell
    plain: bool = True  # whether Arrow can cast every cell as it stands
    padded_fraction: bool = False  # whether there is a cell like 2,10
    short_fraction: bool = False  # and one like 2,1

    def add(self, column: pa.Array, lines: Sequence[int]) -> None:
        if "text" in self.first or column.null_count == len(column) or self._add_plain(column, lines):
            return
        self.plain = False
        column = pc.utf8_trim_whitespace(column)
        if self.role == "episode" and not pc.all(matches(column, _WHOLE)).as_py():
            self.first = {"text": (lines[0], "")}  # the ids 1.1 and 1.10 are equal as numbers
            return
        self._add_each_kind(column, lines)
        if "comma" in self.first:
            self.padded_fraction |= pc.any(matches(column, r"-?\d+,[1-9]\d*0")).as_py()
            self.short_fraction |= pc.any(matches(column, r"-?\d+,[1-9]")).as_py()

    def _add_plain(self, column: pa.Array, lines: Sequence[int]) -> bool:
        """The quick way, for whole numbers or numbers with a decimal point, and nothing else."""
        cells = column[:_PEEK].to_pylist()
        found = next((place for place, cell in enumerate(cells) if cell and _kind(cell) == "point"), None)
        if found is not None:
            kind, fits = "point", self.role != "episode" and _casts(column, pa.float64())
        else:
            found = next((place for place, cell in enumerate(cells) if cell), 0)
            kind, fits = "int", _kind(cells[found] or "") == "int" and _casts(column, pa.int64())
        if fits:
            self.first.setdefault(kind, (lines[found], cells[found]))
        return fits

    def _add_each_kind(self, column: pa.Array, lines: Sequence[int]) -> None:
        left = column.is_valid().to_numpy(zero_copy_only=False)
        while left.any():
            place = int(left.argmax())
            kind = _kind(cell := column[place].as_py())
            self.first.setdefault(kind, (lines[place], cell[:40]))
            if kind == "text":
                if self.role == "state" and pc.any(matches(column, rf"{_SIGN}[\d.,]+|{VECTOR}")).as_py():
                    self.first.setdefault("float", self.first[kind])  # there are numbers further down
                return
            left = left & ~matches(column, kind).fill_null(False).to_numpy(zero_copy_only=False)
            left[place] = False


@dataclass(frozen=True)
class Decimals:
    """Settles each column's decimal mark. Its own cells decide wherever they can."""

    file: str
    delimiter: str  # none in JSON
    columns: Mapping[str, Kinds]
    given: str | None  # --decimal

    def _others(self, name: str, kind: str) -> list[Kinds]:
        """The other columns of numbers that have such a cell."""
        others = (kinds for other, kinds in self.columns.items() if other != name and kind in kinds.first)
        return [kinds for kinds in others if kinds.first.keys() <= {*NUMBERS, "null"}]

    def _fault(self, name: str, kind: str, problem: str) -> DataError:
        line, cell = self.columns[name].first[kind]
        return DataError(f"{self.file}, line {line}: {name!r} is {cell!r}, {problem}.")

    def _could_be_pairs(self, name: str) -> bool:
        kinds = self.columns[name]
        if kinds.role not in (None, *_VECTOR_ROLES):
            return False
        uneven = kinds.padded_fraction and kinds.short_fraction  # no program writes both 2,1 and 2,10 for fractions
        if self.delimiter not in ("", ","):
            return uneven and not self._others(name, "comma")
        has_points = self._others(name, "point") or self._others(name, "point?")
        return bool(has_points or ((uneven or kinds.role == "action") and not self._others(name, "comma")))

    def _with_commas(self, name: str) -> str:
        kinds = self.columns[name]
        if self.given == "point" and kinds.role in (None, *_VECTOR_ROLES) and "int" not in kinds.first:
            return "list"
        if self.given == "point":
            raise self._fault(name, "comma", "but --decimal says point. Write all its numbers one way")
        if self.given or not self._could_be_pairs(name):
            return "comma"
        if kinds.role is None:
            return "text"
        raise self._fault(
            name, "comma", "which could be a fraction or a pair. Say --decimal comma, or --decimal point for pairs"
        )

    def _from_other_columns(self, name: str) -> str | None:
        """For a column that has only numbers like 1.250 or 1,250. A stray column with commas is no evidence."""
        seen = self.columns[name].first
        points, commas = self._others(name, "point"), self._others(name, "comma")
        if "comma?" not in seen and (self.delimiter in ("", ",") or (not commas and (points or self.delimiter != ";"))):
            return "point"  # in JSON, or between commas, nobody writes 1.234 for a thousand and more
        if points and not commas and self.columns[name].role not in _VECTOR_ROLES:
            return "point"
        strong = len(commas) > 1 or any(kinds.role for kinds in commas)
        if strong and not points and ("point?" not in seen or self.delimiter == ";"):
            return "comma"
        return None

    def reading(self, name: str) -> str:
        """The column's decimal mark, "point" or "comma". Or "list" or "text", where it does not hold numbers."""
        kinds = self.columns[name]
        seen = kinds.first
        if "point" in seen and ("comma" in seen or self.given == "comma"):
            if "comma" in seen:
                raise self._fault(name, "comma", "but the column has decimal points too. Write all its numbers one way")
            raise self._fault(name, "point", "but --decimal says comma. Write all its numbers one way")
        if "comma" in seen:
            return self._with_commas(name)
        if seen.keys() - {"null"} == {"spaced"} and kinds.role in _VECTOR_ROLES and not self.given:
            raise self._fault(
                name, "spaced", "which could be one number or several. Say --decimal point for one, or write [A, B]"
            )
        if "point" in seen or self.given or not seen.keys() & {"point?", "comma?"}:
            return self.given or "point"
        if mark := self._from_other_columns(name):
            return mark
        raise self._fault(
            name,
            "comma?" if "comma?" in seen else "point?",
            "which could be a fraction or a whole number. Say --decimal point or --decimal comma",
        )
