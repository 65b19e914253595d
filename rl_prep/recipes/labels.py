"""A critic's labels: from events, from progress or from returns, and their classes.

Arrays have an entry for each row of a split, and a class is an array of places among the labels.

events   0   0   0   0   0   0   1   0   1   0  |  0   1
ramp 5   0   0  .2  .4  .6  .8   1  .5   1   0  | .5   1
"""

from math import prod

import numpy as np

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.core.counts import ClassCounts
from rl_prep.core.draws import Permutation, key
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import shape_text

Classes = dict[str, Array]

_SLACK = 1e-9  # 3/10 is low and 7/10 is high, however they were rounded
_REMEDIES = {
    "binary": "a higher --threshold, or --when increase",
    "ramp": "--labels binary, a rarer event, or a --ramp of 4 or more",
    "discounted": "--labels binary, or a --gamma such as 0.8",
    "progress": "longer episodes",
}


class Timeline:
    """A split's rows, laid end to end."""

    def __init__(self, episodes: EpisodeSet) -> None:
        self._set = episodes
        ranges = episodes.episodes.rows()
        self._episodes, self.rows = ranges.locate(np.arange(len(ranges)))
        self._lasts: Array = ranges.ends - 1
        self._firsts = ranges.ends - ranges.counts

    def events(self, target: str | None, when: str, threshold: float) -> Array:
        """The sorted places of the events. Without a target, they are the episodes' last rows."""
        if target is None:
            return self._lasts
        values, real = self._read(target)
        if when == "positive":
            found = real & (values > threshold)
        else:
            change = np.diff(values, prepend=values[:1])
            found = real & np.roll(real, 1) & ((change if when == "increase" else -change) > threshold)
            found[self._firsts] = False
        places = np.flatnonzero(found)
        if self._goes_with_action(target):
            episodes = self._episodes[places]
            places = np.unique(
                np.minimum(places + 1 - self._set.episodes.action_shifts[episodes], self._lasts[episodes])
            )
        return places

    def _goes_with_action(self, target: str) -> bool:
        """Whether a value is stored beside its step's action, and arrives with the frame that the step leads to."""
        return target == self._set.roles.get("reward") or bool(names.without_next(target))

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
        if len(broken := np.flatnonzero(real & np.isnan(values))):
            raise DataError(
                f"{target!r} is NaN at {episodes.place(int(self.rows[broken[0]]))}. "
                "Choose another --target, or leave that episode out with --exclude."
            )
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

    def returns(self, target: str, gamma: float) -> Array:
        """The discounted sum of the values that arrive after each row, up to a terminal step or the episode's end."""
        values, real = self._read(target)
        if len(broken := np.flatnonzero(real & np.isinf(values))):
            raise DataError(
                f"{target!r} is infinite at {self._set.episodes.place(int(self.rows[broken[0]]))}, so it has no sum. "
                "Choose another --target, or leave that episode out with --exclude."
            )
        shifts = self._set.episodes.action_shifts[self._episodes]
        arriving = self._ahead(np.where(real, values, 0), shifts if self._goes_with_action(target) else 1)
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


def classes(labels: Array, kind: str) -> Classes:
    """Returns have no fixed range to divide, so they are one class without a name."""
    if kind == "return":
        return {"": np.arange(len(labels))}
    if kind == "binary":
        return {"negative": np.flatnonzero(labels == 0), "positive": np.flatnonzero(labels == 1)}
    low, high = labels <= 0.3 + _SLACK, labels >= 0.7 - _SLACK
    return {"low": np.flatnonzero(low), "middle": np.flatnonzero(~low & ~high), "high": np.flatnonzero(high)}


def evened(before: Classes, kind: str, size: int, seed: int) -> Classes:
    """Classes of one length, with at most `size` places in all."""
    for name, places in before.items():
        if not len(places):
            raise DataError(f"No training row is in the class {name!r}. Try {_REMEDIES[kind]}, or --no-oversample.")
    each = min(len(before["negative"]), size // 2) if kind == "binary" else size // 3
    return {
        name: places[Permutation(len(places), key(seed, "oversample", name))[np.arange(each) % len(places)]]
        for name, places in before.items()
    }


def class_counts(before: Classes, after: Classes) -> dict[str, ClassCounts]:
    total, counts = sum(map(len, before.values())), {}
    for name, places in before.items():
        distinct = min(len(places), len(after[name]))
        repeat = len(after[name]) / max(distinct, 1)
        counts[name] = ClassCounts(len(places), len(places) / total, len(after[name]), distinct, repeat)
    return counts
