"""By how many steps a camera is out of step with the state: the shift at which their changes go together best."""

import numpy as np

from rl_prep.core.arrays import Array

LEAST_ROWS, _MOST_LAG = 60, 12
_CELLS, _PIXELS = 8, 16  # along each side of a picture, and of a cell
_OF_STATE, _OF_PICTURE, _PAIRS = 6, 24, 3  # how many of their main directions count
_CHANCE, _LEAST_GAIN = 1.3, 0.025  # a lag must fit better than none, by the first over the root of the rows


def cells(planes: Array) -> Array:
    """The brightness in each part of a frame [C, H, W]."""
    lines, columns = (np.arange(_CELLS * _PIXELS) * side // (_CELLS * _PIXELS) for side in planes.shape[1:])
    return np.asarray(
        planes.take(lines, 1).take(columns, 2).reshape(-1, _CELLS, _PIXELS, _CELLS, _PIXELS).mean((0, 2, 4))
    )


def _directions(values: Array, most: int) -> Array:
    centred = values - values.mean(0)
    sizes, axes = (part[..., ::-1][..., :most] for part in np.linalg.eigh(centred.T @ centred))
    is_real = sizes > 1e-6 * max(sizes[0], 1e-24)
    return np.asarray(centred @ axes[:, is_real] / np.sqrt(sizes[is_real]))


def lag_fits(pictures: Array, states: Array) -> Array:
    """For each lag, the squared canonical correlation of their speeds, and of their accelerations, averaged."""
    fits, both = (
        np.zeros(2 * _MOST_LAG + 1),
        [own.reshape(len(own), -1).astype(np.float64) for own in (pictures, states)],
    )
    if not np.isfinite(np.square(both[1]).sum()):
        return fits
    for changes in (lambda own: np.diff(own, axis=0), lambda own: own[4:] - 2 * own[2:-2] + own[:-4]):
        seen, moved = map(changes, both)
        state = _directions(moved[_MOST_LAG:-_MOST_LAG], _OF_STATE)
        for shift in range(len(fits)):
            together = state.T @ _directions(seen[shift : shift + len(state)], _OF_PICTURE)
            fits[shift] += (np.linalg.svd(together, compute_uv=False)[:_PAIRS] ** 2).sum() / (2 * _PAIRS)
    return fits


def clear_lags(fits: Array, lengths: Array) -> Array:
    """Each episode's lag, or 0. A faint one shows only in all together, and one alone must be twice as clear."""

    def clear(own: Array, rows: float) -> int:
        is_clear = own.max() - own[_MOST_LAG] > max(_CHANCE / rows**0.5, _LEAST_GAIN)
        return int(own.argmax()) - _MOST_LAG if is_clear else 0

    rows = lengths - 2 * _MOST_LAG
    common = clear(np.average(fits, 0, rows), rows.sum())
    return np.array([common or clear(own, length / 4) for own, length in zip(fits, rows, strict=True)])
