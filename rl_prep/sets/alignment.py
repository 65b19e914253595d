"""Telling from the data whether a row's action led into its observation or followed from it.

An action explains the change that it causes. So the change from row t to row t + 1 is fitted once from each nearby
row's action. If row t's fits clearly best, the alignment is `from`, and if row t + 1's does, it is `into`. Smooth
actions fit alike, and a slow motor favours an earlier row. Those give no verdict.
"""

import re
from collections.abc import Iterator
from math import prod

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.ranges import Ranges
from rl_prep.core.streams import Stream
from rl_prep.disk.camera import Camera

_OFFSETS = (-1, 0, 1, 2)
_VERDICTS = {0: "from", 1: "into"}
_MOST_STEPS, _FEWEST_STEPS, _STRETCH = 4096, 40, 32
_MOST_INPUTS = 64
_MOST_PIXELS = 40_000_000  # this bounds the time; a frame of video counts four times
_CLEAR_GAIN, _CLEAR_ERRORS = 0.1, 2
_STATE_PART = re.compile("obs|state|qpos|qvel|position|velocit|orientation|joint|proprio")
_THUMB, _REACH = 32, 4


def spread_rows(steps: Ranges, most: int) -> Array:
    """All of these rows, or evenly spread stretches of them."""
    if len(steps) <= most:
        return steps.numbers()
    firsts = np.linspace(0, len(steps) - _STRETCH, most // _STRETCH).astype(np.int64)
    return steps.locate((firsts[:, None] + np.arange(_STRETCH)).reshape(-1))[1]


def _sample(episodes: EpisodeSet, most: int) -> Array:
    """Rows t for which all the rows at `_OFFSETS` have real actions."""
    starts, stops = episodes.episodes.action_starts - _OFFSETS[0], episodes.episodes.action_stops - _OFFSETS[-1]
    return spread_rows(Ranges(starts, np.maximum(stops - starts, 0)), most)


def numbers_of(column: Stream, rows: Array) -> Array:
    return column.take(rows).reshape(len(rows), -1)[:, :_MOST_INPUTS].astype(np.float64)


def _actions(column: Stream, rows: Array) -> Array:
    """[offsets, steps, inputs]. A component with only a few values, such as a button's number, is one-hot."""
    values = np.stack([numbers_of(column, rows + offset) for offset in _OFFSETS])
    parts = np.split(values, values.shape[2], 2)
    kinds = [np.unique(part) for part in parts]
    most = min(_MOST_INPUTS // len(parts), len(rows) // 8)
    return np.dstack([part == own if 2 < len(own) <= most else part for part, own in zip(parts, kinds, strict=True)])


def _standardized(values: Array) -> Array:
    """Without the columns that are constant or not finite."""
    values = values[:, np.isfinite(values).all(0)].astype(np.float64)
    values = values[:, values.std(0) > 1e-9 * np.abs(values).max(0, initial=0)]
    result: Array = (values - values.mean(0)) / values.std(0)
    return result


def _errors(inputs: Array, changes: Array) -> Array:
    """The squared errors of a ridge regression, with each step held out in turn."""
    inputs = _standardized(inputs)
    weighted = np.linalg.solve(inputs.T @ inputs + 1e-3 * np.eye(inputs.shape[1]), inputs.T)
    leverage = np.einsum("ij,ji->i", inputs, weighted) + 1 / len(inputs)
    errors: Array = ((changes - inputs @ (weighted @ changes)) / np.maximum(1 - leverage, 0.25)[:, None]) ** 2
    return errors + 1e-9


def _clearly_better(errors: Array, others: Array) -> bool:
    """By the mean log ratio of the outputs' errors, and by more than chance over the steps."""
    gains = ((others - errors) / (others + errors).mean(0)).mean(1)
    ratio = np.log(others.mean(0) / errors.mean(0)).mean()
    return bool(ratio > _CLEAR_GAIN and gains.mean() > _CLEAR_ERRORS * gains.std() / len(gains) ** 0.5)


def _verdict(actions: Array, before: Array, changes: Array) -> str | None:
    changes = _standardized(changes)
    if not changes.size or len(changes) < 2 * (actions.shape[2] + before.shape[1]):
        return None
    errors = {offset: _errors(np.hstack([own, before]), changes) for offset, own in zip(_OFFSETS, actions, strict=True)}
    for offset, verdict in _VERDICTS.items():
        if all(_clearly_better(errors[offset], errors[other]) for other in _OFFSETS if other != offset):
            return verdict
    return None


def thumbs(camera: Camera, rows: Array) -> Iterator[Array]:
    for frame in camera.decode(rows):
        picks = [np.linspace(0, side - 1, 2 * _THUMB).astype(int) for side in frame.shape[:2]]
        pixels = frame.take(picks[0], 0).take(picks[1], 1)[:, :, : camera.channels].astype(np.float32)
        lines = pixels[::2] + pixels[1::2]
        yield lines.reshape(_THUMB, _THUMB, -1) @ np.ones(2 * camera.channels, np.float32)


def _shift(before: Array, after: Array) -> Array:
    """How far each picture [N, H, W] moves across: the shifts within reach, weighted by how well they match."""
    shifts, inner = np.arange(-_REACH, _REACH + 1), before[:, :, _REACH:-_REACH]
    gaps = np.stack([np.abs(after[:, :, _REACH + by : _THUMB - _REACH + by] - inner).mean((1, 2)) for by in shifts], 1)
    weights = ((gaps.min(1, keepdims=True) + 1) / (gaps + 1)) ** 4
    return np.asarray(weights @ shifts / weights.sum(1))


def _motion(camera: Camera, rows: Array) -> Array:
    """How much the picture changes after each row, and how far it shifts across and down."""
    needed = np.union1d(rows, rows + 1)
    pictures = np.stack(list(thumbs(camera, needed)))
    before, after = (pictures[needed.searchsorted(rows + ahead)] for ahead in (0, 1))
    size = np.log1p(np.abs(after - before).mean((1, 2)))
    return np.stack([size, _shift(before, after), _shift(before.mT, after.mT)], 1).astype(np.float64)


def state_columns(episodes: EpisodeSet) -> list[Stream]:
    """The main state, else the columns that are named like parts of one. Any other might be a copy of the action."""
    main = episodes.state
    found = [main] if main else [name for name in episodes.columns if _STATE_PART.match(name.lower())]
    columns = (episodes.columns[name] for name in found[:_MOST_INPUTS] if "action" not in name.lower())
    return [column for column in columns if not column.texts and 0 < prod(column.shape) <= 4096]


def shown_alignment(episodes: EpisodeSet) -> str | None:
    """`from`, `into`, or None where the data cannot tell. It reads the same bounded sample each time."""
    if "action" not in episodes.roles or len(rows := _sample(episodes, _MOST_STEPS)) < _FEWEST_STEPS:
        return None
    action = episodes.columns[episodes.roles["action"]]
    if states := state_columns(episodes):
        before, after = (np.hstack([numbers_of(state, rows + ahead) for state in states]) for ahead in (0, 1))
        before, after = before[:, :_MOST_INPUTS], after[:, :_MOST_INPUTS]
        if verdict := _verdict(_actions(action, rows), before, after - before):
            return verdict
    if not (camera := next(iter(episodes.colour_cameras.values()), None)):
        return None
    cost = (max(map(prod, camera.sizes)) + 20_000) * (4 if "video" in camera.kinds else 1)
    if len(rows := _sample(episodes, _MOST_PIXELS // cost)) < _FEWEST_STEPS:
        return None
    return _verdict(_actions(action, rows), np.empty((len(rows), 0)), _motion(camera, rows))
