"""Reading tables: their steps, and the image files that they point to."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.frames import first_value, is_path
from rl_prep.sources.files.tables import Columns, as_arrays, table_batches
from rl_prep.sources.files.text_options import TextOptions
from rl_prep.sources.places.base import Files
from rl_prep.sources.readers.source import Block, Reader, Unit

FRAME_ROWS = 64
_ABSOLUTE = re.compile(r"([A-Za-z]:|~)?[/\\]")


@dataclass(frozen=True)
class StepTable(Reader):
    text: TextOptions | None = None

    def _batches(self, unit: Unit, columns: Sequence[str], most: int = 65536) -> Iterator[tuple[int, Columns]]:
        return table_batches(self.root.path(unit.name), unit.name, columns, self.text, most)

    def blocks(self, unit: Unit) -> Iterator[Block]:
        with reading(unit.name):
            for rows, columns in self._batches(unit, list(self.layout.shapes)):
                yield Block(rows, as_arrays(columns))

    def frames(self, unit: Unit, column: str) -> Iterator[Any]:
        with reading(unit.name):
            for rows, columns in self._batches(unit, [column], most=FRAME_ROWS):
                yield from as_arrays(columns)[column] if column in columns else [None] * rows

    def _is_foreign(self, path: str) -> bool:
        """Whether this is an absolute path of the machine that made the recording."""
        return bool(_ABSOLUTE.match(path)) and not posixpath.normpath(path).startswith(f"{self.root.folder}/")

    def picture_names(self, unit: Unit, path: str) -> list[str]:
        """An absolute path is never followed out of the data set. Its tails are looked for inside, longest first."""
        if not self._is_foreign(path):
            return super().picture_names(unit, path)
        parts = [part for part in posixpath.normpath(path.replace("\\", "/")).split("/")[1:] if part]
        tails = ("/".join(parts[start:]) for start in range(len(parts)))
        folder = posixpath.dirname(unit.name)
        return list(
            dict.fromkeys(self.root.name(name) for tail in tails for name in (posixpath.join(folder, tail), tail))
        )


def table_units(names: Sequence[str]) -> list[Unit]:
    """A file named like train-00001-of-00004 goes on where the one before it stopped."""
    numbers = (re.search(r"-(\d{5})-of-\d{5}", name) for name in names)
    return [Unit(name, continues=bool(number and int(number[1]))) for name, number in zip(names, numbers, strict=True)]


def pictures(files: Files, reader: Reader, units: Sequence[Unit], sample: Mapping[str, Array]) -> list[str]:
    """The image files that the rows point to, for those cameras that hold paths."""
    layout = reader.layout
    streams = [*layout.cameras, *(layout.next_columns[name] for name in layout.cameras if name in layout.next_columns)]
    by_path = [name for name in streams if name in sample and is_path(first_value(sample[name]))]
    if not by_path:
        return []
    files.get(unit.name for unit in units)
    return sorted({name for unit in units for name in _pictures_of(files, reader, unit, by_path)})


def _pictures_of(files: Files, reader: Reader, unit: Unit, columns: Sequence[str]) -> Iterator[str]:
    absolute: dict[str, str] = {}  # the absolute path that led to each file
    for path in (value.strip() for column in columns for value in reader.frames(unit, column) if is_path(value)):
        name = next(filter(files.has, reader.picture_names(unit, path)), None)
        if name is None and _ABSOLUTE.match(path):
            files.root.name(path)  # refuses it, if it leads outside
        if name and _ABSOLUTE.match(path) and absolute.setdefault(name, path) != path:
            raise DataError(
                f"{unit.name} names both {absolute[name]!r} and {path!r}, but the data set has only {name} for them. "
                "Add the missing folder, or make the paths relative."
            )
        if name:
            yield name
