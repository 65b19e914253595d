"""System calls that Python does not offer in the form that is needed."""

import ctypes
import mmap
import os
import weakref
from pathlib import Path

import numpy as np

from rl_prep.core.arrays import Array

_SYNC_FILE_RANGE_WRITE = 2
_MAP_FAILED, _SPARE_BYTES = ctypes.c_void_p(-1).value, 16 << 20

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64

_growing: weakref.WeakValueDictionary[tuple[int, int], Array] = weakref.WeakValueDictionary()  # by device and inode


def map_file(path: Path) -> Array:
    """The file's bytes as a uint8 array. The map goes when the last view of it does.

    Python's `mmap` keeps a descriptor for each map, so a loader over a few thousand files would run out of them.
    """
    import pyarrow  # only here, so that --help answers at once

    with pyarrow.memory_map(os.fsencode(path)) as file:
        first = file.read_buffer(1)  # pyarrow has the disk start on whatever it is asked for, which would be megabytes
        return np.frombuffer(pyarrow.foreign_buffer(first.address, file.size(), first), np.uint8)


def map_growing(path: Path) -> Array:
    """As `map_file`, for a file that is only ever added to. The map reaches past the file's end, and serves again
    when the file has grown, so that its pages need not be faulted in anew."""
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        whole = _growing.get(key := (status.st_dev, status.st_ino))
        if whole is None or len(whole) < status.st_size:
            size = 2 * status.st_size + _SPARE_BYTES
            address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
            if address == _MAP_FAILED:
                raise OSError(code := ctypes.get_errno(), os.strerror(code), path)
            memory = (ctypes.c_uint8 * size).from_address(address)
            weakref.finalize(memory, _libc.munmap, ctypes.c_void_p(address), ctypes.c_size_t(size)).atexit = False
            whole = _growing[key] = np.frombuffer(memoryview(memory).toreadonly(), np.uint8)
    return whole[: status.st_size]


def growing_map(identity: tuple[int, int] | None) -> object:
    """The map that the file with this device and inode has, if any. It stays for as long as this is held."""
    return identity and _growing.get(identity)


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


def nearest_existing(path: Path) -> Path:
    """The path itself, or else the nearest folder above it that is there. It tells which disk the path will be on."""
    return next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists())
