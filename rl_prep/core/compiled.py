"""Compiling loops with Numba, and those over bare addresses, which the caller must have checked.

Numba takes most of a second to import, so this module is imported where it is first needed.
"""

import mmap
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rl_prep.core.arrays import Array

BYTE_POINTER = ir.IntType(8).as_pointer()

_PAGE, _WILL_NEED = mmap.PAGESIZE, mmap.MADV_WILLNEED
_MOST_ADVISED = 128 << 10  # Linux cuts longer advice to the disk's largest request, which may be as small as this
_madvise = types.ExternalFunction("madvise", types.intc(types.int64, types.int64, types.intc))


def compiled(function: Callable[..., None]) -> Any:
    """Without fastmath, the multiply and the add stay apart, so every machine gives the same bits."""
    try:
        return numba.njit(nogil=True, cache=True)(function)
    except RuntimeError:  # neither the package's folder nor the user's cache can be written
        return numba.njit(nogil=True)(function)


@intrinsic
def pointer(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], BYTE_POINTER)

    return types.CPointer(types.uint8)(types.int64), emit


@intrinsic
def copy_bytes(typing: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, source = (builder.inttoptr(address, BYTE_POINTER) for address in arguments[:2])
        cgutils.raw_memcpy(builder, target, source, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@compiled
def copy_rows(addresses: Array, out: Array) -> None:
    """Fill uint8 `out` [N, bytes] from N addresses."""
    size = out.shape[1]
    for row in range(len(addresses)):
        copy_bytes(np.int64(out.ctypes.data) + row * size, addresses[row], size)


@compiled
def will_need(addresses: Array, sizes: Array) -> None:
    """Have the system start reading these ranges of mapped files. Those that touch the one before are joined to it."""
    place = 0
    while place < len(addresses):
        start, stop = addresses[place] // _PAGE * _PAGE, addresses[place] + sizes[place]
        place += 1
        while place < len(addresses) and start <= addresses[place] <= stop:
            stop = max(stop, addresses[place] + sizes[place])
            place += 1
        for piece in range(start, stop, _MOST_ADVISED):
            _madvise(piece, min(stop - piece, _MOST_ADVISED), np.intc(_WILL_NEED))
