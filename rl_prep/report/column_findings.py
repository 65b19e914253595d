"""Findings about the numbers in step columns. Usual ranges come from the training split."""

from collections.abc import Callable, Iterator
from math import prod

import numpy as np

from rl_prep.core.arrays import Array, Json
from rl_prep.core.episode_set import EpisodeSet, column_chunks
from rl_prep.core.messages import count, listing
from rl_prep.report.findings import LEAVE_OUT, finding
from rl_prep.report.scan import Scanned
from rl_prep.report.statistics import MOST_DIMENSIONS, dimension_names, figure

_NEARLY_CONSTANT = 1e-5
_FENCES = (("q01", "q99", 50), ("q10", "q90", 200))  # the second holds where wild values are over a hundredth
_WIDEST_TIMES = 10  # an object that rests and is then knocked over is no outlier
_STILL_SHARE, _STILL_ROWS = 0.003, 3


def _inputs(chosen: EpisodeSet) -> list[str]:
    """The actions, the main state, and the other observations that are few enough numbers to check one by one."""
    found = [chosen.roles.get("action"), chosen.state]
    found += [name for name, column in chosen.columns.items() if name.lower().startswith("obs") and not column.derived]
    columns = ((name, chosen.columns[name]) for name in dict.fromkeys(found) if name)
    return [name for name, column in columns if not column.texts and 0 < prod(column.shape) <= MOST_DIMENSIONS]


def _spreads(statistics: Json, low: str, high: str) -> Array:
    """The distance between two figures. A dimension that mostly rests borrows some of its neighbours'."""
    spreads: Array = np.nan_to_num(figure(statistics, high) - figure(statistics, low))
    return np.asarray(np.maximum(spreads, np.median(spreads[spreads > 0]) / 10)) if spreads.any() else spreads


def _search(chosen: EpisodeSet, name: str, test: Callable[[Array], Array]) -> tuple[int, dict[int, int], int, int]:
    """How many values pass the test, their first step in each episode, and the row and the dimension of the first."""
    total, steps, first = 0, dict[int, int](), (0, 0)
    for rows, chunk in column_chunks(chosen, name):
        passed = test(chunk)
        if len(places := np.flatnonzero(passed.any(1))):
            first = first if total else (int(rows[places[0]]), int(passed[places[0]].argmax()))
            total += int(passed.sum())
            steps |= {id: step for id, step in chosen.episodes.first_steps(rows[places]).items() if id not in steps}
    return total, steps, *first


def _not_finite(chosen: EpisodeSet, val: EpisodeSet | None, train: Json) -> Iterator[Json]:
    def test(chunk: Array) -> Array:
        return ~np.isfinite(chunk)

    for name, column in chosen.columns.items():
        if column.dtype.kind == "f" and (train[name]["not_finite"] or (val and _search(val, name, test)[0])):
            total, ids, row, _ = _search(chosen, name, test)
            message = (
                f"{name!r} has {count(total, 'NaN or infinite value')} in {count(len(ids), 'episode')}, the first at "
                f"{chosen.episodes.place(row)}."
            )
            yield finding("nan", message, f"Keep the column out of --obs and --keep, or {LEAVE_OUT}.", ids, [name])


def _outliers(chosen: EpisodeSet, name: str, statistics: Json) -> Iterator[Json]:
    column = chosen.columns[name]
    lowest, highest = np.full(prod(column.shape), -np.inf), np.full(prod(column.shape), np.inf)
    for low, high, times in _FENCES:
        if (spreads := _spreads(statistics, low, high)).any():
            reach = np.maximum(times * spreads, _WIDEST_TIMES * spreads.max())
            lowest = np.fmax(lowest, figure(statistics, low) - reach)
            highest = np.fmin(highest, figure(statistics, high) + reach)
    total, ids, row, at = _search(chosen, name, lambda x: np.isfinite(x) & ((x < lowest) | (x > highest)))
    if total:
        value, where = column.take(np.array([row])).reshape(-1)[at], f" in dimension {dimension_names(column)[at]}"
        message = (
            f"{name!r} has {count(total, 'wild value')}. The first is {value:.4g}{where if column.shape else ''} at "
            f"{chosen.episodes.place(row)}, where most are from {figure(statistics, 'q10')[at]:.4g} to "
            f"{figure(statistics, 'q90')[at]:.4g}."
        )
        yield finding("outlier", message, f"They distort scaling. If they are glitches, {LEAVE_OUT}.", ids, [name])


def _constant_dimensions(chosen: EpisodeSet, name: str, statistics: Json) -> Iterator[Json]:
    labels, exact = (
        np.array(dimension_names(chosen.columns[name])),
        figure(statistics, "min") == figure(statistics, "max"),
    )
    if statistics["rows"] < 2 or exact.all() or len(labels) < 2:
        return
    size = np.maximum(np.abs(figure(statistics, "mean")), _spreads(statistics, "q01", "q99"))
    nearly = ~exact & (figure(statistics, "std") < _NEARLY_CONSTANT * size)
    if chosen.columns[name].dtype.kind == "f":
        nearly |= ~exact & (figure(statistics, "q01") == figure(statistics, "q99"))
    kinds = {"constant": exact, "nearly constant": nearly}
    parts = [f"{mask.sum()} {kind} ({listing(labels[mask], 6)})" for kind, mask in kinds.items() if mask.any()]
    if parts:
        message = f"Of its {len(labels):,} dimensions, {name!r} has {' and '.join(parts)} in train."
        remedy = "Do not divide by their spread. If they should vary, check the recording."
        yield finding("constant_dimensions", message, remedy, columns=[name]) | {
            "dimensions": labels[exact | nearly].tolist()
        }


def _is_constant(figures: Json) -> bool:
    """A dimension of nothing but NaN has no figures."""
    return bool(figures["min"] == figures["max"] and np.not_equal(figures["min"], None).any())  # type: ignore[call-overload]


def column_findings(chosen: EpisodeSet, val: EpisodeSet | None, train: Json) -> Iterator[Json]:
    """`train` has the statistics of each column."""
    yield from _not_finite(chosen, val, train)
    for name in _inputs(chosen):
        yield from _outliers(chosen, name, train[name])
        yield from _constant_dimensions(chosen, name, train[name])
    if constant := [name for name, own in train.items() if own["rows"] > 1 and _is_constant(own)]:
        message = f"Constant in train, so there is nothing to learn from or to normalize by: {listing(constant, 12)}."
        remedy = "If one of them should vary, check the recording and fetch's --column."
        yield finding("constant", message, remedy, columns=constant)


def still_findings(chosen: EpisodeSet, train: Json, scanned: list[Scanned]) -> Iterator[Json]:
    """Episodes in which neither the main state nor any scanned camera moves."""
    watched = [name for name in scanned[0].views if name in chosen.cameras]
    still = np.array([all(episode.views[name].is_still for name in watched) for episode in scanned])
    state = chosen.state
    if state and state in _inputs(chosen):
        tolerance = _STILL_SHARE * _spreads(train[state], "q01", "q99")
        if tolerance.any() or not chosen.cameras:  # a state that never varies says nothing of what a camera saw
            still &= [bool((episode.travel <= tolerance).all()) for episode in scanned]
            watched.append(state)
    if watched and (ids := chosen.episodes.ids[still & (chosen.episodes.lengths >= _STILL_ROWS)].tolist()):
        message = f"Nothing moves in {count(len(ids), 'episode')}, as shown by {listing(map(repr, watched))}."
        yield finding("still", message, f"They teach a model to do nothing, so {LEAVE_OUT}.", ids)
