"""Pages of remote folders that are kept on this machine's disk, for all its processes.

Each folder has one sparse file: its bytes where they would lie, and then a sum for each page. A process checks a page
against its sum before it first uses it, so what a power cut has lost is downloaded again.

Nothing is taken from a folder that is open. A shuffle wants each page as often as any other, so the first that fit
serve as well as any, and an address that was handed out stays good. Room is made by removing the other folders.
"""

import fcntl
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.progress import warn
from rl_prep.disk.read_ahead import Mapped, ReadAhead
from rl_prep.disk.system import map_file

PAGE = 4096
_SUM = np.dtype("<u8")
_OVERHEAD = 4 * PAGE  # that a write may take for its sums, and for the file system's own records
_CHECKED_PAGES = 4096


def cache_home() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "rl-prep"
    return Path(os.environ.get("RL_PREP_CACHE") or usual).expanduser().absolute()


def _sums(pages: Array) -> Array:
    """Not 0, which stands for a page that is absent."""
    sums: Array = pages.view(_SUM).sum(1, _SUM) + _SUM.type(0x9E3779B97F4A7C15)
    return sums


def _taken(status: os.stat_result) -> int:
    return status.st_blocks * 512


@contextmanager
def _counter(folder: Path) -> Iterator[int]:
    """The locked file that holds the bytes in use."""
    descriptor = os.open(folder / "used", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child that was forked meanwhile would keep it
        os.close(descriptor)


class DiskCache:
    def __init__(self, name: str, size: int, bound: int) -> None:
        """`size` is that of the folder's bytes, in whole pages. `bound` holds for all folders together."""
        self.bound, self.has_room, self._size = bound, True, size
        self._folder, self._ahead = cache_home() / "remote", ReadAhead()
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        with _counter(self._folder) as counter:
            if (path := self._folder / f"{name}.pages").exists() and _taken(path.stat()) > bound:
                _remove_if_unused(path)
            self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            weakref.finalize(self, os.close, self._file)
            fcntl.flock(self._file, fcntl.LOCK_SH)
            os.ftruncate(self._file, size + size // PAGE * _SUM.itemsize)
            os.utime(self._file)
            os.pwrite(counter, self._make_room(0).to_bytes(8), 0)
            mapped = map_file(path)
        self.data, self._sums = mapped[:size], mapped[size:].view(_SUM)
        self._sound = np.zeros(size // PAGE, bool)

    def _make_room(self, size: int) -> int:
        """Returns the bytes that are then in use."""
        files = {path: path.stat() for path in self._folder.glob("*.pages")}
        used = PAGE + sum(map(_taken, files.values()))
        for path in sorted(files, key=lambda path: files[path].st_mtime):
            if used + size > self.bound and _remove_if_unused(path):
                used -= _taken(files[path])
        return used

    def _mapped(self, pages: Array) -> Mapped:
        return Mapped(self.data.ctypes.data + pages * PAGE, np.full(len(pages), PAGE), [self])

    def has(self, pages: Array) -> Array:
        if not (found := self._sound.take(pages)).all():
            written = pages[~found & (self._sums.take(pages) != 0)]
            self._ahead.ask(written, self._mapped)
            for start in range(0, len(written), _CHECKED_PAGES):
                some = written[start : start + _CHECKED_PAGES]
                self._sound[some[self._sums.take(some) == _sums(self.data.reshape(-1, PAGE).take(some, 0))]] = True
            found = self._sound.take(pages)
        self._ahead.ask(pages[found], self._mapped)
        return found

    def keep(self, first: int, data: Array) -> None:
        """Whole pages, from the page `first` on, if there is room."""
        try:
            with _counter(self._folder) as counter:
                used, needed = int.from_bytes(os.pread(counter, 8, 0)), len(data) * 257 // 256 + _OVERHEAD
                used = used if used + needed <= self.bound else self._make_room(needed)
                self.has_room = used + needed <= self.bound
                if self.has_room:
                    before, sums = _taken(os.fstat(self._file)), _sums(data.reshape(-1, PAGE))
                    is_whole = os.pwrite(self._file, data.data, first * PAGE) == len(data)
                    os.pwrite(self._file, sums.data, self._size + first * _SUM.itemsize)
                    self._sound[first : first + len(sums)] |= is_whole
                    used += _taken(os.fstat(self._file)) - before
                os.pwrite(counter, used.to_bytes(8), 0)
        except OSError as error:
            self.has_room, had_room = False, self.has_room
            if had_room:
                warn(f"Nothing more is kept in {self._folder} ({error.strerror}). RL_PREP_CACHE names another folder.")


def _remove_if_unused(path: Path) -> bool:
    with open(path, "rb") as file, suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()
        return True
    return False
