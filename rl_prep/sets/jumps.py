"""Testing the bounds of episodes against the jumps in their observations, and their rows against their times.

Within an episode an observation moves a little from row to row, and at a reset it jumps. No test here goes by a name,
and data that shows nothing, because it is random or always smooth, gives no doubt.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from rl_prep.core import clocks
from rl_prep.core.arrays import Array
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.messages import count
from rl_prep.core.ranges import Ranges, firsts_of
from rl_prep.core.streams import Stream
from rl_prep.sets.alignment import numbers_of, spread_rows, state_columns, thumbs

_CLEARLY = 2  # times as far as the usual step
_FEW_STEPS, _CLEARLY_AMONG_FEW = 10, 4
_LIKE_A_RESET = 0.3  # of the distance between two rows that have nothing to do with each other
_MOST_STEPS, _MOST_PLACES, _MOST_ROWS, _MOST_COLUMNS = 1024, 64, 1 << 18, 64
_MOST_PIXELS, _MOST_VALUES = 30_000_000, 1 << 19  # these bound the time


@dataclass(frozen=True)
class Doubt:
    kind: str
    message: str
    remedy: dict[str, Any]  # as entries of a mapping
    episodes: dict[int, int]  # for each id, the first step that shows it
    shown: list[str] = field(default_factory=list)
    is_sure: bool = True  # False where there are too few steps to act on it unasked


def _some(values: Array, most: int) -> Array:
    return values[np.linspace(0, len(values) - 1, most).astype(int)] if len(values) > most else values


def _rising(values: Array) -> bool:
    return bool(len(values) > 4 and (np.diff(values) > 0).mean() >= 0.75)


def _is_smooth(values: Array) -> bool:
    values = np.nan_to_num(values, posinf=0, neginf=0)
    moves = np.abs(np.diff(values, axis=0))
    return len(moves) > _FEW_STEPS and bool(0 < np.median(moves) < _LIKE_A_RESET * values.std(0).mean())


class Jumps:
    """`unused` are the columns that have no role, and `environments` has each episode's, where several ran at once."""

    def __init__(self, chosen: EpisodeSet, unused: Collection[str], environments: Array | None, frames: bool) -> None:
        self._set, self._episodes, self._environments = chosen, chosen.episodes, environments
        own = (chosen.columns[name] for name in unused)
        self._scalars = [column for column in own if prod(column.shape) == 1 and not column.derived][:_MOST_COLUMNS]
        self._camera = next(iter(chosen.colour_cameras.values()), None) if frames else None
        self._states = state_columns(chosen) or ([] if chosen.colour_cameras else self._moving_numbers(unused))
        self._pixels = _MOST_PIXELS

    @cached_property
    def _first_rows(self) -> tuple[Array, Array]:
        """Some rows from the start, and whether each but the last is followed by a row of its episode."""
        rows = self._episodes.where(firsts_of(self._episodes.lengths) < _MOST_ROWS).rows(False)
        owners, found = rows.locate(np.arange(min(len(rows), _MOST_ROWS)))
        return found, np.diff(owners) == 0

    def _moving_numbers(self, unused: Collection[str]) -> list[Stream]:
        """Where nothing is known to be the state. A clock would be its own witness, and noise would hide the others."""
        floats = (own for name in unused if (own := self._set.columns[name]).dtype.kind == "f" and not own.derived)
        rows = self._first_rows[0][:_MOST_STEPS]
        fitting = [(own, numbers_of(own, rows)) for own in floats if len(rows) and 0 < prod(own.shape) <= 4096]
        moving = [(own, values) for own, values in fitting if (values % 1).any() and not _rising(values[:, 0])]
        return ([own for own, values in moving if _is_smooth(values)] or [own for own, _ in moving])[:_MOST_COLUMNS]

    def _observed(self, rows: Array) -> Array:
        if self._states:
            values = np.hstack([numbers_of(state, rows) for state in self._states])
            return np.where(np.isfinite(values), values, 0)
        assert self._camera
        needed, places = np.unique(rows, return_inverse=True)
        return np.stack(list(thumbs(self._camera, needed))).reshape(len(needed), -1).take(places, 0)

    def _affordable(self, rows: Array, most: int, apart: bool = True) -> Array:
        """Some of the rows. In a video, each costs the frames since its key frame, unless they lie together."""
        if self._states or not self._camera or not len(rows):
            return _some(rows, most) if self._states else rows[:0]
        near = np.arange(self._episodes.starts[0], min(self._episodes.stops[0], self._episodes.starts[0] + 256))
        seek = len(near) // self._camera.cheap_starts(near).sum() // 2 if apart else 0
        cost = (max(map(prod, self._camera.sizes)) + 20_000) * (1 + apart + seek)
        most = min(most // 4, self._pixels // 3 // cost)
        rows = _some(rows, most) if apart else rows[:most]
        self._pixels -= cost * len(rows)
        return rows

    @cached_property
    def _usual(self) -> tuple[Array, Array, Array, float]:
        """Some rows inside the episodes, the jump after each, each dimension's scale, and how far apart rows are."""
        episodes = self._episodes
        edge = int((episodes.lengths - 3).clip(0).sum() >= _FEW_STEPS)  # first and last steps are tested against these
        steps = Ranges(episodes.starts + edge, np.maximum(episodes.lengths - 1 - 2 * edge, 0))
        rows = self._affordable(spread_rows(steps, _MOST_STEPS), _MOST_STEPS, apart=False)
        if not len(rows):
            return rows, np.zeros(0), np.zeros(0), 0
        before, after = np.split(self._observed(np.append(rows, rows + 1)), 2)
        scale = np.vstack([before, after]).std(0) if self._states else np.ones(1)
        scale = np.where(scale > 1e-9, scale, np.inf)
        far = np.median(self._distance(before, np.roll(after, len(rows) // 2, 0), scale))
        return rows, self._distance(before, after, scale), scale, float(far)

    @staticmethod
    def _distance(before: Array, after: Array, scale: Array) -> Array:
        return np.asarray(np.sqrt((((after - before) / scale) ** 2).mean(1)))

    def _between(self, rows: Array, others: Array) -> Array:
        if not len(rows):
            return np.zeros(0)
        before, after = np.split(self._observed(np.append(rows, others)), 2)
        return self._distance(before, after, self._usual[2])

    def _stands_out(self, after: Array, beyond: float = 0) -> bool:
        """Whether the jumps after these rows are resets: well beyond the other steps, and beyond `beyond`."""
        rows, jumps, _, far = self._usual
        others = jumps[~np.isin(rows, after)]
        if len(others) < 2 or not len(after := self._affordable(after, _MOST_PLACES)):
            return False
        usual = _CLEARLY * np.quantile(others, 0.9) if len(others) >= _FEW_STEPS else _CLEARLY_AMONG_FEW * others.max()
        jump = np.median(self._between(after, after + 1))
        return bool(0 < jump >= max(usual * (1 - 1e-6), _CLEARLY * beyond, _LIKE_A_RESET * far) and usual > 0)

    @cached_property
    def _neighbours(self) -> tuple[Array, Array]:
        """The episodes that have another right after them in their environment, and those others."""
        streams = np.zeros(len(self._episodes)) if self._environments is None else self._environments.reshape(-1)
        order = np.argsort(streams, kind="stable")
        same = np.diff(streams[order]) == 0
        return order[:-1][same], order[1:][same]

    def _at_bounds(self, among: Array) -> Array:
        """The jumps from the ends of some of these pairs of neighbours to the starts."""
        before, after = np.take(self._neighbours, self._affordable(among, _MOST_PLACES), 1)
        return self._between(self._episodes.stops[before] - 1, self._episodes.starts[after])

    def _around(self, column: Stream, row: int) -> list[str]:
        rows = np.arange(max(row - 2, 0), min(row + 3, self._set.rows))
        values = [column.texts[own] if column.texts else own for own in column.take(rows).reshape(-1).tolist()]
        return [f"{column.name} around {self._episodes.place(row)}: {', '.join(map(str, values))}"]

    def hidden_bounds(self) -> Iterator[Doubt]:
        """A column whose flags, changes or restarts come with jumps inside the episodes."""
        rows, inside = self._first_rows
        # An episode's last step often differs from the others, as when a game ends, and is flagged too.
        inside = inside & ~np.isin(rows[:-1], np.append(self._episodes.stops, self._episodes.action_stops) - 2)
        for column in self._scalars if len(rows) > 2 and (self._states or self._camera) else ():
            values = column.take(rows).reshape(-1).astype(np.float64)
            ways = {"episode": np.diff(values) != 0}
            if np.isin(values, (0, 1)).all() and 2 * (values[1:] * values[:-1]).sum() < values.sum():
                ways = {"done": values[:-1] == 1, "episode_starts": values[1:] == 1} | ways
            if _rising(values):
                ways = {"step" if (np.diff(values)[np.diff(values) > 0] == 1).all() else "time": np.diff(values) < 0}
            for role, marked in ways.items():
                if 0 < 2 * len(after := rows[:-1][marked & inside]) <= inside.sum() and self._stands_out(after):
                    message = (
                        f"The observations jump as at a reset in {count(len(after), 'place')} inside the episodes, and "
                        f"{column.name!r} marks those places."
                    )
                    remedy = {f"columns.{role}": (column.name,)}
                    shown = self._around(column, int(after[0]))
                    yield Doubt("hidden_bounds", message, remedy, self._episodes.first_steps(after), shown)
                    return
        yield from self._time_limit()

    def _time_limit(self) -> Iterator[Doubt]:
        """A reset after every so many rows, which no column marks. The largest jumps tell which numbers to try."""
        if not self._states or len(self._usual[0]) < _FEW_STEPS:
            return
        (rows, inside), episodes = self._first_rows, self._episodes
        rows = rows[:-1][inside][: _MOST_VALUES // sum(prod(state.shape) for state in self._states) + 1]
        counts = rows + 1 - episodes.starts[episodes.holding(rows)]
        jumps = self._between(rows, rows + 1)
        largest = counts[np.argsort(-jumps)[:_FEW_STEPS]]
        for limit in np.unique(np.gcd.outer(largest, largest)).tolist():
            places = np.flatnonzero(counts % limit == 0)
            weaker = rows[places[np.argsort(jumps[places])[: len(places) // 3 + 1]]]
            if limit >= _FEW_STEPS and len(places) > 2 and self._stands_out(weaker):
                message = f"The observations jump as at a reset after every {limit:,} rows inside the episodes."
                yield Doubt("hidden_bounds", message, {"time_limit": limit}, self._episodes.first_steps(rows[places]))
                return

    def wrong_resets(self) -> Iterator[Doubt]:
        """A jump on each episode's first or last step, and none at the bounds: the reset is a row off."""
        episodes, (before, after) = self._episodes, self._neighbours
        if not len(before) or not len(self._usual[0]) or not len(bounds := self._at_bounds(np.arange(len(before)))):
            return
        is_sure, limit = len(self._usual[0]) >= _FEW_STEPS, float(np.median(bounds))
        if self._stands_out(firsts := episodes.starts[after][episodes.lengths[after] > 1], limit):
            message = (
                "The observations jump on each episode's first step and not at its start, so the row after an end "
                "holds the last state, as under Gymnasium's next-step autoreset."
            )
            yield Doubt(
                "late_reset", message, {"autoreset": "next-step"}, self._episodes.first_steps(firsts), is_sure=is_sure
            )
        elif self._stands_out(lasts := episodes.stops[before][episodes.lengths[before] > 1] - 2, limit):
            message = (
                "The observations jump on each episode's last step and not after it, so its last row shows the reset."
            )
            yield Doubt(
                "early_reset", message, {"autoreset": "same-step"}, self._episodes.first_steps(lasts), is_sure=False
            )

    def padding(self) -> Iterator[Doubt]:
        """Episodes that end in two rows of nothing but zeros, as arrays of a fixed size leave them."""
        state, action = self._set.columns.get(self._set.state or ""), self._set.roles.get("action")
        episodes = self._episodes.where(self._episodes.lengths > 1)
        if not state or prod(state.shape) < 2 or not action or not len(episodes):
            return
        lasts = _some(episodes.stops, _MOST_STEPS) - 1
        rows = np.append(lasts, lasts - 1)
        are_zero = [~numbers_of(column, rows).any(1) for column in (state, self._set.columns[action])]
        padded = np.all(are_zero, 0).reshape(2, -1).all(0)
        if padded.any() and numbers_of(state, episodes.starts[:1]).any():
            message = f"The last rows of {count(padded.sum(), 'episode')} hold nothing but zeros, as padding does."
            yield Doubt("padding", message, {"padding": "zeros"}, self._episodes.first_steps(lasts[padded]))

    def false_last_states(self) -> Iterator[Doubt]:
        every = self._episodes
        episodes = every.where((every.action_stops < every.stops) & (every.lengths > 1))
        if not self._states or len(episodes) < 2:
            return
        lasts = self._observed(_some(episodes.stops - 1, _MOST_STEPS))
        if (lasts == lasts[0]).all() and lasts[0].any():
            is_chance = np.count_nonzero(lasts[0] % 1) < 2  # no two simulations end on the same fractions
            if not is_chance or self._stands_out(episodes.stops[:-1] - 2):
                message = "Every episode ends in the very same state, which its steps do not lead to."
                yield Doubt("false_last_state", message, {"last_row": "drop"}, episodes.first_steps(episodes.stops - 1))

    def false_bounds(self, suspects: Array) -> Iterator[Doubt]:
        """Where the `suspects` among the episodes end, the observations go on as if nothing had happened."""
        before = self._neighbours[0]
        among, (rows, usual, _, far) = np.flatnonzero(suspects[before]), self._usual
        if not len(among) or len(rows) < 4 * _FEW_STEPS or (step := np.quantile(usual, 0.9)) > _LIKE_A_RESET * far:
            return
        starts = self._affordable(self._episodes.starts, _MOST_PLACES)
        if len(starts) < 2 or np.median(self._between(starts[1:], starts[:-1])) <= 2 * _CLEARLY * step:
            return  # a task that always returns to where it began
        jumps = self._at_bounds(among)
        if len(jumps) and np.median(jumps) <= 1.5 * step and jumps.max() <= _CLEARLY * usual.max():
            message = f"In {count(len(among), 'place')}, an episode's last observation runs on into the next's first."
            lasts = self._episodes.first_steps(self._episodes.stops[before[among]] - 1)
            yield Doubt("false_bounds", message, {"bounds": "continued"}, lasts)

    def gaps(self, time: str | None, any_column: bool) -> Iterator[Doubt]:
        """Pauses, restarts and lost rows in the time; with `any_column`, in whichever keeps a beat like a clock."""
        for column in [self._set.columns[time]] if time else self._scalars * any_column:
            if time:
                steps = self._episodes.rows(fillers=not column.filler)
                owners, rows = steps.locate(np.arange(len(steps)))
                inside = np.diff(owners) == 0
            else:
                rows, inside = self._first_rows
            values = column.take(rows).reshape(-1)
            intervals = np.diff(values.astype(np.float64 if values.dtype.kind == "f" else np.int64))[inside]
            after = rows[:-1][inside][breaks := clocks.breaks(intervals)]
            is_clock = time or (len(intervals) >= 5 and clocks.is_regular(intervals) and (intervals[~breaks] > 0).all())
            if len(after) and is_clock and not column.texts:
                places = count(len(after), "place")
                message = f"The time in {column.name!r} pauses, skips or restarts in {places} inside the episodes."
                remedy = {"gaps": "end"} | ({} if time else {"columns.time": (column.name,)})
                yield Doubt(
                    "gaps", message, remedy, self._episodes.first_steps(after), self._around(column, int(after[0]) + 1)
                )
                return
