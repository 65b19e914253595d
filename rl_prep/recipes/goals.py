"""Hindsight goals: a goal for each transition, and whether the step reached it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.core.counts import SplitCounts
from rl_prep.core.draws import Draws
from rl_prep.core.errors import OptionError
from rl_prep.core.messages import listing
from rl_prep.core.options import StrPath, as_path, option
from rl_prep.core.plans import Finish, Keys, Plan, Read
from rl_prep.recipes.cards import Panel, Sample, Table, under
from rl_prep.recipes.goal_source import KINDS, Drawn, GoalDraw, GoalSampler, GoalSource, parse_mix, whole_mix
from rl_prep.recipes.samples import Reach, Samples, Split, observation, observations
from rl_prep.recipes.transitions import StepRecipe, StepSamples

RewardFn = Callable[[Any, Any, dict[str, Array]], tuple[Array, Array]]


@dataclass(frozen=True)
class Goals(StepRecipe):
    """Transitions with a goal each, drawn afresh every epoch, and with rewards computed again.

    `goal_sampler(count, rng)` gives named arrays and takes the place of `goal_pool`.
    `reward_fn(achieved, goal, batch)` gives (rewards, success) and takes the place of the convention's rule.
    """

    name = "goals"
    purpose = "Make transitions with hindsight goals."
    example = "--mix future=0.8,random=0.2"

    mix: Mapping[str, float] | str | None = option(
        None,
        f"Shares such as future=0.8,random=0.2, of {', '.join(KINDS)}. The rest goes to rollout.",
        parse=parse_mix,
        metavar="KIND=SHARE,...",
    )
    convention: str = option("her", "Whose rules for success and discounts to follow.", choices=("her", "ogbench"))
    goal_key: str | None = option(None, "What decides success. Default: achieved_goal, else the observation.")
    goal_obs: Sequence[str] = option((), "A camera or column to show as the goal. Default: the goal key.")
    tolerance: float = option(0.05, "The distance within which a vector goal is reached.", low=0)
    goal_pool: StrPath | None = option(
        None,
        "An .npz of named arrays, or a folder of images, for the kind pool.",
        parse=lambda value: str(as_path("goal_pool", value)),
        metavar="PATH",
        saved=False,
    )
    gamma: float = option(0.99, "The discount, and the reach of geometric goals.", low=0, high=1)
    goal_sampler: GoalSampler | None = None
    reward_fn: RewardFn | None = None
    actor_mix: Mapping[str, float] | str | None = option(
        None,
        "Shares like those of --mix, for a second goal under actor_goals.",
        parse=lambda value: parse_mix(value, "--actor-mix"),
        metavar="KIND=SHARE,...",
        since=2,
    )
    subgoal_steps: int | None = option(None, "Add low_goals and subgoals, this many steps ahead.", int, low=1, since=2)
    stop_on_success: bool = option(False, "Make the discount 0 on success, as ogbench always does.", since=2)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.goal_pool and self.goal_sampler:
            raise OptionError("Give either goal_pool or goal_sampler, not both.")
        kinds = self.shares(recorded_goal=True) | self.actor_shares
        if (self.goal_pool or self.goal_sampler) and "pool" not in kinds:
            raise OptionError("The goal pool would go unused. Give it a share, such as --mix future=0.8,pool=0.2.")
        if self.gamma == 1 and "geometric" in kinds:
            raise OptionError("Geometric goals need a --gamma below 1.")

    def __hash__(self) -> int:
        return hash(repr(self.changed()))

    def shares(self, recorded_goal: bool) -> dict[str, float]:
        """The kinds that are drawn, with shares that add up to 1."""
        if self.mix is None:
            if self.convention == "ogbench":
                return {"current": 0.2, "geometric": 0.5, "random": 0.3}
            return {"rollout": 0.2, "future": 0.8} if recorded_goal else {"future": 0.8, "random": 0.2}
        return whole_mix(self.mix)

    @property
    def actor_shares(self) -> dict[str, float]:
        """Empty where there are no actor goals."""
        return {} if self.actor_mix is None else whole_mix(self.actor_mix)

    def make_samples(self, split: Split) -> Samples:
        return GoalSamples(self, split)

    @property
    def pool_path(self) -> Path | None:
        return Path(self.goal_pool) if self.goal_pool else None

    def check_savable(self) -> None:
        if self.goal_sampler or self.reward_fn:
            raise OptionError(
                "goal_sampler and reward_fn are never saved. Build without them, open dataset = EpisodeDataset(path), "
                "and then load EpisodeDataset(path, dataclasses.replace(dataset.recipe, reward_fn=...))."
            )

    def panels(self, sample: Sample) -> list[Panel]:
        origin = [f"episode {sample['goal_episode']}, step {sample['goal_step']}"] * bool(sample["goal_step"] >= 0)
        goal = Panel(under(sample, "goals"), [f"goal: {KINDS[int(sample['goal_kind'])]}", *origin], "target")
        added = ["actor_goals"] * bool(self.actor_shares) + ["low_goals", "subgoals"] * bool(self.subgoal_steps)
        others = [Panel(under(sample, key), [key[:-1].replace("_", " ")], "target") for key in added]
        return [*super().panels(sample), goal, *others]

    def summary(self, counts: SplitCounts) -> Iterator[str | Table]:
        yield from super().summary(counts)
        yield f"goals: {_in_words(counts.mix or {})}"
        if self.actor_shares:
            yield f"actor goals: {_in_words(self.actor_shares)}"


def _in_words(shares: Mapping[str, float]) -> str:
    return listing(f"{kind} {share:g}" for kind, share in shares.items())


class GoalSamples(StepSamples):
    keys = (*StepSamples.keys, "goals", "goal_kind", "goal_episode", "goal_step")
    draws = True

    def __init__(self, recipe: Goals, split: Split) -> None:
        find, columns = partial(split.set.find, cameras=True), split.set.columns
        goal_key = recipe.goal_key or names.match("achieved_goal", columns)
        self._key = [find(goal_key, "--goal-key")] if goal_key else observations(split.set, recipe.obs)
        self._shown = list(dict.fromkeys(find(name, "--goal-obs") for name in recipe.goal_obs)) or self._key
        self._by_distance = recipe.convention == "her" and all(name in columns for name in self._key)
        judged = self._key if self._by_distance or recipe.reward_fn else []
        needed = list(dict.fromkeys([*self._shown, *judged]))
        super().__init__(recipe, split, needs_next=True, also_observed=[*self._shown, *self._key])
        self._recipe, shares = recipe, recipe.shares(recorded_goal=names.match("desired_goal", columns) is not None)
        self._counts.goal_kinds, self._counts.mix = KINDS, shares
        self._counts.goal_key, self._counts.goal_obs = self._key, self._shown
        self.plans_ahead = not (recipe.reward_fn or recipe.goal_sampler)
        self._goals = self._source(split, shares, needed, "goal", "--mix")
        self._actor_goals, self.reach = None, self._reach(shares, needed)
        if recipe.actor_shares:
            self._actor_goals = self._source(split, recipe.actor_shares, self._shown, "actor goal", "--actor-mix")
            recipe.check_free(self._goal_keys("actor_goals"), "--actor-mix")
        if recipe.subgoal_steps:
            recipe.check_free([*self._goal_keys("low_goals"), *self._goal_keys("subgoals")], "--subgoal-steps")
            if not recipe.actor_shares:
                self.warnings.append("Without --actor-mix, subgoals equal low_goals. Add --actor-mix future=1.")

    @property
    def needed_columns(self) -> Collection[str]:
        """The recorded goal also decides the default mix."""
        return {*super().needed_columns, names.match("desired_goal", self.set.columns) or ""}

    def _reach(self, shares: Mapping[str, float], needed: list[str]) -> Reach:
        recipe, after, goals = self._recipe, 1, 0
        if any(name in self.set.cameras for name in needed):
            is_far = {"future", "final", "geometric"} & {*shares, *recipe.actor_shares}
            after = int(self.episodes.lengths.max()) if is_far else min(recipe.subgoal_steps or 1, self.set.rows)
            goals = 1 + bool(recipe.actor_shares) + 2 * bool(recipe.subgoal_steps)
        flags = [flag for flag, mix in (("--mix", shares), ("--actor-mix", recipe.actor_shares)) if "random" in mix]
        elsewhere = f"`random` goals. Leave that kind out, as in {flags[0]} future=1" if flags else ""
        return Reach(recipe.stack - 1, after, recipe.stack * (1 + goals) + 1, elsewhere)

    def _source(
        self, split: Split, shares: Mapping[str, float], needed: list[str], purpose: str, flag: str
    ) -> GoalSource:
        if self.set.padded and "pool" in shares:
            raise OptionError(
                f"A goal from a pool belongs to no source of a padded mix. Leave that kind out of {flag}."
            )
        draw = GoalDraw(self.episodes, shares, self._recipe.gamma, purpose, self.sources if self.set.padded else None)
        source = GoalSource(split, draw, needed, self._key, self._recipe.goal_sampler, flag)
        self.streams += source.pool_streams
        self.plans_ahead &= not source.uses_pool  # a pool's pictures are resized on the way
        return source

    def _goal_keys(self, key: str) -> list[str]:
        return [key, *(self.key_of(key, name, self._shown) for name in self._shown)]

    def plan_rows(self, index: Array, episodes: Array, rows: Array, draws: Draws) -> Plan:
        drawn = self._goals.draw(episodes, rows, draws)
        goals = _unstacked_reads(drawn)
        keys = self.transition(episodes, rows, rows + 1, np.full(len(rows), self._recipe.gamma, np.float32))
        keys |= self._show("goals", drawn, goals)
        keys["goal_kind"] = drawn.kinds
        keys["goal_episode"] = np.where(drawn.rows < 0, -1, self.episodes.ids.take(drawn.episodes))
        keys["goal_step"] = np.where(drawn.rows < 0, -1, drawn.rows - self.episodes.origins.take(drawn.episodes))
        keys |= self._for_actors(episodes, rows, draws)
        judged_rows = rows + (self._recipe.convention == "her")
        achieved = {name: observation(self.set.streams[name], judged_rows) for name in self._key}
        if self._recipe.reward_fn:
            judged = [side[name] for side in (achieved, goals) for name in self._key]
            return Plan(keys, Finish(partial(self._ask_user, self._recipe.reward_fn), judged))
        if self._by_distance and not self.stacked:  # then the next observation is what was achieved: one read for both
            keys |= {
                self.key_of("next_observations", name, self.obs): self.scaled(achieved[name])
                for name in achieved
                if name in self.obs
            }
        success = self._within_tolerance(achieved, goals) if self._by_distance else drawn.rows == judged_rows
        return Plan(keys | self._outcome(success.astype(np.float32) - 1, success, np.asarray(keys["terminals"])))

    def _show(self, key: str, drawn: Drawn, reads: dict[str, Read]) -> Keys:
        """`reads` are not stacked. A rollout or pool goal has no earlier rows, so its stack repeats it."""
        if self.stacked:
            own = self.stack_rows(drawn.episodes, drawn.rows)
            places = np.where(drawn.rows[:, None] < 0, drawn.places[:, None], own)
            reads = {name: observation(drawn.streams[name], places, stacked=True) for name in self._shown}
        return {self.key_of(key, name, self._shown): self.scaled(reads[name]) for name in self._shown}

    def _for_actors(self, episodes: Array, rows: Array, draws: Draws) -> Keys:
        keys: Keys = {}
        drawn = self._actor_goals.draw(episodes, rows, draws) if self._actor_goals else None
        if drawn:
            keys |= self._show("actor_goals", drawn, _unstacked_reads(drawn))
        if steps := self._recipe.subgoal_steps:
            low = np.minimum(rows + min(steps, self.set.rows), self.episodes.stops.take(episodes) - 1)
            # `low` is in the step's episode, so a goal between the two is a later row of that episode.
            nearer = np.where((rows < drawn.rows) & (drawn.rows < low), drawn.rows, low) if drawn else low
            for key, ahead in (("low_goals", low), ("subgoals", nearer)):
                keys |= self.observe(key, self._shown, self.stack_rows(episodes, ahead), self.stacked)
        return keys

    def _within_tolerance(self, achieved: dict[str, Read], goals: dict[str, Read]) -> Array:
        gaps = (
            np.subtract(read.values, goals[name].values, dtype=np.float32).reshape(len(read.rows), -1)
            for name, read in achieved.items()
        )
        return np.asarray(np.sqrt(sum(np.einsum("ij,ij->i", gap, gap) for gap in gaps)) <= self._recipe.tolerance)

    def _outcome(self, rewards: Array, success: Array, terminals: Array) -> dict[str, Array]:
        if self._recipe.convention == "ogbench":
            stops = success
        elif self._recipe.stop_on_success:
            stops = success | terminals
        else:
            return {"rewards": rewards}
        return {"rewards": rewards, "discounts": np.float32(self._recipe.gamma) * ~stops}

    def _ask_user(self, reward_fn: RewardFn, batch: dict[str, Array], judged: list[Array]) -> dict[str, Array]:
        """`judged` has what was achieved in each stream of the goal key, and then the goals."""
        sides = [dict(zip(self._key, judged[first:], strict=False)) for first in (0, len(self._key))]
        reached, wanted = (side if len(side) > 1 else side[self._key[0]] for side in sides)
        result, size = reward_fn(reached, wanted, dict(batch)), len(batch["index"])
        if not isinstance(result, tuple | list) or [np.shape(part) for part in result] != [(size,), (size,)]:
            raise OptionError(f"reward_fn must return (rewards, success), two arrays of shape ({size},).")
        return batch | self._outcome(np.array(result[0], np.float32), np.asarray(result[1], bool), batch["terminals"])


def _unstacked_reads(drawn: Drawn) -> dict[str, Read]:
    return {name: observation(stream, drawn.places) for name, stream in drawn.streams.items()}
