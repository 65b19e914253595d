"""Memory for batches. Fresh pages cost about as much as filling them, so memory is used again, but only once
nothing refers to the batch that had it."""

import weakref
from collections import deque
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from rl_prep.core.arrays import Array

_SMALL = 1 << 20
_ALIGNED = 64  # so that the kernel writes whole cache lines
_MOST_IDLE = 16  # of one size
_SPARE_BYTES = 512 << 20  # of all the other sizes, when one has none left
_SIZE_BITS = 4  # sizes are rounded up to this many, so that near ones share their memory


def _plain(size: int) -> Array:
    memory = np.empty(size + _ALIGNED, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNED :][:size]


class Buffers:
    def __init__(self, allocate: Callable[[int], Array] = _plain) -> None:
        self._allocate = allocate
        self._idle: dict[int, deque[Array]] = {}

    def _new(self, size: int) -> Array:
        spare = _SPARE_BYTES
        for other, idle in reversed(list(self._idle.items())):  # the sizes that came last are spared first
            if (held := other * len(idle)) > spare:
                idle.clear()
            else:
                spare -= held
        return self._allocate(size)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = prod(shape) * dtype.itemsize
        if size < _SMALL:
            return np.empty(shape, dtype)
        step = 1 << (size.bit_length() - _SIZE_BITS)
        idle = self._idle.setdefault(rounded := -(-size // step) * step, deque(maxlen=_MOST_IDLE))
        try:
            memory = idle.pop()
        except IndexError:
            memory = self._new(rounded)
        # Through a memoryview, so that every view and tensor keeps `lease` alive, and not only `memory`.
        lease = np.frombuffer(memory.data, dtype, prod(shape))
        weakref.finalize(lease, idle.append, memory).atexit = False
        return lease.reshape(shape)
