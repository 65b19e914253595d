"""Windows: some context frames and then a target, never across episodes.

With context 2, the episodes [10 11 12] and [20 21] give these, where P is black padding:

    [P P 10]  [P 10 11]  [10 11 12]  [P P 20]  [P 20 21]

--pad-end adds [11 12 P] and [12 P P] to the first episode's, and --hop 2 leaves it [10 11 12] and [12 P P].
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.draws import Draws
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.errors import OptionError
from rl_prep.core.messages import count, listing
from rl_prep.core.options import choice, option
from rl_prep.core.plans import Aliases, Plan, around
from rl_prep.core.ranges import Ranges
from rl_prep.core.streams import PADDING
from rl_prep.recipes.base import Decisions, Recipe
from rl_prep.recipes.cards import Card, Sample, at_slot, signals, slots_card
from rl_prep.recipes.edge_steps import hold_most_rewards, lacks_first_state, lacks_last_state
from rl_prep.recipes.samples import Reach, Samples, Split, some_of
from rl_prep.recipes.window_extras import EXTRAS, Extras, captions


@dataclass(frozen=True)
class Windows(Recipe):
    """One window for each row: `context` earlier frames and then the row's own."""

    name = "windows"
    purpose = "Cut black-padded windows of context and a target."
    example = "--context 9 --val 0.1"
    aliases: ClassVar[Aliases] = {"input_ids": "actions"}
    every_row: ClassVar[Mapping[str, Any]] = {"pad": True, "pad_end": False, "hop": None}

    context: int = option(9, "Frames before the target frame.", low=0)
    stride: int = option(1, "Rows between two frames of a window.", low=1)
    pad: bool = option(True, "Pad an episode's first windows with black, or keep only full windows.")
    pad_action: float = option(0.0, "The action of slots that have none.", float)
    actions: str = option(
        "into", "Give each frame the action that led into it, or that followed from it.", choices=("into", "from")
    )
    join_steps: bool = option(False, "Give each frame all the actions of its stride.", since=2)
    extra: Sequence[str] = option((), f"A further key with a value for each frame: {', '.join(EXTRAS)}.", since=2)
    pad_end: bool = option(False, "Let windows run past the end, so that each row stands in each slot once.", since=3)
    hop: int | None = option(None, "Start a window at the steps 0, N, 2N and so on.", int, low=1, since=3)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.extra:
            choice("--extra", name, EXTRAS)

    def decide(self, episodes: EpisodeSet) -> Decisions:
        decisions, bounds = super().decide(episodes), self.seen_episodes(episodes)
        if "action" in episodes.roles:
            self.check_free(["action_valid"], "the mask of the actions")
        unseen, terminal = lacks_last_state(bounds)[bounds.terminal].sum(), bounds.terminal.sum()
        if "is_terminal" in self.extra and 2 * unseen > terminal and "terminal" not in episodes.roles:
            raise OptionError(
                f"No frame shows the terminal state of {unseen:,} of {count(int(terminal), 'terminal episode')}, so "
                "--extra is_terminal would be false there. Mark the last frames with --extra is_last instead, or "
                "use transitions, which keep the terminal steps."
            )
        if self.actions == "into":
            in_no_slot = bounds.action_stops[lacks_last_state(bounds)] - 1
        else:
            in_no_slot = bounds.action_starts[lacks_first_state(bounds)]
        if hold_most_rewards(episodes, in_no_slot):
            decisions["rewards"] = "left out"
        elif "reward" in episodes.roles and self.stride > 1 and not self.join_steps:
            decisions["rewards"] = "summed"
        return decisions

    def make_samples(self, split: Split) -> "WindowSamples":
        return WindowSamples(self, split)

    def with_context(self, context: int) -> Self:
        return replace(self, context=context)

    def cards(self, sample: Sample) -> list[Card]:
        slots = [at_slot(sample, slot) for slot in range(len(sample["valid"]))]
        return [
            slots_card(sample, [signals(slot) + captions(slot, self.extra) * bool(slot["valid"]) for slot in slots])
        ]

    def moment(self, sample: Sample) -> Sample:
        return at_slot(sample, int(np.flatnonzero(sample["valid"])[-1]))


class WindowSamples(Samples):
    keys = ("pixel_values", "observations", "actions", "input_ids", "rewards", "valid")

    def __init__(self, recipe: Windows, split: Split) -> None:
        super().__init__(recipe, split)
        self._recipe = recipe
        self._offsets = np.arange(-recipe.context, 1) * recipe.stride
        self.reach = Reach.of(self._offsets)
        self._action, self._reward = self.set.roles.get("action"), self.set.roles.get("reward")
        self._sums_rewards = recipe.join_steps or recipe.decisions.get("rewards") == "summed"
        self._discrete = self._action is not None and self.set.columns[self._action].dtype.kind != "f"
        if self._discrete and recipe.pad_action % 1:
            raise OptionError(f"The actions are integers, so --pad-action must be one too, not {recipe.pad_action}.")
        self.side, self._hop = recipe.actions, recipe.hop or 1
        self._pads_start = recipe.pad and not recipe.hop
        self._pads_end = recipe.pad_end or (recipe.pad and bool(recipe.hop))
        self._first = 0 if self._pads_start else self.reach.before  # the step of an episode's first last slot
        self.ranges = Ranges(self.episodes.starts + self._first, self._windows_in(self.episodes.lengths))
        short = self.episodes.ids[self.ranges.counts == 0]
        if not len(self):
            raise OptionError(
                f"No episode of the {split.name} split has the {self.reach.length} rows that a full window needs. "
                "Lower --context or --stride, or leave out --no-pad."
            )
        self._counts.too_short_episodes = len(short)
        if len(short):
            self.warnings.append(f"Too short for a full window: {count(len(short), 'episode')} ({listing(short)}).")
        self._check_steps()
        recipe.check_free(recipe.extra, "--extra")
        self._extras = Extras(self, list(dict.fromkeys([*["action_valid"] * bool(self._action), *recipe.extra])))
        self.warnings += self._extras.warnings()

    def _windows_in(self, lengths: Array) -> Array:
        if self._pads_start and self._pads_end:  # an episode that is shorter than the stride fits between two slots
            return np.asarray(lengths + self._recipe.context * np.minimum(lengths, self._recipe.stride))
        ends = lengths + self.reach.before * self._pads_end
        return np.asarray(np.maximum(-(-(ends - self._first) // self._hop), 0))

    def _last_slots(self, index: Array) -> tuple[Array, Array]:
        """Each window's episode, and the row of its last slot, which may lie past that episode's end."""
        episodes, rows = self.ranges.locate(index)
        if self._hop == 1 and not self._pads_end:
            return episodes, rows
        firsts = self.episodes.starts.take(episodes) + self._first
        if self._pads_start:
            lengths = self.episodes.stops.take(episodes) - firsts
            strides, rest = np.divmod(rows - firsts, np.minimum(lengths, self._recipe.stride))
            return episodes, firsts + strides * self._recipe.stride + rest
        return episodes, firsts + (rows - firsts) * self._hop

    def own_rows(self, index: Array) -> tuple[Array, Array]:
        episodes, rows = self._last_slots(index)
        return episodes, np.minimum(rows, self.episodes.stops.take(episodes) - 1) if self._pads_end else rows

    def own_places(self, index: Array, draws: Draws) -> tuple[Array, Array]:
        """Those of the last real frames."""
        episodes, rows = self._last_slots(index)
        if self._pads_end:
            beyond = np.maximum(rows - self.episodes.stops.take(episodes) + 1, 0)
            rows = rows + -beyond // self._recipe.stride * self._recipe.stride
        return episodes, rows

    def _check_steps(self) -> None:
        recipe = self._recipe
        if recipe.join_steps and not (self._action or self._reward):
            raise OptionError("--join-steps joins actions and rewards, and the store has neither. Leave it out.")
        if self._action and recipe.context and recipe.stride > 1 and not recipe.join_steps:
            self.warnings.append(
                f"With --stride {recipe.stride}, each frame has one of the {recipe.stride} actions of its stride. "
                "Add --join-steps for all of them."
            )
        if recipe.decisions.get("rewards") == "left out":
            end, other_side = ("last", "from") if recipe.actions == "into" else ("first", "into")
            self._reward = None
            self.warnings.append(
                f"The windows have no `rewards`: over half of the rewards are on the episodes' {end} steps, whose "
                f"{end} state was not recorded, so no slot would hold them. With --actions {other_side} all are kept."
            )

    @property
    def batch_columns(self) -> Collection[str]:
        columns = {*self.observed, *self.kept_columns}
        reward = self.set.roles.get("reward") if "returns" in self._recipe.extra else self._reward
        return columns | {name for name in (self._action, reward) if name}

    def _stride_rows(self, episodes: Array, rows: Array) -> Array:
        """The action rows [B, K, stride] of all the steps of the slots `rows` [B, K], in the order of time."""
        side, stride = self._recipe.actions, self._recipe.stride
        steps = np.arange(1 - stride, 1) if side == "into" else np.arange(stride)
        passed = np.where(rows[..., None] >= 0, rows[..., None] + steps, PADDING)
        return self.episodes.action_rows(episodes[:, None, None], passed, side)

    def plan_rows(self, index: Array, episodes: Array, rows: Array, draws: Draws) -> Plan:
        return self.plan_ending_at(episodes, self._last_slots(index)[1] if self._pads_end else rows)

    def plan_ending_at(self, episodes: Array, rows: Array) -> Plan:
        rows, valid = around(rows, self._offsets, self.episodes.starts[episodes], self.episodes.stops[episodes])
        own_rows = self.episodes.action_rows(episodes[:, None], rows, self._recipe.actions)
        reward_rows = self._stride_rows(episodes, rows) if self._sums_rewards else own_rows
        action_rows = reward_rows if self._recipe.join_steps else own_rows
        keys = self.observe_by_type(rows)
        if self._action:
            keys["actions"] = self.column(self._action, action_rows, self._recipe.pad_action)
            if self._discrete:
                keys["input_ids"] = keys["actions"]
        if self._reward and self._sums_rewards:
            keys["rewards"] = self.column(self._reward, reward_rows, dtype=np.float64).values.sum(2).astype(np.float32)
        elif self._reward:
            keys["rewards"] = self.column(self._reward, reward_rows, dtype=np.float32)
        extras = self._extras.keys(episodes[:, None], rows, action_rows)
        return Plan({**keys, "valid": valid, **extras, **self.kept(rows, action_rows)})

    def showcase(self, count: int, seed: int) -> dict[str, Array]:
        """The first ones show padding."""
        padded = np.minimum([0, *[len(self)] * self._pads_end, self._recipe.context // 2], len(self) - 1)
        return {"": np.array(list(dict.fromkeys([*padded, *some_of(len(self), count, seed)]))[:count])}
