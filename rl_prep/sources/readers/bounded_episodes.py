"""Cutting flat arrays into episodes at their bounds."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError
from rl_prep.sources.files.arrays import Arrays, LazyArray
from rl_prep.sources.files.frames import is_camera
from rl_prep.sources.files.views import Stretch, row_bytes
from rl_prep.sources.readers.bounds import Bounds

_HELD_BYTES = 4 << 20  # a smaller array is read once, rather than for each episode


def without_data_prefix(arrays: Arrays) -> Arrays:
    """A replay buffer keeps its steps under `data/`, and its bounds under `meta/`."""
    if not any(name.startswith("meta/") for name in arrays):
        return arrays
    short = {name: name.removeprefix("data/") for name in arrays}
    return {name if short[name] in arrays else short[name]: array for name, array in arrays.items()}


def _held(array: LazyArray) -> LazyArray:
    return array[:] if len(array) * row_bytes(array) <= _HELD_BYTES else array


class BoundedEpisodes:
    """Each array goes by its length: an entry for each action, for each observation, or for each episode.

    An episode's own value is repeated on its rows. If it is one of the end `flags`, it is set on the last step.
    Without `hold`, no steps are read but those that are asked for.
    """

    def __init__(self, arrays: Arrays, bounds: Bounds, flags: Collection[str], hold: bool = True) -> None:
        self._bounds, self._flags = bounds, flags
        offsets = {int(each.sum()): np.append(0, np.cumsum(each)) for each in (bounds.steps + 1, bounds.steps)}
        self._stepwise = {
            name: (_held(array) if hold else array, offsets[len(array)])
            for name, array in arrays.items()
            if len(array) in offsets and (name not in bounds.names or array[:1].dtype == bool)
        }
        self.once = {
            name: array[:]
            for name, array in arrays.items()
            if len(array) == len(self)
            and name not in (*bounds.names, *self._stepwise)
            and not is_camera(name, array[:1])
            and len(array) * row_bytes(array) <= 16 * _HELD_BYTES
        }
        self.unused = [name for name in arrays if name not in (*bounds.names, *self._stepwise, *self.once)]

    def __len__(self) -> int:
        return len(self._bounds.steps)

    def _spread(self, name: str, episode: int) -> Array:
        value = self.once[name][episode : episode + 1]
        if name not in self._flags:
            return np.broadcast_to(value, (self._bounds.rows[episode], *value.shape[1:]))
        flags = np.zeros((self._bounds.steps[episode], *value.shape[1:]), value.dtype)
        flags[-1:] = value
        return flags

    def __getitem__(self, episode: int) -> dict[str, LazyArray]:
        stretches: dict[str, LazyArray] = {
            name: Stretch(array, int(offsets[episode]), int(offsets[episode + 1] - offsets[episode]))
            for name, (array, offsets) in self._stepwise.items()
        }
        return stretches | {name: self._spread(name, episode) for name in self.once}

    def __iter__(self) -> Iterator[dict[str, LazyArray]]:
        return (self[episode] for episode in range(len(self)))


@dataclass(frozen=True)
class Edges:
    """An array's values on the episodes' first rows, and on their last."""

    first: Array
    last: Array


def edges(array: LazyArray, bounds: Bounds) -> Edges:
    stops = np.cumsum(bounds.rows)
    first, last = ([array[row : row + 1] for row in rows.tolist()] for rows in (stops - bounds.rows, stops - 1))
    return Edges(np.concatenate(first), np.concatenate(last))


def rewards_moved_up(where: str, rewards: Array) -> Array:
    """An episode's rewards, from the rows of the observations that they came with to those of their actions."""
    if np.nan_to_num(rewards[:1]).any():
        raise DataError(
            f"{where} has a reward on its first row, where the other episodes have a filler. Fetch it on its own, or "
            "say --column reward=none."
        )
    return np.concatenate([rewards[1:], np.zeros_like(rewards[:1])])
