"""A camera for windows that come in the order of their rows. The frames that batches share are decoded once."""

import threading

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.streams import Addresses, Stream, addresses_in
from rl_prep.disk.camera import Camera

_BLOCK_BYTES = 128 << 20


class _Block:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.frames: Array | None = None


class DecodedOnce(Stream):
    """Decodes a block of rows when one of them is first wanted. In a video, blocks begin at key frames if they can."""

    is_camera = True

    def __init__(self, camera: Camera, rows: range, batch_size: int) -> None:
        self.name, self.dtype, self.is_depth, self._camera = camera.name, camera.dtype, camera.is_depth, camera
        most = max(_BLOCK_BYTES // camera.row_bytes, batch_size)
        cheap = rows.start + np.flatnonzero(camera.cheap_starts(np.arange(rows.start, rows.stop)))
        cheap, starts = np.append(cheap, rows.stop), [rows.start]
        while starts[-1] < rows.stop:
            following = cheap[cheap.searchsorted(min(starts[-1] + batch_size, rows.stop))]
            starts.append(min(int(following), starts[-1] + most))
        self._starts = np.array(starts)
        self._blocks = [_Block() for _ in starts[:-1]]

    @property
    def shape(self) -> tuple[int, ...]:
        return self._camera.shape

    def _frames(self, number: int) -> Array:
        block = self._blocks[number]
        with block.lock:
            if block.frames is None:
                block.frames = self._camera.take(np.arange(*self._starts[number : number + 2]))
            return block.frames

    def adopt(self, other: "DecodedOnce") -> None:
        """Take over the blocks that `other`, which starts at the same row, has decoded."""
        for number, block in enumerate(other._blocks[: len(self._blocks)]):
            if np.array_equal(self._starts[number : number + 2], other._starts[number : number + 2]):
                self._blocks[number].frames, block.frames = block.frames, None

    def forget_before(self, row: int) -> None:
        for number in reversed(range(int(self._starts.searchsorted(row, side="right")) - 1)):
            if self._blocks[number].frames is None:
                break
            self._blocks[number].frames = None

    def locate(self, rows: Array) -> Addresses:
        if len(rows) and not self._starts[0] <= rows.min() <= rows.max() < self._starts[-1]:
            raise IndexError("A row lies outside the task.")
        numbers = self._starts.searchsorted(rows, side="right") - 1
        values, owners = np.empty(len(rows), np.int64), []
        for number in np.unique(numbers)[::-1].tolist():  # another thread is likely at work on the first
            owners.append(frames := self._frames(number))
            values[numbers == number] = addresses_in(frames).values[rows[numbers == number] - self._starts[number]]
        return Addresses(values, owners)

    def read(self, rows: Array, out: Array) -> None:
        self._camera.read(rows, out)
