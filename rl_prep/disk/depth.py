"""Depth as float32 metres [H, W, 1], where 0 means no reading."""

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.disk.specs import DepthCode

METRES = np.dtype("<f4")


@np.errstate(over="ignore", invalid="ignore")
def in_metres(stored: Array, code: DepthCode) -> Array:
    """From [H, W]. Whatever is not above 0, or not finite, is no reading."""
    values = stored * np.float64(code.scale) + code.offset
    metres = (values if code.shift is None else np.exp(values) - code.shift).astype(METRES)
    return np.where((stored > 0) & np.isfinite(metres), metres, METRES.type(0))[:, :, None]


def as_stored(metres: Array, code: DepthCode) -> Array:
    """The numbers [H, W] from which `in_metres` gave this frame."""
    values = metres[:, :, 0].astype(np.float64)
    values = values if code.shift is None else np.log(np.where(values > 0, values, 1) + code.shift)
    return np.where(metres[:, :, 0] > 0, np.rint((values - code.offset) / code.scale), 0).astype(np.uint16)


def as_grey(metres: Array) -> Array:
    """uint8 levels for looking at, which are lighter where it is nearer, and black where there is no reading."""
    return np.where(metres > 0, np.clip(150 - 50 * np.log(np.maximum(metres, 1e-3)), 10, 255), 0).astype(np.uint8)


def nearest(frame: Array, out: Array) -> None:
    """From [H, W, 1] into [1, h, w]. A mean of near and far would be a surface that is not there."""
    lines, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new) for new, old in zip(out.shape[1:], frame.shape, strict=False)
    )
    out[0] = frame[:, :, 0].take(lines, 0).take(columns, 1)
