"""How a task writes files: under a temporary name, hashed on the way, synced, then renamed."""

import os
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from rl_prep.core.arrays import Array, as_bytes
from rl_prep.core.tasks import tick, waiting_for_disk
from rl_prep.disk.manifest import FileEntry, Listing, hash_file
from rl_prep.disk.remote_file import File, RemoteFile
from rl_prep.disk.system import forget_written, start_writing

SCRATCH = "scratch/"  # files below this name serve the job alone, and are left out of its output

_WRITE_BEHIND = 8 << 20

Send = Callable[[str, Path, FileEntry], None]


class Writer:
    def __init__(self, file: BinaryIO, cached: bool) -> None:
        self._file, self._cached = file, cached
        self.hash = xxhash.xxh3_128()
        self.size = self._started = 0

    def write(self, data: bytes | Array) -> None:
        tick()
        flat = data if isinstance(data, bytes) else as_bytes(data)
        self.hash.update(flat)
        self._file.write(flat)
        self.size += len(flat)
        if self.size - self._started >= _WRITE_BEHIND:
            start_writing(self._file.fileno(), self._started, self.size - self._started)
            self._started = self.size
            if not self._cached:
                forget_written(self._file.fileno())

    def npy_header(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(self, header)


@contextmanager
def replacing(path: Path, sync: bool = True) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(temporary, "wb", buffering=1 << 18) as file:
            yield file
            file.flush()
            if sync:
                with waiting_for_disk():
                    os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


class Workspace:
    """The place where a job's files wait until all are done. It remembers what was written through it."""

    def __init__(self, root: Path, send: Send | None = None) -> None:
        """With `send`, each finished file goes there and leaves the disk, unless it is scratch."""
        self.root, self.send = root, send
        self.written: Listing = {}

    @contextmanager
    def create(self, name: str, cached: bool = True) -> Iterator[Writer]:
        """Without `cached`, the file leaves the page cache as it reaches the disk, and pushes out nothing else."""
        send = None if name.startswith(SCRATCH) else self.send
        with replacing(self.root / name, sync=not send) as file:
            writer = Writer(file, cached or bool(send))
            yield writer
        if send:
            try:
                with waiting_for_disk():
                    send(name, self.root / name, FileEntry(writer.size, writer.hash.hexdigest()))
            finally:
                (self.root / name).unlink()
        elif not cached:
            with open(self.root / name, "rb") as done:
                forget_written(done.fileno())
        self.written[name] = FileEntry(writer.size, writer.hash.hexdigest())

    @contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        """For a library that may seek in what it writes, so the hash comes afterwards. It is never sent."""
        with replacing(path := self.root / name) as file:
            yield file
        self.written[name] = FileEntry(path.stat().st_size, hash_file(path))

    def put(self, name: str, data: bytes) -> None:
        with self.create(name) as writer:
            writer.write(data)

    def save(self, name: str, array: Array) -> str:
        with self.create(name) as writer:
            writer.npy_header(array.dtype, array.shape)
            writer.write(array)
        return name

    def copy(self, name: str, source: File, size: int = sys.maxsize) -> None:
        """Its first `size` bytes."""
        with self.create(name) as writer:
            for chunk in source.chunks() if isinstance(source, RemoteFile) else _chunks(source):
                writer.write(chunk[: size - writer.size])
                tick(len(chunk) * isinstance(source, RemoteFile))

    def share(self, name: str, source: Path) -> None:
        """A second name for a file that is never written again. Where the disk cannot do that, a copy."""
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        try:
            os.link(source.resolve(), path)
        except OSError:
            self.copy(name, source)
        else:
            with open(path, "rb") as file, waiting_for_disk():
                os.fsync(file.fileno())
            self.written[name] = FileEntry(path.stat().st_size, hash_file(path))


def _chunks(path: Path) -> Iterator[bytes]:
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            yield chunk
