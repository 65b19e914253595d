"""Reading episodes that come as named arrays: .npz, HDF5 groups, and table rows that hold lists.

Observations may be one longer than the actions. The shorter arrays then get a filler on the last row.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError
from rl_prep.sources.account import leave_out
from rl_prep.sources.files.arrays import Arrays, LazyArray, Unread
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.frames import is_camera
from rl_prep.sources.files.views import row_bytes
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.readers.layout import Layout
from rl_prep.sources.readers.source import SAMPLE_ROWS, Block, Reader, Unit
from rl_prep.sources.roles import FLAGS, usual_roles

EMPTY = "empty"
OTHER_LENGTH = "not one entry for each step"

_BLOCK_BYTES = 16 << 20
_ROWS_AT_ONCE = 64


def block_rows(arrays: list[LazyArray], rows: int) -> int:
    """How many rows of these arrays to read at a time."""
    if rows <= _ROWS_AT_ONCE and not any(getattr(array, "nbytes", 0) > _BLOCK_BYTES for array in arrays):
        return _ROWS_AT_ONCE
    return max(_BLOCK_BYTES // max(sum(map(row_bytes, arrays)), 64), 1)


@dataclass(frozen=True)
class StepSample:
    rows: dict[str, Array]  # the first rows of the arrays that have an entry for each step
    has_last: bool  # whether the observations are one longer than the actions
    left: dict[str, str]  # every other array, with the reason why it is left out

    def account(self) -> None:
        for reason in dict.fromkeys(self.left.values()):
            leave_out("array", [name for name in self.left if self.left[name] == reason], reason)


def look_at(arrays: Arrays, unread: Unread, options: FetchOptions) -> StepSample:
    heads = {
        name: array[: min(SAMPLE_ROWS, block_rows([array], len(array)))] for name, array in arrays.items() if len(array)
    }
    left = {**unread, **{name: EMPTY for name in arrays if name not in heads}}
    if not heads:
        return StepSample({}, False, left)
    cameras = [name for name, head in heads.items() if is_camera(name, head) and not name.startswith("infos")]
    given = [names.match(name, heads) for role in ("action", "reward") for name in options.roles.get(role, ())]
    usual = [found[0] for role, found in usual_roles(heads).items() if role in ("action", "reward")]
    rows = len(
        arrays[next(iter(cameras), None) or names.main_state(heads) or max(heads, key=lambda name: len(arrays[name]))]
    )
    has_last = any(len(arrays[name]) == rows - 1 for name in [*given, *usual] if name)
    for name in heads:
        if len(arrays[name]) not in (rows, rows - has_last) and name not in (*given, *usual, *cameras):
            left[name] = OTHER_LENGTH
    return StepSample({name: head for name, head in heads.items() if name not in left}, has_last, left)


def sample_arrays(arrays: Arrays, options: FetchOptions) -> tuple[dict[str, Array], bool]:
    """The first rows of the arrays that have an entry for each step, and whether the last state is recorded."""
    sample = look_at(arrays, {}, options)
    sample.account()
    return sample.rows, sample.has_last


@lru_cache(16)
def _main_state(columns: tuple[str, ...]) -> str | None:
    return names.main_state(columns)


def observed_rows(arrays: Arrays, layout: Layout) -> int:
    observed = [name for name in (*layout.cameras, _main_state(tuple(layout.shapes))) if name in arrays]
    lengths = [len(arrays[name]) for name in observed[:1] or layout.shapes if name and name in arrays]
    return max(lengths, default=0)


@dataclass(frozen=True)
class ArrayReader(Reader):
    optional_flags: frozenset[str] = field(default=frozenset(), kw_only=True)  # those that only some episodes have

    @abstractmethod
    def episodes(self, unit: Unit) -> Iterator[tuple[int | None, Arrays]]:
        """Each episode's id, where the source has one, and its arrays."""

    def marks(self, arrays: Arrays, rows: int) -> tuple[Array, Array]:
        """The rows that start an episode, and those that have no action."""
        return np.arange(rows) == 0, np.zeros(rows, bool)

    def _remedy(self, name: str) -> str:
        if name in self.layout.cameras:
            return "choose other cameras with --camera or --column frames=none"
        role = next(role for role, found in self.layout.roles.items() if name in found)
        return f"say --column {'terminal' if role == 'done' else role}=none"

    def _check_lengths(self, where: str, arrays: Arrays, rows: int, steps: int, stepwise: list[str]) -> None:
        expected = dict.fromkeys(stepwise, rows - (steps < rows)) | dict.fromkeys(self.layout.cameras, rows)
        for name, length in expected.items():
            if name not in arrays:
                raise DataError(
                    f"{where} has {rows} observations but no {name!r}. Repair it, leave it out with --episodes, or "
                    f"{self._remedy(name)}."
                )
            if len(arrays[name]) != length:
                raise DataError(
                    f"{where} has {rows} observations but {len(arrays[name])} entries in {name!r}. Repair it, or leave "
                    "it out with --episodes."
                )

    def _checked(self, unit: Unit) -> Iterator[tuple[int | None, Arrays, int, frozenset[str]]]:
        """Each episode with its number of rows, and the columns that are one shorter."""
        layout = self.layout
        flags = [name for role in FLAGS for name in layout.roles.get(role, ())]
        stepwise = [*(name for role in ("action", "reward") for name in layout.roles.get(role, ())), *flags]
        for place, (episode, found) in enumerate(self.episodes(unit)):
            spelled = {
                name: name if name in found else names.first_of([name], found)
                for name in (*layout.shapes, *layout.cameras, *layout.next_columns.values())
            }
            arrays = {name: found[own] for name, own in spelled.items() if own}
            rows = observed_rows(arrays, layout)
            steps = min((len(arrays[name]) for name in stepwise if name in arrays), default=rows)
            for name in self.optional_flags - arrays.keys():
                arrays[name] = np.zeros((steps, *layout.shapes[name]), bool)
            where = f"{unit.name}: episode {place if episode is None else episode}"
            self._check_lengths(where, arrays, rows, steps, stepwise)
            usable = {name: array for name, array in arrays.items() if len(array) in (rows, steps)}
            yield episode, usable, rows, frozenset(name for name, array in usable.items() if len(array) < rows)

    def blocks(self, unit: Unit) -> Iterator[Block]:
        with reading(unit.name):
            for episode, arrays, rows, short in self._checked(unit):
                starts, no_action = self.marks(arrays, rows)
                no_action[-1:] |= bool(short)
                wanted = {name: array for name, array in arrays.items() if name in self.layout.shapes}
                step = block_rows(list(wanted.values()), rows)
                for start in range(0, rows, step):
                    span = slice(start, min(start + step, rows))
                    columns = {
                        name: _padded(array[span], span.stop - start, self.layout.shapes[name])
                        for name, array in wanted.items()
                    }
                    yield Block(span.stop - start, columns, episode, starts[span], no_action[span], short)

    def frames(self, unit: Unit, column: str) -> Iterator[Any]:
        with reading(unit.name):
            for _, arrays, rows, _ in self._checked(unit):
                step = min(block_rows([arrays[column]], rows), 1024)
                for start in range(0, rows, step):
                    yield from arrays[column][start : start + step]


def _padded(values: Array, rows: int, shape: tuple[int, ...]) -> Array:
    if len(values) == rows:
        return values
    if not len(values):
        return np.zeros((rows, *shape), values.dtype)
    join = np.ma.concatenate if np.ma.isMaskedArray(values) else np.concatenate
    filler = (
        np.full((1, *values.shape[1:]), None)
        if values.dtype == object
        else np.zeros((1, *values.shape[1:]), values.dtype)
    )
    return join([values, filler])
