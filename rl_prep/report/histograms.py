"""Histograms, one for each dimension: a bin for each value where there are few, else ten equal ones."""

from collections import Counter
from math import prod

import numpy as np

from rl_prep.core.arrays import Array, Json
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.report.statistics import MOST_DIMENSIONS, column_values, dimension_names, figure

_MOST_VALUES, _BINS = 32, 10


class _Histogram:
    def __init__(self, low: float, high: float) -> None:
        shares = np.linspace(0, 1, _BINS + 1)
        self._edges = np.maximum.accumulate(np.clip(low * (1 - shares) + high * shares, low, high))
        self._totals, self._counts = np.zeros(_BINS, np.int64), Counter[float]()

    def add(self, values: Array) -> None:
        if not len(values := values[np.isfinite(values)].astype(np.float64)):
            return
        self._totals += np.histogram(values, self._edges)[0]
        if len(self._counts) <= _MOST_VALUES:
            found, times = (part[: _MOST_VALUES + 1].tolist() for part in np.unique(values, return_counts=True))
            self._counts.update(dict(zip(found, times, strict=True)))

    def bins(self) -> list[Json]:
        if len(self._counts) <= _MOST_VALUES:
            return [{"low": value, "high": value, "count": times} for value, times in sorted(self._counts.items())]
        edges, totals = self._edges.tolist(), self._totals.tolist()
        return [{"low": edges[at], "high": edges[at + 1], "count": totals[at]} for at in range(_BINS)]


def histogram(values: Array) -> list[Json]:
    if not len(values := values[np.isfinite(values)]):
        return []
    counted = _Histogram(float(values.min()), float(values.max()))
    counted.add(values)
    return counted.bins()


def column_histogram(chosen: EpisodeSet, name: str, statistics: Json) -> list[Json]:
    """The bins of one dimension after another. Those of a vector name their `dimension`."""
    column = chosen.columns[name]
    if prod(column.shape) > MOST_DIMENSIONS:
        return []
    each = [_Histogram(*ends) for ends in zip(figure(statistics, "min"), figure(statistics, "max"), strict=True)]
    for chunk in column_values(chosen, name):
        for counted, values in zip(each, chunk.T, strict=True):
            counted.add(values)
    if len(each) == 1:
        return each[0].bins()
    named = zip(dimension_names(column), each, strict=True)
    return [{"dimension": dimension} | entry for dimension, counted in named for entry in counted.bins()]
