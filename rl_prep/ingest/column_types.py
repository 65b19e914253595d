"""One type for each column over all scratch files, or the reason why it has none."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.ingest.scratch import ScratchTable
from rl_prep.ingest.texts import too_much_text

INT64_MAX = 2**63 - 1


class NoType(Exception):
    """Says why a column cannot be stored. The caller knows which it is, and whether the store can do without it."""


@dataclass(frozen=True)
class ColumnType:
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    texts: tuple[str, ...]
    tick: int | None  # for times, the nanoseconds in the finest unit that any file uses


def _pieces(scratch: ScratchTable, columns: Sequence[str], parts: Sequence[int]) -> Iterator[Array]:
    return (scratch.column(part, column) for column in columns for part in parts)


def _common_dtype(dtypes: set[np.dtype[Any]], pieces: Iterator[Array]) -> np.dtype[Any]:
    """NumPy would make floats of signed and unsigned 64-bit integers."""
    dtype = np.result_type(*dtypes)
    if dtype.kind != "f" or any(each.kind == "f" for each in dtypes):
        return dtype
    if any(int(values.max(initial=0)) > INT64_MAX for values in pieces):
        raise NoType("it has signed integers in some files, and integers from 2^63 on in others")
    return np.dtype(np.int64)


def _finest_tick(scratch: ScratchTable, columns: Sequence[str], parts: Sequence[int]) -> int | None:
    ticks = {(part, name): tick for name in columns for part in parts if (tick := scratch.files[part].ticks.get(name))}
    finest = min(ticks.values(), default=None)
    for (part, name), tick in ticks.items():
        if finest and tick > finest and (np.abs(scratch.column(part, name)) > INT64_MAX // (tick // finest)).any():
            raise NoType(f"its times in {scratch.unit_of(part).file} do not fit the finer unit of another file")
    return finest


def column_type(scratch: ScratchTable, columns: Sequence[str], parts: Sequence[int]) -> ColumnType:
    """`columns` are a column and, where it gives the last states, its `next_` twin."""
    dtypes, kinds, texts = set(), set(), set[str]()
    for column in columns:
        for part in parts:
            file, form = scratch.files[part], scratch.form(part, column)
            if not form:
                problem = file.dropped.get(column)
                where = scratch.unit_of(part).file
                raise NoType(f"{problem} in {where}" if problem else f"it is missing from {where}")
            dtypes.add(form[0])
            kinds.add((form[1], column in file.texts))
            texts.update(file.texts.get(column, ()))
            if len(kinds) > 1:
                raise NoType(f"it changes its shape or type in {scratch.unit_of(part).file}")
    if problem := too_much_text(texts, columns[0]):
        raise NoType(problem)
    dtype, tick = _common_dtype(dtypes, _pieces(scratch, columns, parts)), _finest_tick(scratch, columns, parts)
    return ColumnType(dtype, kinds.pop()[0], tuple(sorted(texts)), tick)


def were_integers(scratch: ScratchTable, action: str, parts: Sequence[int]) -> bool:
    """Whether single actions are floats only because some are null, which is how pandas and NumPy save them."""
    return any(file.null_actions for file in scratch.files) and all(
        values.ndim == 1 and ((values == np.rint(values)) & (values >= 0) & (values < 2**15)).all()
        for values in _pieces(scratch, [action], parts)
    )
