"""Action chunks: what a policy has seen up to a row, and the actions from there on.

With history 2 and horizon 3, the states 10 11 12 13 and the actions 1 2 3 give these, where * marks a repeat:

    [10* 10] [1 2 3]    [10 11] [2 3 3*]    [11 12] [3 3* 3*]
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from math import prod
from typing import Any, ClassVar

import numpy as np

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.core.counts import SplitCounts
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.errors import OptionError, about
from rl_prep.core.ids import ids_text
from rl_prep.core.messages import count, listing
from rl_prep.core.options import option
from rl_prep.core.streams import Stream
from rl_prep.recipes.base import Decisions, Recipe
from rl_prep.recipes.cards import Card, Panel, Sample, Table, place, under
from rl_prep.recipes.chunk_actions import (
    Pairs,
    check_dimension,
    delta_dimensions,
    pairs_by_source,
    parse_dimensions,
    parse_relative,
    periods,
    state_dimensions,
)
from rl_prep.recipes.chunk_samples import LEROBOT_KEYS, TASK_KEYS, ChunkSamples, LeRobotChunkSamples
from rl_prep.recipes.samples import Split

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
                f"with `rl-prep edit --fps N --delta {ids_text(deltas)}`, which sums those.",
            )

    def make_samples(self, split: Split) -> ChunkSamples:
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
        others = {*LEROBOT_KEYS, *TASK_KEYS, "sample_index", *kept, *(f"{name}_valid" for name in kept)}
        observed = {name: np.asarray(value)[None] for name, value in sample.items() if name not in others}
        valid = np.ones(1, bool)
    return ChunkParts(observed, valid, sample["action"], ~sample["action_is_pad"])
