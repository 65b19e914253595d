"""Transitions (s, a, r, s'), with n-step returns. A step is addressed by the row of its state s."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.counts import SplitCounts
from rl_prep.core.draws import Draws
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.errors import DataError
from rl_prep.core.messages import count
from rl_prep.core.options import option
from rl_prep.core.plans import Keys, Plan
from rl_prep.core.ranges import Ranges
from rl_prep.core.streams import PADDING
from rl_prep.recipes.base import Decisions, Recipe
from rl_prep.recipes.cards import Card, Panel, Sample, Table, numbers, place, signals, stack_panels, under, unstacked
from rl_prep.recipes.edge_steps import hold_most_rewards, lacks_first_state, lacks_last_state
from rl_prep.recipes.samples import Reach, Samples, Split, check_actions


@dataclass(frozen=True, kw_only=True)
class StepRecipe(Recipe):
    """A recipe whose samples are steps."""

    stack: int = option(1, "Observations to join on the channel axis, or a vector's last axis.", low=1, since=2)

    def cards(self, sample: Sample) -> list[Card]:
        return [
            Card(place(sample), [part for panel in self.panels(sample) for part in stack_panels(panel, self.stack)])
        ]

    def moment(self, sample: Sample) -> Sample:
        return {**sample, **unstacked(under(sample, "observations"), self.stack)[-1]}

    def panels(self, sample: Sample) -> list[Panel]:
        end = ["terminal"] * bool(sample["terminals"]) + ["time-out"] * bool(sample["truncations"])
        following = [", ".join(["next", *end]), f"discount {numbers(sample['discounts'])}"]
        return [
            Panel(under(sample, "observations"), signals(sample)),
            Panel(under(sample, "next_observations"), following),
        ]

    def summary(self, counts: SplitCounts) -> Iterator[str | Table]:
        for end, dropped in (("last", counts.dropped_last_steps), ("first", counts.dropped_first_steps)):
            if dropped:
                yield f"{count(dropped, 'step')} dropped, because an episode's {end} state was not recorded"


@dataclass(frozen=True)
class Transitions(StepRecipe):
    """One sample for each step, with terminals kept apart from time-outs."""

    name = "transitions"
    purpose = "Make transitions, with n-step rewards and discounts."
    example = "--n-step 3 --gamma 0.99"

    n_step: int = option(1, "Steps over which rewards are summed.", low=1)
    gamma: float = option(0.99, "The discount.", low=0, high=1)

    def decide(self, episodes: EpisodeSet) -> Decisions:
        bounds = self.seen_episodes(episodes)
        lasts = bounds.action_stops[lacks_last_state(bounds) & ~bounds.terminal] - 1
        firsts = bounds.action_starts[lacks_first_state(bounds)]
        if "action" in episodes.roles and hold_most_rewards(episodes, np.union1d(lasts, firsts)):
            if episodes.columns[episodes.roles["reward"]].take(lasts).any():
                end, remedy = "last", "If those steps end the task, fetch again with --done terminal, which keeps them."
            else:
                end, remedy = "first", "If a row's reward follows its state, fetch again with --alignment from."
            raise DataError(
                f"Over half of the rewards would be lost: they are on the episodes' {end} steps, whose {end} state was "
                f"not recorded. {remedy} For transitions without rewards, fetch with --column reward=none."
            )
        return super().decide(episodes)

    def make_samples(self, split: Split) -> "StepSamples":
        return TransitionSamples(self, split)


class StepSamples(Samples):
    """The steps of a split. `needs_next` leaves out a terminal step whose next state was not recorded."""

    keys: ClassVar[tuple[str, ...]] = (
        "observations",
        "actions",
        "rewards",
        "next_observations",
        "terminals",
        "truncations",
        "discounts",
    )
    side = "from"

    def __init__(self, recipe: StepRecipe, split: Split, needs_next: bool, also_observed: Iterable[str] = ()) -> None:
        super().__init__(recipe, split, also_observed)
        self.stacked, self._stack_offsets = recipe.stack > 1, np.arange(1 - recipe.stack, 1)
        check_actions(split, recipe.name)
        episodes = self.episodes
        firsts, recorded = episodes.step_starts, episodes.action_stops - episodes.action_shifts
        with_next = np.minimum(recorded, episodes.stops - 1)
        self._stops = np.where(episodes.terminal, recorded, with_next)
        stops = with_next if needs_next else self._stops
        self.ranges = Ranges(firsts, np.maximum(stops - firsts, 0))
        if not len(self):
            raise DataError(f"The {split.name} split has no step with both of its states. Fetch longer episodes.")
        no_first = episodes.action_starts[lacks_first_state(episodes)]
        no_last = (stops + episodes.action_shifts)[stops < recorded]
        self._counts.dropped_last_steps, self._counts.dropped_first_steps = len(no_last), len(no_first)
        if not needs_next:
            self._warn_of_rewards({"last": no_last, "first": no_first})

    def _warn_of_rewards(self, dropped: dict[str, Array]) -> None:
        reward = self.set.roles.get("reward")
        for end, rows in dropped.items():
            if reward and (rewarded := np.count_nonzero(self.set.columns[reward].take(rows))):
                self.warnings.append(
                    f"Dropped {count(int(rewarded), 'step')} that carried a reward, because the episode's {end} state "
                    "was not recorded."
                )

    def stack_rows(self, episodes: Array, rows: Array) -> Array:
        """The rows [B, stack] that end at `rows`, or just `rows` without a stack.

        An episode's first row stands for those before it. A last state that was not recorded is PADDING.
        """
        if self.stacked:
            episodes = episodes[:, None]
            rows = np.maximum(rows[:, None] + self._stack_offsets, self.episodes.starts.take(episodes))
        return np.where(rows < self.episodes.stops.take(episodes), rows, PADDING)

    def transition(self, episodes: Array, rows: Array, next_rows: Array, discounts: Array) -> Keys:
        """All keys but `rewards`, for the steps from `rows` to `next_rows`."""
        at_end = next_rows == self._stops.take(episodes)
        shifts = self.episodes.action_shifts.take(episodes)
        terminals, action_rows = at_end & self.episodes.terminal.take(episodes), rows + shifts
        if flag := self.set.roles.get("terminal"):
            terminals |= self.column(flag, next_rows - 1 + shifts, dtype=np.bool_).values
        seen_rows = self.stack_rows(episodes, rows) if self.stacked else rows
        return {
            **self.observe("observations", self.obs, seen_rows, self.stacked),
            "actions": self.column(self.set.roles["action"], action_rows),
            **self.observe("next_observations", self.obs, self.stack_rows(episodes, next_rows), self.stacked),
            "terminals": terminals,
            "truncations": at_end & ~terminals,
            "discounts": discounts.astype(np.float32, copy=False) * ~terminals,
            **self.kept(rows, action_rows),
        }


class TransitionSamples(StepSamples):
    def __init__(self, recipe: Transitions, split: Split) -> None:
        super().__init__(recipe, split, needs_next=False)
        self._steps = min(recipe.n_step, int(self.ranges.counts.max()))
        self.reach = Reach.of(np.append(self._stack_offsets, self._stack_offsets + self._steps))
        self._powers = recipe.gamma ** np.arange(self._steps + 1)

    def plan_rows(self, index: Array, episodes: Array, rows: Array, draws: Draws) -> Plan:
        reach = np.minimum(self._stops.take(episodes) - rows, self._steps)
        first = rows + self.episodes.action_shifts.take(episodes)
        if flag := self.set.roles.get("terminal"):  # a sum stops at a terminal step, although the episode goes on
            for ahead in reversed(range(self._steps)):
                ends = self.column(flag, np.where(ahead < reach, first + ahead, PADDING), dtype=np.bool_).values
                reach[ends] = ahead + 1
        keys = self.transition(episodes, rows, rows + reach, self._powers.take(reach))
        if reward := self.set.roles.get("reward"):
            total = np.zeros(len(rows))
            for ahead in range(self._steps):
                reward_rows = np.where(ahead < reach, first + ahead, PADDING)
                total += self._powers[ahead] * self.column(reward, reward_rows, dtype=np.float64).values
            keys["rewards"] = total.astype(np.float32)
        return Plan(keys)
