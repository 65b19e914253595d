"""Reading .npy files on any thread.

NumPy parses a header with `ast`, whose depth counter all threads share in Python 3.11. Two parses at once can end in
"AST constructor recursion depth mismatch", so every header is parsed here, under one lock.
"""

import io
import os
import threading
from functools import lru_cache
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

Header = tuple[tuple[int, ...], bool, np.dtype[Any]]  # the shape, whether the order is Fortran's, and the type

MOST_HEADER_BYTES = 1 << 16

_parsing = threading.Lock()
# A child that is forked in the middle of a parse would otherwise find the lock taken for good.
os.register_at_fork(before=_parsing.acquire, after_in_parent=_parsing.release, after_in_child=_parsing.release)


@lru_cache(1024)  # parsing takes longer than the rest of reading a small array
def _parse(header: bytes, is_version_1: bool) -> Header:
    parse = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
    try:
        with _parsing:
            shape, fortran, dtype = parse(io.BytesIO(header), max_header_size=MOST_HEADER_BYTES)
    except (ValueError, SyntaxError, TokenError) as error:
        raise ValueError("an array's header is corrupt") from error
    if min(shape, default=0) < 0:
        raise ValueError("an array's shape is corrupt")
    return shape, fortran, dtype


def read_header(stream: IO[bytes]) -> Header:
    """The stream is left at the first value."""
    is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
    size = stream.read(2 if is_version_1 else 4)
    return _parse(size + stream.read(min(int.from_bytes(size, "little"), MOST_HEADER_BYTES)), is_version_1)


def load_array(path: Path) -> "np.memmap[Any, Any]":
    """A .npy file, mapped for reading."""
    with _parsing:
        return np.lib.format.open_memmap(path, "r")
