"""Which row each sample's number stands for, and choosing samples by what their rows hold."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from math import prod
from typing import ClassVar, Self

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.draws import Draws
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.episodes import Episodes
from rl_prep.core.errors import OptionError
from rl_prep.core.ranges import Ranges, in_chunks
from rl_prep.core.where import RowTest

PLACES = ("index", "episode", "step")  # the keys that every batch has
_CHUNK = 1 << 18
_FIRST = Draws(0, 0, np.empty(0, np.int64))


class Numbering:
    """Samples are numbered in the order of their rows, unless `disorder` says why not.

    `only` gives some of them new numbers. A recipe's own methods, which begin with `own_`, and `plan_rows`, always get
    the numbers that the recipe gave.
    """

    keys: ClassVar[tuple[str, ...]]  # the recipe's own batch keys, which no kept column may take
    ranges: Ranges  # the samples of each episode; unless `own_rows` says otherwise, they are its rows
    set: EpisodeSet
    episodes: Episodes
    _split: str
    side = "into"  # whether a sample has the step that led into its row, or the one that followed `from` it
    has_tested_rows = False  # whether the recipe applies --rows itself, and then draws from those that pass
    is_redrawn = False  # whether a number stands for other rows in each epoch
    disorder = ""  # the cause, and the remedy
    _own: Array | None = None  # the recipe's number for each sample, where only some are left
    _frozen: Draws | None = None  # those that decide the rows for good, although the recipe would redraw them

    def __len__(self) -> int:
        return len(self.ranges if self._own is None else self._own)

    @property
    def sizes(self) -> Array:
        """How many samples each episode has."""
        if self._own is None:
            return self.ranges.counts
        return np.diff(np.sort(self._own).searchsorted(self.ranges.ends), prepend=0)

    def _own_numbers(self, index: Array) -> Array:
        return index if self._own is None else self._own.take(index)

    def own_rows(self, index: Array) -> tuple[Array, Array]:
        """The episode (as a place in `self.episodes`) and the row from which a sample's reach counts."""
        return self.ranges.locate(index)

    def own_places(self, index: Array, draws: Draws) -> tuple[Array, Array]:
        """The episode and the row that a sample's `episode` and `step` name."""
        return self.own_rows(index)

    def own_labels(self, index: Array, rows: Array) -> Array | None:
        return None

    def own_follows(self, index: Array, before: Array) -> Array:
        """For samples of one episode, whether each comes straight after the other."""
        return np.asarray(index == before + 1)

    def locate(self, index: Array) -> tuple[Array, Array]:
        return self.own_rows(self._own_numbers(index))

    def follows(self, index: Array) -> Array:
        """Whether each sample goes on from the one before it, in the same episode and with none left out between."""
        own, before = self._own_numbers(index), self._own_numbers(np.maximum(index - 1, 0))
        return np.asarray((self.own_rows(own)[0] == self.own_rows(before)[0]) & self.own_follows(own, before))

    def _placed(self, index: Array, draws: Draws) -> tuple[Array, Array, Array]:
        own = self._own_numbers(index)
        return own, *self.own_places(own, self._frozen or draws)

    def of_episode(self, id: int) -> Array:
        """The numbers of its samples, where none was left out."""
        places = np.flatnonzero(self.episodes.ids == id)
        return Ranges((self.ranges.ends - self.ranges.counts)[places], self.ranges.counts[places]).numbers()

    def only(self, index: Array, draws: Draws = _FIRST) -> Self:
        """These samples, numbered from 0. Redrawn ones keep the rows that they have under `draws`."""
        part = copy(self)
        part._own, part._frozen, part.is_redrawn = self._own_numbers(index), self._frozen or draws, False
        if not self.disorder and (index[1:] < index[:-1]).any():
            part.disorder = "these were selected in another order. Sort the indices"
        return part

    def begins_with(self, other: "Numbering") -> bool:
        """Whether its first samples are just those others, over an earlier state of the store."""
        shared = len(other.episodes)
        is_same = np.array_equal(self.episodes.starts[:shared], other.episodes.starts)
        return is_same and not self.has_tested_rows and np.array_equal(self.sizes[:shared], other.sizes)

    def numbers_in(self, other: "Numbering") -> Array:
        """Each sample's number among others over the same store, and -1 where they lack its row."""
        if self.disorder:
            return np.arange(len(self)) if len(self) == len(other) else np.full(len(self), -1)
        rows, theirs = (one.locate(np.arange(len(one)))[1] for one in (self, other))
        firsts = np.where(np.diff(rows, prepend=-1) != 0, np.arange(len(rows)), 0)
        repeats = np.arange(len(rows)) - np.maximum.accumulate(firsts)  # several samples may have one row
        first, stop = theirs.searchsorted(rows), theirs.searchsorted(rows, "right")
        return np.where(stop > first, np.minimum(first + repeats, stop - 1), -1)

    def value_rows(self, name: str, episodes: Array, rows: Array) -> Array:
        """Where a column has its value for the samples at these rows, and PADDING where it has none."""
        return self.set.value_rows(name, self.episodes, episodes, rows, self.side)

    def _place_keys(self, episodes: Array, rows: Array) -> dict[str, Array]:
        return {"episode": self.episodes.ids.take(episodes), "step": rows - self.episodes.origins.take(episodes)}

    def _passed(self, tests: Sequence[RowTest], places: Iterable[tuple[Array, Array]]) -> Array:
        """Which of the rows pass all the tests. They come with their episodes, a part at a time."""

        def passes(test: RowTest, episodes: Array, rows: Array) -> Array:
            if test.name in ("episode", "step"):
                return test.holds(self._place_keys(episodes, rows)[test.name])
            found = self.value_rows(test.name, episodes, rows)
            return np.asarray(test.holds(self.set.columns[test.name].take(found)) & (found >= 0))

        masks, counts = [], np.zeros(len(tests), np.int64)
        for episodes, rows in places:
            each = np.stack([passes(test, episodes.ravel(), rows.ravel()) for test in tests])
            each = each.reshape(len(tests), len(rows), -1).min(2)  # a pair has two rows
            masks.append(each.all(0))
            counts += each.sum(1)
        if not (passed := np.concatenate(masks)).any():
            found = ", ".join(f"{test.label} holds for {n:,}" for test, n in zip(tests, counts, strict=True))
            raise OptionError(f"No sample of the {self._split} split is left of {len(passed):,}: {found}. Loosen it.")
        return passed

    def _parts(self, size: int, names: Iterable[str]) -> Iterator[Array]:
        """The numbers below `size`, as many at a time as suits reading these columns."""
        widest = max((prod(self.set.columns[name].shape) for name in names if name in self.set.columns), default=1)
        step = max(_CHUNK // max(widest, 1), 1)
        return in_chunks(range(size), step)

    def rows_passing(self, tests: Sequence[str], rows: Array) -> Array:
        """For a recipe that tests its rows itself."""
        parsed = [RowTest(self.set, text) for text in tests]
        parts = (rows.take(part) for part in self._parts(len(rows), (test.name for test in parsed)))
        return self._passed(parsed, ((self.episodes.holding(part), part) for part in parts))

    def passing(self, tests: Sequence[str]) -> Self:
        if not tests:
            return self
        if self.is_redrawn:
            raise OptionError("These samples are drawn afresh each epoch, so give --rows to their recipe instead.")
        parsed = [RowTest(self.set, text) for text in tests]
        parts = self._parts(len(self), (test.name for test in parsed))
        return self.only(np.flatnonzero(self._passed(parsed, (self._placed(part, _FIRST)[1:] for part in parts))))

    def table(self, names: Sequence[str], draws: Draws = _FIRST, option: str = "table()") -> dict[str, Array]:
        """A value for each sample: a key that says which it is, its `labels`, or a column's before scaling."""
        own_keys = [*PLACES, *["labels"] * ("labels" in self.keys)]
        columns = {name: self.set.find(name, option) for name in names if name not in own_keys}
        table: dict[str, Array] = {}
        for index in self._parts(len(self), columns.values()):
            own, episodes, rows = self._placed(index, draws)
            found = {"index": index, **self._place_keys(episodes, rows)}
            if "labels" in names and (labels := self.own_labels(own, rows)) is not None:
                found["labels"] = labels
            for name, column in columns.items():
                values = self.set.columns[column].take(self.value_rows(column, episodes, rows))
                found[name] = values.reshape(rows.shape) if values.size == rows.size else values
            table = table or {name: np.empty((len(self), *found[name].shape[1:]), found[name].dtype) for name in names}
            for name, values in table.items():
                values[index[0] : index[-1] + 1] = found[name]
        return table
