"""A stream has one value for each row. Columns, cameras and pools of goals are all streams."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.ranges import Parts

BFLOAT16 = "bfloat16"
PADDING = -1  # the row that stands for a stream's padding value


@dataclass(frozen=True)
class Addresses:
    """Where some rows lie in memory. The `values` are only good for as long as the `owners` live."""

    values: Array
    owners: Sequence[object]


def addresses_in(array: Array) -> Addresses:
    """Those of a contiguous array's own rows."""
    return Addresses(array.ctypes.data + np.arange(len(array)) * (prod(array.shape[1:]) * array.itemsize), [array])


def float32_ruins(values: Array) -> bool:
    """Whether rounding moves a value by a half or more, or joins neighbours that lie a thousandth apart."""
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = values.astype(np.float32)
        joined = (rounded[1:] == rounded[:-1]) & (np.abs(np.diff(values, axis=0)) >= 1e-3)
        return bool(joined.any() or (np.abs(rounded - values) >= 0.5).any())


class Stream(ABC):
    name: str
    dtype: np.dtype[Any]
    is_camera = False  # whether its values are frames [C, H, W]
    is_depth = False  # whether those are float32 metres. Any others are uint8, and batches normalize them
    derived = False  # whether `derive` made it, so that batches keep its type
    is_bfloat16 = False  # NumPy has no such type, so it reads as float32, and lies in memory as uint16
    filler = False  # whether it has no real value on the rows that have no action
    texts: tuple[str, ...] = ()  # what its numbers stand for, if they stand for text
    dimensions: tuple[str, ...] = ()  # the source's names for its components
    parts: Mapping[str, tuple[int, int]] = {}  # and for slices of them
    files = 0  # how many it may have to map
    is_remote = False  # whether reading it may have to download

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """That of one row."""

    @cached_property
    def padding(self) -> Array:
        return np.zeros(self.shape, self.dtype)

    @property
    def carrier(self) -> np.dtype[Any]:
        """The type in which its rows lie in memory."""
        return np.dtype(np.uint16) if self.is_bfloat16 else self.dtype

    @property
    def row_bytes(self) -> int:
        return prod(self.shape) * self.carrier.itemsize

    def describe_as(self, other: "Stream", name: str) -> None:
        """For a column that stands for another."""
        self.name, self.dtype, self.is_bfloat16, self.derived = name, other.dtype, other.is_bfloat16, other.derived
        self.filler, self.texts, self.dimensions, self.parts = other.filler, other.texts, other.dimensions, other.parts
        self.files, self.is_remote = other.files, other.is_remote

    def to_carrier(self, values: Array) -> Array:
        return (values.view(np.uint32) >> 16).astype(np.uint16) if self.is_bfloat16 else values

    def from_carrier(self, values: Array) -> Array:
        return (values.astype(np.uint32) << 16).view(np.float32) if self.is_bfloat16 else values

    @abstractmethod
    def read(self, rows: Array, out: Array) -> None:
        """Fill `out` [len(rows), *shape]. Any row may be PADDING."""

    def take(self, rows: Array) -> Array:
        """A new array [*rows.shape, *shape]."""
        out = np.empty((rows.size, *self.shape), self.dtype)
        self.read(rows.reshape(-1), out)
        return out.reshape(*rows.shape, *self.shape)

    def locate(self, rows: Array) -> Addresses | None:
        """Checked addresses of real rows, or None where the rows would have to be decoded or converted.

        A remote stream downloads them first.
        """
        return None

    def read_ahead(self, rows: Array) -> None:
        """Have the disk start on these rows, which will be wanted soon. They may have any shape, and hold PADDING."""
        return

    def reserve(self, rows: Array) -> object:
        """Start downloading such rows, if they are remote. They stay at hand for as long as the result is held."""
        return None

    def sources(self, rows: Array) -> Iterator[tuple["Stream", Array, Array]]:
        """Each stream that holds some of the rows, the places in `rows` that it serves, and its own rows."""
        yield self, np.arange(len(rows)), rows


class InMemory(Stream):
    def __init__(self, name: str, values: Array) -> None:
        self.name, self.dtype, self._values = name, values.dtype, values

    @property
    def shape(self) -> tuple[int, ...]:
        return self._values.shape[1:]

    def read(self, rows: Array, out: Array) -> None:
        out[...] = self._values[rows]
        out[rows < 0] = self.padding


class Chain(Stream):
    """Streams of one shape laid end to end, each with its number of rows. It is described as the first one is."""

    def __init__(self, streams: Sequence[Stream], counts: Sequence[int], dtype: np.dtype[Any]) -> None:
        first = streams[0]
        self.name, self.dtype, self.is_camera = first.name, dtype, first.is_camera
        self.derived, self.is_bfloat16, self.is_depth = first.derived, first.is_bfloat16, first.is_depth
        self.files = sum(stream.files for stream in streams)
        self.is_remote = any(stream.is_remote for stream in streams)
        self._streams, self._parts = streams, Parts(counts)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._streams[0].shape

    @cached_property
    def padding(self) -> Array:
        return self._streams[0].padding.astype(self.dtype)

    def sources(self, rows: Array) -> Iterator[tuple[Stream, Array, Array]]:
        parts = self._parts.locate(np.maximum(rows, 0))[0]
        for part in np.flatnonzero(np.bincount(parts)).tolist():
            slots = np.flatnonzero(parts == part)
            yield self._streams[part], slots, rows[slots] - self._parts.starts[part]

    def read(self, rows: Array, out: Array) -> None:
        for stream, slots, own in self.sources(rows):
            out[slots] = stream.take(own)

    def read_ahead(self, rows: Array) -> None:
        for stream, _, own in self.sources(rows.reshape(-1)):
            stream.read_ahead(own)

    def reserve(self, rows: Array) -> object:
        return [stream.reserve(own) for stream, _, own in self.sources(rows.reshape(-1))]

    def locate(self, rows: Array) -> Addresses | None:
        values, owners = np.empty(len(rows), np.int64), list[object]()
        for stream, slots, own in self.sources(rows):
            if (stream.carrier, stream.shape) != (self.carrier, self.shape) or (found := stream.locate(own)) is None:
                return None
            values[slots] = found.values
            owners += found.owners
        return Addresses(values, owners)
