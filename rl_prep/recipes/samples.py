"""`Samples` is a recipe applied to one split: which samples there are, and the plan for some of them."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from math import prod
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import msgspec
import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.counts import SplitCounts
from rl_prep.core.draws import Draws, Permutation, key
from rl_prep.core.episode_set import EpisodeSet, column_chunks
from rl_prep.core.episodes import Episodes
from rl_prep.core.errors import OptionError
from rl_prep.core.messages import listing
from rl_prep.core.plans import Keys, Plan, Read
from rl_prep.core.ranges import Ranges
from rl_prep.core.streams import PADDING, Stream
from rl_prep.core.where import RowTest

if TYPE_CHECKING:
    from rl_prep.recipes.base import Recipe

PLACES = ("index", "episode", "step")  # the keys that every batch has
_CHUNK = 1 << 18
_FIRST = Draws(0, 0, np.empty(0, np.int64))


@dataclass(frozen=True)
class Split:
    """The episodes that a recipe is applied to, and what a dataset folder has fixed for them."""

    name: str
    set: EpisodeSet
    seed: int
    saved: Mapping[str, Array] = field(default_factory=dict)
    counts: SplitCounts | None = None  # those of the saved samples
    pool: Mapping[str, Array] = field(default_factory=dict)
    scales: Mapping[str, tuple[Array, Array]] = field(default_factory=dict)  # a column's center and spread
    others: Array = field(default_factory=lambda: np.empty(0, np.int64))  # the ids in the other split


class Reach(NamedTuple):
    """Which rows a sample observes, counted from its own. They end with its episode."""

    before: int = 0
    after: int = 0
    rows: int = 1  # how many of those
    elsewhere: str = ""  # what reads other episodes too, and the remedy

    @property
    def length(self) -> int:
        return self.before + 1 + self.after

    @classmethod
    def of(cls, offsets: Array) -> "Reach":
        return cls(-int(offsets.min()), int(offsets.max()), len(np.unique(offsets)))


class Samples(ABC):
    """Samples are numbered in the order of their rows, unless `disorder` says why not.

    `only` gives some of them new numbers. A recipe's own methods, which begin with `own_`, and `plan_rows`, always get
    the numbers that the recipe gave.
    """

    keys: ClassVar[tuple[str, ...]]  # the recipe's own batch keys, which no kept column may take
    ranges: Ranges  # the samples of each episode; unless `own_rows` says otherwise, they are its rows
    calls_user = False  # whether planning or finishing a batch runs the user's functions
    draws = False  # whether a plan depends on its draws
    plans_ahead = True  # whether one plan may serve many batches
    reach = Reach()  # it only decides what is decoded early, so no batch depends on it
    side = "into"  # whether a sample has the step that led into its row, or the one that followed `from` it
    has_tested_rows = False  # whether the recipe applies --rows itself, before it draws
    is_redrawn = False  # whether a number stands for other rows in each epoch
    disorder = ""  # the cause, and the remedy
    _own: Array | None = None  # the recipe's number for each sample, where only some are left
    _frozen: Draws | None = None  # those that decide the rows for good, although the recipe would redraw them

    def __init__(
        self, recipe: "Recipe", split: Split, also_observed: Iterable[str] = (), usual_obs: Sequence[str] = ()
    ) -> None:
        self.set, self._scales, self._split = split.set, split.scales, split.name
        self._tested = [RowTest(self.set, text).name for text in recipe.rows]
        self._float64 = [name for name in recipe.decisions.get("float64", ()) if name not in split.scales]
        self._masked = recipe.decisions.get("masked", ())
        self.obs = observations(self.set, recipe.obs or usual_obs)
        self.observed = list(dict.fromkeys([*self.obs, *also_observed]))
        self.streams = [self.set.streams[name] for name in self.observed]  # all that observations are read from
        self.keep = {name: self.set.find(name, "--keep") for name in recipe.keep}
        self.keep_with_action = {name: self.set.find(name, "--keep-with-action") for name in recipe.keep_with_action}
        self.keep_exact = {name: self.set.find(name, "--keep-exact") for name in recipe.keep_exact}
        self._check_kept_names()
        self.episodes = observable(self.set, self.observed)
        rows = len(self.episodes.rows())
        self._counts = copy(split.counts) if split.counts else SplitCounts(len(self.episodes), rows, 0)
        self.warnings: list[str] = []

    def _check_kept_names(self) -> None:
        taken = {*PLACES, "repeat", "negatives", *self.keys}
        for name in [*self.keep, *self.keep_with_action, *self.keep_exact]:
            if name in taken or (name.partition(".")[0] in self.keys and name.partition(".")[2] in self.observed):
                raise OptionError(f"The column {name!r} cannot be kept: the batch already has that key. Leave it out.")
            taken.add(name)

    def __len__(self) -> int:
        return len(self.ranges if self._own is None else self._own)

    @property
    def sizes(self) -> Array:
        """How many samples each episode has."""
        if self._own is None:
            return self.ranges.counts
        return np.diff(np.sort(self._own).searchsorted(self.ranges.ends), prepend=0)

    @property
    def reads_anywhere(self) -> bool:
        return bool(self.disorder or self.reach.elsewhere)

    @property
    def counts(self) -> SplitCounts:
        return msgspec.structs.replace(self._counts, samples=len(self))

    @property
    def cameras(self) -> list[str]:
        return [name for name in self.observed if name in self.set.cameras]

    @property
    def batch_columns(self) -> Collection[str]:
        """The streams whose values are in its batches."""
        roles = [name for role, name in self.set.roles.items() if role in self.keys or f"{role}s" in self.keys]
        return {*self.observed, *roles, *(self.keep | self.keep_with_action | self.keep_exact).values()}

    @property
    def needed_columns(self) -> Collection[str]:
        """Those without which the recipe could not be applied again."""
        return {*self.batch_columns, *self._tested}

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

    def value_rows(self, name: str, episodes: Array, rows: Array) -> Array:
        """Where a column has its value for the samples at these rows, and PADDING where it has none."""
        if name in self.set.roles.values() or self.set.arrives_with_step(name):
            return self.episodes.action_rows(episodes, rows, self.side)
        return np.where(self._is_no_filler(rows), rows, PADDING) if self.set.columns[name].filler else rows

    def _place_keys(self, episodes: Array, rows: Array) -> dict[str, Array]:
        return {"episode": self.episodes.ids.take(episodes), "step": rows - self.episodes.origins.take(episodes)}

    def _passed(self, tests: Sequence[str], places: Iterable[tuple[Array, Array]]) -> Array:
        """Which of the rows pass all the tests. They come with their episodes, a part at a time."""

        def passes(test: RowTest, episodes: Array, rows: Array) -> Array:
            if test.name in ("episode", "step"):
                return test.holds(self._place_keys(episodes, rows)[test.name])
            found = self.value_rows(test.name, episodes, rows)
            return np.asarray(test.holds(self.set.columns[test.name].take(found)) & (found >= 0))

        parsed, masks, counts = [RowTest(self.set, text) for text in tests], [], np.zeros(len(tests), np.int64)
        for episodes, rows in places:
            each = np.stack([passes(test, episodes.ravel(), rows.ravel()) for test in parsed])
            each = each.reshape(len(tests), len(rows), -1).min(2)  # a pair has two rows
            masks.append(each.all(0))
            counts += each.sum(1)
        if not (passed := np.concatenate(masks)).any():
            found = ", ".join(f"--rows {text!r} holds for {n:,}" for text, n in zip(tests, counts, strict=True))
            raise OptionError(f"No sample of the {self._split} split is left of {len(passed):,}: {found}. Loosen it.")
        return passed

    def _parts(self, size: int, names: Iterable[str]) -> Iterator[Array]:
        """The numbers below `size`, as many at a time as suits reading these columns."""
        widest = max((prod(self.set.columns[name].shape) for name in names if name in self.set.columns), default=1)
        step = max(_CHUNK // max(widest, 1), 1)
        return (np.arange(start, min(start + step, size)) for start in range(0, size, step))

    def rows_passing(self, tests: Sequence[str], rows: Array) -> Array:
        """For a recipe that tests its rows itself."""
        parts = (rows.take(part) for part in self._parts(len(rows), self._tested))
        return self._passed(tests, ((self.episodes.stops.searchsorted(part, "right"), part) for part in parts))

    def passing(self, tests: Sequence[str]) -> Self:
        if not tests:
            return self
        if self.is_redrawn:
            raise OptionError("These samples are drawn afresh each epoch, so give --rows to their recipe instead.")
        parts = self._parts(len(self), (RowTest(self.set, text).name for text in tests))
        return self.only(np.flatnonzero(self._passed(tests, (self._placed(part, _FIRST)[1:] for part in parts))))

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

    def span(self, index: Array) -> tuple[Array, Array]:
        """Where the rows in each sample's reach start and stop."""
        episodes, rows = self.locate(index)
        starts = np.maximum(rows - self.reach.before, self.episodes.starts.take(episodes))
        return starts, np.minimum(rows + self.reach.after + 1, self.episodes.stops.take(episodes))

    def rows_in_reach(self, first: int, stop: int) -> Array:
        """Those of some consecutive samples, each once and in order."""
        starts, stops = self.span(np.arange(first, stop))
        starts[1:] = np.maximum(starts[1:], stops[:-1])
        return Ranges(starts, stops - starts).numbers()

    def plan(self, index: Array, draws: Draws) -> Plan:
        own, episodes, rows = self._placed(index, draws)
        keys = {**self.numbers(index, episodes, rows), **self._place_keys(episodes, rows)}
        return self.plan_rows(own, episodes, rows, draws) | keys

    def numbers(self, index: Array, episodes: Array, rows: Array) -> Keys:
        """The keys that number a batch's samples."""
        return {"index": index.copy()}

    @abstractmethod
    def plan_rows(self, index: Array, episodes: Array, rows: Array, draws: Draws) -> Plan: ...

    def fixed(self) -> dict[str, Array]:
        """What a dataset folder keeps, and gives back as `Split.saved`: each sample's row under `rows`, and more."""
        return {}

    def showcase(self, count: int, seed: int) -> dict[str, Array]:
        """The samples that `preview` shows, by heading."""
        return {"": some_of(len(self), count, seed)}

    def column(self, name: str, rows: Array, fill: float | None = None, dtype: type | None = None) -> Read:
        """Scaled if it is to be, and as float32, int64 or bool unless `dtype` says otherwise."""
        stream = self.set.columns[name]
        kind = "f" if name in self._scales else stream.dtype.kind
        dtype = dtype or {"f": np.float32, "b": np.bool_}.get(kind, np.int64)
        return Read(stream, rows, dtype, fill, scale=self._scales.get(name))

    def _kept(self, name: str, rows: Array, exact: bool = False) -> Read:
        is_wide = name in self._float64 or (exact and self.set.columns[name].dtype.kind == "f")
        return self.column(name, rows, dtype=np.float64 if is_wide else None)

    def scaled(self, read: Read) -> Read:
        scale = self._scales.get(read.stream.name)
        return read if scale is None else replace(read, dtype=np.float32, scale=scale)

    def observe(self, key: str, streams: list[str], rows: Array, stacked: bool = False) -> dict[str, Read]:
        reads = {name: observation(self.set.streams[name], rows, stacked) for name in streams}
        return {stream_key(key, name, streams): self.scaled(read) for name, read in reads.items()}

    def unscaled_values(self, name: str) -> Iterator[Array]:
        """A column's real values in this split as [n, ...], a part at a time, as they are just before scaling."""
        shape = self.set.columns[name].shape
        return (values.reshape(len(rows), *shape) for rows, values in column_chunks(self.set, name))

    def observe_by_type(self, rows: Array) -> Keys:
        cameras = [name for name in self.obs if name in self.set.cameras]
        vectors = [name for name in self.obs if name not in cameras]
        return {**self.observe("pixel_values", cameras, rows), **self.observe("observations", vectors, rows)}

    def _is_no_filler(self, rows: Array) -> Array:
        episodes = self.episodes.stops.searchsorted(rows, side="right")
        starts, stops = self.episodes.action_starts[episodes], self.episodes.action_stops[episodes]
        return np.asarray((rows >= starts) & (rows < stops))

    def _kept_rows(self, name: str, rows: Array) -> Array:
        """A filler is read as padding where scaling would make a value of it."""
        if name not in self._scales or not self.set.columns[name].filler:
            return rows
        return np.where(self._is_no_filler(rows), rows, PADDING)

    def kept(self, rows: Array, action_rows: Array) -> Keys:
        return {
            **{key: self._kept(name, self._kept_rows(name, rows)) for key, name in self.keep.items()},
            **{key: self._kept(name, action_rows) for key, name in self.keep_with_action.items()},
            **{key: self._kept(name, self._kept_rows(name, rows), True) for key, name in self.keep_exact.items()},
            **{f"{key}_valid": self._is_no_filler(rows) for key in self._masked},
        }


def observable(episodes: EpisodeSet, observed: Iterable[str]) -> Episodes:
    """A filler is no observation, so a column that has one takes the filler's row out of each episode."""
    has_filler = any(episodes.streams[name].filler for name in observed)
    return episodes.episodes.without_fillers() if has_filler else episodes.episodes


def some_of(size: int, count: int, seed: int) -> Array:
    return Permutation(size, key(seed, "preview"))[np.arange(min(count, size))]


def observation(stream: Stream, rows: Array, stacked: bool = False) -> Read:
    """Not scaled."""
    return Read(stream, rows, None if stream.is_camera or stream.derived else np.float32, stacked=stacked)


def stream_key(key: str, name: str, streams: list[str]) -> str:
    return f"{key}.{name}" if len(streams) > 1 else key


def observations(episodes: EpisodeSet, chosen: Iterable[str]) -> list[str]:
    found = list(dict.fromkeys(episodes.find(name, "--obs", cameras=True) for name in chosen)) or list(episodes.cameras)
    if found:
        return found
    if state := episodes.state:
        return [state]
    raise OptionError(
        "The store has no camera and no column of numbers with a usual name for the state. "
        f"Name the observation with --obs, from: {listing(episodes.columns, 100)}."
    )
