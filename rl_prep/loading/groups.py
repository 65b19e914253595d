"""Drawing samples by share: first a value of a column, such as a source or a task, then one of its samples."""

import math
from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.draws import Draws
from rl_prep.core.errors import OptionError
from rl_prep.core.messages import listing
from rl_prep.core.options import number
from rl_prep.core.ranges import Ranges
from rl_prep.core.streams import Stream
from rl_prep.disk.manifest import digest
from rl_prep.recipes.base import Samples
from rl_prep.sets.facts import reduced


def _values(samples: Samples, column: Stream) -> Array:
    """The one value of each episode."""
    remedy = "Give sample_by a column that has one value in each episode, such as source or task_index."
    if prod(column.shape) != 1:
        raise OptionError(f"{column.name!r} has several values a row. {remedy}")
    low, high = (np.asarray(reduced(samples.episodes, column, how)) for how in ("min", "max"))
    if len(varying := samples.episodes.ids[low != high]):
        raise OptionError(f"{column.name!r} changes within episode {varying[0]}. {remedy}")
    return low


def _shares(column: Stream, values: Array, given: Mapping[Any, float] | None) -> Array:
    if given is None:
        return np.ones(len(values))
    if not isinstance(given, Mapping):
        raise OptionError(f"shares must be a dict from the values of {column.name!r} to numbers, not {given!r}.")
    labels = [column.texts[value] if column.texts else value for value in values.tolist()]
    shares = np.full(len(values), np.nan)
    for value, share in given.items():
        named = np.array([label == value for label in labels]) if isinstance(value, str) else values == value
        if not named.any():
            raise OptionError(
                f"No sample has {value!r} as its {column.name}. Choose from: {listing(map(repr, labels), 30)}."
            )
        shares[named] = number(f"The share of {value!r}", share, 0, math.inf) / named.sum()
    if not np.nansum(shares):
        raise OptionError("The shares are all zero. Give at least one value a share above zero.")
    if missing := [label for label, share in zip(labels, shares, strict=True) if np.isnan(share)]:
        raise OptionError(
            f"shares does not name {listing(map(repr, missing))}, whose samples would never be drawn. Give each value "
            f"of {column.name!r} a share, which may be 0."
        )
    return shares


class Groups:
    def __init__(self, samples: Samples, name: str, shares: Mapping[Any, float] | None) -> None:
        column, counts = samples.set.columns[samples.set.find(name, "sample_by")], samples.ranges.counts
        values, groups = np.unique(_values(samples, column)[counts > 0], return_inverse=True)
        order = np.flatnonzero(counts)[np.argsort(groups, kind="stable")]
        self._samples = Ranges((samples.ranges.ends - counts)[order], counts[order])
        self._sizes = np.bincount(groups, counts[counts > 0]).astype(np.int64)
        self._firsts = np.cumsum(self._sizes) - self._sizes
        self._sums = np.cumsum(_shares(column, values, shares))
        self.identity = f"{column.name} {digest((self._sums / self._sums[-1]).round(9).tolist())[:8]}"

    def draw(self, draws: Draws) -> Array:
        groups = self._sums.searchsorted(draws.uniform("group") * self._sums[-1], side="right")
        return self._samples.locate(self._firsts[groups] + draws.below(self._sizes[groups], "row"))[1]
