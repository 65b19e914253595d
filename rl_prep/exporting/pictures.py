"""A camera's frames as an export shows them, and as the files that lie in a table."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from rl_prep.core.arrays import Array
from rl_prep.core.tasks import tick
from rl_prep.disk import images
from rl_prep.disk.camera import Camera
from rl_prep.disk.frame_files import Images
from rl_prep.disk.pixels import fit
from rl_prep.disk.specs import Field

JPEG_QUALITY = 95


def is_whole(camera: Camera) -> bool:
    """Whether one picture of an export shows just the camera's own channels."""
    return camera.is_depth or camera.channels == 3


def with_channels(frames: Array, field: Field, axis: int) -> Array:
    """Those that the field shows. Grey has the same in all three."""
    assert field.channels
    if frames.shape[axis] == field.shape[2] and field.channels == (0, field.shape[2]):
        return frames
    return frames.take(np.resize(np.arange(*field.channels), field.shape[2]), axis)


def frames_of(camera: Camera, field: Field, rows: Array) -> Iterator[Array]:
    """Each as a contiguous [H, W, C]."""
    for frame in camera.decode(rows):
        tick()
        if frame.shape[:2] != field.shape[:2]:
            fit(frame, resized := np.empty(camera.shape, camera.dtype), camera.fit)
            frame = resized.transpose(1, 2, 0)
        yield np.ascontiguousarray(with_channels(frame, field, 2))


def levels_of(frame: Array) -> Array:
    """How often each of the 256 levels of red comes, then those of green, then those of blue."""
    return np.array(Image.fromarray(frame).histogram())


def _encoded(frames: Iterator[Array], loss: images.Loss | None) -> Iterator[bytes]:
    for frame in frames:
        if loss is None:
            yield images.encode_exactly(frame)
        else:
            loss.add(frame, images.decode(jpeg := images.encode_jpeg(frame, JPEG_QUALITY), 3))
            yield jpeg


def pictures_of(camera: Camera, field: Field, rows: Array, loss: images.Loss | None) -> Iterator[bytes]:
    """The store's own files where those will do. The others are JPEG if there is a `loss` to add to, else exact."""
    loss = None if camera.is_depth else loss
    for file, run, places in camera.stored(rows):
        own = file.encoded(places) if isinstance(file, Images) and camera.channels == 3 else []
        try:
            is_usable = bool(own) and all(map(images.is_plain_rgb, own))
        except images.BadFrame:  # decoding names its episode and step
            is_usable = False
        yield from map(bytes, own) if is_usable else _encoded(frames_of(camera, field, rows[run]), loss)
