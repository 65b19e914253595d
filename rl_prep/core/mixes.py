"""A padded mix: sources whose vectors have different widths, and some of which lack a camera."""

from collections.abc import Sequence

import msgspec
import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.streams import Stream


class Own(msgspec.Struct, omit_defaults=True, frozen=True):
    """What one source has of a stream: so many of a vector's first values. For a camera, the width is 1 or 0."""

    width: int
    dimensions: tuple[str, ...] = ()


def masks(owns: Sequence[Own], stream: Stream) -> Array:
    """For each source, which of a vector's values are real, or whether it has the camera."""
    widths = np.array([own.width for own in owns])
    return widths > 0 if stream.is_camera else np.arange(stream.shape[0]) < widths[:, None]


class Narrowed(Stream):
    """A padded column as one of its sources has it."""

    def __init__(self, column: Stream, own: Own) -> None:
        self.describe_as(column, column.name)
        self.dimensions, self._column, self._width = own.dimensions, column, own.width

    @property
    def shape(self) -> tuple[int, ...]:
        return (self._width,)

    def read(self, rows: Array, out: Array) -> None:
        out[...] = self._column.take(rows)[:, : self._width]
