"""A plan says what goes under each key of a batch. Recipes make plans, and the executor fills them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import TypeVar

import numpy as np

from rl_prep.core.arrays import Array, Size
from rl_prep.core.streams import PADDING, Stream

A = TypeVar("A")
B = TypeVar("B")

Aliases = Mapping[str, str]  # batch keys that hold the very tensor of an earlier key
Scaler = Callable[[Array], tuple[Array, Array]]  # gives the center and the spread for some rows


@dataclass(frozen=True)
class Crop:
    """The part of each sample's frames to keep. Where it reaches past a frame's edge, the edge is repeated."""

    corners: Array  # [B, 2]: top and left
    size: Size


@dataclass
class Read:
    """Some rows [B, ...] of a stream, and what to do to them on the way."""

    stream: Stream
    rows: Array
    dtype: type | None = None  # for a column, the type to give it
    fill: float | None = None  # for a column, what stands at PADDING in place of the stream's own padding
    crop: Crop | None = None  # for a camera
    minus: Array | None = None  # for a column, [B, ...] to subtract
    periods: Array | None = None  # with `minus`, a full turn for each dimension that is an angle, and else 0
    scale: Scaler | None = None  # for a column, what to subtract next and then to divide by
    stacked: bool = False  # whether the last axis of `rows` is joined to a frame's channels, or a vector's last axis
    _values: Array | None = field(default=None, init=False)  # cached_property has one lock for all threads in 3.11

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.stream.shape if self.crop is None else (self.stream.shape[0], *self.crop.size)

    @property
    def shape(self) -> tuple[int, ...]:
        row = self.row_shape
        if not self.stacked:
            return *self.rows.shape, *row
        *samples, stack = self.rows.shape
        if self.stream.is_camera:
            return *samples, stack * row[0], *row[1:]
        return *samples, *row[:-1], stack * prod(row[-1:])

    @property
    def is_bulk(self) -> bool:
        """Whether it is left to the kernel: frames, and derived values in their own type."""
        return self.stream.is_camera or (self.stream.derived and self.dtype is None and not self.stacked)

    @property
    def is_bfloat16(self) -> bool:
        return self.stream.is_bfloat16 and self.dtype is None

    @property
    def values(self) -> Array:
        """Read once, also where the recipe computes with them first. Frames are whole, and uint8."""
        if self._values is None:
            self._values = self._read()
        return self._values

    def unscaled(self) -> Array:
        values = self.stream.take(self.rows)
        if self.minus is not None:
            values = values - self.minus
        if self.periods is not None:  # the short way round
            is_angle = self.periods > 0
            turns = np.round(np.where(is_angle, values, 0) / np.where(is_angle, self.periods, 1))
            values = values - turns * self.periods
        return values

    def _read(self) -> Array:
        values = self.unscaled()
        if self.scale is not None:
            center, spread = self.scale(self.rows)
            values = (values - center) / spread
        values = values.astype(self.dtype or self.stream.dtype, copy=False)
        if self.fill is not None or (self.scale is not None and not self.stream.padding.any()):
            values[self.rows < 0] = self.fill or 0  # constant padding is not scaled
        if self.stacked and self.stream.is_camera:
            return values.reshape(*self.rows.shape[:-1], -1, *values.shape[-2:])
        if self.stacked:
            return (np.moveaxis(values, self.rows.ndim - 1, -2) if self.stream.shape else values).reshape(self.shape)
        return values

    def __getitem__(self, samples: slice) -> "Read":
        """For frames and other bulk reads, which have no `minus`."""
        crop = self.crop and Crop(self.crop.corners[samples], self.crop.size)
        return Read(self.stream, self.rows[samples], crop=crop, stacked=self.stacked)


Keys = dict[str, Array | Read]  # what a recipe computes itself, such as masks and labels, is a plain array


@dataclass(frozen=True)
class Finish:
    """A last step in Python. It gets the filled batch, with uint8 frames, and the values of its own `reads`."""

    call: Callable[[dict[str, Array], list[Array]], dict[str, Array]]
    reads: Sequence[Read]


@dataclass(frozen=True)
class Plan:
    keys: Keys
    finish: Finish | None = None

    def __or__(self, keys: Keys) -> "Plan":
        return replace(self, keys=self.keys | keys)

    @property
    def bulk(self) -> dict[str, Read]:
        return {key: part for key, part in self.keys.items() if isinstance(part, Read) and part.is_bulk}

    @property
    def pictures(self) -> dict[str, Read]:
        return {key: read for key, read in self.bulk.items() if read.stream.is_camera}

    @property
    def frames(self) -> dict[str, Read]:
        """The pictures that are normalized, which depth is not."""
        return {key: read for key, read in self.pictures.items() if not read.stream.is_depth}


def around(anchors: Array, offsets: Array, starts: Array, stops: Array, repeat: bool = False) -> tuple[Array, Array]:
    """The rows [B, K] at `offsets` [K] from `anchors` [B], and a mask of those from `starts` to before `stops`.

    A row outside is PADDING, or with `repeat` the nearest one inside.
    """
    rows = anchors[:, None] + offsets
    inside = np.minimum(np.maximum(rows, starts[:, None]), stops[:, None] - 1)
    valid = inside == rows
    return (inside if repeat else np.where(valid, rows, PADDING)), valid


def convert(batch: Mapping[str, A], change: Callable[[A], B], aliases: Aliases) -> dict[str, B]:
    """Change each value, so that an alias still shares its value afterwards."""
    changed: dict[str, B] = {}
    for key, value in batch.items():
        changed[key] = changed[aliases[key]] if key in aliases else change(value)
    return changed
