"""System calls that Python does not offer in the form that is needed."""

import ctypes
import mmap
import os
from pathlib import Path

import numpy as np

from rl_prep.core.arrays import Array

_SYNC_FILE_RANGE_WRITE = 2

_libc = ctypes.CDLL(None, use_errno=True)


def map_file(path: Path) -> Array:
    """The file's bytes as a uint8 array. The map goes when the last view of it does.

    Python's `mmap` keeps a descriptor for each map, so a loader over a few thousand files would run out of them.
    """
    import pyarrow  # only here, so that --help answers at once

    with pyarrow.memory_map(os.fsencode(path)) as file:
        first = file.read_buffer(1)  # pyarrow has the disk start on whatever it is asked for, which would be megabytes
        return np.frombuffer(pyarrow.foreign_buffer(first.address, file.size(), first), np.uint8)


def start_writing(descriptor: int, offset: int, size: int) -> None:
    """Have the disk begin on these bytes now, so that the final sync has little to wait for. Linux only."""
    if hasattr(_libc, "sync_file_range"):
        _libc.sync_file_range(descriptor, ctypes.c_int64(offset), ctypes.c_int64(size), _SYNC_FILE_RANGE_WRITE)


def forget_written(descriptor: int) -> None:
    """Drop what has reached the disk from the page cache. Linux only."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def start_reading(data: Array) -> None:
    """Have the disk bring in just these bytes of a mapped file."""
    start = data.ctypes.data - data.ctypes.data % mmap.PAGESIZE
    _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(data.ctypes.data + data.nbytes - start), mmap.MADV_WILLNEED)
