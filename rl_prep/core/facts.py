"""One value for each episode, such as its return. A column's fillers never count."""

from math import prod
from typing import Any

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.episodes import Episodes
from rl_prep.core.streams import Stream

REDUCTIONS = ("sum", "min", "max", "mean", "first", "last")

_CHUNK_VALUES = 1 << 21
_FOLDS = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum}


def reduced(episodes: Episodes, column: Stream, how: str, component: int | None = None) -> np.ma.MaskedArray[Any, Any]:
    """Masked for an episode without a real row. With no `component`, all of a vector's values count.

    The extremes, the first and the last keep the column's type, so that large integers stay exact.
    """
    rows, size = episodes.rows(fillers=not column.filler), prod(column.shape)
    parts, present = slice(None) if component is None else slice(component, component + 1), rows.counts > 0
    result = np.zeros(len(episodes), np.float64 if how in ("sum", "mean") else column.dtype)
    if how not in ("sum", "mean"):
        edges = rows.locate((rows.ends - (1 if how == "last" else rows.counts))[present])[1]
        result[present] = column.take(edges).reshape(len(edges), size)[:, component or 0]
    if how in _FOLDS:
        fold = _FOLDS[how]
        for owners, chunk in rows.chunks(max(_CHUNK_VALUES // size, 1)):
            values = fold.reduce(
                column.take(chunk).reshape(len(chunk), size)[:, parts].astype(result.dtype), 1, result.dtype
            )
            firsts = np.flatnonzero(np.diff(owners, prepend=-1))
            result[owners[firsts]] = fold(result[owners[firsts]], fold.reduceat(values, firsts, dtype=result.dtype))
    if how == "mean":
        result /= np.maximum(rows.counts, 1) * (size if component is None else 1)
    return np.ma.array(result, mask=~present & (how != "sum"))


def rounding_share(column: Stream) -> float:
    """By what share of its size a float may be off. The floor covers the rounding of a sum itself."""
    return 2.0**-8 if column.is_bfloat16 else max(float(np.finfo(column.dtype).eps) / 2, 1e-13)


class _Rounding(Stream):
    """How far each value of a float column may be from the decimal that was meant. Whole numbers are exact."""

    def __init__(self, column: Stream) -> None:
        self.name, self.dtype, self.filler, self._column = column.name, np.dtype(np.float64), column.filler, column
        self._share = rounding_share(column)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._column.shape

    def read(self, rows: Array, out: Array) -> None:
        values = self._column.take(rows).astype(np.float64)
        out[...] = np.where(np.isfinite(values) & (values != np.rint(values)), np.abs(values) * self._share, 0)


def rounding(episodes: Episodes, column: Stream, how: str, component: int | None = None) -> Array | float:
    """The error of what `reduced` gives. With it, three rewards of 0.1 add up to 0.3."""
    is_exact = column.dtype.kind != "f" or how not in ("sum", "mean")
    return 0 if is_exact else np.asarray(reduced(episodes, _Rounding(column), how, component))


def returns(chosen: EpisodeSet) -> Array | None:
    reward = chosen.roles.get("reward")
    return None if reward is None else np.asarray(reduced(chosen.episodes, chosen.columns[reward], "sum"))
