"""`Samples` is a recipe applied to one split: what its samples read, and the plan for some of them."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.counts import SplitCounts
from rl_prep.core.draws import Draws, Permutation, key
from rl_prep.core.episode_set import EpisodeSet, column_chunks
from rl_prep.core.episodes import Episodes
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import listing
from rl_prep.core.mixes import masks
from rl_prep.core.names import SOURCE, depth_key
from rl_prep.core.plans import Keys, Plan, Read, Scaler
from rl_prep.core.ranges import Ranges
from rl_prep.core.streams import PADDING, Stream
from rl_prep.core.where import RowTest
from rl_prep.recipes.numbering import PLACES, Numbering

if TYPE_CHECKING:
    from rl_prep.recipes.base import Recipe


@dataclass(frozen=True)
class Split:
    """The episodes that a recipe is applied to, and what a dataset folder has fixed for them."""

    name: str
    set: EpisodeSet
    seed: int
    saved: Mapping[str, Array] = field(default_factory=dict)
    counts: SplitCounts | None = None  # those of the saved samples
    pool: Mapping[str, Array] = field(default_factory=dict)
    scales: Mapping[str, Scaler] = field(default_factory=dict)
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


def check_actions(split: Split, recipe: str) -> None:
    if "action" not in split.set.roles:
        raise DataError(
            f"The store has no actions, which {recipe} need. Fetch it again with --column action=NAME, or "
            f"--column action=A,B to join several, from: {listing(split.set.columns, 100)}."
        )


class Samples(Numbering, ABC):
    draws = False  # whether a plan depends on its draws
    plans_ahead = True  # whether one plan may serve many batches
    reach = Reach()  # it only decides what is decoded early, so no batch depends on it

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
        self._mix_keys = self._keys_by_source() if self.set.padded else {}
        self._check_kept_names()
        self.episodes = observable(self.set, self.observed)
        rows = len(self.episodes.rows())
        self._counts = copy(split.counts) if split.counts else SplitCounts(len(self.episodes), rows, 0)
        self.warnings: list[str] = []

    def _keys_by_source(self) -> dict[str, Array]:
        """The keys of a padded mix, each with a row for each source."""
        chosen, cameras = self.set, self.cameras
        keys = {name: f"{name}_mask" for name in (*self.observed, *self.kept_columns)}
        keys |= {chosen.roles.get("action", ""): "action_mask", chosen.state or "": "observation_mask"}
        for name in cameras:
            alike = [other for other in cameras if chosen.cameras[other].is_depth == chosen.cameras[name].is_depth]
            keys[name] = stream_key("depth_valid" if chosen.cameras[name].is_depth else "camera_valid", name, alike)
        found = {
            key: masks(chosen.padded[name], chosen.streams[name]) for name, key in keys.items() if name in chosen.padded
        }
        return {SOURCE: np.arange(len(chosen.columns[SOURCE].texts)), **found}

    def _check_kept_names(self) -> None:
        depths = [depth_key(key) for key in self.keys if any(stream.is_depth for stream in self.streams)]
        taken = {*PLACES, "repeat", "negatives", *self.keys, *depths, *self._mix_keys}
        for name in [*self.keep, *self.keep_with_action, *self.keep_exact]:
            if name in taken or (name.partition(".")[0] in self.keys and name.partition(".")[2] in self.observed):
                raise OptionError(f"The column {name!r} cannot be kept: the batch already has that key. Leave it out.")
            taken.add(name)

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
    def kept_columns(self) -> Collection[str]:
        return (self.keep | self.keep_with_action | self.keep_exact).values()

    @property
    def batch_columns(self) -> Collection[str]:
        """The streams whose values are in its batches."""
        roles = [name for role, name in self.set.roles.items() if role in self.keys or f"{role}s" in self.keys]
        return {*self.observed, *roles, *self.kept_columns}

    @property
    def needed_columns(self) -> Collection[str]:
        """Those without which the recipe could not be applied again."""
        return {*self.batch_columns, *self._tested, *[self.set.state or ""] * bool(self.set.padded)}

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
        if self._mix_keys:
            sources = self.sources.take(episodes)
            keys |= {key: table.take(sources, 0) for key, table in self._mix_keys.items()}
        return self.plan_rows(own, episodes, rows, draws) | keys

    @cached_property
    def sources(self) -> Array:
        """For each of its episodes in a padded mix."""
        return self.set.columns[SOURCE].take(self.episodes.starts)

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
        return {self.key_of(key, name, streams): self.scaled(read) for name, read in reads.items()}

    def key_of(self, key: str, name: str, streams: list[str]) -> str:
        """Depth has keys of its own, so that it changes no other."""
        is_depth = self.set.streams[name].is_depth
        alike = [other for other in streams if self.set.streams[other].is_depth == is_depth]
        return stream_key(depth_key(key) if is_depth else key, name, alike)

    def unscaled_values(self, name: str, source: str = "") -> Iterator[Array]:
        """A column's real values in this split as [n, ...], a part at a time, as they are just before scaling.

        With a `source` of a padded mix, they are that one's, at its own width.
        """
        chosen = self.set.by_source()[source] if source else self.set
        return (values.reshape(len(rows), *chosen.columns[name].shape) for rows, values in column_chunks(chosen, name))

    def observe_by_type(self, rows: Array) -> Keys:
        cameras = [name for name in self.obs if name in self.set.cameras]
        vectors = [name for name in self.obs if name not in cameras]
        return {**self.observe("pixel_values", cameras, rows), **self.observe("observations", vectors, rows)}

    def _kept_rows(self, name: str, rows: Array) -> Array:
        """A filler is read as padding where scaling would make a value of it."""
        if name not in self._scales or not self.set.columns[name].filler:
            return rows
        return np.where(self.episodes.has_action(rows), rows, PADDING)

    def kept(self, rows: Array, action_rows: Array) -> Keys:
        return {
            **{key: self._kept(name, self._kept_rows(name, rows)) for key, name in self.keep.items()},
            **{key: self._kept(name, action_rows) for key, name in self.keep_with_action.items()},
            **{key: self._kept(name, self._kept_rows(name, rows), True) for key, name in self.keep_exact.items()},
            **{f"{key}_valid": self.episodes.has_action(rows) for key in self._masked},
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
