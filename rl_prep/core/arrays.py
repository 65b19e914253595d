"""Names for the types that every module passes around, and an array's bytes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Size = tuple[int, int]  # height and width
Sizes = Size | dict[str, Size]  # for all cameras, or by their names, where "" stands for the others
Json = dict[str, Any]


def as_bytes(array: Array) -> memoryview:
    """Without a copy, where it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
