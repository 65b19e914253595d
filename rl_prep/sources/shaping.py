"""How named arrays line up: their leading axes, their offsets, and the rule that observations may have one row more."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError
from rl_prep.sources.episodes import Steps
from rl_prep.sources.files.arrays import Arrays, LazyArray
from rl_prep.sources.files.views import Flattened
from rl_prep.sources.offsets import Bounds
from rl_prep.sources.roles import FLAGS, Roles

_ONE_EPISODE, _NO_ROWS = np.zeros(1, np.int64), np.zeros(0, np.int64)


@dataclass(frozen=True)
class Shaped:
    """Rows with an observation each. An array has them all, or all but the `fillers`, which have no action."""

    rows: int
    arrays: dict[str, LazyArray]
    values: dict[str, Array]  # with a row for each episode
    starts: Array = field(default_factory=lambda: _ONE_EPISODE)
    fillers: Array = field(default_factory=lambda: _NO_ROWS)
    environments: int = 1  # whose rows take turns
    unfit: dict[str, int] = field(default_factory=dict)  # the lengths of the other arrays

    @property
    def lasts(self) -> Array:
        return np.append(self.starts[1:] - 1, self.rows - 1)


def _lengths(lengths: dict[str, int], roles: Roles) -> tuple[int, int]:
    """How many observations and how many actions there are."""
    observed = (lengths[name] for role in ("frames", "state") for name in roles.get(role, ()) if name in lengths)
    acting = (lengths[name] for role in ("action", "reward", *FLAGS) for name in roles.get(role, ()) if name in lengths)
    rows = next(observed, max(lengths.values(), default=0))
    return rows, next(acting, rows - (rows - 1 in lengths.values() and rows > 1))


def _widths(steps: Steps) -> dict[str, int]:
    return {name: shape[1] for name, array in steps.arrays.items() if len(shape := array[:1].shape) > 1}


def _by_episode_axis(steps: Steps, roles: Roles) -> Steps:
    """Arrays [episodes, T or T + 1, ...] end to end. Any other has a value for each episode."""
    widths = _widths(steps)
    rows, acted = _lengths(widths, roles)
    flat = {name: Flattened(steps.arrays[name], width) for name, width in widths.items() if width in (rows, acted)}
    episodes = max((len(steps.arrays[name]) for name in flat), default=0)
    bounds = Bounds(np.full(episodes, min(acted, rows)), np.full(episodes, rows))
    return replace(steps, arrays={**steps.arrays, **flat}, bounds=bounds)


def _by_environment_axis(steps: Steps, roles: Roles) -> tuple[Steps, int]:
    widths = _widths(steps)
    width = _lengths(widths, roles)[0]
    flat = {name: Flattened(steps.arrays[name], width) for name in widths if widths[name] == width}
    return replace(steps, arrays={**steps.arrays, **flat}), max(width, 1)


def flattened(steps: Steps, roles: Roles, axes: str | None) -> tuple[Steps, int]:
    """The steps with one leading axis, and the number of environments whose rows take turns in it."""
    if not steps.is_file or axes in (None, "step"):
        return steps, 1
    return _by_environment_axis(steps, roles) if axes == "step,env" else (_by_episode_axis(steps, roles), 1)


def _within_bounds(arrays: Arrays, values: dict[str, Array], bounds: Bounds) -> Shaped:
    rows, acted, stops = int(bounds.rows.sum()), int(bounds.steps.sum()), np.cumsum(bounds.rows)
    stepwise, once, unfit = {}, dict(values), {}
    for name, array in arrays.items():
        if len(array) in (rows, acted) and (name not in bounds.names or array[:1].dtype == bool):
            stepwise[name] = array
        elif len(array) == len(stops) and name not in bounds.names:
            once[name] = array[:]
        elif name not in bounds.names:
            unfit[name] = len(array)
    return Shaped(rows, stepwise, once, stops - bounds.rows, stops[bounds.steps < bounds.rows] - 1, unfit=unfit)


def shaped(steps: Steps, roles: Roles, environments: int = 1) -> Shaped:
    """`steps` have one leading axis."""
    if steps.rows is not None:
        return Shaped(steps.rows, dict(steps.arrays), steps.values)
    if steps.bounds:
        return _within_bounds(steps.arrays, steps.values, steps.bounds)
    lengths = {name: len(array) for name, array in steps.arrays.items()}
    rows, acted = _lengths(lengths, roles)
    extra = environments * (acted == rows - environments)
    fillers = np.arange(extra) + (0 if steps.lacks_first else acted) if extra else _NO_ROWS
    unfit = {name: length for name, length in lengths.items() if length not in (rows, rows - extra)}
    fitting = {name: array for name, array in steps.arrays.items() if name not in unfit}
    return Shaped(rows, fitting, steps.values, _ONE_EPISODE, fillers, environments, unfit)


def with_rewards_moved_up(found: Shaped, reward: str, where: str) -> Shaped:
    """For rewards that stand on the row after their action's. An episode's last row then has no action."""
    rewards = found.arrays[reward][:]
    if len(rewards) != found.rows or np.nan_to_num(rewards[found.starts]).any():
        raise DataError(
            f"{where} has a reward on an episode's first row, so its rewards cannot all be a row late. Fetch it on its "
            "own, or say --set reward_row=own."
        )
    arrays = found.arrays | {reward: np.delete(rewards, found.starts, 0)}
    return replace(found, arrays=arrays, fillers=found.lasts)


def rows_of(found: Shaped, names: Collection[str], span: slice, flags: Collection[str]) -> dict[str, Array]:
    """Some rows of these arrays. A filler repeats its neighbour. An episode's own end flag goes on its last step."""
    columns, short = {}, [name for name in names if name in found.arrays and len(found.arrays[name]) < found.rows]
    rows = np.arange(span.start, span.stop)
    if short:
        places = np.maximum(rows - found.fillers.searchsorted(rows, side="right"), 0)
        stretch, places = slice(int(places[0]), int(places[-1]) + 1), places - places[0]
    for name in names:
        if name in short:
            values = found.arrays[name][stretch]
            columns[name] = values[places] if len(values) else np.zeros((len(rows), *values.shape[1:]), values.dtype)
        elif name in found.arrays:
            columns[name] = found.arrays[name][span]
        elif name in found.values:
            columns[name] = found.values[name][found.starts.searchsorted(rows, side="right") - 1]
            if name in flags:
                lasts = found.lasts
                columns[name][~np.isin(rows, lasts - np.isin(lasts, found.fillers))] = 0
    return columns
