"""What `inspect` tells of step columns: every row of a split once, without fillers."""

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import Any

import numpy as np

from rl_prep.core.arrays import Array, Json
from rl_prep.core.episode_set import EpisodeSet, column_chunks
from rl_prep.core.streams import BFLOAT16, Stream
from rl_prep.sets.statistics import Moments, quantiles

MOST_DIMENSIONS = 1024  # a column with more is a picture or an embedding, whose dimensions nobody reads one by one


def column_values(chosen: EpisodeSet, name: str) -> Iterator[Array]:
    return (values for _, values in column_chunks(chosen, name))


def dimension_names(column: Stream) -> list[str]:
    """The source's own names, or else the positions in a flattened row."""
    size = prod(column.shape)
    return list(column.dimensions) if len(column.dimensions) == size else [str(at) for at in range(size)]


def _listed(values: Array, present: Array, shape: tuple[int, ...]) -> Any:
    """For JSON, which has no NaN or infinity."""
    values = values.reshape(-1)
    return np.where(present & np.isfinite(values), values.astype(object), np.array(None)).reshape(shape).tolist()


def column_statistics(chosen: EpisodeSet, name: str, seed: int) -> Json:
    """Figures for each dimension, over its finite values. A large derived array gets one set for all its values."""
    column = chosen.columns[name]
    is_large = prod(column.shape) > MOST_DIMENSIONS
    is_pooled = is_large and column.derived
    shape = () if is_pooled else column.shape
    moments, count, first = Moments(prod(shape)), 0, None
    for rows, chunk in column_chunks(chosen, name):
        moments.add(chunk.reshape(-1, 1) if is_pooled else chunk)
        count += len(rows)
        if first is None and moments.not_finite:
            first = chosen.episodes.place(int(rows[np.isfinite(chunk).all(1).argmin()]))
    figures, notes = moments.figures(), dict[str, Any]()
    if is_pooled:
        notes["pooled"] = True
    if not is_large:
        found, notes["quantile_rows"] = quantiles(partial(column_values, chosen, name), count, prod(shape), seed)
        figures |= found
    return {
        "dtype": BFLOAT16 if column.is_bfloat16 else column.dtype.name,
        "shape": list(column.shape),
        "rows": count,
        **{key: _listed(values, moments.finite > 0, shape) for key, values in figures.items()},
        **notes,
        "not_finite": moments.not_finite,
        "first_not_finite": first,
        **({"dimensions": list(column.dimensions)} if column.dimensions else {}),
        **({"texts": list(column.texts)} if column.texts else {}),
    }


def figure(statistics: Json, key: str) -> Array:
    """One of a column's figures as a flat array, with NaN where it has none."""
    return np.array(statistics[key], float).reshape(-1)
