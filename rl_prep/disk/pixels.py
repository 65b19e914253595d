"""Changing the layout and the size of one uint8 frame."""

import numpy as np

from rl_prep.core.arrays import Array, Size

_FEW_PIXELS = 4096  # NumPy moves a byte at a time, which below this is quicker than importing Numba


def resized(frame: Array, size: Size) -> Array:
    """[H, W, C] at another size, within one level of Pillow's bilinear filter."""
    import torch  # only here, so that commands which never resize start quickly

    pixels = torch.from_numpy(np.require(frame, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
    return torch.nn.functional.interpolate(pixels, size, mode="bilinear", antialias=True)[0].permute(1, 2, 0).numpy()


def _in_proportion(frame: Array, size: Size, cover: bool) -> Array:
    """Scaled to cover `size` or to fit inside it, and then cut, or padded with black, around its middle."""
    scale = (max if cover else min)(wanted / own for wanted, own in zip(size, frame.shape[:2], strict=True))
    height, width = (max(round(own * scale), 1) for own in frame.shape[:2])
    scaled = frame if frame.shape[:2] == (height, width) else resized(frame, (height, width))
    top, left = abs(height - size[0]) // 2, abs(width - size[1]) // 2
    if cover:
        return scaled[top : top + size[0], left : left + size[1]]
    padded = np.zeros((*size, frame.shape[2]), np.uint8)
    padded[top : top + height, left : left + width] = scaled
    return padded


def fit(frame: Array, out: Array, how: str = "stretch") -> None:
    """Put the first C channels of a frame [H, W, any] into the contiguous `out` [C, h, w], resizing as needed."""
    channels, height, width = out.shape
    if frame.shape[:2] != (height, width):
        size = height, width
        frame = resized(frame, size) if how == "stretch" else _in_proportion(frame, size, cover=how == "crop")
    if frame.shape[2] == channels == 3 and frame.flags.c_contiguous and height * width >= _FEW_PIXELS:
        from rl_prep.core.compiled import split_colours

        split_colours(frame.ctypes.data, out.reshape(3, -1))
    else:
        out[...] = frame[:, :, :channels].transpose(2, 0, 1)
