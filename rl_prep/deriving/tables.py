"""Joining one column of a table to a store's rows, by episode, and by step or span.

The table is read twice, in pieces: once for the column's type, and once to put each value in its row.
"""

import re
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from math import isfinite, prod
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.episodes import Episodes
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import count, listing, shape_text
from rl_prep.core.options import TableSource
from rl_prep.core.progress import note, warn
from rl_prep.core.ranges import Ranges, in_chunks
from rl_prep.core.streams import PADDING
from rl_prep.deriving.options import DeriveOptions
from rl_prep.deriving.values import CHUNK_BYTES, Chunks, Kept, Values, from_chunks
from rl_prep.disk.manifest import hash_file
from rl_prep.disk.system import nearest_existing
from rl_prep.ingest.texts import as_codes, is_number, is_text, too_much_text
from rl_prep.sources.files.tables import as_arrays, table_batches, table_name
from rl_prep.sources.files.text_options import TextOptions
from rl_prep.sources.roles import usual_roles

_HASHED_ROWS = 1 << 16
_BOUNDS = {"start", "stop", "begin", "end", "from", "to", "first", "last", "frame", "step", "t"}
# By the number of columns that say which rows are meant.
_ONCE = {
    1: "It has no step column, so keep one row for each episode, or name that column 'step'.",
    2: "Keep one row for each step.",
    3: "Spans must not overlap, and `stop` is the first step after its span.",
}
# Such as 85%, $5, EUR 5, (3), 12 ms and 1,5, but not level_1, 2nd or 3-jump.
_AMOUNT = re.compile(r"(\W*|[A-Z]{3} )\d[\d.,'\s]*([eE][-+]?\d+)?(?!(st|nd|rd|th)$)([^\W\d_]+(/\w+)?)?\W*")


def from_table(chosen: EpisodeSet, options: DeriveOptions, out: Path, kept: Kept) -> Values:
    """The joined values wait on the disk of `out`."""
    table = _Table(chosen.episodes, options)
    joined, texts = _join(table, chosen.rows, nearest_existing(out), kept.texts)
    step = max(CHUNK_BYTES // joined[:1].nbytes, 1)

    def chunks(span: range) -> Chunks:
        return ((rows, [joined[rows]]) for rows in in_chunks(span, step))

    values = from_chunks(chosen, str(options.name), chunks, joined[:1].nbytes, options.dtype, kept)
    return replace(values, outputs=[replace(values.outputs[0], texts=texts)], input_hash=_hash(options.table))


def _hash(table: TableSource) -> str:
    if isinstance(table, Path):
        return hash_file(table)
    state = xxhash.xxh3_128(table.schema.remove_metadata().serialize())
    for batch in table.to_batches(_HASHED_ROWS):
        state.update(batch.serialize())
    return state.hexdigest()


def _zeros_on_disk(folder: Path, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    """The file has no name, so a kill leaves nothing. It is written out, since a full disk kills a writer to a map."""
    with tempfile.TemporaryFile(dir=folder) as file:
        size = prod(shape) * dtype.itemsize
        for start in range(0, size, CHUNK_BYTES):
            file.write(bytes(min(CHUNK_BYTES, size - start)))
        file.flush()
        return np.memmap(file, dtype, "r+", shape=shape)


def _join(table: "_Table", rows: int, folder: Path, known: tuple[str, ...]) -> tuple[Array, tuple[str, ...]]:
    """The values [rows, ...], and the texts that they stand for, if any."""
    dtype, shape, texts = _survey(table)
    dtype, texts, fill = _with_fill(table, dtype, texts, known)
    codes = {text: code for code, text in enumerate(texts)}
    values, filled = _zeros_on_disk(folder, dtype, (rows, *shape)), _zeros_on_disk(folder, np.dtype(bool), (rows,))
    for found, piece in table.pieces():
        ordered = np.sort(found)
        twice = ordered[filled[ordered] | (np.diff(ordered, prepend=-1) == 0)]
        if len(twice):
            raise DataError(f"{table.name} has {table.episodes.place(twice[0])} twice. {_ONCE[len(table.places)]}")
        values[found], filled[found] = _coded(piece, codes) if texts else piece, True
        for row in found[np.isinf(values[found]).reshape(len(found), -1).any(1)][:1]:
            raise table.error(row, "is infinite", "Give each step a finite value.")
    for _, own in table.episodes.rows().chunks(CHUNK_BYTES // 64) if fill is not None else ():
        values[own[~filled[own]]], filled[own] = fill, True
    _check_complete(table, filled)
    if table.unknown:
        note(
            f"{table.name} has rows of {count(len(table.unknown), 'episode')} that the store lacks or leaves "
            f"out ({listing(sorted(table.unknown))}). They are not read."
        )
    return values, texts


def _with_fill(
    table: "_Table", dtype: np.dtype[Any], texts: tuple[str, ...], known: tuple[str, ...]
) -> tuple[np.dtype[Any], tuple[str, ...], float | None]:
    """The type and the texts that can also hold --fill, and its number. The `known` texts come first."""
    if texts:
        filling = [] if table.fill is None else [unicodedata.normalize("NFC", table.fill)]
        texts = (*known, *sorted({*texts, *filling} - set(known)))
        return dtype, texts, texts.index(filling[0]) if filling else None
    if table.fill is None:
        return dtype, texts, None
    word = {"true": "1", "false": "0"}.get(table.fill.lower(), table.fill)
    if not (is_number(word) and isfinite(fill := float(word))):
        raise OptionError(f"{table.column!r} holds numbers, so --fill must be a finite one too, not {table.fill!r}.")
    with np.errstate(invalid="ignore", over="ignore"):
        held = np.array(fill).astype(dtype)
    return dtype if (np.isfinite(held) if dtype.kind == "f" else held == fill) else np.dtype(np.float64), texts, fill


class _Table:
    def __init__(self, episodes: Episodes, options: DeriveOptions) -> None:
        self._source, self.name, self.episodes = options.table, table_name(options.table), episodes
        self.fill = None if options.fill is None else str(options.fill)
        self.unknown: set[int] = set()
        self._side = options.role and (options.alignment or "into")
        self._text = TextOptions(options.decimal, tuple(options.names or ()), options.encoding)
        self._by_id = np.argsort(episodes.ids)
        _, first = next(table_batches(self._source, self.name, text=self._text), (0, {}))
        self.places, self.column = _choose_columns(self.name, first, str(options.name))

    def needs(self, rows: Array) -> Array:
        """Whether each row must have a value. A reward is not needed where there is no action to earn it."""
        if not self._side:
            return np.ones(len(rows), bool)
        own = self.episodes.holding(rows)
        return np.asarray(self.episodes.action_rows(own, rows, self._side) != PADDING)

    def pieces(self) -> Iterator[tuple[Array, Array]]:
        """Store rows and their values, none of which is null or NaN."""
        before = 0
        for length, columns in table_batches(self._source, self.name, [*self.places.values(), self.column], self._text):
            arrays, absent = as_arrays(columns), np.full(length, None)
            numbers = [self._integers(arrays.get(name, absent), role, before) for role, name in self.places.items()]
            before += length
            known, spans = self._rows(*numbers)
            cells = arrays.get(self.column, absent)[known]
            for lines, rows in spans.chunks(max(CHUNK_BYTES // max(cells[:1].nbytes, 64), 1)):
                empty = _is_empty(values := cells[lines])
                for row in rows[empty & self.needs(rows)][:1]:
                    raise self.error(row, "is empty or NaN", "Give each step a value.")
                if not empty.all():
                    yield rows[~empty], _regular(np.ma.getdata(values)[~empty])

    def error(self, row: int, problem: str, remedy: str) -> DataError:
        return DataError(f"In {self.name}, {self.column!r} {problem} at {self.episodes.place(row)}. {remedy}")

    def _integers(self, values: Array, role: str, before: int) -> Array:
        if values.ndim == 1 and values.dtype.kind in "iu" and not np.ma.is_masked(values):
            return np.asarray(values, np.int64)
        cells = values.tolist()
        for number, cell in enumerate(cells, before + 1):
            if not (is_number(str(cell)) and float(cell).is_integer() and abs(float(cell)) < 2**63):
                raise DataError(
                    f"In row {number:,} of the data in {self.name}, the {role} is "
                    f"{'empty' if cell is None else repr(cell)[:40]}. Episodes and steps must be whole numbers, as the "
                    "store's batches have them."
                )
        return np.array([int(cell if str(cell).isdigit() else float(cell)) for cell in cells], np.int64)

    def _rows(self, ids: Array, *steps: Array) -> tuple[Array, Ranges]:
        """Which of the table's rows are of the store's episodes, and the store's rows for each of those.

        `steps` are none for whole episodes, or the steps, or where the spans start and stop.
        """
        episodes = self.episodes
        places = self._by_id[np.minimum(episodes.ids.searchsorted(ids, sorter=self._by_id), len(episodes) - 1)]
        known = episodes.ids[places] == ids
        self.unknown.update(np.unique(ids[~known]).tolist())
        places = places[known]
        lengths = (episodes.stops - episodes.origins)[places]
        starts, stops = (steps[0][known], steps[-1][known] + (len(steps) == 1)) if steps else (0 * lengths, lengths)
        for at in np.flatnonzero((starts < 0) | (stops > lengths) | (starts >= stops))[:1]:
            given = f"step {starts[at]}" if len(steps) == 1 else f"start {starts[at]} and stop {stops[at]}"
            rule = "with one for each observation" if len(steps) == 1 else "and let `stop` be the first after the span"
            raise DataError(
                f"{self.name} has episode {episodes.ids[places[at]]}, {given}, but in the store that episode has the "
                f"steps 0 to {lengths[at] - 1}. Count the steps from 0, {rule}."
            )
        return known, Ranges(episodes.origins[places] + starts, stops - starts)


def _choose_columns(file: str, columns: Collection[str], name: str) -> tuple[dict[str, str], str]:
    """Those that say which rows are meant, by their roles, and that of the values."""
    if not columns:
        raise DataError(f"{file} has no rows. It needs one for each step, span or episode.")
    roles, start, stop = usual_roles(columns), names.first_of(["start"], columns), names.first_of(["stop"], columns)
    if "episode" not in roles:
        raise DataError(f"{file} has no episode column among {listing(columns)}. Name that column 'episode'.")
    places = {"episode": roles["episode"][0]}
    if "step" in roles:
        places["step"] = roles["step"][0]
    elif start and stop:
        places |= {"start": start, "stop": stop}
    others = [column for column in columns if column not in (*places.values(), "__index_level_0__")]  # pandas' index
    chosen = names.match(name, others) or (others[0] if len(others) == 1 else None)
    if len(places) == 1 and (bounds := [own for own in others if own != chosen and _BOUNDS & _words(own)]):
        raise DataError(
            f"{file} has {listing(map(repr, bounds))}, so its rows may not be whole episodes. Name the columns 'step', "
            "or 'start' and 'stop', where a stop is the first step after its span. For whole episodes, leave them out."
        )
    if chosen is None:
        raise DataError(
            f"{file} has no column {name!r}. Besides {listing(places.values())} it has: {listing(others)}. "
            "Give the new stream the name of the column to take."
        )
    return places, chosen


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)}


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
                raise DataError(f"Cannot keep {table.column!r} of {table.name}: {problem}. Save it as numbers.")
        else:
            dtype, shape = np.result_type(dtype, values.dtype), values.shape[1:]
    if words and all(map(is_number, words)):  # numbers that were saved as text
        is_whole = all(re.fullmatch(r"\s*[-+]?\d{1,18}\s*", word) for word in words)
        return np.dtype(np.int64 if is_whole else np.float64), (), ()
    _check_words(table, words, uses)
    spellings: dict[str, str] = {}
    if twins := [word for word in words if spellings.setdefault(word.casefold().strip(" ."), word) != word]:
        other = spellings[twins[0].casefold().strip(" .")]
        warn(f"{table.name} has both {other[:40]!r} and {twins[0][:40]!r}, and each spelling gets its own code.")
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


def _coded(values: Array, codes: dict[str, int]) -> Array:
    words, places = as_codes(values)
    return np.array([codes[word] for word in words]).take(places)


def _check_complete(table: _Table, filled: Array) -> None:
    pieces = (rows[~filled[rows] & table.needs(rows)] for _, rows in table.episodes.rows().chunks(CHUNK_BYTES // 64))
    if gaps := [(int(rows[0]), len(rows)) for rows in pieces if len(rows)]:
        raise DataError(
            f"{table.name} has no row for {table.episodes.place(gaps[0][0])}, and lacks "
            f"{count(sum(size for _, size in gaps), 'row')} in all. It needs one for each observation, from step 0 to "
            "an episode's last state. Or give the others a value with --fill."
        )
