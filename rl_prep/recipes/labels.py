"""A critic's labels: from events, values, returns, progress or outcomes. Arrays have an entry for each row of a split.

events   0   0   0   0   0   0   1   0   1   0  |  0   1
ramp 5   0   0  .2  .4  .6  .8   1  .5   1   0  | .5   1
"""

from math import prod

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import shape_text


class Timeline:
    """A split's rows, laid end to end."""

    def __init__(self, episodes: EpisodeSet) -> None:
        self._set = episodes
        ranges = episodes.episodes.rows()
        self._episodes, self.rows = ranges.locate(np.arange(len(ranges)))
        self._lasts: Array = ranges.ends - 1
        self._firsts = ranges.ends - ranges.counts

    def of_episodes(self, values: Array) -> Array:
        return values.take(self._episodes)

    def ends(self, chosen: Array) -> Array:
        """The places of the last rows of the `chosen` episodes."""
        return np.asarray(self._lasts[chosen])

    def events(self, target: str, when: str, threshold: float) -> Array:
        """The sorted places of the events."""
        values, real = self._read(target)
        if when in ("positive", "negative"):
            found = real & (values > threshold if when == "positive" else values < threshold)
        else:
            change = np.diff(values, prepend=values[:1])
            found = real & np.roll(real, 1) & ((change if when == "increase" else -change) > threshold)
            found[self._firsts] = False
        places = np.flatnonzero(found)
        if self._set.arrives_with_step(target):
            episodes = self._episodes[places]
            places = np.unique(
                np.minimum(places + 1 - self._set.episodes.action_shifts[episodes], self._lasts[episodes])
            )
        return places

    def _read(self, target: str) -> tuple[Array, Array]:
        """The target's values, and where they are not fillers."""
        column, episodes = self._set.columns[target], self._set.episodes
        if prod(column.shape) != 1:
            raise OptionError(f"--target needs one number a row, but {target!r} has shape {shape_text(column.shape)}.")
        values = column.take(self.rows).reshape(-1)
        # Floats keep their own precision, in which a reward of 0.1 is not above a threshold of 0.1.
        values = values if values.dtype.kind == "f" else values.astype(np.int64)
        real = np.ones(len(values), bool)
        if column.filler:
            real[self._firsts[episodes.action_starts > episodes.starts]] = False
            real[self._lasts[episodes.action_stops < episodes.stops]] = False
        self._refuse(real & np.isnan(values), f"{target!r} is NaN")
        return values, real

    def labels(self, events: Array, kind: str, ramp: int, gamma: float) -> Array:
        """float64 labels."""
        labels = np.zeros(len(self.rows))
        if kind == "binary":
            labels[events] = 1
            return labels
        # Each event owns the rows since the event before it, or since its episode's start.
        owned = events - np.maximum(np.concatenate([[-1], events[:-1]]), self._firsts[self._episodes[events]] - 1)
        if kind == "ramp":
            owned = np.minimum(owned, ramp)
        distance = np.repeat(np.cumsum(owned) - 1, owned) - np.arange(owned.sum())
        length = np.repeat(owned, owned)
        labels[np.repeat(events, owned) - distance] = (
            (length - distance) / length if kind == "ramp" else gamma**distance
        )
        return labels

    def progress(self) -> Array:
        """From 0 at an episode's first row to 1 at its last."""
        firsts, lasts = self._firsts[self._episodes], self._lasts[self._episodes]
        steps = np.arange(len(lasts)) - firsts
        return np.where(lasts > firsts, steps / np.maximum(lasts - firsts, 1), 1.0)

    def _refuse(self, broken: Array, problem: str) -> None:
        if broken.any():
            raise DataError(
                f"{problem} at {self._set.episodes.place(int(self.rows[broken.argmax()]))}. "
                "Choose another --target, or leave that episode out with --exclude."
            )

    def _finite(self, target: str) -> tuple[Array, Array]:
        values, real = self._read(target)
        self._refuse(real & np.isinf(values), f"{target!r} is infinite")
        return values, real

    def values(self, target: str) -> Array:
        """The value that each row has, or that arrived with its frame. NaN where there is none."""
        values, real = self._finite(target)
        labels = np.where(real, values, np.nan)
        if self._set.arrives_with_step(target):
            earlier = np.roll(labels, 1)
            earlier[self._firsts] = np.nan
            labels = np.where(self.of_episodes(self._set.episodes.action_shifts), labels, earlier)
        return labels

    def returns(self, target: str, gamma: float) -> Array:
        """The discounted sum of the values that arrive after each row, up to a terminal step or the episode's end."""
        values, real = self._finite(target)
        shifts = self._set.episodes.action_shifts[self._episodes]
        arriving = self._ahead(np.where(real, values, 0), shifts if self._set.arrives_with_step(target) else 1)
        discounts = np.full(len(values), gamma)
        discounts[self._lasts] = 0
        if flag := self._set.roles.get("terminal"):
            discounts[self._ahead(self._set.columns[flag].take(self.rows).reshape(-1), shifts) != 0] = 0
        return _discounted_sums(arriving.astype(np.float64), discounts)

    def _ahead(self, values: Array, distance: Array | int) -> Array:
        """The value `distance` rows on, and 0 beyond the episode's end."""
        places, lasts = np.arange(len(values)) + distance, self._lasts[self._episodes]
        return np.where(places <= lasts, values[np.minimum(places, lasts)], 0)


def _discounted_sums(values: Array, discounts: Array) -> Array:
    """sums[t] = values[t] + discounts[t] * sums[t + 1], where the last discount is 0.

    Each pass doubles the rows that a sum covers, so an episode of a million rows takes twenty passes.
    """
    sums, discounts, covered = values.copy(), discounts.copy(), 1
    while discounts.any():
        sums[:-covered] += discounts[:-covered] * sums[covered:]
        discounts[:-covered] = discounts[:-covered] * discounts[covered:]
        covered *= 2
    return sums
