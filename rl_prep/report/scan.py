"""One pass over every episode's observations, for what only the content can tell."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from math import prod

import numpy as np
import xxhash

from rl_prep.core.arrays import Array
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.names import SOURCE, SOURCE_EPISODE, SOURCE_STEP
from rl_prep.core.progress import track
from rl_prep.core.ranges import spans_of_about
from rl_prep.core.streams import Stream
from rl_prep.core.tasks import tick
from rl_prep.disk.depth import as_grey
from rl_prep.jobs.engine import Threads
from rl_prep.report.lag import LEAST_ROWS, cells, lag_fits
from rl_prep.report.statistics import MOST_DIMENSIONS

FROZEN_FRAMES = 10
_TASK_ROWS = 1024
_BLANK_RANGE = 2
_THUMB = 24
_STILL_LEVELS, _STILL_SHARE = 12, 0.0005  # what noise and a codec may change: by how much, and what share by more
_TELLING_STATES, _TELLING_ACTIONS = 2, 8  # fewer could agree by chance
_PART_VALUES = 1 << 20


@dataclass
class View:
    """One episode, as one camera or the state vector shows it."""

    first: Array  # small float versions of its first, last but one, and last observations
    before_last: Array
    last: Array
    blank: list[int] = field(default_factory=list)  # the steps whose frame is one colour
    frozen: dict[int, int] = field(default_factory=dict)  # how long runs of identical frames are, by their first steps
    sums: Array | None = None  # [3, C]: each channel's number of pixels, their sum, and the sum of their squares
    middle: Array | None = None  # a small version of the frame halfway through its actions
    is_still: bool = False  # whether all frames show the same, apart from noise
    lag_fits: Array | None = None  # how well it goes with the main state at each lag


@dataclass
class Scanned:
    digest: str  # of the observations and actions
    views: dict[str, View]
    likeness: str | None  # a digest of the numbers that is the same under any alignment and dtype
    travel: Array  # the range of each dimension of the main state


def _thumb(planes: Array) -> Array:
    rows, columns = (np.linspace(0, side - 1, _THUMB).astype(int) for side in planes.shape[1:])
    return planes[:, rows][:, :, columns].astype(np.float32)


def _shows_the_same(planes: Array, first: Array) -> bool:
    return planes.shape == first.shape and bool((np.abs(planes - first) > _STILL_LEVELS).mean() <= _STILL_SHARE)


def _watch(
    frames: Iterator[Array], length: int, halfway: int, channels: int, digest: xxhash.xxh3_128, states: Array | None
) -> View:
    thumbs, blank, sums = [], [], np.zeros((3, channels), np.int64)
    previous, run, frozen, levels = 0, 0, {}, np.arange(256)
    middle, is_still, pictures = None, True, []
    for step, frame in enumerate(islice(frames, length)):
        planes = np.ascontiguousarray(frame[:, :, :channels].transpose(2, 0, 1))
        signature = xxhash.xxh3_128_intdigest(planes.data)
        digest.update(signature.to_bytes(16))
        previous, run = signature, run + 1 if signature == previous else 1
        if run >= max(min(FROZEN_FRAMES, length), 3):
            frozen[step - run + 1] = run
        planes = as_grey(planes) if (is_depth := planes.dtype != np.uint8) else planes
        if states is not None:
            pictures.append(cells(planes))
        counts = np.stack([np.bincount(plane.reshape(-1), minlength=256) for plane in planes])
        sums += np.stack([counts.sum(1), counts @ levels, counts @ levels**2])
        if not planes.any() if is_depth else all(np.ptp(np.flatnonzero(plane)) <= _BLANK_RANGE for plane in counts):
            blank.append(step)
        if step == 0 or step >= length - 2:
            thumbs.append(_thumb(planes))
        if step == halfway:
            middle = _thumb(planes)
        if step == 0:
            first = planes.astype(np.int16)
        is_still = is_still and _shows_the_same(planes, first)
        tick(1)
    fits = None if states is None else lag_fits(np.array(pictures), states)
    ends = thumbs[0], thumbs[max(len(thumbs) - 2, 0)], thumbs[-1]
    return View(*ends, blank, frozen, sums, middle, is_still, fits)


def _parts(column: Stream, rows: Array) -> Iterator[Array]:
    step = max(_PART_VALUES // max(prod(column.shape), 1), 1)
    return (column.take(rows[start : start + step]) for start in range(0, len(rows), step))


def _likeness(chosen: EpisodeSet, state: str | None, acted: Array, between: Array) -> str | None:
    """Sources differ in whether they keep the first and the last state, but all have those `between` the actions."""
    read = [(name, rows) for name, rows in ((state, between), (chosen.roles.get("action"), acted)) if name]
    if len(between) < (_TELLING_STATES if state else _TELLING_ACTIONS):
        return None
    digest, varies = xxhash.xxh3_128(), False
    for name, rows in read:
        for part in _parts(chosen.columns[name], rows):
            digest.update(part.astype(np.float32).tobytes())
            varies = varies or bool((part != part[0]).any())
    return digest.hexdigest() if varies else None


def _hashed(chosen: EpisodeSet, state: str | None, cameras: list[str]) -> list[Stream]:
    if state or cameras:
        return [chosen.columns[name] for name in (state, chosen.roles.get("action")) if name]
    added = (SOURCE, SOURCE_EPISODE, SOURCE_STEP) if SOURCE_EPISODE in chosen.columns else (SOURCE_STEP,)
    return [column for name, column in chosen.columns.items() if name not in added]


@np.errstate(over="ignore", invalid="ignore")
def _scan(chosen: EpisodeSet, cameras: list[str], start: int, stop: int) -> list[Scanned]:
    episodes, state = chosen.episodes.where(np.arange(start, stop)), chosen.state
    hashed, rows = _hashed(chosen, state, cameras), episodes.rows()
    frames = {name: chosen.cameras[name].decode(rows.numbers()) for name in cameras}
    scanned = []
    for at in range(len(episodes)):
        own, digest = np.arange(episodes.starts[at], episodes.stops[at]), xxhash.xxh3_128()
        acted = np.arange(episodes.action_starts[at], episodes.action_stops[at])
        between = acted[1:] - episodes.action_shifts[at]
        halfway = int(between[len(between) // 2] - own[0]) if len(between) else 0
        is_small = state and prod(chosen.columns[state].shape) <= MOST_DIMENSIONS
        values = chosen.columns[state].take(own) if state and is_small else None
        states = values if state and len(own) >= LEAST_ROWS and not chosen.columns[state].filler else None
        views = {
            name: _watch(frames[name], len(own), halfway, chosen.cameras[name].channels, digest, states)
            for name in cameras
        }
        for column in hashed:
            for part in _parts(column, acted if column.filler else own):
                digest.update(part.tobytes())
        if state and not cameras:
            views[state] = View(*chosen.columns[state].take(own[[0, max(len(own) - 2, 0), -1]]).astype(np.float32))
        travel = np.empty(0) if values is None else np.ptp(values.astype(np.float64), axis=0).reshape(-1)
        scanned.append(Scanned(digest.hexdigest(), views, _likeness(chosen, state, acted, between), travel))
    return scanned


def scan(chosen: EpisodeSet, cameras: list[str]) -> list[Scanned]:
    episodes = chosen.episodes
    work = [
        (partial(_scan, chosen, cameras, start, stop), int(episodes.lengths[start:stop].sum()) * max(len(cameras), 1))
        for start, stop in spans_of_about(episodes.lengths, _TASK_ROWS)
    ]
    with track("Scanning", sum(weight for _, weight in work), "frames" if cameras else "rows") as advance:
        return [episode for part in Threads().map(work, advance) for episode in part]
