"""The first pass of `fetch`: each unit's step columns go into scratch files, in the source's order.

Beside the columns, a scratch file lists its runs: stretches of rows that plainly follow each other in one episode.
Episodes are put together from runs, so the memory that takes goes with the episodes, not with the rows.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from math import prod
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.ranges import Parts, view
from rl_prep.core.tasks import tick
from rl_prep.disk.manifest import digest
from rl_prep.disk.system import map_file
from rl_prep.disk.workspace import SCRATCH, Workspace
from rl_prep.ingest import blocks as reading
from rl_prep.ingest.blocks import AFTER_GAP, ENDED, NO_ACTION, OPENS, STARTS
from rl_prep.ingest.signals import Interpreter, Signals
from rl_prep.ingest.texts import as_codes, is_text, too_much_text
from rl_prep.jobs.job import Task
from rl_prep.sources.episodes import Reader, Source, Unit
from rl_prep.sources.layout import Layout

_FILE_BYTES = 16 << 20
_UNITS_A_TASK = 64
_SMALL_UNIT_BYTES = 256 << 10


Form = tuple[np.dtype[Any], tuple[int, ...]]  # an array's type, and the shape of a row


class ScratchFile(msgspec.Struct, kw_only=True, omit_defaults=True):
    """Arrays named `run:...`, `marks` and `column:...`, end to end, each from a multiple of 8 bytes.

    It holds rows of one unit. Small ones share a file on the disk, which saves a sync for each.
    """

    file: str
    offset: int
    unit: int
    rows: int
    runs: int
    schema: str  # each array's form as JSON, which takes far less memory than its parsed form when there are many files
    texts: dict[str, list[str]]  # what a text column's numbers stand for in this file
    padded: list[str]  # the columns that have nothing on a row without an action
    dropped: dict[str, str] = {}  # these four are as in `Signals`
    lacking: list[str] = []
    ticks: dict[str, int] = {}
    null_actions: bool = False
    lacks_actions: bool = False  # whether any row has none


def _size(values: Array) -> int:
    return values.nbytes + (sum(map(len, set(values.tolist()))) if is_text(values) else 0)


def _gathered(reader: Reader, layout: Layout, unit: Unit) -> Iterator[list[Signals]]:
    interpreter, waiting, size = Interpreter(layout, unit.file), [], 0
    for block in reading.blocks(reader, layout, unit):
        tick()
        waiting.append(signals := interpreter.read(block))
        size += 4096 + 32 * len(signals.marks) + sum(map(_size, signals.columns.values()))
        if size > _FILE_BYTES:
            yield waiting
            waiting, size = [], 0
    if waiting:
        yield waiting


def _runs(keys: dict[str, Array], marks: Array) -> dict[str, Array]:
    breaks = marks & (OPENS | STARTS | AFTER_GAP) > 0
    breaks[0] = True
    breaks[1:] |= marks[:-1] & ENDED > 0
    for name, values in keys.items():
        breaks[1:] |= np.diff(values) != 1 if name == "step" else values[1:] != values[:-1]
    firsts = np.flatnonzero(breaks)
    lengths = np.diff(firsts, append=len(breaks))
    runs = {"length": lengths, "first": marks[firsts], "last": marks[firsts + lengths - 1]}
    return runs | {name: values[firsts] for name, values in keys.items()}


def _joined_columns(blocks: list[Signals]) -> tuple[dict[str, Array], dict[str, list[str]], dict[str, str]]:
    """The columns as numbers, the texts that some of those stand for, and the reasons for dropping the others."""
    columns, texts = {}, {}
    dropped = {name: reason for block in blocks for name, reason in block.dropped.items()}
    for name in dict.fromkeys(name for block in blocks for name in block.columns if name not in dropped):
        pieces = [block.columns[name] for block in blocks if name in block.columns]
        if len(pieces) < len(blocks):
            dropped[name] = "it is missing from some rows"
        elif len({(piece.shape[1:], is_text(piece)) for piece in pieces}) > 1:
            dropped[name] = "it changes its shape or type"
        elif not is_text(pieces[0]):
            columns[name] = np.concatenate(pieces)
        else:
            words, codes = as_codes(np.concatenate(pieces))
            if problem := too_much_text(words, name):
                dropped[name] = problem
            else:
                texts[name], columns[name] = words, codes
    return columns, texts, dropped


def _packed(blocks: list[Signals], unit: int, file: str, offset: int) -> tuple[ScratchFile, bytes]:
    marks = np.concatenate([block.marks for block in blocks])
    runs = _runs({name: np.concatenate([block.keys[name] for block in blocks]) for name in blocks[0].keys}, marks)
    columns, texts, dropped = _joined_columns(blocks)
    arrays = {f"run:{name}": values for name, values in runs.items()}
    arrays |= {"marks": marks} | {f"column:{name}": values for name, values in columns.items()}
    packed = ScratchFile(
        file=file,
        offset=offset,
        unit=unit,
        rows=len(marks),
        runs=len(runs["length"]),
        schema=json.dumps({name: [values.dtype.str, values.shape[1:]] for name, values in arrays.items()}),
        texts=texts,
        padded=sorted({name for block in blocks for name in block.padded}),
        dropped=dropped,
        lacking=sorted({name for block in blocks for name in block.lacking}),
        ticks={name: each for block in blocks for name, each in block.ticks.items()},
        null_actions=any(block.null_actions for block in blocks),
        lacks_actions=bool((marks & NO_ACTION).any()),
    )
    return packed, b"".join(values.tobytes() + bytes(-values.nbytes % 8) for values in arrays.values())


def _write_scratch(reader: Reader, layout: Layout, units: Mapping[int, Unit], space: Workspace) -> list[ScratchFile]:
    files: list[ScratchFile] = []
    waiting = ((number, blocks) for number, unit in units.items() for blocks in _gathered(reader, layout, unit))
    while upcoming := next(waiting, None):
        name = f"{SCRATCH}steps/{min(units)}-{len(files)}"
        with space.create(name) as writer:
            while upcoming:
                file, data = _packed(upcoming[1], upcoming[0], name, writer.size)
                files.append(file)
                writer.write(data)
                upcoming = next(waiting, None) if writer.size < _FILE_BYTES // 4 else None
    return files


def scratch_tasks(source: Source, layout: Layout, units: Sequence[Unit], key: str) -> list[Task]:
    """A task for each unit. Where there are many, the small ones share tasks."""
    shares: list[dict[int, Unit]] = []
    has_room = False
    for number, unit in enumerate(units):
        small = len(units) > _UNITS_A_TASK and source.files.sizes.get(unit.file, 0) <= _SMALL_UNIT_BYTES
        if not (small and has_room):
            shares.append({})
        shares[-1][number] = unit
        has_room = small and len(shares[-1]) < _UNITS_A_TASK
    return [
        Task(
            f"steps-{min(share)}",
            len(share),
            partial(_write_scratch, source.reader, layout, share),
            digest([key, [(unit.file, [part.id for part in unit.parts]) for unit in share.values()]]),
        )
        for share in shares
    ]


@lru_cache(256)
def _schema(text: str) -> dict[str, Form]:
    return {name: (np.dtype(dtype), tuple(shape)) for name, (dtype, shape) in json.loads(text).items()}


@lru_cache(256)
def _places(schema: str, rows: int, runs: int) -> dict[str, tuple[int, np.dtype[Any], tuple[int, ...]]]:
    """Each array's offset, type and whole shape."""
    places, offset = {}, 0
    for name, (dtype, shape) in _schema(schema).items():
        shape = (runs if name.startswith("run:") else rows, *shape)
        places[name] = offset, dtype, shape
        offset += -(-prod(shape) * dtype.itemsize // 8) * 8
    return places


class ScratchTable:
    """All scratch files, read as one table. A row's address is its number there, and a file's number is its `part`."""

    def __init__(self, root: Path, units: Sequence[Unit], files: list[ScratchFile]) -> None:
        self.units, self.files = units, files
        self._mapped = lru_cache(2)(lambda name: map_file(root / name))
        self._unit_numbers = np.array([file.unit for file in files], np.int64)
        unit_rows = np.bincount(self._unit_numbers, [file.rows for file in files], len(units))
        self.unit_starts = Parts(unit_rows.astype(np.int64).tolist()).starts
        self.parts = Parts([file.rows for file in self.files])
        self.rows = int(self.parts.starts[-1])
        self.lacks_actions = any(file.lacks_actions for file in files)

    def unit_of(self, part: int) -> Unit:
        return self.units[int(self._unit_numbers[part])]

    def _array(self, part: int, name: str) -> Array:
        file = self.files[part]
        offset, dtype, shape = _places(file.schema, file.rows, file.runs)[name]
        return view(self._mapped(file.file), file.offset + offset, dtype, shape)

    def form(self, part: int, column: str) -> Form | None:
        return _schema(self.files[part].schema).get(f"column:{column}")

    def column(self, part: int, name: str) -> Array:
        return self._array(part, f"column:{name}")

    def marks(self, addresses: Array) -> Array:
        out = np.empty(len(addresses), np.uint8)
        return self.parts.take(lambda part, rows: self._array(part, "marks")[rows], addresses, out)

    def numbers(self, name: str, addresses: Array, shape: tuple[int, ...] = ()) -> Array:
        """Some rows of a column that has a role, as floats."""
        out = np.empty((len(addresses), *shape))
        return self.parts.take(lambda part, rows: self.column(part, name)[rows].reshape(-1, *shape), addresses, out)

    def is_padded(self, name: str, addresses: Array) -> Array:
        """Whether the column has nothing on each of these rows."""
        return (self.marks(addresses) & NO_ACTION > 0) & any(name in file.padded for file in self.files)

    def runs(self) -> dict[str, Array]:
        """Every run's fields, with its `address` and its `unit`."""
        fields = [name for name in _schema(self.files[0].schema) if name.startswith("run:")]
        every = range(len(self.files))
        runs = {name[4:]: np.concatenate([self._array(part, name).copy() for part in every]) for name in fields}
        unit = np.repeat(self._unit_numbers, [file.runs for file in self.files])
        return runs | {"address": np.cumsum(runs["length"]) - runs["length"], "unit": unit}
