"""Encoded images: recognising, measuring, decoding and encoding them."""

import io
import warnings
from collections.abc import Sequence

import msgspec
import numpy as np
import simplejpeg
from PIL import Image

from rl_prep.core.arrays import Array
from rl_prep.core.messages import count

MOST_PIXELS = 8192 * 8192
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")

_JPEG = b"\xff\xd8\xff"
_MAGIC = (_JPEG, b"\x89PNG\r\n\x1a\n", b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*")
_ENDINGS = (b"\xff\xd9", b"IEND\xaeB`\x82")
# Pillow hands some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")


class BadFrame(Exception):
    """Says what is wrong with a frame. The caller knows which frame it is."""


class Loss(msgspec.Struct):
    """What a codec changed, over the frames that were decoded again. Errors are in levels, from 0 to 255."""

    frames: int = 0
    mean_errors: float = 0  # summed over those frames
    largest: int = 0

    def add(self, frame: Array, decoded: Array) -> None:
        errors = np.maximum(frame, decoded) - np.minimum(frame, decoded)
        self.frames, self.mean_errors = self.frames + 1, self.mean_errors + int(errors.sum()) / errors.size
        self.largest = max(self.largest, int(errors.max()))


def describe_loss(losses: Sequence[Loss]) -> str:
    frames = sum(loss.frames for loss in losses)
    mean, largest = sum(loss.mean_errors for loss in losses) / frames, max(loss.largest for loss in losses)
    return f"On {count(frames, 'frame')}, the error is {mean:.2f} levels of 255 on average, and at most {largest}."


def is_image(head: bytes) -> bool:
    webp = head.startswith(b"RIFF") and head[8:12] == b"WEBP"
    return head.startswith(_MAGIC) or webp or (head.startswith(b"BM") and head[6:10] == bytes(4))


def check_size(height: int, width: int) -> None:
    if not 0 < height * width <= MOST_PIXELS:
        raise BadFrame(f"it is {height}x{width}, and the limit is {MOST_PIXELS:,} pixels (8192x8192)")


def _open(data: bytes | memoryview) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(bytes(data)), formats=_FORMATS)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise BadFrame(f"it is beyond the limit of {MOST_PIXELS:,} pixels (8192x8192)") from None
    except (OSError, ValueError, SyntaxError):
        raise BadFrame("it is not a readable JPEG, PNG, WebP, BMP, GIF or TIFF image") from None
    check_size(image.height, image.width)
    return image


def header(data: bytes) -> tuple[int, int, str]:
    """Height, width and Pillow's mode."""
    if data.startswith(_JPEG):
        try:
            height, width, _, _ = simplejpeg.decode_jpeg_header(data)
        except (ValueError, KeyError):
            pass
        else:
            check_size(height, width)
            return height, width, "RGB"
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        image = _open(data)
    return image.height, image.width, image.mode


def is_deep(mode: str) -> bool:
    """Whether the pixels have more than 8 bits, as depth maps do. Turning them into RGB would clip them."""
    return mode.startswith(("I", "F"))


def measure(data: bytes, is_depth: bool = False) -> tuple[int, int]:
    """Height and width. Only an image that lacks its format's closing bytes is decoded, to see if it was cut."""
    height, width, mode = header(data)
    if is_deep(mode) and not is_depth:
        raise BadFrame("it has more than 8 bits a pixel, like a depth map, and RGB would clip it")
    if is_depth and not (is_deep(mode) and data.endswith(_ENDINGS)):
        decode_deep(data)
    elif data.startswith(_MAGIC[:2]) and not data.endswith(_ENDINGS):
        decode(data, 3)
    return height, width


def is_plain_rgb(data: bytes | memoryview) -> bool:
    """Whether other programs, which follow a picture's mode and its EXIF, see the same pixels as `decode`."""
    image = _open(data)
    return (
        image.mode == "RGB" and image.format in ("JPEG", "PNG") and "exif" not in image.info and "xmp" not in image.info
    )


def encode_jpeg(frame: Array, quality: int) -> bytes:
    """From [H, W, 1 or 3]. Colour keeps its full resolution. Unlike Pillow's encoder, this one releases the GIL."""
    colours = ("RGB", "444") if frame.shape[2] == 3 else ("GRAY", "Gray")
    return bytes(simplejpeg.encode_jpeg(np.ascontiguousarray(frame), quality, *colours))


def encode_exactly(frame: Array) -> bytes:
    """RGB [H, W, 3] as PNG, or float32 [H, W, 1] as TIFF."""
    if frame.shape[2] == 3:
        Image.fromarray(frame).save(file := io.BytesIO(), "PNG", compress_level=3)
    else:
        Image.fromarray(frame[:, :, 0]).save(file := io.BytesIO(), "TIFF", compression="tiff_adobe_deflate")
    return file.getvalue()


def decode_deep(data: bytes | memoryview) -> Array:
    """[H, W], with the file's own numbers."""
    if not is_deep((image := _open(data)).mode):
        raise BadFrame("it has only 8 bits a pixel, and the other pictures of this camera are depth")
    try:
        return np.asarray(image)
    except (OSError, ValueError, SyntaxError) as error:
        raise BadFrame(f"its data is damaged ({error})") from None


def decode(data: bytes | memoryview, channels: int) -> Array:
    """uint8 [H, W, channels], with Pillow's pixels."""
    if channels == 3 and data[:3] == _JPEG:
        try:
            if simplejpeg.decode_jpeg_header(data)[2] in ("YCbCr", "Gray"):
                pixels: Array = simplejpeg.decode_jpeg(data, "RGB")
                return pixels
        except (ValueError, KeyError) as error:
            # Pillow would paint the lost part grey and say nothing.
            if ("Corrupt" in str(error) and "extraneous" not in str(error)) or "Premature" in str(error):
                raise BadFrame(f"its data is damaged ({error})") from None
    try:
        return np.asarray(_open(data).convert("RGB" if channels == 3 else "RGBA"))
    except (OSError, ValueError, SyntaxError) as error:
        raise BadFrame(f"its data is damaged ({error})") from None
