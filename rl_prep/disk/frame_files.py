"""The three kinds of file that hold frames: where a frame's bytes lie, and how they become pixels."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from copy import copy
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.disk import images
from rl_prep.disk.depth import METRES, in_metres
from rl_prep.disk.downloads import remember
from rl_prep.disk.folder import ListedFiles
from rl_prep.disk.mapped import Extent
from rl_prep.disk.orientation import upright
from rl_prep.disk.remote_file import RemoteFile
from rl_prep.disk.specs import ArrayFile, FrameFile, ImagesFile, Region, VideoFile
from rl_prep.disk.system import start_reading
from rl_prep.disk.workspace import Writer

BYTES = np.dtype(np.uint8)
_PLACE = np.dtype("<i8")
_REORDERED = 8  # frames that a codec may take in before it gives one out
_FRAMING_BYTES = 64  # that a container may put before a frame


def type_of(spec: FrameFile) -> np.dtype[Any]:
    """That of its decoded frames."""
    return METRES if spec.depth else BYTES


def turned(frame: Array, flipped: bool, bgr: bool) -> Array:
    """A frame [H, W, C] upside down, or with its red and blue swapped."""
    channels = [2, 1, 0, *range(3, frame.shape[2])] if bgr and frame.shape[2] in (3, 4) else range(frame.shape[2])
    return (frame[::-1] if flipped else frame).take(channels, 2)


class Frames(ABC):
    """One file. A frame's place is its number in that file."""

    region: Region | None = None  # the part of each frame that is shown

    def __init__(self, folder: ListedFiles, spec: FrameFile) -> None:
        self.folder, self.spec, self.remote = folder, spec, folder.remote.get(spec.file)

    def reserve_index(self) -> object:
        """Start downloading what `extents` needs."""
        return None

    def reserve(self, places: Array) -> object:
        """Start downloading what `decode` needs."""
        return self.remote and self.remote.reserve(*self.extents(places))

    def _downloaded(self, places: Array) -> list[memoryview] | None:
        file = self.remote and self.folder.file(self.spec.file)
        return file.read(*self.extents(places)) if isinstance(file, RemoteFile) else None

    @property
    def data(self) -> Array:
        return self.folder.map(self.spec.file)

    @abstractmethod
    def extents(self, places: Array) -> tuple[Array, Array]:
        """Where the bytes that each frame needs start and stop."""

    @abstractmethod
    def decode(self, places: Array, channels: int) -> Iterator[Array]:
        """Each frame as [H, W, at least `channels`]."""

    def shown(self, places: Array, channels: int) -> Iterator[Array]:
        """Each frame as `decode` gives it, but the right way round, and cut to the region."""
        spec, frames = self.spec, self.decode(places, channels)
        if spec.flipped or spec.bgr:
            frames = (turned(frame, spec.flipped, spec.bgr) for frame in frames)
        if self.region:
            top, bottom, left, right = self.region
            frames = (frame[top:bottom, left:right] for frame in frames)
        return frames

    @property
    def is_shown_as_stored(self) -> bool:
        is_turned = isinstance(self.spec, VideoFile) and self.spec.orientation != 1
        return not (self.spec.flipped or self.spec.bgr or self.region or is_turned)

    def within(self, region: Region) -> "Frames":
        file, (top, _, left, _) = copy(self), self.region or (0, 0, 0, 0)
        file.region = region[0] + top, region[1] + top, region[2] + left, region[3] + left
        return file

    def groups(self, places: Array) -> Array:
        """A number for each frame, which it shares with those that cannot be decoded apart from it."""
        return np.arange(len(places))


class Arrays(Frames):
    spec: ArrayFile

    @property
    def extent(self) -> Extent:
        return Extent(self.folder, self.spec.file, self.spec.count, self.spec.offset)

    def extents(self, places: Array) -> tuple[Array, Array]:
        size = prod(self.spec.shape) * type_of(self.spec).itemsize
        return self.spec.offset + places * size, self.spec.offset + (places + 1) * size

    def decode(self, places: Array, channels: int) -> Iterator[Array]:
        if (frames := self._downloaded(places)) is not None:
            return (
                np.frombuffer(frame, type_of(self.spec)).reshape(self.spec.shape).transpose(1, 2, 0) for frame in frames
            )
        array = self.extent.array(type_of(self.spec), self.spec.shape)
        return (array[place].transpose(1, 2, 0) for place in places.tolist())


class Images(Frames):
    """Encoded images end to end, and then their bounds."""

    _has_asked = False
    _bounds: Array | None = None  # of a remote file

    @property
    def _bound_bytes(self) -> int:
        return _PLACE.itemsize * (self.spec.count + 1)

    def reserve_index(self) -> object:
        return self.remote.cover(self.remote.size - self._bound_bytes) if self.remote and self._bounds is None else None

    def extents(self, places: Array) -> tuple[Array, Array]:
        if self.remote and self._bounds is None:
            self._bounds = self.remote.part(self.remote.size - self._bound_bytes).copy().view(_PLACE)
        bounds = self.data[-self._bound_bytes :].view(_PLACE) if self._bounds is None else self._bounds
        if not (self._has_asked or self.remote):  # a page fault there would bring in megabytes of frames with them
            self._has_asked = True
            start_reading(bounds)
        return bounds[places], bounds[places + 1]

    def encoded(self, places: Array) -> list[memoryview]:
        if (pictures := self._downloaded(places)) is not None:
            return pictures
        data, (starts, stops) = self.data.data, self.extents(places)  # a memoryview is quicker to slice
        return [data[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]

    def decode(self, places: Array, channels: int) -> Iterator[Array]:
        if depth := self.spec.depth:
            return (in_metres(images.decode_deep(picture), depth) for picture in self.encoded(places))
        return (images.decode(picture, channels) for picture in self.encoded(places))


def write_bounds(writer: Writer, bounds: Sequence[int]) -> None:
    """End a file of images."""
    writer.write(bytes(-writer.size % _PLACE.itemsize) + np.array(bounds, _PLACE).tobytes())


class Video(Frames):
    """av takes a while to import, so that waits until a video is read."""

    spec: VideoFile

    def reserve_index(self) -> object:
        return [self.folder.reserve(name) for name in (self.spec.index, self.spec.extents) if name]

    def reserve(self, places: Array) -> object:
        """Also what opening it reads: all but the frames, and the first few of those."""
        if not (self.remote and self.spec.extents):
            return None
        last = np.append(self.keys[1:], self.spec.count).take(self.groups(places)) - 1
        starts, stops = self.extents(places)[0], self.extents(np.minimum(places + _REORDERED, last))[1]
        first, end = self.extents(np.array([0, self.spec.count - 1]))[1].tolist()
        remember(self.remote.cover(0, first) + self.remote.cover(end))
        return self.remote.reserve(np.maximum(starts - _FRAMING_BYTES, 0), np.minimum(stops, self.remote.size))

    @property
    def index(self) -> Array:
        from rl_prep.disk.video import INDEX

        return Extent(self.folder, self.spec.index, self.spec.count).array(INDEX, ())

    @cached_property
    def keys(self) -> Array:
        from rl_prep.disk.video import key_frames

        return key_frames(self.index).astype(np.int32)

    def groups(self, places: Array) -> Array:
        return self.keys.searchsorted(places.astype(np.int32), side="right") - 1

    def extents(self, places: Array) -> tuple[Array, Array]:
        if self.spec.extents is None:
            return np.zeros_like(places), np.zeros_like(places)
        starts, stops = Extent(self.folder, self.spec.extents, self.spec.count).array(_PLACE, (2,))[places].T
        return starts, stops

    def decode(self, places: Array, channels: int) -> Iterator[Array]:
        """The orientation is the manifest's, not the file's: an older store states the size of unturned frames."""
        from rl_prep.disk.decoder_pool import borrowed

        stamps, wanted = self.index["pts"], list(zip(self.groups(places).tolist(), places.tolist(), strict=True))
        lasts, depth = dict(wanted), self.spec.depth
        with borrowed(self.folder, self.folder.file(self.spec.file), int(places[0])) as decoder:
            for group, place in wanted:
                frame = decoder.frame(stamps, place, self.keys[: group + 1], max(place, lasts[group]), bool(depth))
                yield upright(in_metres(frame[:, :, 0], depth) if depth else frame, self.spec.orientation)


def open_frames(folder: ListedFiles, spec: FrameFile) -> Frames:
    match spec:
        case ArrayFile():
            return Arrays(folder, spec)
        case ImagesFile():
            return Images(folder, spec)
        case VideoFile():
            return Video(folder, spec)
