"""By how many steps a camera is out of step with the state: the shift at which their changes go together best."""

import numpy as np

from rl_prep.core.arrays import Array

LEAST_ROWS, _MOST_LAG = 60, 12
_CELLS, _PIXELS = 8, 16  # along each side of a picture, and of a cell
_OF_STATE, _OF_PICTURE, _PAIRS = 6, 24, 3  # how many of their main directions count
_PEAK = 4  # how far a peak's own slopes reach
_CHANCE, _LEAST_GAIN = 0.7, 0.015  # a lag must beat none, and all far ones, by the first over the root of the rows


def cells(planes: Array) -> Array:
    """The brightness in each part of a frame [C, H, W]."""
    lines, columns = (np.arange(_CELLS * _PIXELS) * side // (_CELLS * _PIXELS) for side in planes.shape[1:])
    return np.asarray(
        planes.take(lines, 1).take(columns, 2).reshape(-1, _CELLS, _PIXELS, _CELLS, _PIXELS).mean((0, 2, 4))
    )


def _directions(changes: Array, most: int) -> Array:
    """Large changes are scaled down, or one jolt would decide."""
    lengths = np.linalg.norm(changes, axis=1, keepdims=True)
    usual = np.quantile(lengths[lengths > 0], 0.25) if lengths.any() else 1
    centred = (tamed := changes / np.maximum(lengths / usual, 1)) - tamed.mean(0)
    sizes, axes = (part[..., ::-1][..., :most] for part in np.linalg.eigh(centred.T @ centred))
    is_real = sizes > 1e-6 * max(sizes[0], 1e-24)
    return np.asarray(centred @ axes[:, is_real] / np.sqrt(sizes[is_real]))


def lag_fits(pictures: Array, states: Array) -> Array:
    """For each lag, the squared canonical correlation of their speeds, and of their accelerations, averaged.

    The shift goes round, so that every lag is judged on the same rows.
    """
    fits, both = np.zeros(2 * _MOST_LAG + 1), [own.reshape(len(own), -1).astype(float) for own in (pictures, states)]
    if not np.isfinite(np.square(both[1]).sum()):
        return fits
    for changes in (lambda own: np.diff(own, axis=0), lambda own: own[4:] - 2 * own[2:-2] + own[:-4]):
        seen, moved = map(changes, both)
        picture, state = _directions(seen, min(_OF_PICTURE, len(seen) // 4)), _directions(moved, _OF_STATE)
        for at in range(len(fits)):
            together = state.T @ np.roll(picture, _MOST_LAG - at, 0)
            fits[at] += (np.linalg.svd(together, compute_uv=False)[:_PAIRS] ** 2).sum() / (2 * _PAIRS)
    return fits


def clear_lags(fits: Array, lengths: Array) -> Array:
    """Each episode's lag, or 0. A faint one shows only in all together, and one alone must be twice as clear."""

    def clear(own: Array, rows: float) -> int:
        best = int(own.argmax())
        rival = max(own[_MOST_LAG], own[np.abs(np.arange(len(own)) - best) > _PEAK].max())
        return best - _MOST_LAG if own[best] - rival > max(_CHANCE / rows**0.5, _LEAST_GAIN) else 0

    common = clear(np.average(fits, 0, lengths), lengths.sum())
    return np.array([common or clear(own, length / 4) for own, length in zip(fits, lengths, strict=True)])
