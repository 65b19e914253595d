"""Bilinear resizing with antialiasing, in the fixed-point arithmetic of torch's uint8 `interpolate`, to the same bytes.

The width is changed first and then the height, each rounded to 8 bits. Blending whole lines is far quicker than
blending neighbours in a line, so for the width, strips of the frame are turned on their side and back.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.compiled import compiled, copy_bytes
from rl_prep.disk.vectors import BLOCK, LANES, blend, transpose

_MOST_BITS = 22


class _Filter(NamedTuple):
    """Place i of the result is a blend of `counts[i]` places from `firsts[i]` on."""

    firsts: Array
    counts: Array
    weights: Array  # int16 [places, the largest count]
    bits: int  # after the weights' point


@lru_cache(64)
def _filter(old: int, new: int) -> _Filter:
    reach, centres = max(old / new, 1.0), old / new * (np.arange(new) + 0.5)
    firsts = np.maximum((centres - reach + 0.5).astype(np.int64), 0)
    counts = np.minimum((centres + reach + 0.5).astype(np.int64), old) - firsts
    taps = np.arange(counts.max())
    distances = np.abs((firsts[:, None] + taps - centres[:, None] + 0.5) * (1 / reach))
    weights = np.maximum(1 - distances, 0) * (taps < counts[:, None])
    weights /= weights.cumsum(1)[:, -1:]  # `sum` adds in another order, which can change the last bit
    bits = next((bits for bits in range(_MOST_BITS) if 0.5 + weights.max() * (2 << bits) >= 1 << 15), _MOST_BITS)
    return _Filter(firsts, counts, (0.5 + weights * (1 << bits)).astype(np.int16), bits)


@compiled
def _change_width(frame: Array, firsts: Array, counts: Array, weights: Array, bits: int, out: Array) -> None:
    """From [H, W, any] to `out` [C, H, at least w], whose width is a multiple of LANES."""
    height, line, step, width = len(frame), frame[0].size, frame.shape[2], out.shape[2]
    upright, narrow = np.empty((line, LANES), np.uint8), np.zeros((width, LANES), np.uint8)
    for strip in range(0, height, LANES):
        top = min(strip, height - LANES)  # the last strip, and the last block of each, overlap those before
        for block in range(0, line, BLOCK):
            left = min(block, line - BLOCK)
            source = np.int64(frame.ctypes.data) + top * line + left
            transpose(source, line, BLOCK * line, np.int64(upright.ctypes.data) + left * LANES, LANES, BLOCK)
        for channel in range(len(out)):
            for place in range(len(firsts)):
                source = np.int64(upright.ctypes.data) + (firsts[place] * step + channel) * LANES
                own = np.int64(weights.ctypes.data) + place * weights.strides[0]
                blend(source, step * LANES, own, counts[place], bits, np.int64(narrow.ctypes.data) + place * LANES)
            for left in range(0, width, BLOCK):
                target = np.int64(out.ctypes.data) + (channel * height + top) * width + left
                transpose(np.int64(narrow.ctypes.data) + left * LANES, LANES, BLOCK, target, width, BLOCK * width)


@compiled
def _change_height(planes: Array, firsts: Array, counts: Array, weights: Array, bits: int, out: Array) -> None:
    """From what `_change_width` gives to `out` [C, h, w]."""
    channels, height, width = planes.shape
    line = np.empty(width, np.uint8)
    for channel in range(channels):
        for place in range(len(firsts)):
            source = np.int64(planes.ctypes.data) + (channel * height + firsts[place]) * width
            own = np.int64(weights.ctypes.data) + place * weights.strides[0]
            for left in range(0, width, LANES):
                blend(source + left, width, own, counts[place], bits, np.int64(line.ctypes.data) + left)
            target = np.int64(out.ctypes.data) + (channel * len(firsts) + place) * out.shape[2]
            copy_bytes(target, np.int64(line.ctypes.data), out.shape[2])


@compiled
def _resize(
    frame: Array,
    lefts: Array,
    columns: Array,
    across: Array,
    across_bits: int,
    tops: Array,
    lines: Array,
    down: Array,
    down_bits: int,
    out: Array,
) -> None:
    """It takes the fields of two filters, because Numba is slow to take tuples."""
    planes = np.empty((len(out), len(frame), -(-out.shape[2] // LANES) * LANES), np.uint8)
    _change_width(frame, lefts, columns, across, across_bits, planes)
    _change_height(planes, tops, lines, down, down_bits, out)


@compiled
def _split_colours(frame: Array, out: Array) -> None:
    """From [H, W, 3] to [3, H, W]."""
    pixels, red, green, blue = frame.reshape(-1), out[0].reshape(-1), out[1].reshape(-1), out[2].reshape(-1)
    for place in range(len(red)):
        red[place], green[place], blue[place] = pixels[3 * place], pixels[3 * place + 1], pixels[3 * place + 2]


def resize(frame: Array, out: Array) -> None:
    """From uint8 [H, W, C] into the contiguous `out` [C, h, w]."""
    (height, width, channels), size = frame.shape, out.shape[1:]
    if channels < len(out) or not out.flags.carray:
        raise ValueError("The frame does not fit the array that it should be resized into.")
    frame = frame if frame.flags.carray else frame.copy()  # Numba would compile again for a read-only array
    if size == (height, width) and channels == len(out) == 3:
        _split_colours(frame, out)
        return
    if height < LANES or width < BLOCK:
        frame = np.pad(frame, ((0, LANES), (0, BLOCK), (0, 0)))
    _resize(frame, *_filter(width, size[1]), *_filter(height, size[0]), out)
