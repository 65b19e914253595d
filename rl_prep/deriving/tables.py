"""Joining one column of a table to a store's rows, by episode and step.

The table is read twice, in pieces: once for the column's type, and once to put each value in its row.
"""

import re
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.episodes import Episodes
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import count, listing, shape_text
from rl_prep.core.options import as_path
from rl_prep.core.progress import note, warn
from rl_prep.core.streams import BFLOAT16, PADDING
from rl_prep.deriving.function import as_stored, converted
from rl_prep.deriving.options import DeriveOptions
from rl_prep.deriving.values import CHUNK_BYTES, Chunks, Part, Values
from rl_prep.disk.manifest import hash_file
from rl_prep.ingest.texts import as_codes, is_number, is_text, too_much_text
from rl_prep.sources.files.tables import as_arrays, table_batches
from rl_prep.sources.files.text_options import TextOptions
from rl_prep.sources.roles import usual_roles

_FILE_BYTES = 256 << 20
# Such as 85%, $5, EUR 5, (3), 12 ms and 1,5, but not level_1, 2nd or 3-jump.
_AMOUNT = re.compile(r"(\W*|[A-Z]{3} )\d[\d.,'\s]*([eE][-+]?\d+)?(?!(st|nd|rd|th)$)([^\W\d_]+(/\w+)?)?\W*")


def from_table(chosen: EpisodeSet, options: DeriveOptions, out: Path) -> Values:
    """The joined values wait on the disk of `out`."""
    table = _Table(chosen.episodes, options)
    joined, texts = _join(table, chosen.rows, next(path for path in (out, *out.absolute().parents) if path.exists()))
    each, step = (max(size // joined[:1].nbytes, 1) for size in (_FILE_BYTES, CHUNK_BYTES))

    def chunks(span: range) -> Chunks:
        for start in span[::step]:
            rows = np.arange(start, min(start + step, span.stop))
            if not options.dtype:
                yield rows, joined[rows]
                continue
            values, bad = converted(torch.tensor(joined[rows]), options.dtype)
            if bad.any():
                place = chosen.episodes.place(start + int(bad.byte().argmax()))
                raise DataError(f"{options.dtype} cannot hold the table's value at {place}. Choose another --dtype.")
            yield rows, as_stored(values)

    spans = [range(start, min(start + each, chosen.rows)) for start in range(0, chosen.rows, each)]
    _, first = next(chunks(spans[0]))
    return Values(
        dtype=BFLOAT16 if options.dtype == BFLOAT16 else first.dtype.str,
        first=first,
        input_hash=hash_file(table.path),
        parts=[Part(span, partial(chunks, span)) for span in spans],
        texts=texts,
    )


def _zeros_on_disk(folder: Path, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    """The file has no name, so a kill leaves nothing. It is written out, since a full disk kills a writer to a map."""
    with tempfile.TemporaryFile(dir=folder) as file:
        size = prod(shape) * dtype.itemsize
        for start in range(0, size, CHUNK_BYTES):
            file.write(bytes(min(CHUNK_BYTES, size - start)))
        file.flush()
        return np.memmap(file, dtype, "r+", shape=shape)


def _join(table: "_Table", rows: int, folder: Path) -> tuple[Array, tuple[str, ...]]:
    """The values [rows, ...], and the texts that they stand for, if any."""
    dtype, shape, texts = _survey(table)
    values, filled = _zeros_on_disk(folder, dtype, (rows, *shape)), _zeros_on_disk(folder, np.dtype(bool), (rows,))
    for found, piece in table.pieces():
        ordered = np.sort(found)
        twice = ordered[filled[ordered] | (np.diff(ordered, prepend=-1) == 0)]
        if len(twice):
            raise DataError(
                f"{table.path.name} has {table.episodes.place(twice[0])} twice. Keep one row for each step."
            )
        values[found], filled[found] = _coded(piece, texts) if texts else piece, True
        for row in found[np.isinf(values[found]).reshape(len(found), -1).any(1)][:1]:
            raise table.error(row, "is infinite", "Give each step a finite value.")
    _check_complete(table, filled)
    if table.unknown:
        note(
            f"{table.path.name} has rows of {count(len(table.unknown), 'episode')} that the store lacks or leaves "
            f"out ({listing(sorted(table.unknown))}). They are not read."
        )
    return values, texts


class _Table:
    def __init__(self, episodes: Episodes, options: DeriveOptions) -> None:
        self.path, self.episodes = as_path("table", options.table), episodes
        if not self.path.is_file():
            raise OptionError(f"The table {self.path} is not a file. Give a Parquet, Arrow, CSV or JSON file.")
        self.unknown: set[int] = set()
        self._side = options.role and (options.alignment or "into")
        self._text = TextOptions(options.decimal, tuple(options.names or ()), options.encoding)
        self._by_id = np.argsort(episodes.ids)
        _, first = next(table_batches(self.path, self.path.name, text=self._text), (0, {}))
        self._columns = _choose_columns(self.path.name, first, str(options.name))
        self.column = self._columns[-1]

    def needs(self, rows: Array) -> Array:
        """Whether each row must have a value. A reward is not needed where there is no action to earn it."""
        if not self._side:
            return np.ones(len(rows), bool)
        own = self.episodes.stops.searchsorted(rows, side="right")
        return np.asarray(self.episodes.action_rows(own, rows, self._side) != PADDING)

    def pieces(self) -> Iterator[tuple[Array, Array]]:
        """Store rows and their values, none of which is null or NaN."""
        before = 0
        for length, columns in table_batches(self.path, self.path.name, self._columns, self._text):
            arrays = as_arrays(columns)
            ids, steps, values = (arrays.get(column, np.full(length, None)) for column in self._columns)
            known, rows = self._rows(self._integers(ids, "episode", before), self._integers(steps, "step", before))
            before += length
            empty = _is_empty(values := values[known])
            for row in rows[empty & self.needs(rows)][:1]:
                raise self.error(row, "is empty or NaN", "Give each step a value.")
            if not empty.all():
                yield rows[~empty], _regular(np.ma.getdata(values)[~empty])

    def error(self, row: int, problem: str, remedy: str) -> DataError:
        return DataError(f"In {self.path.name}, {self.column!r} {problem} at {self.episodes.place(row)}. {remedy}")

    def _integers(self, values: Array, role: str, before: int) -> Array:
        if values.ndim == 1 and values.dtype.kind in "iu" and not np.ma.is_masked(values):
            return np.asarray(values, np.int64)
        cells = values.tolist()
        for number, cell in enumerate(cells, before + 1):
            if not (is_number(str(cell)) and float(cell).is_integer() and abs(float(cell)) < 2**63):
                raise DataError(
                    f"In row {number:,} of the data in {self.path.name}, the {role} is "
                    f"{'empty' if cell is None else repr(cell)[:40]}. Episodes and steps must be whole numbers, as the "
                    "store's batches have them."
                )
        return np.array([int(cell if str(cell).isdigit() else float(cell)) for cell in cells], np.int64)

    def _rows(self, ids: Array, steps: Array) -> tuple[Array, Array]:
        """Which of the table's rows are of the store's episodes, and the store's rows for those."""
        episodes = self.episodes
        places = self._by_id[np.minimum(episodes.ids.searchsorted(ids, sorter=self._by_id), len(episodes) - 1)]
        known = episodes.ids[places] == ids
        self.unknown.update(np.unique(ids[~known]).tolist())
        places, steps = places[known], steps[known]
        last = (episodes.stops - episodes.origins)[places] - 1
        for wrong in np.flatnonzero((steps < 0) | (steps > last))[:1]:
            raise DataError(
                f"{self.path.name} has episode {episodes.ids[places[wrong]]}, step {steps[wrong]}, but in the store "
                f"that episode has the steps 0 to {last[wrong]}. Count the steps from 0, with one for each observation."
            )
        return known, episodes.origins[places] + steps


def _choose_columns(file: str, columns: Collection[str], name: str) -> tuple[str, str, str]:
    """Those of the episode, the step and the values."""
    if not columns:
        raise DataError(f"{file} has no rows. It needs one for each step of each episode.")
    roles = usual_roles(columns)
    for role in ("episode", "step"):
        if role not in roles:
            raise DataError(f"{file} has no {role} column among {listing(columns)}. Name that column {role!r}.")
    episode, step = roles["episode"][0], roles["step"][0]
    others = [column for column in columns if column not in (episode, step, "__index_level_0__")]  # pandas' index
    chosen = names.match(name, others) or (others[0] if len(others) == 1 else None)
    if chosen is None:
        raise DataError(
            f"{file} has no column {name!r}. Besides the episode and the step it has: {listing(others)}. "
            "Give the new stream the name of the column to take."
        )
    return episode, step, chosen


def _is_empty(values: Array) -> Array:
    """Whether each row has a null or a NaN."""
    if values.dtype == object and values.ndim == 1:
        return np.array([cell is None or (np.ndim(cell) > 0 and _is_empty(cell).any()) for cell in values], bool)
    empty = np.ma.getmaskarray(values) | (np.ma.getdata(values) != np.ma.getdata(values))
    return np.asarray(empty.any(tuple(range(1, values.ndim))))


def _regular(values: Array) -> Array:
    """Lists are objects if their lengths differed, which may have been in rows that are left out.

    An accent is spelled in one way, so that texts that look the same get one code.
    """
    if values.dtype == object and all(isinstance(cell, str) for cell in values):
        return np.array([unicodedata.normalize("NFC", cell) for cell in values], object)
    same = values.dtype == object and all(isinstance(cell, np.ndarray) for cell in values)
    return np.stack(list(values)) if same and len({cell.shape for cell in values}) == 1 else values


def _forms(rows: Array, values: Array) -> Iterator[tuple[int, str]]:
    """Rows, each with a description of its value. One row stands for all of a piece of numbers."""
    for row, cell in zip(rows, values if values.dtype == object else values[:1], strict=False):
        if isinstance(cell, np.ndarray | np.generic) and cell.dtype.kind in "biuf" and cell.size:
            yield row, f"{shape_text(cell.shape)} numbers" if cell.ndim else "a number"
        else:
            yield row, "text" if isinstance(cell, str) else ""


def _survey(table: _Table) -> tuple[np.dtype[Any], tuple[int, ...], tuple[str, ...]]:
    """The type, the shape and the texts of the column."""
    first, dtype, shape, words = "", np.dtype(bool), tuple[int, ...](), dict[str, int]()
    uses: Counter[str] = Counter()
    for rows, values in table.pieces():
        for row, form in _forms(rows, values):
            if not form:
                raise table.error(row, "is neither numbers nor one text", "Save it as one of those.")
            if form != (first := first or form):
                raise table.error(row, f"changes from {first} to {form}", "Give each step the same shape.")
        if is_text(values):
            words.update(zip(values.tolist(), rows.tolist(), strict=True))
            uses.update(values.tolist())
            if problem := too_much_text(words):
                raise DataError(f"Cannot keep {table.column!r} of {table.path.name}: {problem}. Save it as numbers.")
        else:
            dtype, shape = np.result_type(dtype, values.dtype), values.shape[1:]
    if words and all(map(is_number, words)):  # numbers that were saved as text
        is_whole = all(re.fullmatch(r"\s*[-+]?\d{1,18}\s*", word) for word in words)
        return np.dtype(np.int64 if is_whole else np.float64), (), ()
    _check_words(table, words, uses)
    spellings: dict[str, str] = {}
    if twins := [word for word in words if spellings.setdefault(word.casefold().strip(" ."), word) != word]:
        other = spellings[twins[0].casefold().strip(" .")]
        warn(f"{table.path.name} has both {other[:40]!r} and {twins[0][:40]!r}, and each spelling gets its own code.")
    return np.dtype(np.int32) if words else dtype, shape, tuple(sorted(words))


def _check_words(table: _Table, rows: dict[str, int], uses: Counter[str]) -> None:
    """Refuse texts that mostly stand for amounts, since their codes would pass for those amounts."""
    amounts = {word for word in uses if _AMOUNT.fullmatch(word)}
    if 2 * len(amounts) <= len(uses) and 2 * sum(uses[word] for word in amounts) <= uses.total():
        return
    if any(map(is_number, uses)):
        odd = next(word for word in uses if not is_number(word))
        raise table.error(rows[odd], f"has {odd[:40]!r} among its numbers", "Give that step a number.")
    word = next(word for word in uses if word in amounts)
    raise table.error(
        rows[word], f"is {word!r}", "Save plain numbers, with no unit, % or $. Begin labels with a letter."
    )


def _coded(values: Array, texts: tuple[str, ...]) -> Array:
    words, codes = as_codes(values)
    return np.asarray(np.array(texts, object).searchsorted(np.array(words, object))[codes])


def _check_complete(table: _Table, filled: Array) -> None:
    pieces = (rows[~filled[rows] & table.needs(rows)] for _, rows in table.episodes.rows().chunks(CHUNK_BYTES // 64))
    if gaps := [(int(rows[0]), len(rows)) for rows in pieces if len(rows)]:
        raise DataError(
            f"{table.path.name} has no row for {table.episodes.place(gaps[0][0])}, and lacks "
            f"{count(sum(size for _, size in gaps), 'row')} in all. It needs one for each observation, from step 0 to "
            "an episode's last state."
        )
