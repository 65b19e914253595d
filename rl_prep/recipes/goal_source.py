"""Where goals come from: their kinds and shares, the row that each kind draws, and pools from outside.

    episode A   0 1 2 3 4        episode B   5 6 7

For the step from row 1: `current` is 1, `next` is 2 and `final` is 4. `future` and `geometric` are among 2, 3 and 4,
and `random` is any of 0 to 7. `rollout` and `pool` goals are no row of the episodes.

So a goal is a row of a longer stream: the episodes' own rows, then their recorded goals, then the pool.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.core.draws import Draws, key
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.episodes import Episodes
from rl_prep.core.errors import OptionError
from rl_prep.core.messages import listing, shape_text
from rl_prep.core.options import choice, number
from rl_prep.core.ranges import firsts_of
from rl_prep.core.streams import Chain, InMemory, Stream
from rl_prep.recipes.samples import Split, observation

# `goal_kind` in a batch is a place in this list, so new kinds go at its end.
KINDS = ("rollout", "next", "future", "final", "current", "geometric", "random", "pool")
ROLLOUT, POOL = KINDS.index("rollout"), KINDS.index("pool")
_GOAL_NAMES = ("achieved_goal", "desired_goal", "goal", "goals")
_SLACK = 1e-9

GoalSampler = Callable[[int, np.random.Generator], Mapping[str, Array]]


def parse_mix(value: Any, flag: str = "--mix") -> dict[str, float]:
    if isinstance(value, str):
        pairs = [(kind.strip(), float(share)) for kind, share in (item.split("=") for item in value.split(","))]
    else:
        pairs = list(dict(value).items())
    mix = {choice("A kind of goal", kind, KINDS): number(f"The share of {kind}", share, 0, 1) for kind, share in pairs}
    if len(mix) < len(pairs):
        raise OptionError(f"{flag} names a kind twice in {value!r}. Give each kind one share.")
    if (total := math.fsum(mix.values())) > 1 + _SLACK:
        raise OptionError(f"The shares of {flag} add up to {total:g}. Lower them to a sum of at most 1.")
    return {kind: mix[kind] for kind in KINDS if kind in mix}


def whole_mix(value: Any) -> dict[str, float]:
    """The kinds that are drawn, with what is left of 1 given to rollout."""
    mix = parse_mix(value)
    mix["rollout"] = 1 - math.fsum(share for kind, share in mix.items() if kind != "rollout")
    return {kind: round(mix[kind], 12) for kind in KINDS if mix.get(kind, 0) > _SLACK}


class GoalDraw:
    """Draws one goal for each step. Draws with different purposes are independent."""

    def __init__(
        self, episodes: Episodes, shares: Mapping[str, float], gamma: float, purpose: str, sources: Array | None
    ) -> None:
        """In a padded mix, a random goal is of the step's own source, since another robot's state is no goal."""
        sources = np.zeros(len(episodes), np.int64) if sources is None else sources
        self._episodes, self._gamma, self.purpose = episodes, gamma, purpose
        self._order, sizes = sources.argsort(kind="stable"), np.bincount(sources, episodes.lengths).astype(np.int64)
        self._states = episodes.where(self._order).rows()
        self._firsts, self._sizes = firsts_of(sizes).take(sources), sizes.take(sources)
        self.shares = shares
        self._kinds = np.array([KINDS.index(kind) for kind in shares])
        self._bounds = np.cumsum(list(shares.values()))[:-1]

    def kinds(self, draws: Draws) -> Array:
        chance, places = draws.uniform(f"{self.purpose} kind"), np.zeros(len(draws.positions), np.int8)
        for bound in self._bounds:
            places += chance >= bound
        kinds: Array = self._kinds.take(places)
        return kinds

    def rows(self, kinds: Array, episodes: Array, rows: Array, draws: Draws) -> tuple[Array, Array]:
        """The episode and the row of each goal. The row is -1 for rollout and pool goals."""
        goal_episodes, goal_rows = episodes.copy(), np.full(len(rows), -1)
        chances, lasts = draws.uniform(self.purpose), self._episodes.stops.take(episodes) - 1
        for kind in self._kinds.tolist():
            at = np.flatnonzero(kinds == kind)
            now, last, chance = rows.take(at), lasts.take(at), chances.take(at)
            match KINDS[kind]:
                case "current":
                    goal_rows[at] = now
                case "next":
                    goal_rows[at] = now + 1
                case "final":
                    goal_rows[at] = last
                case "future":
                    goal_rows[at] = now + 1 + (chance * (last - now)).astype(np.int64)
                case "geometric":
                    rate = np.log(self._gamma) if self._gamma else -np.inf
                    goal_rows[at] = np.minimum(now + 1 + np.floor(np.log1p(-chance) / rate), last)
                case "random":
                    own = episodes.take(at)
                    states = self._firsts.take(own) + (chance * self._sizes.take(own)).astype(np.int64)
                    places, goal_rows[at] = self._states.locate(states)
                    goal_episodes[at] = self._order.take(places)
        return goal_episodes, goal_rows


def _is_picture(array: Array) -> bool:
    return array.dtype == np.uint8 and array.ndim in (3, 4)


def _entry(pool: Mapping[str, Array], name: str, episodes: EpisodeSet, wanted: list[str], key: list[str]) -> str | None:
    """The pool's name for a stream. A lone picture serves a lone camera, and a usual goal name the goal key."""
    if found := names.match(name, pool):
        return found
    if name not in episodes.colour_cameras:
        return names.first_of(_GOAL_NAMES, pool) if [name] == key else None
    pictures = [other for other, array in pool.items() if _is_picture(array)]
    return pictures[0] if len(pictures) == 1 == sum(other in episodes.colour_cameras for other in wanted) else None


def _fit_pool(
    pool: Mapping[str, Array], episodes: EpisodeSet, wanted: list[str], key: list[str], what: str
) -> dict[str, Array]:
    """The arrays for the `wanted` streams, under the store's names. Pictures are uint8 [N, H, W, C]."""
    if not isinstance(pool, Mapping):
        raise OptionError(f"{what} must give a dict of arrays with the names {listing(wanted)}.")
    pool = {name: np.asarray(array) for name, array in pool.items()}
    fitted = {}
    for name in wanted:
        if episodes.streams[name].is_depth:
            raise OptionError(
                f"{what} cannot supply the depth {name!r}. Name the other streams in --goal-obs and --goal-key."
            )
        entry = _entry(pool, name, episodes, wanted, key)
        if entry is None:
            raise OptionError(
                f"{what} cannot supply {name!r}: it has {listing(pool)}. Add that array, or change --goal-obs or "
                "--goal-key."
            )
        array = pool[entry]
        if name in episodes.cameras:
            array = array[..., None] if array.ndim == 3 else array
            expected = f"uint8 of shape N x height x width x {episodes.cameras[name].channels}"
            fits = _is_picture(array) and array.shape[3] == episodes.cameras[name].channels
        else:
            shape = episodes.columns[name].shape
            expected = f"finite numbers of shape {'x'.join(['N', *map(str, shape)])}"
            fits = (
                array.ndim > 0
                and array.shape[1:] == shape
                and array.dtype.kind in "biuf"
                and bool(np.isfinite(array).all())
            )
        if not fits:
            raise OptionError(
                f"{what} has {entry!r} as {array.dtype} of shape {shape_text(array.shape)}, but it must be {expected}."
            )
        fitted[name] = array
    lengths = {len(array) for array in fitted.values()}
    if len(lengths) > 1 or 0 in lengths:
        raise OptionError(f"{what} must have arrays of one length, at least 1, not {listing(sorted(lengths))}.")
    return fitted


@dataclass(frozen=True)
class Drawn:
    """One goal for each step."""

    kinds: Array
    episodes: Array
    rows: Array  # in the store, and -1 for rollout and pool goals
    streams: dict[str, Stream]
    places: Array  # the rows in `streams`


class GoalSource:
    """Supplies the `needed` streams. `goal_key` is what decides success, and `flag` the option that gave the mix."""

    def __init__(
        self,
        split: Split,
        draw: GoalDraw,
        needed: list[str],
        goal_key: list[str],
        sampler: GoalSampler | None,
        flag: str,
    ) -> None:
        self._set, self._draw, self._needed, self._key, self._sampler = split.set, draw, needed, goal_key, sampler
        self._recorded = self._recorded_goals(flag) if "rollout" in draw.shares else None
        self.uses_pool = "pool" in draw.shares
        self._pool: dict[str, Array] = {}
        if self.uses_pool and not sampler:
            if not split.pool:
                raise OptionError("The kind pool needs --goal-pool, or a goal_sampler in Python.")
            self._pool = _fit_pool(split.pool, self._set, needed, goal_key, "The goal pool")
        self.pool_streams = [self._pool_stream(name, array) for name, array in self._pool.items()]

    def _recorded_goals(self, flag: str) -> Stream:
        desired, share = names.match("desired_goal", self._set.columns), self._draw.shares["rollout"]
        remedy = f"Give shares that add up to 1 without rollout, such as {flag} future=0.8,random=0.2."
        if desired is None:
            raise OptionError(f"{flag} leaves {share:g} to rollout, but no desired_goal was recorded. {remedy}")
        shape, column = self._set.columns[desired].shape, self._set.columns.get(self._key[0])
        if self._needed != self._key[:1] or column is None or column.shape != shape:
            raise OptionError(
                f"Rollout goals are the recorded {desired!r} (shape {shape_text(shape)}), so they cannot supply "
                f"{listing(self._needed)}. {remedy}"
            )
        return self._set.columns[desired]

    def _pool_stream(self, name: str, array: Array) -> Stream:
        return self._set.cameras[name].pictures(array) if name in self._set.cameras else InMemory(name, array)

    def _stream(self, name: str, pool: Mapping[str, Array]) -> Stream:
        own = self._set.streams[name]
        if not (self._recorded or pool):
            return own
        pooled = [self._pool_stream(name, pool[name])] if pool else []
        counts = [self._set.rows, self._set.rows, *([len(pool[name])] if pool else [])]
        dtype = np.dtype(observation(own, np.empty(0)).dtype or own.dtype)
        return Chain([own, self._recorded or own, *pooled], counts, dtype)

    def _from_pool(self, draws: Draws) -> tuple[dict[str, Array], Array]:
        """A pool and places in it, for positions that all drew the kind pool."""
        sampler = self._sampler
        if sampler is None:
            return self._pool, draws.below(len(self._pool[self._needed[0]]), self._draw.purpose)
        # The sampler is asked for a whole global batch, so that its goals do not depend on the number of ranks.
        blocks, asked, answers = np.unique(draws.positions // draws.block).tolist(), [], []
        for block in blocks:
            positions = np.arange(block * draws.block, (block + 1) * draws.block)
            asked.append(positions[self._draw.kinds(replace(draws, positions=positions)) == POOL])
            rng = np.random.default_rng(key(draws.seed, draws.epoch, block, f"{self._draw.purpose} sampler"))
            answers.append(_fit_pool(sampler(len(asked[-1]), rng), self._set, self._needed, self._key, "goal_sampler"))
            if (given := len(answers[-1][self._needed[0]])) != len(asked[-1]):
                raise OptionError(f"goal_sampler was asked for {len(asked[-1])} goals, but gave {given}.")
        pool = {name: np.concatenate([answer[name] for answer in answers]) for name in self._needed}
        return pool, np.concatenate(asked).searchsorted(draws.positions)

    def draw(self, episodes: Array, rows: Array, draws: Draws) -> Drawn:
        kinds = self._draw.kinds(draws)
        goal_episodes, goal_rows = self._draw.rows(kinds, episodes, rows, draws)
        places = np.where(kinds == ROLLOUT, self._set.rows + rows, goal_rows) if self._recorded else goal_rows.copy()
        pool: dict[str, Array] = {}
        if self.uses_pool and len(pooled := np.flatnonzero(kinds == POOL)):
            pool, in_pool = self._from_pool(replace(draws, positions=draws.positions[pooled]))
            places[pooled] = 2 * self._set.rows + in_pool
        return Drawn(kinds, goal_episodes, goal_rows, {name: self._stream(name, pool) for name in self._needed}, places)
