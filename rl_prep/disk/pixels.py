"""Changing the layout and the size of one frame. Numba is imported only for a frame that needs it."""

from collections.abc import Callable
from functools import cache

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.disk.depth import METRES, nearest

_FEW_PIXELS = 4096  # NumPy moves a byte at a time, which is quick enough for fewer


@cache
def _resize() -> Callable[[Array, Array], None]:
    from rl_prep.disk.resize import resize

    return resize


def _stretch(frame: Array, out: Array) -> None:
    height, width, channels = frame.shape
    if out.dtype == METRES:
        nearest(frame, out)
        return
    is_large_rgb = channels == 3 and height * width >= _FEW_PIXELS and frame.flags.c_contiguous
    if is_large_rgb or (height, width) != out.shape[1:]:
        _resize()(frame, out)
    else:
        out[...] = frame[:, :, : len(out)].transpose(2, 0, 1)


def _in_proportion(frame: Array, out: Array, cover: bool) -> None:
    """Scaled to cover `out` or to fit inside it, and then cut, or padded with black, around its middle."""
    channels, *size = out.shape
    scale = (max if cover else min)(wanted / own for wanted, own in zip(size, frame.shape[:2], strict=True))
    height, width = (max(round(own * scale), 1) for own in frame.shape[:2])
    _stretch(frame, scaled := np.empty((channels, height, width), out.dtype))
    top, left = abs(height - size[0]) // 2, abs(width - size[1]) // 2
    if cover:
        out[...] = scaled[:, top : top + size[0], left : left + size[1]]
    else:
        out[...] = 0
        out[:, top : top + height, left : left + width] = scaled


def fit(frame: Array, out: Array, how: str = "stretch") -> None:
    """Put the first C channels of a frame [H, W, any] into the contiguous `out` [C, h, w], resizing as needed."""
    if how == "stretch" or frame.shape[:2] == out.shape[1:]:
        _stretch(frame, out)
    else:
        _in_proportion(frame, out, cover=how == "crop")
