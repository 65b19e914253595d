"""A camera as a stream of uint8 frames [C, H, W], whether its files hold images, arrays or video."""

from collections import deque
from collections.abc import Iterator, Sequence
from copy import copy
from functools import cached_property
from itertools import chain

import numpy as np

from rl_prep.core.arrays import Array, Size
from rl_prep.core.episodes import Episodes
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import listing, shape_text
from rl_prep.core.ranges import Parts, spans
from rl_prep.core.streams import Addresses, Stream, addresses_in
from rl_prep.disk.folder import ListedFiles
from rl_prep.disk.frame_files import BYTES, Arrays, Frames, open_frames, turned
from rl_prep.disk.images import BadFrame
from rl_prep.disk.mapped import MappedRows, RemoteRows
from rl_prep.disk.pixels import fit
from rl_prep.disk.read_ahead import Mapped, ReadAhead, wait_for
from rl_prep.disk.specs import CameraSpec

# Rows `row` to `row + count` show the frames from `frame` on, counted through all the camera's files.
FRAME_RUNS = np.dtype([("row", "<i8"), ("frame", "<i8"), ("count", "<i8")])

_PIECE_BYTES = 32 << 20


def frame_runs(rows: Array, frames: Array, counts: Array) -> Array:
    runs = np.empty(len(rows), FRAME_RUNS)
    runs["row"], runs["frame"], runs["count"] = rows, frames, counts
    return runs


class Camera(Stream):
    dtype, is_camera = BYTES, True

    def __init__(self, folder: ListedFiles, spec: CameraSpec, episodes: Episodes, recorded: int = 0) -> None:
        """The last `recorded` rows have the last frames, which the spec's table of rows does not list."""
        self.name, self.channels, self.sizes, self.files = spec.name, spec.channels, spec.sizes, len(spec.files)
        self.kinds = {str(file.__struct_config__.tag) for file in spec.files}
        self.resized = spec.resized  # whether the frames come at another size than the source's, as far as is known
        self._size: Size | None = None
        self.fit = "stretch"  # how a frame of another aspect ratio is brought to that size
        self._files, self._episodes = [open_frames(folder, file) for file in spec.files], episodes
        self._ahead, self.is_remote = ReadAhead(), any(file.remote for file in self._files)
        self._parts = Parts([file.count for file in spec.files])
        runs = folder.array(spec.rows) if spec.rows else np.empty(0, FRAME_RUNS)
        if recorded:
            last = np.array([[episodes.stops[-1] - recorded], [self._parts.starts[-1] - recorded], [recorded]])
            runs = np.concatenate([runs, frame_runs(*last)])
        self._rows, self._frames, self._counts = (np.ascontiguousarray(runs[name]) for name in FRAME_RUNS.names or ())

    @staticmethod
    def joined(name: str, cameras: Sequence["Camera"], rows: Sequence[int], episodes: Episodes) -> "Camera":
        """Cameras with the same channels end to end, each with its number of rows."""
        joined = cameras[0].at_size(None, "stretch")
        joined.name, joined._episodes = name, episodes
        joined.sizes = list(dict.fromkeys(size for camera in cameras for size in camera.sizes))
        joined.kinds = {kind for camera in cameras for kind in camera.kinds}
        joined.resized = any(camera.resized for camera in cameras)
        joined.is_remote = any(camera.is_remote for camera in cameras)
        joined._files = [file for camera in cameras for file in camera._files]
        joined._parts, joined.files = Parts([file.spec.count for file in joined._files]), len(joined._files)
        frames = Parts([camera._parts.starts[-1] for camera in cameras]).starts
        joined._rows = np.concatenate(
            [camera._rows + first for camera, first in zip(cameras, Parts(rows).starts, strict=False)]
        )
        joined._frames = np.concatenate(
            [camera._frames + first for camera, first in zip(cameras, frames, strict=False)]
        )
        joined._counts = np.concatenate([camera._counts for camera in cameras])
        return joined

    def at_size(self, size: Size | None, how: str) -> "Camera":
        camera = copy(self)
        camera._size, camera.fit, camera.resized = size, how, self.resized or size is not None
        for cached in ("padding", "_bare"):
            vars(camera).pop(cached, None)
        return camera

    @property
    def shape(self) -> tuple[int, int, int]:
        if self._size is None and len(self.sizes) > 1:
            raise DataError(
                f"The frames of {self.name!r} have different sizes ({listing(map(shape_text, self.sizes), 4)}). "
                f"Bring them to one with --resize, such as --resize {shape_text(self.sizes[0])}."
            )
        return self.channels, *(self._size or self.sizes[0])

    @cached_property
    def _bare(self) -> MappedRows | RemoteRows | None:
        extents = [file.extent for file in self._files if isinstance(file, Arrays) and file.spec.shape == self.shape]
        if len(extents) < len(self._files):
            return None
        return (RemoteRows if self.is_remote else MappedRows)(extents, BYTES, self.shape)

    @property
    def is_decoded(self) -> bool:
        """Whether files on this machine hold the frames just as they are wanted."""
        return isinstance(self._bare, MappedRows)

    def _numbers(self, rows: Array) -> Array:
        runs = self._rows.searchsorted(rows, side="right") - 1
        offsets = rows - self._rows[runs]
        if ((offsets < 0) | (offsets >= self._counts[runs])).any():
            raise IndexError(f"Camera {self.name!r} has no frame for some of the rows.")
        numbers: Array = self._frames[runs] + offsets
        return numbers

    def locate(self, rows: Array) -> Addresses | None:
        return self._bare.locate(self._numbers(rows)) if self._bare else None

    def _stretches(self, rows: Array) -> Iterator[tuple[Frames, slice, Array]]:
        """Each run of rows that lie in one file: the file, the run, and the places of its frames."""
        parts, places = self._parts.locate(self._numbers(rows))
        runs = list(spans(np.diff(parts) != 0)) if len(rows) else []
        coming = [self._files[parts[start]].reserve_index() for start, _ in runs] if self.is_remote else []
        for start, stop in runs:
            yield self._files[parts[start]], slice(start, stop), places[start:stop]
        del coming

    def _in_file_order(self, rows: Array) -> Array:
        """The slots of the real rows, sorted by where their frames lie."""
        real = np.flatnonzero(rows >= 0)
        slots: Array = real[np.argsort(self._numbers(rows[real]), kind="stable")]
        return slots

    def _mapped(self, rows: Array) -> Mapped:
        if isinstance(self._bare, MappedRows):
            return self._bare.mapped(self._numbers(rows))
        addresses, sizes, owners = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64), []
        for file, run, places in self._stretches(rows[self._in_file_order(rows)]):
            owners.append(data := file.data)
            starts, stops = np.clip(file.extents(places), 0, len(data))
            addresses[run], sizes[run] = data.ctypes.data + starts, stops - starts
        return Mapped(addresses, sizes, owners)

    def read_ahead(self, rows: Array) -> None:
        if not self.is_remote:
            self._ahead.ask(rows, self._mapped)

    def reserve(self, rows: Array) -> object:
        if not (self.is_remote and len(rows)):
            return None
        if isinstance(self._bare, RemoteRows):
            return self._bare.reserve(self._numbers(rows[rows >= 0]))
        return [file.reserve(places) for file, _, places in self._stretches(np.unique(rows[rows >= 0]))]

    def _reserving(self, rows: Array) -> Iterator[Array]:
        """The rows in pieces, each of which is downloaded while the one before is decoded."""
        file = next(file for file in self._files if file.remote)
        step = max(_PIECE_BYTES * file.spec.count // max(file.folder.files[file.spec.file].size, 1), 1)
        held: deque[object] = deque([self.reserve(rows[:step])], maxlen=2)
        for start in range(0, len(rows), step):
            held.append(self.reserve(rows[start + step : start + 2 * step]))
            yield rows[start : start + step]

    def read(self, rows: Array, out: Array) -> None:
        """Each frame is decoded once, however often it is wanted."""
        out[rows < 0] = 0
        if isinstance(self._bare, RemoteRows):
            out[rows >= 0] = self._bare.take(self._numbers(rows[rows >= 0]))
            return
        if not len(order := self._in_file_order(rows)):
            return
        rows, slots = rows[order], order.tolist()
        if "images" in self.kinds and not self.is_remote:
            wait_for(rows, self._mapped)
        same = list(spans(np.diff(self._numbers(rows)) != 0))
        for (start, stop), frame in zip(same, self.decode(rows[[start for start, _ in same]]), strict=True):
            fit(frame, first := out[slots[start]], self.fit)
            for slot in slots[start + 1 : stop]:
                out[slot] = first

    def decode(self, rows: Array) -> Iterator[Array]:
        """Each row's frame as [H, W, at least C] at its own size. Rows in order let a video be decoded in order."""
        done = 0
        for file, _, places in chain.from_iterable(
            map(self._stretches, self._reserving(rows) if self.is_remote else [rows])
        ):
            spec = file.spec
            try:
                for frame in file.decode(places, self.channels):
                    yield turned(frame, spec.flipped, spec.bgr) if spec.flipped or spec.bgr else frame
                    done += 1
            except BadFrame as problem:
                raise DataError(
                    f"Cannot decode {self.name!r} at {self._episodes.place(int(rows[done]))}, from "
                    f"{spec.source or spec.file}: {problem}. Repair the source, or build without that "
                    "episode (--exclude). `rl-prep verify` tells whether the store itself was damaged."
                ) from None

    def cheap_starts(self, rows: Array) -> Array:
        """For each row, whether decoding can begin there without decoding the frames of rows before it again."""
        cheap = np.ones(len(rows), bool)
        for file, run, places in self._stretches(rows):
            cheap[run][1:] = np.diff(file.groups(places)) != 0
        return cheap

    def pictures(self, pictures: Array) -> Stream:
        """uint8 [N, H, W, C] from elsewhere, as a stream of frames like this camera's."""
        return _Pictures(self, pictures)


class _Pictures(Stream):
    dtype, is_camera = BYTES, True

    def __init__(self, camera: Camera, pictures: Array) -> None:
        self.name, self._camera, self._pictures = camera.name, camera, pictures

    @property
    def shape(self) -> tuple[int, ...]:
        size, camera = self._pictures.shape[1:3], self._camera
        if not camera.resized and size != camera.sizes[0]:
            raise OptionError(
                f"The pool's pictures are {shape_text(size)}, but the frames of {self.name!r} are "
                f"{shape_text(camera.sizes[0])}. Bring both to one size with --resize."
            )
        return camera.shape

    def read(self, rows: Array, out: Array) -> None:
        for row, slot in zip(rows.tolist(), out, strict=True):
            fit(self._pictures[row], slot, self._camera.fit)
        out[rows < 0] = 0

    def locate(self, rows: Array) -> Addresses:
        return addresses_in(self.take(rows))
