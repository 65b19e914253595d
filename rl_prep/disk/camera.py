"""A camera as a stream of frames [C, H, W], whether its files hold images, arrays or video."""

from collections import deque
from collections.abc import Iterator, Sequence
from copy import copy
from functools import cached_property
from itertools import chain, repeat

import numpy as np

from rl_prep.core.arrays import Array, Size
from rl_prep.core.episodes import Episodes
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import listing, shape_text
from rl_prep.core.ranges import Parts, Ranges, spans
from rl_prep.core.streams import PADDING, Addresses, Stream, addresses_in
from rl_prep.disk.folder import ListedFiles
from rl_prep.disk.frame_files import BYTES, Arrays, Frames, open_frames, type_of
from rl_prep.disk.images import BadFrame
from rl_prep.disk.mapped import MappedRows, RemoteRows
from rl_prep.disk.pixels import fit
from rl_prep.disk.read_ahead import Mapped, ReadAhead, wait_for
from rl_prep.disk.runs import BLACK, FRAME_RUNS, Runs, frame_runs
from rl_prep.disk.specs import CameraSpec, Region

_PIECE_BYTES = 32 << 20


class Camera(Stream):
    """In a padded mix, the rows of a source that lacks it are black, and have no frame in any file."""

    is_camera = True

    def __init__(self, folder: ListedFiles, spec: CameraSpec, episodes: Episodes, recorded: int = 0) -> None:
        """The last `recorded` rows have the last frames, which the spec's table of rows does not list."""
        self.name, self.channels, self.sizes, self._episodes = spec.name, spec.channels, spec.sizes, episodes
        self.dtype, self.is_depth = type_of(spec.files[0]), bool(spec.files[0].depth)
        self.resized = spec.resized  # whether the frames come at another size than the source's, as far as is known
        self._size: Size | None = None
        self.fit = "stretch"  # how a frame of another aspect ratio is brought to that size
        self._ahead = ReadAhead()
        runs = folder.array(spec.rows) if spec.rows else np.empty(0, FRAME_RUNS)
        if recorded:
            last = np.array(
                [[episodes.stops[-1] - recorded], [sum(file.count for file in spec.files) - recorded], [recorded]]
            )
            runs = np.concatenate([runs, frame_runs(*last)])
        self._lay_out([open_frames(folder, file) for file in spec.files], Runs.of(runs))

    def _lay_out(self, files: list[Frames], runs: Runs) -> None:
        self._files, self.files, self._parts = files, len(files), Parts([file.spec.count for file in files])
        self._runs, self._has_black = runs, bool((runs.firsts < 0).any())
        self.kinds = {str(file.spec.__struct_config__.tag) for file in files}
        self.is_remote = any(file.remote for file in files)

    def _like(self, name: str, episodes: Episodes) -> "Camera":
        camera = self.at_size(None, "stretch")
        camera.name, camera._episodes = name, episodes
        return camera

    @staticmethod
    def joined(name: str, cameras: Sequence["Camera | None"], rows: Sequence[int], episodes: Episodes) -> "Camera":
        """Cameras with the same channels end to end, each with its number of rows. None stands for black."""
        real = [camera for camera in cameras if camera]
        joined = real[0]._like(name, episodes)
        joined.sizes = list(dict.fromkeys(size for camera in real for size in camera.sizes))
        joined.resized = any(camera.resized for camera in real)
        runs = [
            own._runs if own else Runs(*np.array([[0], [BLACK], [count]]))
            for own, count in zip(cameras, rows, strict=True)
        ]
        frames = Parts([camera._parts.starts[-1] if camera else 0 for camera in cameras]).starts
        joined._lay_out(
            [file for camera in real for file in camera._files], Runs.joined(runs, Parts(rows).starts, frames)
        )
        return joined

    def edited(self, name: str, rows: Runs, episodes: Episodes, region: Region | None) -> "Camera":
        """For a store whose `rows` lead to this one's."""
        camera = self._like(name, episodes)
        camera._lay_out([file.within(region) for file in self._files] if region else self._files, rows.then(self._runs))
        camera.sizes = [(region[1] - region[0], region[3] - region[2])] if region else self.sizes
        return camera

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
        whole = (file for file in self._files if isinstance(file, Arrays) and not file.region)
        if len(extents := [file.extent for file in whole if file.spec.shape == self.shape]) < len(self._files):
            return None
        return (RemoteRows if self.is_remote else MappedRows)(extents, self.dtype, self.shape)

    @property
    def is_decoded(self) -> bool:
        """Whether files on this machine hold the frames just as they are wanted."""
        return isinstance(self._bare, MappedRows)

    @property
    def black_rows(self) -> Array:
        is_black = self._runs.firsts < 0
        return Ranges(self._runs.rows[is_black], self._runs.counts[is_black]).numbers()

    def with_frames(self, rows: Array) -> Array:
        """The same rows, with PADDING in place of those that are black."""
        if not self._has_black:
            return rows
        is_black = np.zeros(rows.shape, bool)
        is_black[rows >= 0] = self._runs.numbers(rows[rows >= 0]) < 0
        return np.where(is_black, PADDING, rows)

    def locate(self, rows: Array) -> Addresses | None:
        if not self._bare:
            return None
        numbers = self._runs.numbers(rows)
        if not self._has_black:
            return self._bare.locate(numbers)
        found, values = self._bare.locate(numbers[numbers >= 0]), np.full(len(rows), self.padding.ctypes.data)
        values[numbers >= 0] = found.values
        return Addresses(values, [found.owners, self.padding])

    def _stretches(self, rows: Array) -> Iterator[tuple[Frames | None, slice, Array]]:
        """Each run of rows that lie in one file, or are black: the file, the run, and the places of its frames."""
        parts, places = self._parts.locate(self._runs.numbers(rows))
        runs = list(spans(np.diff(parts) != 0)) if len(rows) else []
        files = [self._files[parts[start]] if parts[start] >= 0 else None for start, _ in runs]
        _held = [file.reserve_index() for file in files if file] if self.is_remote else []
        for file, (start, stop) in zip(files, runs, strict=True):
            yield file, slice(start, stop), places[start:stop]

    def _in_file_order(self, rows: Array) -> Array:
        """The slots of the real rows, sorted by where their frames lie."""
        real = np.flatnonzero(rows >= 0)
        slots: Array = real[np.argsort(self._runs.numbers(rows[real]), kind="stable")]
        return slots

    def _mapped(self, rows: Array) -> Mapped:
        if isinstance(self._bare, MappedRows):
            return self._bare.mapped((numbers := self._runs.numbers(rows))[numbers >= 0])
        addresses, sizes, owners = np.zeros(len(rows), np.int64), np.zeros(len(rows), np.int64), []
        for file, run, places in self._stretches(rows[self._in_file_order(rows)]):
            if file:
                owners.append(data := file.data)
                starts, stops = np.clip(file.extents(places), 0, len(data))
                addresses[run], sizes[run] = data.ctypes.data + starts, stops - starts
        return Mapped(addresses, sizes, owners)

    def read_ahead(self, rows: Array) -> None:
        if not self.is_remote:
            self._ahead.ask(rows, self._mapped)

    def reserve(self, rows: Array) -> object:
        if not (self.is_remote and len(rows := rows[self.with_frames(rows) >= 0])):
            return None
        if isinstance(self._bare, RemoteRows):
            return self._bare.reserve(self._runs.numbers(rows))
        return [file.reserve(places) for file, _, places in self._stretches(np.unique(rows)) if file]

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
        rows = self.with_frames(rows)
        out[rows < 0] = 0
        if isinstance(self._bare, RemoteRows):
            out[rows >= 0] = self._bare.take(self._runs.numbers(rows[rows >= 0]))
            return
        if not len(order := self._in_file_order(rows)):
            return
        rows, slots = rows[order], order.tolist()
        if "images" in self.kinds and not self.is_remote:
            wait_for(rows, self._mapped)
        same = list(spans(np.diff(self._runs.numbers(rows)) != 0))
        for (start, stop), frame in zip(same, self.decode(rows[[start for start, _ in same]]), strict=True):
            fit(frame, first := out[slots[start]], self.fit)
            for slot in slots[start + 1 : stop]:
                out[slot] = first

    def decode(self, rows: Array) -> Iterator[Array]:
        """Each row's frame as [H, W, at least C] at its own size. Rows in order let a video be decoded in order."""
        done, pieces = 0, self._reserving(rows) if self.is_remote else [rows]
        for file, _, places in chain.from_iterable(map(self._stretches, pieces)):
            if file is None:
                yield from repeat(np.zeros((*self.sizes[0], self.channels), self.dtype), len(places))
                done += len(places)
                continue
            try:
                for frame in file.shown(places, self.channels):
                    yield frame
                    done += 1
            except BadFrame as problem:
                raise DataError(
                    f"Cannot decode {self.name!r} at {self._episodes.place(int(rows[done]))}, from "
                    f"{file.spec.source or file.spec.file}: {problem}. Repair the source, or build without that "
                    "episode (--exclude). `rl-prep verify` tells whether the store itself was damaged."
                ) from None

    def stored(self, rows: Array) -> Iterator[tuple[Frames | None, slice, Array]]:
        """Each run of rows in one file, and their places there. A file that shows them changed is None."""
        is_unresized = self.sizes == [self.shape[1:]]
        for file, run, places in self._stretches(rows):
            yield file if is_unresized and file and file.is_shown_as_stored else None, run, places

    def cheap_starts(self, rows: Array) -> Array:
        """For each row, whether decoding can begin there without decoding the frames of rows before it again."""
        cheap = np.ones(len(rows), bool)
        for file, run, places in self._stretches(rows):
            if file:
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
