"""Compact shards as JPEG: encoding frames, foreseeing their size, and measuring what is lost."""

from collections.abc import Iterable, Iterator, Sequence

import msgspec
import numpy as np
import simplejpeg

from rl_prep.core.arrays import Array
from rl_prep.core.messages import count, size_text
from rl_prep.core.ranges import Ranges
from rl_prep.disk import images
from rl_prep.disk.camera import Camera
from rl_prep.disk.frame_files import write_bounds
from rl_prep.disk.specs import ImagesFile
from rl_prep.disk.workspace import Workspace

_SAMPLED_FRAMES = 32
_MEASURE_EVERY = 16
_BOUND_BYTES = 8


class Loss(msgspec.Struct):
    """Over the frames that were decoded again. Errors are in levels, from 0 to 255."""

    frames: int = 0
    mean_errors: float = 0  # summed over those frames
    largest: int = 0

    def add(self, frame: Array, jpeg: bytes) -> None:
        errors = np.abs(images.decode(jpeg, 3).transpose(2, 0, 1)[: len(frame)].astype(np.int16) - frame)
        self.frames, self.mean_errors = self.frames + 1, self.mean_errors + float(errors.mean())
        self.largest = max(self.largest, int(errors.max()))


class Encoded(msgspec.Struct):
    files: list[ImagesFile]
    loss: Loss


def fits_jpeg(camera: Camera) -> bool:
    return camera.channels in (1, 3) and not camera.is_depth


def encode(frame: Array, quality: int) -> bytes:
    """From [1 or 3, H, W]. Colour keeps its full resolution. Unlike Pillow's encoder, this one releases the GIL."""
    colours = ("RGB", "444") if len(frame) == 3 else ("GRAY", "Gray")
    return bytes(simplejpeg.encode_jpeg(np.ascontiguousarray(frame.transpose(1, 2, 0)), quality, *colours))


def bytes_a_frame(camera: Camera, rows: Ranges, quality: int) -> int:
    """An estimate, from frames that are spread evenly over the rows."""
    spread = np.unique(np.linspace(0, len(rows) - 1, _SAMPLED_FRAMES).astype(np.int64))
    sizes = [len(encode(camera.take(row), quality)) for row in rows.locate(spread)[1]]
    return sum(sizes) // len(sizes) + _BOUND_BYTES


def _encoded(frames: Iterable[Array], quality: int, loss: Loss) -> Iterator[bytes]:
    for number, frame in enumerate(frames):
        jpeg = encode(frame, quality)
        if number % _MEASURE_EVERY == 0:
            loss.add(frame, jpeg)
        yield jpeg


def _size_with(jpeg: bytes, bounds: list[int]) -> int:
    return bounds[-1] + len(jpeg) + _BOUND_BYTES * (len(bounds) + 2)


def write_jpegs(space: Workspace, stem: str, frames: Iterable[Array], quality: int, most_bytes: int) -> Encoded:
    """Into as many files as it takes to keep each within `most_bytes`, unless one frame is larger."""
    written = Encoded([], Loss())
    jpegs = _encoded(frames, quality, written.loss)
    coming = next(jpegs, None)
    while coming is not None:
        file, bounds = f"{stem}-{len(written.files):03d}.images", [0]
        with space.create(file) as writer:
            while coming is not None and (not writer.size or _size_with(coming, bounds) <= most_bytes):
                writer.write(coming)
                bounds.append(writer.size)
                coming = next(jpegs, None)
            write_bounds(writer, bounds)
        written.files.append(ImagesFile(file=file, count=len(bounds) - 1))
    return written


def describe(name: str, quality: int, losses: Sequence[Loss], size: int, raw_size: int) -> str:
    frames = sum(loss.frames for loss in losses)
    mean, largest = sum(loss.mean_errors for loss in losses) / frames, max(loss.largest for loss in losses)
    return (
        f"{name!r} takes {size_text(size)} as JPEG of quality {quality}, where raw frames would take "
        f"{size_text(raw_size)} ({raw_size / size:.1f} times as much). On {count(frames, 'frame')}, the error is "
        f"{mean:.2f} levels of 255 on average, and at most {largest}."
    )
