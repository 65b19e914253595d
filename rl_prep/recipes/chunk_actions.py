"""Relative actions: some dimensions of a chunk's actions, less those of the state at the chunk's own row."""

import re
from math import prod
from typing import Any

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.errors import OptionError
from rl_prep.core.messages import count
from rl_prep.core.options import whole
from rl_prep.core.streams import Stream


def _span(text: str) -> range:
    found = re.fullmatch(r"\s*(\d{1,6})(?:-(\d{1,6}))?\s*", text)
    if not found or not (span := range(int(found[1]), int(found[2] or found[1]) + 1)):
        raise ValueError(text)
    return span


def parse_dimensions(value: Any) -> tuple[int, ...]:
    """From `0-5,7`, or from a list of numbers."""
    if isinstance(value, str):
        value = [dimension for part in value.split(",") for dimension in _span(part)]
    if not (dimensions := {whole("A dimension of --relative", dimension) for dimension in value}):
        raise ValueError(value)
    return tuple(sorted(dimensions))


class Relative:
    def __init__(self, dimensions: tuple[int, ...], state: Stream, action: Stream) -> None:
        if action.dtype.kind != "f":
            raise OptionError(f"--relative needs continuous actions, but {action.name!r} has integers. Leave it out.")
        for role, column in (("state", state), ("action", action)):
            if len(column.shape) > 1:
                raise OptionError(
                    f"--relative needs vectors, but the {role} {column.name!r} is {list(column.shape)}. Leave it out."
                )
            if dimensions[-1] >= (size := prod(column.shape)):
                raise OptionError(
                    f"--relative names dimension {dimensions[-1]}, but the {role} {column.name!r} has only "
                    f"{count(size, 'dimension')}. Give numbers from 0 to {size - 1}."
                )
        self._dimensions, self._state, self._action = list(dimensions), state, action
        self._dtype = np.result_type(state.dtype, action.dtype, np.float32)

    def origins(self, rows: Array) -> Array:
        """What to subtract from the chunks of these rows: [B, 1, ...], and 0 in the other dimensions."""
        origins = np.zeros((len(rows), prod(self._action.shape)), self._dtype)
        states = self._state.take(rows).reshape(len(rows), prod(self._state.shape))
        origins[:, self._dimensions] = states[:, self._dimensions]
        return origins.reshape(len(rows), 1, *self._action.shape)
