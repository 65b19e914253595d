"""Writing the store's step columns from the scratch files, a bounded stretch of rows at a time."""

from collections.abc import Iterator
from functools import partial
from math import prod

import msgspec
import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError
from rl_prep.core.messages import listing
from rl_prep.core.progress import note, warn
from rl_prep.core.tasks import tick
from rl_prep.disk.manifest import digest
from rl_prep.disk.specs import ColumnFile, ColumnSpec
from rl_prep.disk.workspace import Workspace
from rl_prep.ingest.blocks import ENDED
from rl_prep.ingest.column_types import INT64_MAX, NoType, column_type, were_integers
from rl_prep.ingest.reading import Reading
from rl_prep.ingest.rows import StoreRows
from rl_prep.ingest.scratch import ScratchTable
from rl_prep.jobs.engine import Threads
from rl_prep.jobs.job import Job, Task
from rl_prep.sources.account import leave_out
from rl_prep.sources.presets import has_crafter_columns

FILE_BYTES = 1 << 30
_CHUNK_BYTES = 16 << 20


class _Written(msgspec.Struct):
    files: list[ColumnFile]
    not_finite: int | None = None  # the first row with a NaN or an infinity
    highest: int = 0  # of a column of integers


class _ColumnWriter:
    def __init__(self, reading: Reading, scratch: ScratchTable, rows: StoreRows) -> None:
        self._source, self._layout, self._scratch, self._rows = reading.source, reading.layout, scratch, rows
        self._ranges, self._fillers = rows.ranges, rows.fillers
        self._next_columns = self._layout.next_columns if (rows.addresses >= rows.next_base).any() else {}
        self._ticks: dict[str, int | None] = {}
        self._parts = np.unique(scratch.parts.locate(rows.addresses % rows.next_base)[0]).tolist()
        self._padded: set[str | None] = {name for part in self._parts for name in scratch.files[part].padded}
        self._padded |= {self._layout.action, self._layout.role("reward"), self._layout.role("discount")}
        if not (rows.last_marks[rows.table["last_filler"]] & ENDED).any():  # else the flags come with the last states
            self._padded.update(self._layout.flags)
        if self._layout.mapping.last_row in ("state", "by-reward") and len(self._fillers):
            self._padded.update(name for name in self._layout.shapes if name.startswith(("action", "discount")))

    def _has_filler(self, name: str) -> bool:
        """Whether the column's value on a row without an action is no data."""
        layout = self._layout
        lacks_last_state = bool(layout.next_columns) and name not in layout.next_columns
        pads_all = layout.mapping.first_row == "reset" and has_crafter_columns(layout.shapes)
        return name in self._padded or pads_all or lacks_last_state

    def _leave_out(self, name: str, reason: str) -> None:
        layout = self._layout
        if name in (layout.action, layout.role("reward"), layout.state):
            raise DataError(f"Cannot store {name!r}: {reason}. Repair that file, or leave it out with --ignore.")
        leave_out("array", filter(None, (name, layout.next_columns.get(name))), reason, warning=True)

    def spec(self, name: str) -> ColumnSpec | None:
        """How a column is stored, as yet without its files. None where the scratch files do not agree on it."""
        following = self._next_columns.get(name)
        try:
            found = column_type(self._scratch, [name, following] if following else [name], self._parts)
        except NoType as reason:
            self._leave_out(name, str(reason))
            return None
        dtype, self._ticks[name] = found.dtype, found.tick
        if name == self._layout.action and dtype.kind == "f" and were_integers(self._scratch, name, self._parts):
            note(f"The actions in {name!r} are whole numbers beside nulls, so they are stored as integers.")
            dtype = np.dtype(np.int64)
        return ColumnSpec(
            name=name,
            dtype=dtype.str,
            shape=found.shape,
            filler=self._has_filler(name),
            texts=found.texts or tuple(self._source.texts.get(name, ())),
            files=[],
        )

    def _read(self, spec: ColumnSpec, codes: dict[str, int], name: str, part: int, places: Array) -> Array:
        values: Array = self._scratch.column(part, name)[places]
        file = self._scratch.files[part]
        if (words := file.texts.get(name)) is not None:
            return np.asarray(np.take([codes[word] for word in words], values))
        if (finest := self._ticks[spec.name]) and name in file.ticks:
            values = values.astype(spec.dtype) * (file.ticks[name] // finest)
        return values

    def _chunks(self, spec: ColumnSpec, start: int, stop: int) -> Iterator[tuple[int, Array]]:
        dtype, base, following = np.dtype(spec.dtype), self._rows.next_base, self._next_columns.get(spec.name)
        codes = {text: code for code, text in enumerate(spec.texts)}
        step = max(_CHUNK_BYTES // (prod(spec.shape) * dtype.itemsize + 64), 1)
        for first in range(start, stop, step):
            addresses = self._ranges.locate(np.arange(first, min(first + step, stop)))[1]
            values = np.zeros((len(addresses), *spec.shape), dtype)
            for column, chosen in ((spec.name, addresses < base), (following, addresses >= base)):
                if column and chosen.any():
                    read = partial(self._read, spec, codes, column)
                    values[chosen] = self._scratch.parts.take(read, addresses[chosen] % base, values[chosen])
            fillers = self._fillers[slice(*self._fillers.searchsorted([first, first + len(values)]))] - first
            if spec.name == self._layout.action:
                values[fillers] = 0
            elif spec.name == self._layout.role("reward"):
                values[fillers] = np.where(np.isnan(values[fillers]), 0, values[fillers])
            yield first, values

    def write(self, number: int, spec: ColumnSpec, space: Workspace) -> _Written:
        dtype, total = np.dtype(spec.dtype), len(self._ranges)
        each = max(FILE_BYTES // max(prod(spec.shape) * dtype.itemsize, 1), 1)
        written = _Written([])
        for part, start in enumerate(range(0, total, each)):
            file, stop = f"columns/{number:03d}-{part:05d}.npy", min(start + each, total)
            with space.create(file) as writer:
                writer.npy_header(dtype, (stop - start, *spec.shape))
                for first, values in self._chunks(spec, start, stop):
                    if dtype.kind != "f":
                        written.highest = max(written.highest, int(values.max(initial=0)))
                    elif written.not_finite is None and not (finite := np.isfinite(values)).all():
                        written.not_finite = first + int(finite.reshape(len(values), -1).all(1).argmin())
                    writer.write(values)
                    tick(len(values))
            written.files.append(ColumnFile(file=file, count=stop - start))
        return written


def _report_not_finite(name: str, place: str, is_reward: bool) -> None:
    problem = f"{name!r} is null, NaN or infinite at {place}"
    if is_reward:
        raise DataError(
            f"The reward {problem}. Repair it, leave that episode out with --episodes, or say --column reward=none."
        )
    warn(f"{problem}, and is kept so. `rl-prep inspect` counts such values.")


def _report_lacking_flags(scratch: ScratchTable) -> None:
    for flag in sorted({name for file in scratch.files for name in file.lacking}):
        files = dict.fromkeys(scratch.units[file.unit].file for file in scratch.files if flag in file.lacking)
        note(f"The flag {flag!r} is missing from {listing(list(files), 4)}, and counts as false there.")


def write_columns(
    job: Job, reading: Reading, scratch: ScratchTable, rows: StoreRows, own_ids: bool, key: str
) -> tuple[list[ColumnSpec], int | None]:
    """Gives the columns, and the number of actions if they are discrete."""
    writer, layout = _ColumnWriter(reading, scratch, rows), reading.layout
    ids = layout.roles.get("episode", ()) if own_ids else ()
    left_out = {layout.role("step"), *layout.next_columns.values(), *ids}
    wanted = dict.fromkeys(name for name in (*layout.shapes, layout.action) if name and name not in left_out)
    _report_lacking_flags(scratch)
    specs = [spec for name in wanted if (spec := writer.spec(name))]
    key = digest([key, rows.digest, [unit.file for unit in scratch.units]])
    tasks = [
        Task(f"column-{number}", len(rows.ranges), partial(writer.write, number, spec), digest([key, spec]))
        for number, spec in enumerate(specs)
    ]
    # These tasks need the table of all runs, so they stay on this machine.
    results = msgspec.convert(
        job.run(Threads(reading.options.workers), "Writing columns", "values", tasks), list[_Written]
    )
    num_actions = None
    for spec, written in zip(specs, results, strict=True):
        spec.files = written.files
        if spec.name == layout.action and np.dtype(spec.dtype).kind != "f":
            num_actions = written.highest + 1
        if written.highest > INT64_MAX:
            warn(f"{spec.name!r} has integers from 2^63 on. The store keeps them, but they do not fit a batch's int64.")
        if written.not_finite is not None:
            _report_not_finite(spec.name, rows.episodes.place(written.not_finite), spec.name == layout.role("reward"))
    return specs, num_actions
