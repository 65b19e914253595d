"""How a chunk's actions stand to the state: which dimension is subtracted, which are angles, and which are deltas."""

import re
from collections.abc import Iterator, Mapping
from math import prod, tau
from typing import Any

import numpy as np

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.core.episode_set import EpisodeSet, column_chunks
from rl_prep.core.errors import OptionError
from rl_prep.core.ids import ids_text
from rl_prep.core.messages import count, listing
from rl_prep.core.options import whole
from rl_prep.core.ranges import Ranges
from rl_prep.core.streams import Stream

Pairs = Mapping[int, int | None]  # for dimensions of the action, that of the state, where the user gave it

_TURNS = (tau, 360.0)
_SLACK = 1.01  # for a sensor that reads a little past the end of its range
_PART_VALUES = 1 << 20
_FEWEST_STEPS = 8


def _span(text: str) -> range:
    found = re.fullmatch(r"\s*(\d{1,6})(?:-(\d{1,6}))?\s*", text)
    if not found or not (span := range(int(found[1]), int(found[2] or found[1]) + 1)):
        raise ValueError(text)
    return span


def parse_dimensions(value: Any) -> tuple[int, ...]:
    """From `0-5,7`, or from a list of numbers."""
    if isinstance(value, str):
        value = [dimension for part in value.split(",") for dimension in _span(part)]
    if not (dimensions := {whole("A dimension", dimension) for dimension in value}):
        raise ValueError(value)
    return tuple(sorted(dimensions))


def parse_pairs(value: Any) -> Pairs:
    """From `0-2=7-9,3`, or from a list of numbers and (action, state) pairs."""
    if isinstance(value, str):
        parts = [[_span(side) for side in part.split("=")] for part in value.split(",")]
        value = [item for sides in parts for item in (zip(*sides, strict=True) if sides[1:] else sides[0])]
    pairs: dict[int, int | None] = {}
    for item in value.items() if isinstance(value, Mapping) else value:
        action, state = item if isinstance(item, tuple | list) else (item, None)
        state = None if state is None else whole("A dimension of --relative", state)
        if pairs.setdefault(whole("A dimension of --relative", action), state) != state:
            raise OptionError(f"--relative names dimension {action} of the action in two ways. Choose one.")
    if not pairs:
        raise ValueError(value)
    return dict(sorted(pairs.items()))


def pairs_by_source(value: Any) -> dict[str, Pairs]:
    """From `arm:0-5,7,hand:0-1`, or from names with their dimensions. Those without a name come under ""."""
    if isinstance(value, str):
        first, *rest = re.split(r"(?:^|,)\s*([^,]+):", value)
        given = [("", first)] * bool(first or not rest) + list(zip(rest[::2], rest[1::2], strict=True))
    else:
        items = list(value.items() if isinstance(value, Mapping) else value)
        is_named = items and all(isinstance(item, tuple | list) and isinstance(item[0], str) for item in items)
        given = items if is_named else [("", value)]
    if len(found := {source: parse_pairs(own) for source, own in given}) < len(given) or (
        "" in found and found.keys() - {""}
    ):
        raise ValueError(value)
    return found


def parse_relative(value: Any) -> tuple[Any, ...]:
    found = {
        source: tuple(action if state is None else (action, state) for action, state in pairs.items())
        for source, pairs in pairs_by_source(value).items()
    }
    return found.get("") or tuple(sorted(found.items()))


def check_dimension(role: str, column: Stream, dimension: int) -> None:
    if len(column.shape) > 1:
        raise OptionError(
            f"--relative needs vectors, but the {role} {column.name!r} is {list(column.shape)}. Leave it out."
        )
    if dimension >= (size := prod(column.shape)):
        raise OptionError(
            f"--relative names dimension {dimension}, but the {role} {column.name!r} has only "
            f"{count(size, 'dimension')}. Give numbers from 0 to {size - 1}."
        )


def _namesake(dimension: int, action: Stream, state: Stream) -> int | None:
    """The state's dimension of the same name. Where either has no names, it is that in the same place."""
    if not (action.dimensions and state.dimensions):
        return dimension
    name = action.dimensions[dimension]
    found = [at for at, other in enumerate(state.dimensions) if other == name]
    found = found or [at for at, other in enumerate(state.dimensions) if names.plain(other) == names.plain(name)]
    return dimension if dimension in found else found[0] if len(found) == 1 else None


def state_dimensions(pairs: Pairs, action: Stream, state: Stream) -> list[int]:
    """The dimension of the state to subtract from each of the action's in `pairs`."""
    if action.dtype.kind != "f":
        raise OptionError(f"--relative needs continuous actions, but {action.name!r} has integers. Leave it out.")
    check_dimension("action", action, max(pairs))
    found = {own: _namesake(own, action, state) if given is None else given for own, given in pairs.items()}
    if unmatched := [own for own, other in found.items() if other is None]:
        settled = [str(own) if pairs[own] is None else f"{own}={pairs[own]}" for own in pairs if own not in unmatched]
        by_place = ",".join([*settled, *(f"{span}={span}" for span in ids_text(unmatched).split(","))])
        raise OptionError(
            f"--relative goes by name, and the state {state.name!r} has no single dimension named like the action's "
            f"{listing(f'{own} ({action.dimensions[own]!r})' for own in unmatched)}.",
            f"The state has {listing((f'{at} ({name!r})' for at, name in enumerate(state.dimensions)), 100)}.",
            f"Pair the numbers as ACTION=STATE. If the same places do belong together, say --relative {by_place}.",
        )
    dimensions = [other for other in found.values() if other is not None]
    check_dimension("state", state, max(dimensions))
    return dimensions


def _finite(values: Array) -> Array:
    return np.nan_to_num(values.astype(np.float64), nan=0, posinf=0, neginf=0)


def _turns_shown(episodes: EpisodeSet, column: Stream, dimensions: list[int]) -> tuple[Array, Array]:
    """For each dimension, the full turn at which it wraps, or 0; and the largest size of its values.

    An angle stays within one turn, and leaps by a whole turn but for a step of the usual size. Noise leaps
    too, but has as many steps of half a turn.
    """
    turns = np.array(_TURNS)[:, None, None]
    leaps, halves, shorts, rests, sizes, squares = np.zeros((6, len(turns), len(dimensions)))
    largest, bounds = np.zeros(len(dimensions)), episodes.episodes
    for rows, part in column_chunks(episodes, column.name):
        values = part[:, dimensions].astype(np.float64)
        is_step = np.diff(bounds.holding(rows)) == 0
        with np.errstate(invalid="ignore"):
            steps = _finite(np.abs(np.diff(values, axis=0)))[is_step]
        is_short, is_leap = steps < turns / 4, steps > 3 * turns / 4
        leaps, shorts = leaps + is_leap.sum(1), shorts + is_short.sum(1)
        halves += (~is_short & ~is_leap).sum(1)
        rests += (np.abs(turns - steps) * is_leap).sum(1)
        sizes += (steps * is_short).sum(1)
        squares += (steps**2 * is_short).sum(1)
        largest = np.maximum(largest, np.abs(_finite(values)).max(0))
    turns = turns[:, 0]
    usual = squares / np.maximum(sizes, 1e-30)  # weighted by size, since a long step is likelier to cross the end
    is_smooth = (rests <= leaps * np.maximum(3 * usual, turns / 50)) & (halves <= shorts / 10)
    wraps = (leaps > 0) & is_smooth & (largest <= _SLACK * turns)
    return (wraps * turns).max(0), largest


def periods(episodes: EpisodeSet, pairs: Mapping[int, int], state: Stream, angles: tuple[int, ...]) -> list[float]:
    """For each pair a full turn, or 0 if it is no angle. `angles` are the action's dimensions that are said to be."""
    action = episodes.columns[episodes.roles["action"]]
    of_state, largest_state = _turns_shown(episodes, state, list(pairs.values()))
    of_action, largest_action = _turns_shown(episodes, action, list(pairs))
    found = np.maximum(of_state, of_action)
    for at in np.flatnonzero(np.isin(list(pairs), angles) & (found == 0)):
        if (largest := min(largest_state[at], largest_action[at])) > _SLACK * tau:
            raise OptionError(
                f"--angles is for radians, but dimension {list(pairs)[at]} reaches {largest:g} and never wraps. "
                "Leave it out of --angles: degrees are wrapped where the data shows it."
            )
        found[at] = tau
    return [float(turn) for turn in found]


class Relative:
    """Some dimensions of a chunk's actions, less those of the state at the chunk's own row."""

    def __init__(self, pairs: Mapping[int, int], turns: list[float], state: Stream, action: Stream) -> None:
        self._own, self._others = list(pairs), state_dimensions(pairs, action, state)
        self._state, self._action = state, action
        self._dtype = np.result_type(state.dtype, action.dtype, np.float32)
        self.periods = None
        if any(turns):
            self.periods = np.zeros(action.shape)
            self.periods.reshape(-1)[self._own] = turns

    def origins(self, rows: Array) -> Array:
        """What to subtract from the chunks of these rows: [B, 1, ...], and 0 in the other dimensions."""
        origins = np.zeros((len(rows), prod(self._action.shape)), self._dtype)
        states = self._state.take(rows).reshape(len(rows), prod(self._state.shape))
        origins[:, self._own] = states[:, self._others]
        return origins.reshape(len(rows), 1, *self._action.shape)


def origins_by_source(relatives: Mapping[int, Relative], sources: Array, rows: Array) -> tuple[Array, Array | None]:
    """What to subtract from each chunk of a padded mix, and its periods if any has some. Both are [B, 1, A]."""
    first = next(iter(relatives.values())).origins(rows[:0])
    origins, turns = np.zeros((len(rows), *first.shape[1:]), first.dtype), np.zeros((len(rows), *first.shape[1:]))
    for source, relative in relatives.items():
        own = sources == source
        origins[own] = relative.origins(rows[own])
        turns[own] = 0 if relative.periods is None else relative.periods
    return origins, turns if any(relative.periods is not None for relative in relatives.values()) else None


def _some_steps(episodes: EpisodeSet, state: Stream, action: Stream) -> Iterator[Array]:
    """The action, the state and the next state [n, size] of steps that are spread over the episodes."""
    bounds = episodes.episodes.without_fillers() if state.filler else episodes.episodes
    firsts, stops = bounds.step_starts, np.minimum(bounds.step_stops, bounds.stops - 1)
    steps = Ranges(firsts, np.maximum(stops - firsts, 0))
    wanted = min(len(steps), _PART_VALUES // max(prod(state.shape), prod(action.shape), 64))
    owners, rows = steps.locate(np.arange(wanted) * len(steps) // max(wanted, 1))
    for column, at in ((action, rows + bounds.action_shifts[owners]), (state, rows), (state, rows + 1)):
        yield column.take(at).reshape(len(at), prod(column.shape)).astype(np.float64)


def _mean_square_gaps(these: Array, those: Array) -> Array:
    """[i, j] is the mean square of these[:, i] - those[:, j]."""
    gaps: Array = (these**2).mean(0)[:, None] + (those**2).mean(0) - 2 * these.T @ those / len(these)
    return gaps


def delta_dimensions(episodes: EpisodeSet, state: Stream, action: Stream) -> list[int]:
    """The dimensions of the action that say how far the state moves, and not where to."""
    steps = list(_some_steps(episodes, state, action))
    is_finite = np.isfinite(np.hstack(steps)).all(1)
    actions, states, following = (values[is_finite] for values in steps)
    if action.dtype.kind != "f" or len(actions) < _FEWEST_STEPS:
        return []
    moves = following - states
    is_the_move = _mean_square_gaps(actions, moves) < 0.1 * (actions**2).mean(0)[:, None]
    # In other units, an action only explains the move. The fewer the steps, the more of it chance can explain.
    centred = [values - values.mean(0) for values in (actions, moves, states)]
    units, of_moves, of_states = (values / np.maximum(np.linalg.norm(values, axis=0), 1e-9) for values in centred)
    explained = ((units.T @ of_moves) ** 2).max(1)
    is_a_target = ((units.T @ of_states) ** 2).max(1) >= np.minimum(explained, 0.8)
    explains_it = (explained > max(0.5, 1 - np.exp(-25 / len(actions)))) & ~is_a_target
    return np.flatnonzero(is_the_move.any(1) | explains_it).tolist()
