"""Compact shards as JPEG: encoding frames, foreseeing their size, and measuring what is lost."""

from collections.abc import Iterable, Iterator, Sequence

import msgspec
import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.messages import size_text
from rl_prep.core.ranges import Ranges
from rl_prep.disk.camera import Camera
from rl_prep.disk.frame_files import write_bounds
from rl_prep.disk.images import Loss, decode, describe_loss, encode_jpeg
from rl_prep.disk.specs import ImagesFile
from rl_prep.disk.workspace import Workspace

_SAMPLED_FRAMES = 32
_MEASURE_EVERY = 16
_BOUND_BYTES = 8


class Encoded(msgspec.Struct):
    files: list[ImagesFile]
    loss: Loss


def fits_jpeg(camera: Camera) -> bool:
    return camera.channels in (1, 3) and not camera.is_depth


def bytes_a_frame(camera: Camera, rows: Ranges, quality: int) -> int:
    """An estimate, from frames that are spread evenly over the rows."""
    spread = np.unique(np.linspace(0, len(rows) - 1, _SAMPLED_FRAMES).astype(np.int64))
    sizes = [len(encode_jpeg(camera.take(row).transpose(1, 2, 0), quality)) for row in rows.locate(spread)[1]]
    return sum(sizes) // len(sizes) + _BOUND_BYTES


def _encoded(frames: Iterable[Array], quality: int, loss: Loss) -> Iterator[bytes]:
    for number, frame in enumerate(frames):
        jpeg = encode_jpeg(pixels := frame.transpose(1, 2, 0), quality)
        if number % _MEASURE_EVERY == 0:
            loss.add(pixels, decode(jpeg, 3)[:, :, : len(frame)])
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
    return (
        f"{name!r} takes {size_text(size)} as JPEG of quality {quality}, where raw frames would take "
        f"{size_text(raw_size)} ({raw_size / size:.1f} times as much). {describe_loss(losses)}"
    )
