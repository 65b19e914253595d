"""The three kinds of file that hold frames: where a frame's bytes lie, and how they become pixels."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from math import prod

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.disk import images
from rl_prep.disk.folder import ListedFiles
from rl_prep.disk.mapped import Extent
from rl_prep.disk.orientation import upright
from rl_prep.disk.specs import ArrayFile, FrameFile, ImagesFile, VideoFile
from rl_prep.disk.system import start_reading
from rl_prep.disk.workspace import Writer

BYTES = np.dtype(np.uint8)
_PLACE = np.dtype("<i8")


def turned(frame: Array, flipped: bool, bgr: bool) -> Array:
    """A frame [H, W, C] upside down, or with its red and blue swapped."""
    channels = [2, 1, 0, *range(3, frame.shape[2])] if bgr and frame.shape[2] in (3, 4) else range(frame.shape[2])
    return (frame[::-1] if flipped else frame).take(channels, 2)


class Frames(ABC):
    """One file. A frame's place is its number in that file."""

    def __init__(self, folder: ListedFiles, spec: FrameFile) -> None:
        self.folder, self.spec = folder, spec

    @property
    def data(self) -> Array:
        return self.folder.map(self.spec.file)

    @abstractmethod
    def extents(self, places: Array) -> tuple[Array, Array]:
        """Where the bytes that each frame needs start and stop."""

    @abstractmethod
    def decode(self, places: Array, channels: int) -> Iterator[Array]:
        """Each frame as [H, W, at least `channels`]."""

    def groups(self, places: Array) -> Array:
        """A number for each frame, which it shares with those that cannot be decoded apart from it."""
        return np.arange(len(places))


class Arrays(Frames):
    spec: ArrayFile

    @property
    def extent(self) -> Extent:
        return Extent(self.folder, self.spec.file, self.spec.count, self.spec.offset)

    def extents(self, places: Array) -> tuple[Array, Array]:
        starts = self.spec.offset + places * prod(self.spec.shape)
        return starts, starts + prod(self.spec.shape)

    def decode(self, places: Array, channels: int) -> Iterator[Array]:
        array = self.extent.array(BYTES, self.spec.shape)
        return (array[place].transpose(1, 2, 0) for place in places.tolist())


class Images(Frames):
    """Encoded images end to end, and then their bounds."""

    _has_asked = False

    def extents(self, places: Array) -> tuple[Array, Array]:
        bounds = self.data[-_PLACE.itemsize * (self.spec.count + 1) :].view(_PLACE)
        if not self._has_asked:  # a page fault there would bring in megabytes of frames with them
            self._has_asked = True
            start_reading(bounds)
        return bounds[places], bounds[places + 1]

    def decode(self, places: Array, channels: int) -> Iterator[Array]:
        data, (starts, stops) = self.data.data, self.extents(places)  # a memoryview is quicker to slice
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            yield images.decode(data[start:stop], channels)


def write_bounds(writer: Writer, bounds: Sequence[int]) -> None:
    """End a file of images."""
    writer.write(bytes(-writer.size % _PLACE.itemsize) + np.array(bounds, _PLACE).tobytes())


class Video(Frames):
    """av takes a while to import, so that waits until a video is read."""

    spec: VideoFile

    @property
    def _index(self) -> Array:
        from rl_prep.disk.video import INDEX

        return Extent(self.folder, self.spec.index, self.spec.count).array(INDEX, ())

    @cached_property
    def _keys(self) -> Array:
        from rl_prep.disk.video import key_frames

        return key_frames(self._index).astype(np.int32)

    def groups(self, places: Array) -> Array:
        return self._keys.searchsorted(places.astype(np.int32), side="right") - 1

    def extents(self, places: Array) -> tuple[Array, Array]:
        if self.spec.extents is None:
            return np.zeros_like(places), np.zeros_like(places)
        starts, stops = Extent(self.folder, self.spec.extents, self.spec.count).array(_PLACE, (2,))[places].T
        return starts, stops

    def decode(self, places: Array, channels: int) -> Iterator[Array]:
        """The orientation is the manifest's, not the file's: an older store states the size of unturned frames."""
        from rl_prep.disk.decoder_pool import borrowed

        stamps, wanted = self._index["pts"], list(zip(self.groups(places).tolist(), places.tolist(), strict=True))
        lasts = dict(wanted)
        with borrowed(self.folder, self.folder.file(self.spec.file), int(places[0])) as decoder:
            for group, place in wanted:
                frame = decoder.frame(stamps, place, self._keys[: group + 1], max(place, lasts[group]))
                yield upright(frame, self.spec.orientation)


def open_frames(folder: ListedFiles, spec: FrameFile) -> Frames:
    match spec:
        case ArrayFile():
            return Arrays(folder, spec)
        case ImagesFile():
            return Images(folder, spec)
        case VideoFile():
            return Video(folder, spec)
