"""What a column's dtype remembers of its file.

Declared text stays text even where it looks like numbers. Times are integers in their file's own unit, by which files
are reconciled.
"""

import numpy as np

from rl_prep.core.arrays import Array

TEXT = np.dtype(object, metadata={"text": True})
_TICKS = {"day": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


def is_declared_text(values: Array) -> bool:
    return values.dtype.metadata == TEXT.metadata


def with_unit(values: Array, unit: str) -> Array:
    return values.view(np.dtype(values.dtype.str, metadata={"tick": _TICKS[unit]}))


def tick_of(values: Array) -> int | None:
    """The nanoseconds that a step of one stands for. None where the values are no times."""
    return values.dtype.metadata.get("tick") if values.dtype.metadata else None
