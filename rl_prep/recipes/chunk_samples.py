"""The rows that action chunks read, under our keys or under LeRobot's."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.core.draws import Draws
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import count, listing
from rl_prep.core.plans import Keys, Plan, Read, around
from rl_prep.core.ranges import Ranges
from rl_prep.core.streams import Stream
from rl_prep.recipes.chunk_actions import (
    Relative,
    origins_by_source,
)
from rl_prep.recipes.samples import Reach, Samples, Split, check_actions, observation, some_of

if TYPE_CHECKING:
    from rl_prep.recipes.chunks import Chunks

_PART_VALUES = 1 << 21
LEROBOT_KEYS = ("action", "action_is_pad", "episode_index", "frame_index", "index", "episode", "step", "repeat")
TASK_KEYS = ("task_index", "task")


class ChunkSamples(Samples):
    keys: ClassVar[tuple[str, ...]] = ("pixel_values", "observations", "actions", "valid", "action_valid", "task_index")
    side = "from"

    def __init__(self, recipe: "Chunks", split: Split) -> None:
        columns = split.set.columns
        check_actions(split, recipe.name)
        state = split.set.state
        states = [state] if state else []
        super().__init__(recipe, split, states if recipe.relative else (), usual_obs=[*split.set.cameras, *states])
        self.recipe, self.action = recipe, self.set.roles["action"]
        self._relative = self._relative_to(state, split) if recipe.relative else None
        task = columns.get("task_index")
        self.task_index = task if task and prod(task.shape) == 1 else None
        self._firsts, self._stops = self.episodes.step_starts, self.episodes.step_stops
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
        elsewhere = [*self.obs, *self.kept_columns]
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
    keys = LEROBOT_KEYS

    def __init__(self, recipe: "Chunks", split: Split) -> None:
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
            [*LEROBOT_KEYS, *TASK_KEYS, *self.obs, *masks, *self.keep, *self.keep_with_action, *self.keep_exact]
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
