"""Compiling loops with Numba, and those over bare addresses, which the caller must have checked.

Numba takes most of a second to import, so this module is imported where it is first needed.
"""

import mmap
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
import xxhash
from llvmlite import ir
from numba import types
from numba.core import cgutils, sigutils
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.extending import intrinsic

from rl_prep.core.arrays import Array

CACHE_LINE = 64
# An ordinary store first fetches its line from memory. From this size on, a batch would not stay in the caches anyway.
STREAMED = 8 << 20

_BYTE_POINTER, _WORD, _LINE = ir.IntType(8).as_pointer(), ir.IntType(32), ir.VectorType(ir.IntType(64), CACHE_LINE // 8)
_PAGE, _WILL_NEED = mmap.PAGESIZE, mmap.MADV_WILLNEED
_MOST_ADVISED = 128 << 10  # Linux cuts longer advice to the disk's largest request, which may be as small as this
_madvise = types.ExternalFunction("madvise", types.intc(types.int64, types.int64, types.intc))


class _Compiled(CPUDispatcher):  # type: ignore[misc]
    """A function whose code is cached where that works, under a name of its own for each signature and CPU.

    With `cache=True`, Numba numbers those files in a shared index. Two processes can take the same number, and one
    then runs the other's code. Numba also fails the call where the cache cannot be read or written.
    """

    def _cache_for(self, arguments: tuple[Any, ...]) -> Any:
        function = self.py_func
        used = {str(getattr(value, "__module__", "")) for value in function.__globals__.values()}
        sources = [Path(str(sys.modules[name].__file__)) for name in sorted(used) if name.startswith("rl_prep.")]
        facts = (numba.__version__, self.targetctx.codegen().magic_tuple(), arguments, *map(Path.read_bytes, sources))
        renamed = FunctionType(function.__code__, function.__globals__)
        renamed.__qualname__ = f"{function.__name__}-{xxhash.xxh3_64_hexdigest(repr(facts).encode())}"
        return FunctionCache(renamed)

    def compile(self, signature: Any) -> Any:
        arguments, cache, found = tuple(sigutils.normalize_signature(signature)[0]), None, None
        with global_compiler_lock:
            if arguments in self.overloads:
                return self.overloads[arguments].entry_point
            with suppress(Exception):  # a damaged file raises whatever unpickling it does
                cache = self._cache_for(arguments)
                found = cache.load_overload(arguments, self.targetctx)
            if found is not None:
                self.targetctx.insert_user_function(found.entry_point, found.fndesc, [found.library])
                self.add_overload(found)
                return found.entry_point
            entry_point = super().compile(signature)
            if cache is not None:
                with suppress(Exception):
                    cache.flush()  # replaces a damaged index
                    cache.save_overload(arguments, self.overloads[arguments])
            return entry_point


def compiled(function: Callable[..., None]) -> Any:
    """Without fastmath, the multiply and the add stay apart, so every machine gives the same bits."""
    return _Compiled(function, targetoptions={"nopython": True, "nogil": True})


@intrinsic
def pointer(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], _BYTE_POINTER)

    return types.CPointer(types.uint8)(types.int64), emit


@intrinsic
def copy_bytes(typing: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, source = (builder.inttoptr(address, _BYTE_POINTER) for address in arguments[:2])
        cgutils.raw_memcpy(builder, target, source, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """A hint, which is harmless at any address."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, _WORD, _WORD, _WORD])
        call = builder.module.declare_intrinsic("llvm.prefetch", [_BYTE_POINTER], kind)
        builder.call(call, [builder.inttoptr(arguments[0], _BYTE_POINTER), _WORD(0), _WORD(2), _WORD(1)])

    return types.void(types.int64), emit


@intrinsic
def _stream_line(typing: Any, target: Any, source: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, source = (builder.inttoptr(address, _LINE.as_pointer()) for address in arguments)
        store = builder.store(builder.load(source, align=1), target, align=CACHE_LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([_WORD(1)]))

    return types.void(types.int64, types.int64), emit


@intrinsic
def fence(typing: Any) -> Any:
    """Other threads are sure to see streamed bytes only after this."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


@compiled
def stream_bytes(target: int, source: int, size: int) -> None:
    """Copy without fetching the target's whole lines into the caches."""
    start = min(-target % CACHE_LINE, size)
    stop = size - (size - start) % CACHE_LINE
    if start:
        copy_bytes(target, source, start)
    for line in range(start, stop, CACHE_LINE):
        _stream_line(target + line, source + line)
    if stop < size:
        copy_bytes(target + stop, source + stop, size - stop)


@compiled
def copy_rows(addresses: Array, out: Array) -> None:
    """Fill uint8 `out` [N, bytes] from N addresses."""
    size, is_streamed = out.shape[1], out.size >= STREAMED and out.shape[1] >= 16 * CACHE_LINE
    for row in range(len(addresses)):
        if is_streamed:
            stream_bytes(np.int64(out.ctypes.data) + row * size, addresses[row], size)
        else:
            copy_bytes(np.int64(out.ctypes.data) + row * size, addresses[row], size)
    fence()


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


@compiled
def touch(addresses: Array, sizes: Array, sink: Array) -> None:
    """Read a byte of each page of these ranges. Adding them to `sink` keeps the compiler from leaving that out."""
    for place in range(len(addresses)):
        data = numba.carray(pointer(addresses[place]), sizes[place])
        for offset in range(0, len(data) + _PAGE - 1 if len(data) else 0, _PAGE):
            sink[0] += data[min(offset, len(data) - 1)]
