"""Where an episode's main state first moves, and where it last does."""

from math import prod

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.episodes import Episodes
from rl_prep.core.streams import Stream

MOVE = 0.01  # of a dimension's usual span
_VALUES = 1 << 21  # that are looked at in one go
_FAINT = 0.01  # a dimension that only jitters is passed over where its span is below this share of the widest


def sampled(column: Stream, episodes: Episodes) -> tuple[Array, Array]:
    """Finite values [n, size] of rows that are spread over the episodes, and those of the next rows."""
    rows, size = episodes.rows(), prod(column.shape)
    wanted = min(len(rows), max(_VALUES // size, 1))
    owners, found = rows.locate(np.arange(wanted) * len(rows) // max(wanted, 1))
    pairs = (found, np.minimum(found + 1, episodes.stops[owners] - 1))
    now, then = (column.take(at).reshape(wanted, size).astype(np.float64) for at in pairs)
    is_finite = np.isfinite(now + then).all(1)
    return now[is_finite], then[is_finite]


def usual_spans(values: Array) -> Array:
    """From the lowest hundredth to the highest, or the whole range for a dimension that hardly ever moves."""
    if not len(values):
        return np.zeros(values.shape[1])
    low, high = np.quantile(values, [0.01, 0.99], axis=0)
    return np.asarray(np.where(high > low, high - low, np.ptp(values, axis=0)))


def _tolerances(state: Stream, episodes: Episodes) -> Array:
    now, then = sampled(state, episodes)
    spans = usual_spans(now)
    is_noise = ((then - now) ** 2).sum(0) > ((now - now.sum(0) / max(len(now), 1)) ** 2).sum(0)
    return np.where(is_noise & (spans < _FAINT * spans.max()), np.inf, MOVE * spans)


def _rows_at_rest(state: Stream, tolerances: Array, edges: Array, lengths: Array, direction: int) -> Array:
    """How many rows from each edge on are like the edge's own. Most episodes show that within a few."""
    resting, undecided, width = np.ones(len(edges), np.int64), np.flatnonzero(lengths > 1), 4
    while len(undecided):
        some, undecided = np.split(undecided, [max(_VALUES // (width * len(tolerances)), 1)])
        offsets = resting[some, None] + np.arange(width)
        rows = edges[some, None] + direction * np.minimum(offsets, lengths[some, None] - 1)
        values, own = (
            state.take(at).reshape(len(some), -1, len(tolerances)).astype(np.float64) for at in (rows, edges[some])
        )
        with np.errstate(invalid="ignore"):
            rests = (np.abs(values - own) <= tolerances).all(2) & (offsets < lengths[some, None])
        resting[some] += (gained := np.cumprod(rests, 1).sum(1))
        going_on = some[(gained == width) & (resting[some] < lengths[some])]
        width = min(2 * width, 1024) if not len(undecided) else width
        undecided = np.append(undecided, going_on)
    return resting


def moving_rows(chosen: EpisodeSet, episodes: Episodes) -> tuple[Array, Array]:
    """Where the rows start and stop that are left without the idle ones: from the last before the first move, to the
    first after the last. The two are equal where nothing moves. `episodes` are those of `chosen`, or pieces of them.

    In a padded mix, each source has spans of its own, and one that lacks the state counts as moving.
    """
    starts, stops = episodes.starts.copy(), episodes.stops.copy()
    for own in chosen.robots().values():
        if (state := own.columns.get(chosen.state or "")) is None:
            continue
        bounds = own.episodes
        places = np.flatnonzero(bounds.has_row(starts))
        if state.filler:
            places = places[(episodes.action_stops > episodes.action_starts)[places]]
        seen = episodes.where(places).without_fillers() if state.filler else episodes.where(places)
        tolerances = _tolerances(state, bounds.without_fillers() if state.filler else bounds)
        before = _rows_at_rest(state, tolerances, seen.starts, seen.lengths, 1)
        after = _rows_at_rest(state, tolerances, seen.stops - 1, seen.lengths, -1)
        # A slow drift can leave the first state only after it has come near the last.
        first, last = np.sort([seen.starts + before - 1, seen.stops - after], 0)
        last = np.minimum(np.maximum(last, first + 1), seen.stops - 1)
        starts[places] = np.where(first > seen.starts, first, starts[places])
        stops[places] = np.where(last < seen.stops - 1, last + 1, stops[places])
        stops[places] = np.where((before == seen.lengths) & (after == seen.lengths), starts[places], stops[places])
    return starts, stops
