"""Statistics of each dimension of a column, over its finite values, read a part at a time."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import prod

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.draws import Permutation, key

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
MOST_EXACT_VALUES = 1 << 24  # the quantiles of a column with more come from a sample of its rows

Chunks = Callable[[], Iterable[Array]]  # gives the same parts [n, ...] each time


class Moments:
    """The exact range, mean and deviation of the rows that were added."""

    def __init__(self, size: int) -> None:
        self.rows, self.finite = 0, np.zeros(size, np.int64)
        self._mean, self._squares = np.zeros(size), np.zeros(size)
        self._low, self._high = np.full(size, np.inf), np.full(size, -np.inf)

    @property
    def not_finite(self) -> int:
        return int((self.rows - self.finite).sum())

    @np.errstate(over="ignore", invalid="ignore")
    def add(self, chunk: Array) -> None:
        # NumPy reduces much faster along the last axis, and without a mask.
        values = chunk.reshape(len(chunk), len(self.finite)).T.astype(np.float64, order="C")
        finite = np.isfinite(values)
        where, added = (np.True_, len(chunk)) if finite.all() else (finite, finite.sum(1))
        self._low = np.minimum(self._low, values.min(1, where=where, initial=np.inf))
        self._high = np.maximum(self._high, values.max(1, where=where, initial=-np.inf))
        # Chan's way of merging two groups keeps the deviation exact where the mean is large.
        mean = values.sum(1, where=where) / np.maximum(added, 1)
        gap, share = mean - self._mean, added / np.maximum(self.finite + added, 1)
        values -= mean[:, None]
        self._squares += np.square(values, out=values).sum(1, where=where) + gap**2 * self.finite * share
        self._mean += gap * share
        self.rows, self.finite = self.rows + len(chunk), self.finite + added

    def figures(self) -> dict[str, Array]:
        """All are 0 for a dimension without a finite value."""
        deviation = np.sqrt(self._squares / np.maximum(self.finite, 1))
        figures = {"min": self._low, "max": self._high, "mean": self._mean, "std": deviation}
        return {name: np.where(self.finite > 0, values, 0.0) for name, values in figures.items()}


@dataclass(frozen=True)
class Statistics:
    figures: dict[str, Array]  # those of `Moments` and the QUANTILES, in the shape of one row
    rows: int
    quantile_rows: int  # fewer than `rows` where the quantiles come from a sample
    not_finite: int


def _sample(chunks: Chunks, rows: int, size: int, seed: int, exact: bool) -> Array:
    """All rows, or a seeded choice where they are too many, as [size, n]."""
    wanted = np.arange(rows if exact else min(rows, max(MOST_EXACT_VALUES // max(size, 1), 1)))
    if len(wanted) < rows:
        wanted = np.sort(Permutation(rows, key(seed, "quantiles"))[wanted])
    sample, start = np.empty((size, len(wanted))), 0
    for chunk in chunks():
        first, stop = wanted.searchsorted([start, start + len(chunk)])
        sample[:, first:stop] = chunk.reshape(len(chunk), size)[wanted[first:stop] - start].T
        start += len(chunk)
    return sample


def _quantiles(sample: Array) -> dict[str, Array]:
    shares, finite = list(QUANTILES.values()), np.isfinite(sample)
    if sample.size and finite.all():
        found = np.quantile(sample, shares, axis=1, overwrite_input=True)
    else:
        found = np.zeros((len(shares), len(sample)))
        for dimension in np.flatnonzero(finite.any(1)):
            found[:, dimension] = np.quantile(sample[dimension, finite[dimension]], shares)
    return dict(zip(QUANTILES, found, strict=True))


def quantiles(chunks: Chunks, rows: int, size: int, seed: int, exact: bool = False) -> tuple[dict[str, Array], int]:
    """The QUANTILES of each dimension, and the number of rows that they come from."""
    sample = _sample(chunks, rows, size, seed, exact)
    return _quantiles(sample), sample.shape[1]


def measure(chunks: Chunks, shape: tuple[int, ...], seed: int, exact: bool = False) -> Statistics:
    """`shape` is that of one row. The chunks are read twice. `exact` holds all the values at once."""
    moments = Moments(prod(shape))
    for chunk in chunks():
        moments.add(chunk)
    found, sampled = quantiles(chunks, moments.rows, prod(shape), seed, exact)
    figures = {name: values.reshape(shape) for name, values in (moments.figures() | found).items()}
    return Statistics(figures, moments.rows, sampled, moments.not_finite)
