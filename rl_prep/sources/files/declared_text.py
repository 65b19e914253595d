"""Columns that a source declares to be text. They stay text even where they look like numbers."""

import numpy as np

from rl_prep.core.arrays import Array

TEXT = np.dtype(object, metadata={"text": True})


def is_declared_text(values: Array) -> bool:
    return values.dtype.metadata == TEXT.metadata
