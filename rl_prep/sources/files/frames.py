"""Frames as sources spell them: bytes, base64, data URLs, paths, or arrays, whose floats run to 1 or to 255."""

import base64
import binascii
import re
from collections.abc import Callable, Iterable
from itertools import islice, takewhile
from typing import Any

import numpy as np

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.core.messages import shape_text
from rl_prep.disk import images
from rl_prep.disk.images import BadFrame
from rl_prep.sources.files.dtypes import is_declared_text

_FRAME_WORDS = re.compile("frame|image|img|pixel|rgb|screen|camera")
_NOT_FRAME_WORDS = re.compile("depth|intrinsic|extrinsic|matrix|pose|segment|mask")
_CHANNELS = (1, 3, 4)
_LARGEST_MATRIX = 16  # values, as in a camera's intrinsics or pose
_MOST_FRAMES = 256
_SMALLEST_DEPTH = 5  # a side, which tells it from a camera's matrix
_SLACK = 1e-3


def is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _white(frame: Array) -> int | None:
    """The value of white, where this frame shows it. Zeros and ones fit both ranges."""
    return 255 if frame.max() > 1 + _SLACK else 1 if (frame % 1).any() else None


def white_of(frames: Iterable[Any]) -> int:
    """One range for a whole camera, from its first frames that tell."""
    floats = takewhile(is_float, islice(frames, _MOST_FRAMES))
    return next(filter(None, map(_white, floats)), 1)


def as_levels(frame: Array, white: int) -> Array:
    if not -_SLACK <= frame.min() <= frame.max() <= white + _SLACK or _white(frame) not in (None, white):
        raise BadFrame(
            f"its values run from {frame.min():g} to {frame.max():g}, but this camera's floats are taken to run from "
            f"0 to {white}"
        )
    levels: Array = np.rint(frame.astype(np.float32) * (255 / white)).astype(np.uint8)
    return levels


def is_path(value: Any) -> bool:
    return isinstance(value, str) and len(value) < 4096 and value.strip().lower().endswith(images.SUFFIXES)


def encoded(value: Any) -> bytes | None:
    """The image file that a value holds, if it holds one."""
    if isinstance(value, np.ndarray):
        fits = value.ndim == 1 and value.dtype.kind in "iu" and len(value) > 16
        value = value.astype(np.uint8).tobytes() if fits else None
    if isinstance(value, bytes) and images.is_image(value[:16]):
        return value
    if not isinstance(value, str | bytes):
        return None
    text = value.encode("ascii", "replace") if isinstance(value, str) else value
    text = text.partition(b",")[2] if text.startswith(b"data:") else text
    try:
        data = base64.urlsafe_b64decode(text + b"==")
    except binascii.Error:
        return None
    return data if images.is_image(data[:16]) else None


def first_value(sample: Array) -> Any:
    return next((value for value in sample if value is not None), None)


def is_camera(name: str, sample: Array) -> bool:
    """Judge a column by its first rows. The name only decides where the content leaves doubt."""
    first, named = first_value(sample), bool(_FRAME_WORDS.search(names.plain(name)))
    if is_declared_text(sample):
        return False
    if is_path(first) or any(encoded(value) for value in sample):
        return True
    if not isinstance(first, np.ndarray):
        return named and isinstance(first, bytes)
    # Lists in a table have no type of their own, and arrive as wide integers. 16 bits were chosen for a reason.
    typeless = first.dtype.kind == "i" and first.itemsize >= 4 and not _NOT_FRAME_WORDS.search(name.lower())
    if first.dtype != np.uint8 and not (typeless and first.size and 0 <= first.min() <= first.max() <= 255):
        return False
    if first.ndim == 3 and (first.shape[2] in _CHANNELS or first.shape[0] in _CHANNELS):
        return named or (first.dtype == np.uint8 and first.size >= 48)
    observed = first.dtype == np.uint8 and names.main_state([name]) is not None and first.size >= 1024
    return first.ndim in (2, 3) and first.size > _LARGEST_MATRIX and (named or observed)


def may_be_float_frames(name: str, sample: Array) -> bool:
    first = first_value(sample)
    if not is_float(first) or first.ndim not in (2, 3) or _NOT_FRAME_WORDS.search(name.lower()):
        return False
    coloured = first.ndim == 3 and (first.shape[2] in _CHANNELS or first.shape[0] in _CHANNELS)
    if _FRAME_WORDS.search(names.plain(name)):
        return coloured or first.size > _LARGEST_MATRIX
    return coloured and sorted(first.shape)[1] >= 16


def are_float_frames(name: str, sample: Array) -> bool:
    """Whether colour pictures of floats leave no doubt: they are 8-bit levels, or are named so and run up to 255."""
    if not may_be_float_frames(name, sample) or sample.ndim != 4 or 3 not in (sample.shape[1], sample.shape[3]):
        return False
    if not 0 <= sample.min() < sample.max() <= 255:
        return False
    levels = sample * (255 / (white := white_of(sample)))
    named = white == 255 and re.search("image|img|rgb|pixel", name.lower())
    return bool(named or (np.abs(levels - np.rint(levels)).max() < 1e-3 and not np.isin(sample, (0, 1)).all()))


def is_deep_picture(value: Any) -> bool:
    data = encoded(value)
    try:
        return data is not None and images.is_deep(images.header(data)[2])
    except BadFrame:
        return False  # reported with its episode and step when it is copied


def is_depth(name: str, first: Any) -> bool:
    """A picture of more than 8 bits is, unless its name says otherwise. An array of such is if its name says so."""
    is_named = "depth" in name.lower()
    if is_deep_picture(first):
        return is_named or not _NOT_FRAME_WORDS.search(name.lower())
    is_wide = isinstance(first, np.ndarray) and first.dtype.kind in "iuf" and first.itemsize > 1
    return is_named and is_wide and len(sides := np.squeeze(first).shape) == 2 and min(sides) >= _SMALLEST_DEPTH


def as_depth(value: Any, read: Callable[[str], bytes]) -> bytes | Array:
    """An image file's bytes, or the source's own numbers [H, W]."""
    if not isinstance(value, np.ndarray) or value.ndim < 2 or np.ma.is_masked(value):
        return as_frame(value, read)
    planes = [value[..., 0]] * (value.shape[-1] == 1) + [value[0]] * (len(value) == 1) if value.ndim == 3 else [value]
    if not planes or planes[0].ndim != 2 or value.dtype.kind not in "iuf":
        raise BadFrame(f"it is {value.dtype} of shape {shape_text(value.shape)}, and depth is one number a pixel")
    images.check_size(*planes[0].shape)
    return planes[0]


def as_frame(value: Any, read: Callable[[str], bytes], white: int = 1) -> bytes | Array:
    """An image file's bytes, or uint8 [C, H, W]. `read` gives the content of a path, and floats run up to `white`."""
    if value is None or np.ma.is_masked(value):
        raise BadFrame("it is null")
    if is_path(value):
        return read(value.strip())
    if data := encoded(value):
        return data
    if not isinstance(value, np.ndarray):
        raise BadFrame("it is not an image, base64 text of one, or the path of one")
    if is_float(value) and value.ndim in (2, 3) and value.size:
        value = as_levels(value, white)
    if value.ndim not in (2, 3) or value.dtype.kind not in "iu":
        raise BadFrame(f"it is {value.dtype} of shape {shape_text(value.shape)}, not integers by height and width")
    if value.dtype != np.uint8 and not 0 <= value.min() <= value.max() <= 255:
        raise BadFrame("its values are not all between 0 and 255")
    frame = np.atleast_3d(np.asarray(value, np.uint8))
    if frame.shape[2] in _CHANNELS or (frame.shape[0] not in _CHANNELS and frame.shape[2] <= frame.shape[0]):
        frame = frame.transpose(2, 0, 1)
    images.check_size(*frame.shape[1:])
    return frame
