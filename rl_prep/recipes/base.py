"""What all recipes share. A `Recipe` is options, and `Samples` is a recipe applied to one split."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypedDict

import msgspec
import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.counts import SplitCounts
from rl_prep.core.draws import Draws, Permutation, key
from rl_prep.core.episode_set import EpisodeSet, column_chunks
from rl_prep.core.episodes import Episodes
from rl_prep.core.errors import OptionError, RlPrepError
from rl_prep.core.messages import listing
from rl_prep.core.options import SCALE_METHODS, Options, Rule, option, parse_scale
from rl_prep.core.plans import Aliases, Keys, Plan, Read
from rl_prep.core.progress import warn
from rl_prep.core.ranges import Ranges
from rl_prep.core.streams import PADDING, Stream, float32_ruins
from rl_prep.recipes.cards import Card, Sample, Table

_SCALE = Rule(
    f"Scale a column, or action, reward or state, by the training split's statistics: {listing(SCALE_METHODS)}.",
    list,
    parse=parse_scale,
    metavar="NAME=METHOD",
    since=2,
)


class Decisions(TypedDict, total=False):
    """What a recipe made of the data, once for all splits. Manifests keep it, so a folder is never judged again.

    A missing entry stands for what folders before format version 3 hold.
    """

    float64: list[str]  # the kept columns that float32 would ruin
    masked: list[str]  # the kept keys that have fillers, and so a mask
    rewards: Literal["summed", "left out"]  # in windows; else each slot has one step's
    relative_to: list[int]  # the state's dimension for each relative one of the action; else the same place
    periods: list[float]  # a full turn for each relative dimension, and 0 for one that is no angle
    index: Literal["column", "row"]  # where LeRobot's `index` comes from; else it is the sample's number
    normalize: str  # the default for pixels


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


@dataclass(frozen=True, kw_only=True)
class Recipe(Options, ABC):
    name: ClassVar[str]
    purpose: ClassVar[str]  # the help of its command
    example: ClassVar[str]  # some flags of that command
    aliases: ClassVar[Aliases] = {}
    decisions: ClassVar[Decisions] = {}  # each recipe has its own, but they are no option and do not count in ==

    obs: Sequence[str] = option((), "A camera or column to observe. Default: every camera, else the main state.")
    keep: Sequence[str] = option((), "A column to carry along, read at the observation's row.")
    keep_with_action: Sequence[str] = option((), "A column to carry along, read wherever the action is.")
    keep_exact: Sequence[str] = option((), "Like --keep, but floats always stay float64.", since=2)
    scale: Mapping[str, str] | Sequence[str] | None = field(default=None, hash=False, metadata={"rule": _SCALE})

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "decisions", {})

    def _with(self, decisions: Decisions) -> Self:
        decided = copy(self)
        object.__setattr__(decided, "decisions", decisions)
        return decided

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """The opposite of `saved`."""
        options = {name: value for name, value in values.items() if name != "decisions"}
        return super().of(options)._with(values.get("decisions", {}))

    def saved(self) -> dict[str, Any]:
        return super().saved() | ({"decisions": self.decisions} if self.decisions else {})

    @property
    def format_version(self) -> int:
        return 3 if self.decisions else super().format_version

    def decided_on(self, episodes: EpisodeSet) -> Self:
        """This recipe, ready for these episodes or any part of them. Refuses where its batches would be wrong."""
        try:
            return self._with(self.decide(episodes))
        except RlPrepError as error:
            if "decisions" in vars(self):
                raise
            # Only what release 0.2 or an earlier one pickled has none, and a checkpoint that holds it must open.
            warn(f"This recipe was pickled by an earlier release, and gives what it gave then. {error}")
            return self._with({})

    def check_used(self, given: Collection[str]) -> None:
        """Refuse those of these options that the others leave without effect. A command names all that were typed."""

    def decide(self, episodes: EpisodeSet) -> Decisions:
        """Look at the data. Whatever a folder that is already built must not be refused for is refused here."""
        self.check_used(self.changed())
        kept = [episodes.find(name, "--keep") for name in self.keep]
        kept += [episodes.find(name, "--keep-with-action") for name in self.keep_with_action]
        wide = [name for name in dict.fromkeys(kept) if episodes.columns[name].dtype == np.float64]
        ruined = [name for name in wide if any(float32_ruins(part) for _, part in column_chunks(episodes, name))]
        decisions: Decisions = {"float64": ruined} if ruined else {}
        bounds = self.seen_episodes(episodes)
        if len(bounds.rows(fillers=False)) < len(bounds.rows()):
            for name in [*self.keep, *self.keep_exact]:
                if episodes.columns[episodes.find(name, "--keep")].filler:
                    self.check_free([f"{name}_valid"], f"the mask of {name!r}")
                    decisions.setdefault("masked", []).append(name)
        return decisions

    def check_free(self, keys: Collection[str], cause: str) -> None:
        """For keys that a batch does not always have. Without them, a kept column may have such a name."""
        for name in [*self.keep, *self.keep_with_action, *self.keep_exact]:
            if name in keys:
                raise OptionError(f"The column {name!r} cannot be kept: {cause} adds that key. Leave it out.")

    def seen_episodes(self, episodes: EpisodeSet) -> Episodes:
        """As its samples will have them."""
        has_usual = episodes.cameras or episodes.state
        return _observable(episodes, observations(episodes, self.obs) if self.obs or has_usual else ())

    @property
    def scale_methods(self) -> dict[str, str]:
        return parse_scale(self.scale or {}) or {}

    @abstractmethod
    def samples(self, split: Split) -> "Samples": ...

    @abstractmethod
    def card(self, sample: Sample) -> Card:
        """How `preview` draws a sample."""

    def moment(self, sample: Sample) -> Sample:
        """What a sample shows of its own step, without a time axis."""
        return sample

    def groups(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        """The places of a batch's samples, under the headings that `preview` shows them by."""
        return {"": np.arange(len(batch["index"]))}

    def summary(self, counts: SplitCounts) -> Iterator[str | Table]:
        """What the commands print below a split's size."""
        return iter(())

    def distributions(self, split: Split) -> dict[str, Array]:
        """Values of its own, of which `inspect` shows histograms."""
        return {}

    @property
    def pool_path(self) -> Path | None:
        """Where the arrays of `Split.pool` come from."""
        return None

    def check_savable(self) -> None:
        """Refuse where a dataset folder could not stand for this recipe."""

    def with_context(self, context: int) -> Self:
        raise OptionError(
            f"--context is for windows and critic sets, but this dataset holds {self.name}. Leave it out."
        )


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
    """Samples are numbered in the order of their rows."""

    keys: ClassVar[tuple[str, ...]]  # the recipe's own batch keys, which no kept column may take
    ranges: Ranges  # the samples of each episode; unless `locate` says otherwise, they are its rows
    calls_user = False  # whether planning or finishing a batch runs the user's functions
    draws = False  # whether a plan depends on its draws
    plans_ahead = True  # whether one plan may serve many batches
    reach = Reach()  # it only decides what is decoded early, so no batch depends on it

    def __init__(
        self, recipe: Recipe, split: Split, also_observed: Iterable[str] = (), usual_obs: Sequence[str] = ()
    ) -> None:
        self.set, self._scales = split.set, split.scales
        self._float64 = [name for name in recipe.decisions.get("float64", ()) if name not in split.scales]
        self._masked = recipe.decisions.get("masked", ())
        self.obs = observations(self.set, recipe.obs or usual_obs)
        self.observed = list(dict.fromkeys([*self.obs, *also_observed]))
        self.streams = [self.set.streams[name] for name in self.observed]  # all that observations are read from
        self.keep = {name: self.set.find(name, "--keep") for name in recipe.keep}
        self.keep_with_action = {name: self.set.find(name, "--keep-with-action") for name in recipe.keep_with_action}
        self.keep_exact = {name: self.set.find(name, "--keep-exact") for name in recipe.keep_exact}
        self._check_kept_names()
        self.episodes = _observable(self.set, self.observed)
        rows = len(self.episodes.rows())
        self._counts = copy(split.counts) if split.counts else SplitCounts(len(self.episodes), rows, 0)
        self.warnings: list[str] = []

    def _check_kept_names(self) -> None:
        taken = {"index", "episode", "step", "repeat", "negatives", *self.keys}
        for name in [*self.keep, *self.keep_with_action, *self.keep_exact]:
            if name in taken or (name.partition(".")[0] in self.keys and name.partition(".")[2] in self.observed):
                raise OptionError(f"The column {name!r} cannot be kept: the batch already has that key. Leave it out.")
            taken.add(name)

    def __len__(self) -> int:
        return len(self.ranges)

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

    def locate(self, index: Array) -> tuple[Array, Array]:
        """The episode (as a place in `self.episodes`) and the row of each sample."""
        return self.ranges.locate(index)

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
        episodes, rows = self.locate(index)
        return self.plan_rows(index, episodes, rows, draws) | {
            "index": self.numbers(index, episodes, rows),
            "episode": self.episodes.ids.take(episodes),
            "step": rows - self.episodes.origins.take(episodes),
        }

    def numbers(self, index: Array, episodes: Array, rows: Array) -> Array:
        """What a batch has under `index`."""
        return index.copy()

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


def _observable(episodes: EpisodeSet, observed: Iterable[str]) -> Episodes:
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
