"""Findings about how an episode moves: idle ends, jumps in the actions, sensors that stick, and cameras that lag.

Each measures against what is usual for a dimension, so random actions never jump, and a gripper never sticks.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod, tau

import numpy as np

from rl_prep.core.arrays import Array, Json
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.episodes import Episodes
from rl_prep.core.messages import count
from rl_prep.core.streams import Stream
from rl_prep.report.findings import LEAVE_OUT, cut_flags, finding
from rl_prep.report.lag import clear_lags
from rl_prep.report.scan import Scanned
from rl_prep.report.statistics import MOST_DIMENSIONS, dimension_names
from rl_prep.sets.idle import MOVE, sampled, usual_spans

LONG_ROWS = 10  # a shorter hold or rest is not told of, and nor is a rest of under a second
_LEAP_TIMES, _LEAP_SHARE = 8, 0.2  # of a dimension's fast steps, and of its span
_LIVELY = 0.8  # the share of steps in which a sensor must change, for a hold to tell by itself
_FAINT = 0.02  # of the widest span, below which nothing is a leap
_SPIKE_ROWS, _SAMPLED, _FOLLOWS = 3, 4096, 0.8


@dataclass(frozen=True)
class Usual:
    """How a column's dimensions move."""

    column: Stream
    spans: Array
    lows: Array
    highs: Array
    leaps: Array  # the least step that is no move
    is_lively: Array

    @classmethod
    def of(cls, chosen: EpisodeSet, name: str | None) -> "Usual | None":
        column = chosen.columns.get(name or "")
        if not column or column.dtype.kind != "f" or not 0 < prod(column.shape) <= MOST_DIMENSIONS:
            return None
        now, then = sampled(column, chosen.episodes.without_fillers() if column.filler else chosen.episodes)
        if not len(steps := np.abs(then - now)[(then != now).any(1)]):
            return None
        spans = usual_spans(now)
        fast = np.array([np.quantile(own[own > 0], 0.99) if own.any() else 0 for own in steps.T])
        leaps = np.maximum(np.maximum(_LEAP_TIMES * fast, _LEAP_SHARE * spans), _FAINT * spans.max())
        return cls(column, spans, now.min(0), now.max(0), leaps, (steps > 0).mean(0) > _LIVELY)

    def values(self, start: int, stop: int) -> Array:
        return self.column.take(np.arange(start, stop)).reshape(stop - start, len(self.spans)).astype(np.float64)

    def leaping(self, values: Array) -> Array:
        """For each step and dimension. An angle that wraps, or a quaternion that changes sign, has not moved."""
        steps, mirrored = np.abs(np.diff(values, axis=0)), np.abs(values[1:] + values[:-1])
        least = np.minimum.reduce([steps, 4 * mirrored, 4 * np.abs(steps - tau), 4 * np.abs(steps - 360)])
        return np.asarray(least > self.leaps)

    def moves(self, values: Array) -> bool:
        return bool(len(values)) and bool((np.ptp(values, axis=0) > 5 * MOVE * self.spans).any())


Spot = tuple[int, int, int, int]  # an episode's place, the steps at which a fault starts and stops, and a dimension


def _spotted(kind: str, what: str, usual: Usual, episodes: Episodes, spots: list[Spot]) -> Iterator[Json]:
    if spots:
        at, start, stop, dimension = min(spots)
        ids = episodes.first_steps(np.array([episodes.starts[spot[0]] + spot[1] for spot in spots]))
        message = (
            f"{usual.column.name!r} {what} in {count(len(ids), 'episode')}, first in dimension "
            f"{dimension_names(usual.column)[dimension]} at episode {episodes.ids[at]}, step {start}"
            + f", for {stop - start:,} rows" * (stop - start > 1)
            + "."
        )
        remedy = f"If that is a glitch, {LEAVE_OUT}, or take out only those rows:"
        yield finding(kind, message, remedy, ids, [usual.column.name]) | {
            "edit": cut_flags(episodes, (spot[:3] for spot in spots))
        }


def _are_targets(chosen: EpisodeSet, action: Usual, state: Usual | None) -> Array:
    """For each dimension of the action, whether one of the state goes along with it."""
    if not state:
        return np.zeros(len(action.spans), bool)
    rows = chosen.episodes.rows(fillers=False)
    some = rows.locate(np.arange(0, len(rows), len(rows) // _SAMPLED + 1))[1]
    both = np.hstack([own.column.take(some).reshape(len(some), -1) for own in (action, state)])
    ranks = [np.sort(own).searchsorted(own) for own in both.T]  # which a jump in one episode hardly changes
    fits = np.atleast_2d(np.corrcoef(ranks))[: len(action.spans), len(action.spans) :]
    return np.asarray((np.abs(fits) > _FOLLOWS).any(1))


def _jumps(chosen: EpisodeSet, action: Usual, state: Usual | None) -> Iterator[Spot]:
    """A speed may well change at once, so there only a leap counts that is soon taken back."""
    episodes, are_targets = chosen.episodes, _are_targets(chosen, action, state)
    for at, first in enumerate(episodes.action_starts.tolist()):
        values = action.values(first, episodes.action_stops[at])
        leaping, offset = action.leaping(values), first - int(episodes.starts[at])
        for step, dimension in np.argwhere(leaping).tolist():
            later = values[step + 2 : step + 2 + _SPIKE_ROWS, dimension]
            back = np.flatnonzero(np.abs(later - values[step, dimension]) < action.leaps[dimension] / 2)
            if len(back) or are_targets[dimension]:
                yield at, offset + step + 1, offset + step + 2 + int(back[0] if len(back) else 0), dimension


def _holds(episodes: Episodes, state: Usual, action: Usual | None) -> Iterator[Spot]:
    """A value that stays the very same, and then leaps to catch up, or that otherwise never stays while others move."""
    is_short = state.column.filler
    firsts, stops = (episodes.action_starts, episodes.action_stops) if is_short else (episodes.starts, episodes.stops)
    for at in np.flatnonzero(stops - firsts > LONG_ROWS).tolist():
        values = state.values(first := int(firsts[at]), stops[at])
        edges = np.diff(values[1:] == values[:-1], axis=0, prepend=False, append=False).T
        dimensions, steps = (part.reshape(-1, 2) for part in np.nonzero(edges))
        is_long = steps[:, 1] - steps[:, 0] >= LONG_ROWS
        leaping, offset = state.leaping(values), first - int(episodes.starts[at])
        for dimension, (start, last) in zip(dimensions[is_long, 0].tolist(), steps[is_long].tolist(), strict=True):
            acted = np.clip([first + start, first + last], episodes.action_starts[at], episodes.action_stops[at])
            is_odd = (
                state.is_lively[dimension]
                and values[start, dimension] not in (0, state.lows[dimension], state.highs[dimension])
                and (state.moves(values[start : last + 1]) or (action and action.moves(action.values(*acted))))
            )
            if is_odd or leaping[last : last + 1, dimension].any():
                yield at, offset + start + 1, offset + last + 1, dimension


def _lags(chosen: EpisodeSet, scanned: list[Scanned]) -> Iterator[Json]:
    for name in scanned[0].views:
        fits = {at: own.views[name].lag_fits for at, own in enumerate(scanned) if own.views[name].lag_fits is not None}
        episodes = chosen.episodes.where(np.array([*fits], np.int64))
        if not fits or not (lags := clear_lags(np.array([*fits.values()]), episodes.lengths)).any():
            continue
        ids = episodes.ids[lags != 0].tolist()
        lag = int(np.sort(lags[lags != 0])[len(ids) // 2])
        message = (
            f"{name!r} shows each move about {count(abs(lag), 'step')} {'after' if lag > 0 else 'before'} "
            f"{chosen.state!r} has it, in {count(len(ids), 'episode')}."
        )
        remedy = f"The two were not recorded in step. Mend the recorder, and {LEAVE_OUT}"
        found = finding("camera_lag", message, f"{remedy}.", ids, [name]) | {"lag": lag}
        drop = {"remedy": f"{remedy}, or do without the camera:", "edit": ["--drop", name]}
        yield found | drop if len(chosen.cameras) > 1 else found


def _is_paid(chosen: EpisodeSet, first: int, last: int) -> bool:
    """Whether every step has a reward or a cost."""
    name = chosen.roles.get("reward")
    return bool(name and chosen.columns[name].take(np.arange(first, last)).all())


def _idle(chosen: EpisodeSet, moving: tuple[Array, Array], action: Usual | None) -> Iterator[Json]:
    """A state that the actions work to hold, or where every step is paid for, as in balancing, is not idle."""
    episodes, (starts, stops), least = chosen.episodes, moving, max(LONG_ROWS, round(chosen.fps or 0))
    before, after = starts - episodes.starts, episodes.stops - stops
    is_idle = np.zeros(len(episodes), bool)
    for at in np.flatnonzero((starts < stops) & (np.maximum(before, after) >= least)).tolist():
        first, last = episodes.action_starts[at], episodes.action_stops[at]
        ends = [(first, min(first + least - 1, last))] * int(before[at] >= least)
        ends += [(max(last - least + 1, first), last)] * int(after[at] >= least and not _is_paid(chosen, first, last))
        is_idle[at] = any(not (action and action.moves(action.values(*end))) for end in ends)
    if is_idle.any():
        ids = episodes.first_steps(np.where(before >= least, episodes.starts, stops - 1)[is_idle])
        what = repr(chosen.state) if chosen.state else "The picture"
        message = (
            f"{what} rests in {count(len(ids), 'episode')}: for {count(before[is_idle].sum(), 'row')} at the starts, "
            f"and {after[is_idle].sum():,} at the ends."
        )
        places, lengths = np.flatnonzero(is_idle).tolist(), episodes.lengths
        cuts = [(at, 0, before[at]) for at in places if before[at]]
        cuts += [(at, lengths[at] - after[at], lengths[at]) for at in places if after[at]]
        remedy = "A policy learns to wait from such rows. Unless resting is the task, cut them:"
        yield finding("idle", message, remedy, ids) | {
            "exclude": [],
            "edit": ["--trim-idle"] if chosen.state else cut_flags(episodes, cuts),
        }


@np.errstate(all="ignore")
def motion_findings(chosen: EpisodeSet, moving: tuple[Array, Array], scanned: list[Scanned]) -> list[Json]:
    """`moving` has the rows at which each episode starts and stops without its idle ones."""
    state, action = Usual.of(chosen, chosen.state), Usual.of(chosen, chosen.roles.get("action"))
    episodes, found = chosen.episodes, list(_idle(chosen, moving, action))
    if action:
        found += _spotted("action_jump", "jumps", action, episodes, list(_jumps(chosen, action, state)))
    if state:
        found += _spotted("stuck_sensor", "sticks", state, episodes, list(_holds(episodes, state, action)))
    return [*found, *_lags(chosen, scanned)]
