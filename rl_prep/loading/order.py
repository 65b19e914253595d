"""Which sample stands at each position of an epoch."""

import math
import sys
from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.core.draws import Draws, Permutation, key
from rl_prep.core.errors import OptionError
from rl_prep.core.facts import reduced
from rl_prep.core.messages import listing
from rl_prep.core.options import number
from rl_prep.core.progress import note
from rl_prep.core.ranges import Ranges, firsts_of
from rl_prep.core.streams import Stream
from rl_prep.disk.manifest import digest
from rl_prep.recipes.samples import Samples

_WIDEST_SUM = 2.0**200


def _values(samples: Samples, column: Stream) -> Array:
    """The one value of each episode."""
    remedy = "Give sample_by a column that has one value in each episode, such as source or task_index."
    if prod(column.shape) != 1:
        raise OptionError(f"{column.name!r} has several values a row. {remedy}")
    low, high = (np.asarray(reduced(samples.episodes, column, how)) for how in ("min", "max"))
    if len(varying := samples.episodes.ids[low != high]):
        raise OptionError(f"{column.name!r} changes within episode {varying[0]}. {remedy}")
    return low


def _shares(column: Stream, values: Array, given: Mapping[Any, float] | None, may_lack: bool) -> Array:
    if given is None:
        return np.ones(len(values))
    if not isinstance(given, Mapping):
        raise OptionError(f"shares must be a dict from the values of {column.name!r} to numbers, not {given!r}.")
    labels = [column.texts[value] if column.texts else value for value in values.tolist()]
    shares, unnamed = np.zeros(len(values)), np.ones(len(values), bool)
    for value, share in given.items():
        named = np.array([label == value for label in labels]) if isinstance(value, str) else values == value
        if not named.any():
            if may_lack and (value in column.texts or not isinstance(value, str)):
                continue
            raise OptionError(
                f"No sample has {value!r} as its {column.name}. Choose from: {listing(map(repr, labels), 30)}."
            )
        shares[named] = number(f"The share of {value!r}", share, 0, math.inf) / named.sum()
        unnamed &= ~named
    if not shares.any():
        raise OptionError("The shares are all zero. Give at least one value a share above zero.")
    if unnamed.any():
        note(f"shares does not name {listing(repr(labels[at]) for at in np.flatnonzero(unnamed))}, so none is drawn.")
    return shares


class Shares(NamedTuple):
    groups: Array  # that of each episode
    shares: Array  # that of each group


class Groups:
    """Draws by share: first a value of a column, such as a source or a task, then one of its samples."""

    def __init__(self, samples: Samples, name: str, shares: Mapping[Any, float] | None, may_lack: bool) -> None:
        """With `may_lack`, the samples are only the newest, and need not have every value that has a share."""
        column, counts = samples.set.columns[samples.set.find(name, "sample_by")], samples.sizes
        values, groups = np.unique(_values(samples, column)[counts > 0], return_inverse=True)
        order = np.flatnonzero(counts)[np.argsort(groups, kind="stable")]
        self._samples = Ranges(firsts_of(counts)[order], counts[order])
        self._sizes = np.bincount(groups, counts[counts > 0]).astype(np.int64)
        self._firsts = firsts_of(self._sizes)
        self._sums = np.cumsum(shared := _shares(column, values, shares, may_lack))
        of_episodes = np.zeros(len(counts), np.int64)
        of_episodes[counts > 0] = groups
        self.shares = Shares(of_episodes, shared)
        self.identity = f"{column.name} {digest((self._sums / self._sums[-1]).round(9).tolist())[:8]}"

    def draw(self, draws: Draws) -> Array:
        groups = self._sums.searchsorted(draws.uniform("group") * self._sums[-1], side="right")
        return self._samples.locate(self._firsts[groups] + draws.below(self._sizes[groups], "row"))[1]


def _as_array(values: Any, what: str, dtype: type) -> Array:
    try:
        if isinstance(values, torch.Tensor):
            values = (values.detach().cpu().double() if values.is_floating_point() else values.cpu()).numpy()
        return np.array(values).astype(dtype, casting="same_kind")
    except (TypeError, ValueError):
        raise OptionError(f"{what} must be a flat list or array of {np.dtype(dtype)} numbers.") from None


def _check_weights(values: Array, index: Array | None = None) -> None:
    if len(bad := np.flatnonzero(~(np.isfinite(values) & (values >= 0)))):
        sample = bad[0] if index is None else index[bad[0]]
        raise OptionError(f"weights must be finite and not negative, but weight {sample} is {values[bad[0]]}.")


def column_weights(samples: Samples, name: str) -> Array:
    values, column = samples.table([name], option="weights")[name], names.match(name, samples.set.columns)
    if values.ndim > 1 or (column and samples.set.columns[column].texts):
        raise OptionError(f"weights needs one number a sample, which {name!r} does not have. Give another column.")
    for bad in np.flatnonzero(~(np.isfinite(values) & (values >= 0)))[:1]:
        place = samples.only(np.array([bad])).table(["episode", "step"])
        raise OptionError(
            f"weights must be finite and not negative, but {name!r} is {values[bad]:g} at episode "
            f"{place['episode'][0]}, step {place['step'][0]}. Compute weights from dataset.table({name!r}) instead."
        )
    return values


class Weights:
    """Checked weights in a tree of float64 sums, which stays exact far beyond float32's 2**24 samples.

    Node n is the sum of the nodes 2n and 2n + 1. It is always added up afresh, so that the draws depend on the weights
    alone, and not on the updates that led to them.
    """

    version = 0  # counts the updates

    def __init__(self, values: Any, size: int | None = None) -> None:
        values = _as_array(values, "weights", np.float64)
        if values.ndim != 1 or size not in (None, len(values)):
            expected = "flat" if size is None else f"of length {size:,}, one for each sample"
            raise OptionError(f"weights must be {expected}, but their shape is {values.shape}.")
        _check_weights(values)
        if not values.any():
            raise OptionError("weights are all zero. Give at least one sample a weight above zero.")
        width = 1 << (len(values) - 1).bit_length()
        sums, exponent = np.zeros(2 * width), -math.frexp(values.max())[1]  # a power of two changes no draw
        sums[width : width + len(values)] = np.ldexp(values, exponent)
        while width := width // 2:
            np.add(sums[2 * width : 4 * width : 2], sums[2 * width + 1 : 4 * width : 2], sums[width : 2 * width])
        self.values, self._sums, self._exponent = values, sums, exponent

    def update(self, values: Any, index: Any = None) -> None:
        """Weights that are refused change nothing."""
        if index is not None:
            index, values = _as_array(index, "index", np.int64), _as_array(values, "weights", np.float64)
            if index.shape != values.shape or ((index < 0) | (index >= len(self.values))).any():
                raise OptionError(
                    f"index must hold one sample number, below {len(self.values):,}, for each new weight."
                )
            index, values = index.reshape(-1), values.reshape(-1)
            _check_weights(values, index)
            if self._update_in_place(values, index):
                self.version += 1
                return
            values, given = self.values.copy(), values
            values[index] = given
        vars(self).update(vars(Weights(values, len(self.values))), version=self.version + 1)

    def extended(self, values: Array) -> "Weights":
        """With more samples. While the tree has room for them, it is only copied."""
        size, width = len(self.values), len(self._sums) // 2
        if size + len(values) > width:
            return Weights(np.append(self.values, values))
        longer = object.__new__(Weights)
        vars(longer).update(vars(self), values=np.append(self.values, np.zeros(len(values))), _sums=self._sums.copy())
        longer.update(values, size + np.arange(len(values)))
        return longer

    def _update_in_place(self, values: Array, index: Array) -> bool:
        """Not where the sum would then come near the limits of float64, or be zero."""
        from rl_prep.core.sum_tree import set_leaves

        with np.errstate(over="ignore"):
            set_leaves(self._sums, index, np.ldexp(values, self._exponent))
        if 1 / _WIDEST_SUM < self._sums[1] < _WIDEST_SUM:
            self.values[index] = values
            return True
        set_leaves(self._sums, index, np.ldexp(self.values[index], self._exponent))
        return False

    def draw(self, draws: Draws) -> Array:
        from rl_prep.core.sum_tree import find_leaves

        find_leaves(self._sums, draws.uniform("weighted"), samples := np.empty(len(draws.positions), np.int64))
        return samples

    def __getstate__(self) -> dict[str, Any]:
        return {"values": self.values}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Weights.__init__(self, state["values"])


class Order:
    """The same for every rank. With weights, groups or episode counts it draws with replacement."""

    def __init__(
        self,
        size: int,
        shuffle: bool,
        weights: Weights | None = None,
        counts: Array | None = None,
        groups: Groups | None = None,
    ) -> None:
        self._groups = groups
        self.size, self.shuffle, self.weights = size, shuffle, weights
        self._counts = None if counts is None else counts[counts > 0]
        self._latest: tuple[int, Permutation] | None = None

    def set_weights(self, values: Any, index: Any = None) -> None:
        if self.weights:
            self.weights.update(values, index)
        else:
            self.weights = Weights(values, self.size)

    def samples(self, draws: Draws) -> Array:
        if self.weights:
            return self.weights.draw(draws)
        if self._groups:
            return self._groups.draw(draws)
        if self._counts is not None:
            episodes = draws.below(len(self._counts), "episode")
            starts = firsts_of(self._counts)
            chosen: Array = starts[episodes] + draws.below(self._counts[episodes], "row")
            return chosen
        if not self.shuffle:
            return draws.positions
        stream, latest = key(draws.seed, draws.epoch, "shuffle"), self._latest
        if latest is None or latest[0] != stream:
            latest = self._latest = stream, Permutation(self.size, stream)
        return latest[1][draws.positions]


# Loaders and samplers that release 0.2 pickled name this module.
sys.modules["rl_prep.loading.groups"] = sys.modules[__name__]
