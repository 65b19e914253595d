"""Action chunks: what a policy has seen up to a row, and the actions from there on.

With history 2 and horizon 3, the states 10 11 12 13 and the actions 1 2 3 give these, where * marks a repeat:

    [10* 10] [1 2 3]    [10 11] [2 3 3*]    [11 12] [3 3* 3*]
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from math import prod
from typing import Any, ClassVar

import numpy as np

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.core.counts import SplitCounts
from rl_prep.core.draws import Draws
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.errors import DataError, OptionError, about
from rl_prep.core.messages import count, listing
from rl_prep.core.options import option
from rl_prep.core.plans import Keys, Plan, Read, around
from rl_prep.core.ranges import Ranges
from rl_prep.core.streams import Stream
from rl_prep.recipes.base import Decisions, Recipe
from rl_prep.recipes.cards import Card, Panel, Sample, Table, place, under
from rl_prep.recipes.chunk_actions import (
    Pairs,
    Relative,
    check_dimension,
    delta_dimensions,
    origins_by_source,
    pairs_by_source,
    parse_dimensions,
    parse_relative,
    periods,
    spans_text,
    state_dimensions,
)
from rl_prep.recipes.samples import Reach, Samples, Split, observation, some_of

_PART_VALUES = 1 << 21
_LEROBOT_KEYS = ("action", "action_is_pad", "episode_index", "frame_index", "index", "episode", "step", "repeat")
_TASK_KEYS = ("task_index", "task")
_MOST_PANELS = 8


@dataclass(frozen=True)
class ChunkParts:
    """One sample, whichever names its keys have. All have a time axis."""

    observed: Sample
    valid: Array
    actions: Array
    action_valid: Array


@dataclass(frozen=True)
class Chunks(Recipe):
    """One sample for each row that an action follows: `history` observations, and `horizon` actions."""

    name = "chunks"
    purpose = "Make action chunks for policies, with a history of observations."
    example = "--horizon 16 --history 2 --start -1"
    every_row: ClassVar[Mapping[str, Any]] = {"pad": True}

    horizon: int = option(16, "Actions in a chunk.", low=1)
    history: int = option(1, "Observations up to the sample's own row.", low=1)
    start: int = option(0, "The slot of the first action, counted from the sample's own row.", low=-(2**31))
    stride: int = option(1, "Rows between two observations, and between two actions.", low=1)
    pad: bool = option(True, "Repeat the nearest row outside the episode, or keep only samples that need no padding.")
    relative: str | Sequence[Any] | Mapping[Any, Any] | None = option(
        None,
        "Dimensions of the action to subtract the main state from, such as 0-5,7, or 0-2=7-9 to name the state's too. "
        "In a padded mix, arm:0-5,hand:0-2 gives each source its own.",
        parse=parse_relative,
        metavar="DIMS",
    )
    keys: str = option("rl-prep", "Whose names the batch's keys have.", choices=("rl-prep", "lerobot"))
    _: KW_ONLY
    obs: Sequence[str] = option((), "A camera or column to observe. Default: every camera and the main state.")
    angles: str | Sequence[int] | None = option(
        None,
        "Relative dimensions that are angles in radians, such as 3-5, beside those that the data shows to wrap.",
        parse=parse_dimensions,
        metavar="DIMS",
        since=3,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if outside := [
            dimension for dimension in self.angles or () if not any(dimension in own for own in self._pairs.values())
        ]:
            raise OptionError(
                f"--angles wraps relative actions, but --relative lacks dimension {listing(outside)}. "
                "Add it there, or leave it out here."
            )

    @property
    def _pairs(self) -> dict[str, Pairs]:
        return pairs_by_source(self.relative) if self.relative else {}

    def pairs(self, source: str, own: EpisodeSet) -> Pairs:
        """Those for one of a set's `robots`. Plain dimensions are for each source of a mix, as far as it has them."""
        if not source or "" not in self._pairs:
            return self._pairs.get(source, {})
        width = prod(own.columns[own.roles["action"]].shape)
        return {dimension: other for dimension, other in self._pairs[""].items() if dimension < width}

    @property
    def format_version(self) -> int:
        return max(super().format_version, 2)

    def decide(self, episodes: EpisodeSet) -> Decisions:
        decisions = super().decide(episodes)
        if episodes.state and "action" in episodes.roles:
            self._check_state(episodes)
            self._check_sources(episodes)
            for source, own in episodes.robots().items():
                with about(source):
                    made = self._relative_decisions(source, own)
                decisions |= {"by_source": decisions.get("by_source", {}) | {source: made}} if source and made else made
        if self.keys == "lerobot":
            self.check_free(["sample_index"], "--keys lerobot")
            decisions["index"], decisions["normalize"] = "column" if _has_index(episodes) else "row", "unit"
        return decisions

    def _check_sources(self, episodes: EpisodeSet) -> None:
        known = episodes.columns[names.SOURCE].texts if episodes.padded else ()
        if unknown := [source for source in self._pairs if source and source not in known]:
            remedy = f"Give it some of: {listing(known, 30)}" if known else "Only a merge with --pad has such"
            raise OptionError(f"--relative names the source {unknown[0]!r}. {remedy}.")
        if known and "" in self._pairs:
            check_dimension("action", episodes.columns[episodes.roles["action"]], max(self._pairs[""]))

    def _relative_decisions(self, source: str, own: EpisodeSet) -> Decisions:
        action, pairs = own.columns[own.roles["action"]], self.pairs(source, own)
        if not own.state:
            if pairs:
                raise OptionError(
                    "--relative needs a main state. Name the sources that have one, as in --relative arm:0-5."
                )
            return {}
        self._check_stride(own, state := own.columns[own.state], action)
        if not pairs:
            return {}
        found, angles = state_dimensions(pairs, action, state), parse_dimensions(self.angles) if self.angles else ()
        return {"relative_to": found, "periods": periods(own, dict(zip(pairs, found, strict=True)), state, angles)}

    def _check_state(self, episodes: EpisodeSet) -> None:
        others = episodes.columns.keys() - {"states", *episodes.roles.values()}
        sensors = [name for name, column in episodes.columns.items() if name in others and column.shape]
        is_robomimic = episodes.state == "states" and "dones" in others and episodes.cameras and sensors
        if is_robomimic and "states" not in self.obs and (self.relative or not self.obs):
            raise OptionError(
                "The main state, 'states', is the simulator's own in robomimic's files, and a robot cannot see it. "
                f"Fetch again with --column state=A,B, from: {listing(sensors, 30)}. To use it, name it in --obs."
            )

    def _check_stride(self, episodes: EpisodeSet, state: Stream, action: Stream) -> None:
        stride = self.stride
        if stride > 1 and self.horizon > 1 and (deltas := delta_dimensions(episodes, state, action)):
            raise OptionError(
                f"--stride {stride} keeps one action in {stride}, and would lose the travel of the others: dimension "
                f"{listing(deltas)} of {action.name!r} says how far {state.name!r} moves in one step.",
                f"Leave out --stride and say --horizon {self.horizon * stride}. For longer steps, lower the rate "
                f"with `rl-prep edit --fps N --delta {','.join(spans_text(deltas))}`, which sums those.",
            )

    def make_samples(self, split: Split) -> "ChunkSamples":
        return (LeRobotChunkSamples if self.keys == "lerobot" else ChunkSamples)(self, split)

    def _parts(self, sample: Sample) -> ChunkParts:
        if self.keys == "lerobot":
            return _lerobot_parts(self, sample)
        observed = under(sample, "pixel_values", "observations")
        return ChunkParts(observed, sample["valid"], sample["actions"], sample["action_valid"])

    def cards(self, sample: Sample) -> list[Card]:
        parts, panels = self._parts(sample), []
        for slot in range(self.history)[-_MOST_PANELS:]:
            tiles = {name: values[slot] for name, values in parts.observed.items()}
            if parts.valid[slot]:
                step = sample["step"] - (self.history - 1 - slot) * self.stride
                panels.append(Panel(tiles, [f"step {step}"], "target" if slot == self.history - 1 else "plain"))
            else:
                panels.append(Panel(tiles, ["padding"], "padding"))
        real = np.count_nonzero(parts.action_valid)
        return [Card(place(sample), panels, {f"actions, {real} of {self.horizon} real": parts.actions})]

    def moment(self, sample: Sample) -> Sample:
        parts = self._parts(sample)
        now = {name: values[-1] for name, values in parts.observed.items()}
        if self.keys == "lerobot":
            now |= {f"observations.{name}": value for name, value in now.items() if value.ndim < 3}
        if 0 <= -self.start < self.horizon:
            now["actions"] = parts.actions[-self.start]
        return now | {"episode": sample["episode"], "step": sample["step"]}

    def summary(self, counts: SplitCounts) -> Iterator[str | Table]:
        if counts.too_short_episodes:
            yield f"{count(counts.too_short_episodes, 'episode')} too short for a sample"


class ChunkSamples(Samples):
    keys: ClassVar[tuple[str, ...]] = ("pixel_values", "observations", "actions", "valid", "action_valid", "task_index")
    side = "from"

    def __init__(self, recipe: Chunks, split: Split) -> None:
        columns = split.set.columns
        if "action" not in split.set.roles:
            raise DataError(
                "The store has no actions, which chunks need. Fetch it again with --column action=NAME, or "
                f"--column action=A,B to join several, from: {listing(columns, 100)}."
            )
        state = split.set.state
        states = [state] if state else []
        super().__init__(recipe, split, states if recipe.relative else (), usual_obs=[*split.set.cameras, *states])
        self.recipe, self.action = recipe, self.set.roles["action"]
        self._relative = self._relative_to(state, split) if recipe.relative else None
        task = columns.get("task_index")
        self.task_index = task if task and prod(task.shape) == 1 else None
        episodes, shifts = self.episodes, self.episodes.action_shifts
        self._firsts = np.maximum(episodes.starts, episodes.action_starts - shifts)  # the rows that an action follows
        self._stops = np.minimum(episodes.stops, episodes.action_stops - shifts)
        self._choose_rows(split.name)
        self._seen = np.arange(1 - recipe.history, 1) * recipe.stride
        self.reach = Reach.of(self._seen)
        self._acted = np.arange(recipe.start, recipe.start + recipe.horizon) * recipe.stride

    def _relative_to(self, state: str | None, split: Split) -> dict[int, Relative]:
        """By the numbers of a padded mix's sources, or else under 0."""
        if state is None:
            raise OptionError(
                f"--relative needs a main state, and the store has no column named {listing(names.MAIN_STATE, 10)}. "
                "Leave it out."
            )
        elsewhere = [*self.obs, *self.keep.values(), *self.keep_with_action.values(), *self.keep_exact.values()]
        if self.action in split.scales and self.action in elsewhere:
            raise OptionError(
                f"With --relative, {self.action!r} is scaled by the statistics of relative actions, which do not fit "
                "its own values. Do not also observe or keep it."
            )
        found, columns = {}, self.set.columns
        for source, robot in self.set.robots().items():
            if own := list(self.recipe.pairs(source, robot)):
                decisions = self.recipe.decisions.get("by_source", {}).get(source) if source else self.recipe.decisions
                if decisions is None:
                    raise OptionError(f"The source {source!r} came after this dataset was built. Build it again.")
                pairs = dict(zip(own, decisions.get("relative_to", own), strict=True))
                number = columns[names.SOURCE].texts.index(source) if source else 0
                found[number] = Relative(pairs, decisions.get("periods", []), columns[state], columns[self.action])
        return found

    def _choose_rows(self, split: str) -> None:
        recipe, firsts, stops = self.recipe, self._firsts, self._stops
        steps = int(np.max(stops - firsts, initial=0))
        if not steps:
            raise DataError(f"The {split} split has no row that an action follows. Fetch longer episodes.")
        earliest, latest = recipe.start * recipe.stride, (recipe.start + recipe.horizon - 1) * recipe.stride
        if max(earliest, -latest) >= steps:
            raise OptionError(
                f"With --start {recipe.start}, every action would be padding: the longest episode of the {split} split "
                f"has {count(steps, 'step')}. Bring --start nearer to 0."
            )
        if not recipe.pad:
            firsts = np.maximum(self.episodes.starts + (recipe.history - 1) * recipe.stride, firsts - min(earliest, 0))
            stops = stops - max(latest, 0)
        self.ranges = Ranges(firsts, np.maximum(stops - firsts, 0))
        if not len(self):
            raise OptionError(
                f"No episode of the {split} split is long enough for a chunk without padding: the longest has "
                f"{count(steps, 'step')}. Lower --horizon, --history or --stride, or leave out --no-pad."
            )
        short = self.episodes.ids[self.ranges.counts == 0]
        self._counts.too_short_episodes = len(short)
        if len(short):
            self.warnings.append(f"Too short for a chunk: {count(len(short), 'episode')} ({listing(short)}).")

    def history(self, episodes: Array, rows: Array) -> tuple[Array, Array]:
        """The rows [B, history] of the observations, and which of them are real."""
        bounds = self.episodes.starts.take(episodes), self.episodes.stops.take(episodes)
        return around(rows, self._seen, *bounds, repeat=True)

    def chunk(self, episodes: Array, rows: Array) -> tuple[Read, Array]:
        """The actions [B, horizon, ...], and which of them are real."""
        shifts = self.episodes.action_shifts.take(episodes)
        bounds = self._firsts.take(episodes) + shifts, self._stops.take(episodes) + shifts
        action_rows, valid = around(rows + shifts, self._acted, *bounds, repeat=True)
        actions = self.column(self.action, action_rows)
        if self._relative and self.set.padded:
            minus, turns = origins_by_source(self._relative, self.sources.take(episodes), rows)
            actions = replace(actions, minus=minus, periods=turns)
        elif self._relative:
            actions = replace(actions, minus=self._relative[0].origins(rows), periods=self._relative[0].periods)
        return actions, valid

    def step_rows(self, name: str, episodes: Array, rows: Array) -> Array:
        """Where a column has its value for the steps from `rows`. One with a filler lies where the actions do."""
        return rows + self.episodes.action_shifts.take(episodes) if self.set.columns[name].filler else rows

    def task_keys(self, episodes: Array, rows: Array) -> Keys:
        if self.task_index is None:
            return {}
        return {"task_index": self.column("task_index", self.step_rows("task_index", episodes, rows)).values.ravel()}

    def plan_rows(self, index: Array, episodes: Array, rows: Array, draws: Draws) -> Plan:
        (seen, valid), (actions, action_valid) = self.history(episodes, rows), self.chunk(episodes, rows)
        keys: Keys = {**self.observe_by_type(seen), "actions": actions, "valid": valid, "action_valid": action_valid}
        return Plan(keys | self.task_keys(episodes, rows) | self.kept(seen, actions.rows))

    def unscaled_values(self, name: str, source: str = "") -> Iterator[Array]:
        """A relative action counts once for each real slot that holds it, since its value differs in each."""
        number = self.set.columns[names.SOURCE].texts.index(source) if source else 0
        if self._relative and name == self.action and number in self._relative:
            return self._relative_actions(number)
        return super().unscaled_values(name, source)

    def _relative_actions(self, source: int) -> Iterator[Array]:
        values, ranges = self.recipe.horizon * prod(self.set.columns[self.action].shape), self.ranges
        if owns := self.set.padded.get(self.action):
            ranges = ranges.only(self.sources == source)
        for episodes, rows in ranges.chunks(max(_PART_VALUES // values, 1)):
            actions, valid = self.chunk(episodes, rows)
            if valid.any():
                yield actions.unscaled()[valid][:, : owns[source].width] if owns else actions.unscaled()[valid]

    def showcase(self, count: int, seed: int) -> dict[str, Array]:
        """The first two show the padding at each end of an episode."""
        ends = [0, len(self) - 1]
        return {"": np.array(list(dict.fromkeys([*ends, *some_of(len(self), count, seed)]))[:count])}


class LeRobotChunkSamples(ChunkSamples):
    keys = _LEROBOT_KEYS

    def __init__(self, recipe: Chunks, split: Split) -> None:
        super().__init__(recipe, split)
        self._task = self.set.task
        self._texts = np.array(self._task.texts if self._task else (), object)
        self._check_keys()
        if self._task:
            self._check_texts(self._task)
        # Compact shards of some of the episodes number their rows anew, so a folder keeps the store's numbers.
        self._first_indices = split.saved.get("index", self.episodes.starts)

    def fixed(self) -> dict[str, Array]:
        by_row = self.recipe.decisions.get("index") == "row"
        return {"rows": self.episodes.starts, "index": self._first_indices} if by_row else {}

    def numbers(self, index: Array, episodes: Array, rows: Array) -> Keys:
        match self.recipe.decisions.get("index"):
            case "column":
                numbers = self.set.columns["index"].take(self.step_rows("index", episodes, rows)).ravel()
            case "row":
                numbers = rows + self._first_indices.take(episodes) - self.episodes.starts.take(episodes)
            case _:
                numbers = index
        return {"sample_index": index.copy(), "index": numbers.astype(np.int64)}

    def _check_keys(self) -> None:
        masks = [f"{name}_is_pad" for name in self.obs]
        keys = Counter(
            [*_LEROBOT_KEYS, *_TASK_KEYS, *self.obs, *masks, *self.keep, *self.keep_with_action, *self.keep_exact]
        )
        if twice := [key for key, times in keys.items() if times > 1]:
            raise OptionError(
                f"With --keys lerobot the batch already has the key {twice[0]!r}. Do not also observe or keep it."
            )

    def _check_texts(self, task: Stream) -> None:
        for codes in self.unscaled_values(task.name):
            if len(unknown := codes[(codes < 0) | (codes >= len(task.texts))]):
                raise DataError(
                    f"The source has no text for {task.name} {unknown[0]}, which --keys lerobot needs for `task`. "
                    "Add it to the source's list of tasks and fetch again, or leave out --keys."
                )

    def task_keys(self, episodes: Array, rows: Array) -> Keys:
        keys = super().task_keys(episodes, rows)
        if self._task:
            codes = self._task.take(self.step_rows(self._task.name, episodes, rows))
            keys["task"] = self._texts.take(codes.ravel().astype(np.int64))
        return keys

    def plan_rows(self, index: Array, episodes: Array, rows: Array, draws: Draws) -> Plan:
        (seen, valid), (actions, action_valid) = self.history(episodes, rows), self.chunk(episodes, rows)
        has_time = self.recipe.history > 1
        seen = seen if has_time else rows
        keys: Keys = {}
        for name in self.obs:
            keys[name] = self.scaled(observation(self.set.streams[name], seen))
            keys |= {f"{name}_is_pad": ~valid} if has_time else {}
        keys |= {"action": actions, "action_is_pad": ~action_valid, **self.task_keys(episodes, rows)}
        keys["episode_index"] = self.episodes.ids.take(episodes)
        keys["frame_index"] = rows - self.episodes.origins.take(episodes)
        return Plan(keys | self.kept(seen, actions.rows))


def _has_index(episodes: EpisodeSet) -> bool:
    """Whether the source numbers its rows as LeRobot does. In a merged store two episodes can share numbers."""
    column = episodes.columns.get("index")
    if column is None or column.dtype.kind not in "iu" or column.texts or prod(column.shape) != 1:
        return False
    bounds = episodes.episodes.without_fillers()
    firsts, lasts = (column.take(rows).ravel().astype(np.int64) for rows in (bounds.starts, bounds.stops - 1))
    order = firsts.argsort()
    return bool((lasts - firsts >= bounds.lengths - 1).all() and (lasts[order][:-1] < firsts[order][1:]).all())


def _lerobot_parts(recipe: Chunks, sample: Sample) -> ChunkParts:
    if recipe.history > 1:
        observed = {name: values for name, values in sample.items() if name != "action" and f"{name}_is_pad" in sample}
        valid = ~sample[f"{next(iter(observed))}_is_pad"]
    else:
        kept = [*recipe.keep, *recipe.keep_with_action, *recipe.keep_exact]
        others = {*_LEROBOT_KEYS, *_TASK_KEYS, "sample_index", *kept, *(f"{name}_valid" for name in kept)}
        observed = {name: np.asarray(value)[None] for name, value in sample.items() if name not in others}
        valid = np.ones(1, bool)
    return ChunkParts(observed, valid, sample["action"], ~sample["action_is_pad"])
