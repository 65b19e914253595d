"""Asking the disk for exactly the bytes that some rows need, all at once, before they are read.

A page fault fetches half a megabyte or more around its page, and waits for it. Naming the ranges first avoids both,
but takes a system call a range, which would slow cached data. So a few rows are touched now and then, and ranges are
named only from when that reaches the disk until the process stops reading from it. `mincore` cannot replace the
touching, since it calls every page cached in a file that the user may not write.
"""

import ctypes
import os
import resource
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from rl_prep.core.arrays import Array

_PROBED_ROWS = 8
_PROBE_EVERY, _QUIET_AFTER = 0.05, 1.0  # seconds


@dataclass(frozen=True)
class Mapped:
    """Ranges of bytes inside mapped files, which stay mapped for as long as the `owners` live."""

    addresses: Array
    sizes: Array
    owners: Sequence[object]


def _reads() -> int:
    """It grows whenever this process reads from a disk or waits for a page."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock + usage.ru_majflt


class _DiskWatch:
    def __init__(self) -> None:
        self._reads, self._busy_until = 0, 0.0
        self.asking = threading.Lock()  # a disk serves one thread's requests faster than those of two in turns

    def is_busy(self) -> bool:
        if self._busy_until and (reads := _reads()) != self._reads:
            self._saw(reads)
        elif time.monotonic() > self._busy_until:
            self._busy_until = 0.0
        return bool(self._busy_until)

    def _saw(self, reads: int) -> None:
        self._reads, self._busy_until = reads, time.monotonic() + _QUIET_AFTER

    def probe(self, ranges: Mapped) -> bool:
        before, byte = _reads(), ctypes.create_string_buffer(1)
        for address in ranges.addresses[ranges.sizes > 0].tolist():
            ctypes.memmove(byte, address, 1)  # unlike `string_at`, it lets go of the GIL
            if (reads := _reads()) != before:
                self._saw(reads)
                return True
        return False


_watch = _DiskWatch()
os.register_at_fork(after_in_child=partial(_DiskWatch.__init__, _watch))


def disk_is_busy() -> bool:
    """Whether rows were found missing from the page cache, and reading has gone on since."""
    return _watch.is_busy()


def wait_for(rows: Array, find: Callable[[Array], Mapped]) -> None:
    """Bring real rows in without the GIL, for code that would hold it while it waited for their pages."""
    if disk_is_busy():
        from rl_prep.core.compiled import touch

        ranges = find(rows)
        touch(ranges.addresses, np.ascontiguousarray(ranges.sizes), np.zeros(1, np.uint8))


class ReadAhead:
    """One for each stream."""

    _next_probe = 0.0

    def ask(self, rows: Array, find: Callable[[Array], Mapped]) -> None:
        """`rows` may hold padding. `find` gives the ranges of real rows."""
        if not (is_busy := disk_is_busy()) and time.monotonic() < self._next_probe:
            return
        if not len(rows := rows[rows >= 0]):
            return
        if is_busy or _watch.probe(find(rows[:: -(-len(rows) // _PROBED_ROWS)])):
            from rl_prep.core.compiled import will_need

            ranges = find(rows)
            with _watch.asking:
                will_need(ranges.addresses, np.ascontiguousarray(ranges.sizes))
        else:
            self._next_probe = time.monotonic() + _PROBE_EVERY
