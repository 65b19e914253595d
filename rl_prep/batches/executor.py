"""The executor fills NumPy arrays from a plan, for the dataset, the loader, `shard` and `preview`.

It has two stages. `prepare` does all that needs Python, and is worth doing for many batches at once. `fill` is then
one call of the kernel for each key that holds frames or derived values.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod

import numpy as np

from rl_prep.batches.buffers import Buffers
from rl_prep.batches.normalize import AS_BYTES, Normalizer
from rl_prep.core.arrays import Array
from rl_prep.core.plans import Aliases, Crop, Plan, Read, convert
from rl_prep.core.streams import Addresses, Stream, addresses_in

_PIECE_VALUES = 1 << 20
_WHOLE_FRAMES = np.empty((0, 2), np.int64)


@dataclass(frozen=True)
class Gather:
    """A read that is left to the kernel. It has no addresses where its rows must first be decoded."""

    read: Read
    addresses: Addresses | None

    def __getitem__(self, samples: slice) -> "Gather":
        found = self.addresses
        return Gather(self.read[samples], found and Addresses(found.values[samples], found.owners))


Prepared = dict[str, Array | Gather]
Decoded = Callable[[Stream, Array], Addresses]  # where some rows of a camera lie decoded, padding among them


def _locate(read: Read) -> Addresses | None:
    real = read.rows >= 0
    if (found := read.stream.locate(read.rows[real])) is None:
        return None
    padding = read.stream.to_carrier(read.stream.padding[None])
    values = np.full(read.rows.shape, padding.ctypes.data)
    values[real] = found.values
    return Addresses(values, [*found.owners, padding])


def _downloaded(gather: Gather) -> Gather:
    return gather if gather.addresses or not gather.read.stream.is_remote else Gather(gather.read, _locate(gather.read))


def _cut(frames: Array, crop: Crop) -> Array:
    """Of [B, ..., H, W], as the kernel cuts uint8 frames."""
    sides = zip(crop.corners.T, crop.size, frames.shape[-2:], strict=True)
    lines, columns = (np.clip(first[:, None] + np.arange(size), 0, side - 1) for first, size, side in sides)
    return np.stack(
        [own.take(down, -2).take(across, -1) for own, down, across in zip(frames, lines, columns, strict=True)]
    )


def _prepare(part: Array | Read) -> Array | Gather:
    if not isinstance(part, Read):
        return part
    if part.is_bulk:
        return Gather(part, None if part.stream.is_remote else _locate(part))  # a plan may be of many batches
    return part.stream.to_carrier(part.values) if part.is_bfloat16 else part.values


@dataclass(frozen=True)
class Executor:
    aliases: Aliases
    buffers: Buffers = field(default_factory=Buffers)  # for what goes into batches
    scratch: Buffers = field(default_factory=Buffers)
    decoded: Decoded | None = None  # without it, each batch decodes its own frames

    def prepare(self, plan: Plan) -> Prepared:
        return convert(plan.keys, _prepare, self.aliases)

    def part(self, prepared: Prepared, samples: slice) -> Prepared:
        """Some of the samples. Their arrays are copies, because a batch belongs to its caller."""
        return convert(
            prepared, lambda part: part[samples] if isinstance(part, Gather) else part[samples].copy(), self.aliases
        )

    def fill(self, prepared: Prepared, normalizer: Normalizer = AS_BYTES) -> dict[str, Array]:
        gathers = {key: part for key, part in prepared.items() if isinstance(part, Gather) and key not in self.aliases}
        gathers = {
            key: part if self.decoded and part.read.stream.is_camera else _downloaded(part)
            for key, part in gathers.items()
        }
        encoded = {key: part.read for key, part in gathers.items() if part.read.stream.is_camera and not part.addresses}
        for key, gather in gathers.items():
            if not (self.decoded and key in encoded):
                gather.read.stream.read_ahead(gather.read.rows)
        return convert(
            {**prepared, **gathers, **self._decoded_together(encoded)},
            lambda part: self._gather(part, normalizer) if isinstance(part, Gather) else part,
            self.aliases,
        )

    def fill_beside(self, prepared: Prepared, reads: Sequence[Read]) -> tuple[dict[str, Array], list[Array]]:
        """The batch with uint8 frames, and the values of other reads, whose frames are decoded with its own."""
        others = {
            f"\0{place}": _prepare(read) if read.stream.is_camera else read.values for place, read in enumerate(reads)
        }
        arrays = self.fill(prepared | others)
        return {key: arrays[key] for key in prepared}, [arrays[key] for key in others]

    def pieces(self, prepared: Prepared, normalizer: Normalizer) -> Iterator[Array]:
        """The bytes of a batch's distinct arrays, in order. Frames come a few samples at a time, to save memory."""
        for part in (part for key, part in prepared.items() if key not in self.aliases):
            if not isinstance(part, Gather):
                yield part
                continue
            part.read.stream.read_ahead(part.read.rows)
            _held = part.read.stream.reserve(part.read.rows)
            part = _downloaded(part)
            step = max(_PIECE_VALUES // prod(part.read.shape[1:]), 1)
            for start in range(0, len(part.read.rows), step):
                yield self._gather(part[start : start + step], normalizer)

    def _read(self, stream: Stream, rows: Array, buffers: Buffers) -> Array:
        frames = buffers.empty((rows.size, *stream.shape), stream.dtype)
        stream.read(rows.reshape(-1), frames)
        return stream.to_carrier(frames)

    def decode(self, camera: Stream, rows: Array) -> Addresses:
        """Each frame once, for one batch."""
        if camera.is_remote and (bare := _locate(Read(camera, rows))):
            return bare
        distinct, slots = np.unique(rows, return_inverse=True)
        found = addresses_in(self._read(camera, distinct, self.scratch))
        return Addresses(found.values.take(slots), found.owners)

    def _decoded_together(self, reads: dict[str, Read]) -> dict[str, Gather]:
        """Where keys share a camera, as observations and goals do, it is read once for them all."""
        wanted: dict[Stream, list[tuple[str, Array, Array]]] = {}
        for key, read in reads.items():
            for camera, slots, rows in read.stream.sources(read.rows.reshape(-1)):
                wanted.setdefault(camera, []).append((key, slots, rows))
        if not self.decoded and all(len(parts) == 1 for parts in wanted.values()):
            return {}
        tables, owners = {key: np.empty(read.rows.shape, np.int64) for key, read in reads.items()}, []
        for camera, parts in wanted.items():
            found, done = (self.decoded or self.decode)(camera, np.concatenate([rows for *_, rows in parts])), 0
            owners.append(found.owners)
            for key, slots, _ in parts:
                tables[key].reshape(-1)[slots] = found.values[done : (done := done + len(slots))]
        return {key: Gather(read, Addresses(tables[key], owners)) for key, read in reads.items()}

    def _gather(self, gather: Gather, normalizer: Normalizer) -> Array:
        read, shape = gather.read, gather.read.shape
        if read.stream.is_depth and read.crop:
            whole = self._gather(replace(gather, read=replace(read, crop=None, stacked=False)), normalizer)
            return _cut(whole, read.crop).reshape(shape)
        unchanged = (
            not read.stream.is_camera
            or read.stream.is_depth
            or (normalizer.dtype_name == "uint8" and read.crop is None)
        )
        if unchanged and gather.addresses is None:
            return self._read(read.stream, read.rows, self.buffers).reshape(shape)
        from rl_prep.batches import kernel
        from rl_prep.core import compiled

        addresses = gather.addresses or addresses_in(self._read(read.stream, read.rows, self.scratch))
        table = addresses.values.reshape(-1)
        out = self.buffers.empty(
            (len(table), *read.row_shape), read.stream.carrier if unchanged else normalizer.carrier
        )
        if unchanged:
            compiled.copy_rows(table, out.reshape(len(table), -1).view(np.uint8))
        else:
            channels, height, width = read.stream.shape
            corners = read.crop.corners.repeat(len(table) // len(read.rows), 0) if read.crop else _WHOLE_FRAMES
            kernel.gather_frames(table, height, width, corners, *normalizer.line(channels), out)
        return out.reshape(shape)
