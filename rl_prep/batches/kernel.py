"""The compiled loop that gathers, crops and normalizes a whole batch in one call, without the GIL.

It reads bare addresses and checks none of them: that is the job of `Stream.locate`. Padding is the address of a black
frame. It is imported when the first frames are needed.
"""

from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import overload

from rl_prep.core.arrays import Array
from rl_prep.core.compiled import CACHE_LINE, STREAMED, compiled, copy_bytes, fence, pointer, prefetch, stream_bytes

_CHUNK = 512  # values that are normalized between two stores to memory


def _as_float32(value: Any, out: Any) -> Any:
    return value


def _as_bfloat16(value: Any, out: Any) -> Any:
    bits = np.float32(value).view(np.int32)
    return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16


def _as_float16(value: Any, out: Any) -> Any:
    """Right for zero and for normal numbers, which is all that a normalized level can be."""
    bits = np.float32(value).view(np.int32)
    size = np.int32(bits & 0x7FFFFFFF)
    half = max(np.int32(size + 0xFFF + ((size >> 13) & 1) - ((127 - 15) << 23)), np.int32(0)) >> 13
    return half | ((bits >> 16) & 0x8000)


def _rounded(value: Any, out: Any) -> Any:
    """A float32 in the type of `out`, with ties to even. Numba has no 16-bit floats, so integers carry their bits."""


@overload(_rounded)
def _choose_rounding(value: Any, out: Any) -> Any:
    return {types.uint16: _as_bfloat16, types.int16: _as_float16}.get(out.dtype, _as_float32)


@compiled
def _normalize(address: int, out: Array, scale: np.float32, shift: np.float32) -> None:
    levels = numba.carray(pointer(address), len(out))
    for place in range(len(out)):
        out[place] = _rounded(np.float32(levels[place]) * scale + shift, out)


@compiled
def _stream(address: int, coming: int, out: Array, scale: np.float32, shift: np.float32, chunk: Array) -> None:
    """As `_normalize`, but past the caches. Meanwhile it fetches the levels at `coming`."""
    target, start = int(np.int64(out.ctypes.data)), 0
    while start < len(out):
        count = min(len(out) - start, _CHUNK - (target % CACHE_LINE) // out.itemsize)  # so that it ends with a line
        for line in range(start, start + count, CACHE_LINE):
            prefetch(coming + line)
        _normalize(address + start, chunk[:count], scale, shift)
        stream_bytes(target, np.int64(chunk.ctypes.data), count * out.itemsize)
        target, start = target + count * out.itemsize, start + count


@compiled
def _cut(address: int, height: int, width: int, top: int, left: int, plane: Array) -> None:
    """Fill `plane` from the one at `address`, whose edge is repeated outwards."""
    source = numba.carray(pointer(address), (height, width))
    lines, length = plane.shape
    start = min(max(-left, 0), length)
    stop = min(max(width - left, start), length)
    first, last = min(max(-top, 0), lines), min(max(height - top, 0), lines)
    at_once = length == width and first < last and start < stop
    if at_once:  # a shift: one copy moves all the lines, and only their ends are wrong
        size = (last - first - 1) * width + stop - start
        copy_bytes(
            np.int64(plane.ctypes.data) + first * width + start, address + (top + first) * width + left + start, size
        )
    for line in range(lines):
        own = min(max(top + line, 0), height - 1)
        if not (at_once and first <= line < last):
            target = np.int64(plane.ctypes.data) + line * length + start
            copy_bytes(target, address + own * width + left + start, stop - start)
        for place in range(start):
            plane[line, place] = source[own, 0]
        for place in range(stop, length):
            plane[line, place] = source[own, width - 1]


@compiled
def gather_frames(
    addresses: Array, height: int, width: int, corners: Array, scales: Array, shifts: Array, out: Array
) -> None:
    """Fill `out` [N, C, h, w] with level * scale + shift, from N uint8 frames [C, height, width].

    `corners` is [N, 2] for a crop's top and left, or empty for whole frames. `scales` and `shifts` are float32 [C].
    """
    plane, chunk = np.empty(out.shape[2:], np.uint8), np.empty(_CHUNK, out.dtype)
    for frame in range(len(addresses)):
        for channel in range(out.shape[1]):
            address = addresses[frame] + channel * height * width
            is_last = channel == out.shape[1] - 1
            coming = addresses[min(frame + 1, len(addresses) - 1)] if is_last else address + height * width
            if len(corners):
                _cut(address, height, width, corners[frame, 0], corners[frame, 1], plane)
                address = np.int64(plane.ctypes.data)
            if out.nbytes < STREAMED:
                _normalize(address, out[frame, channel].reshape(-1), scales[channel], shifts[channel])
            else:
                _stream(address, coming, out[frame, channel].reshape(-1), scales[channel], shifts[channel], chunk)
    fence()
