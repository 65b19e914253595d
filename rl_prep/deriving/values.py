"""The values of the new streams, in one form whatever gives them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise, starmap
from math import prod

import numpy as np
import torch

from rl_prep.core.arrays import Array
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.errors import DataError
from rl_prep.core.ranges import spans
from rl_prep.core.streams import BFLOAT16
from rl_prep.core.tasks import tick
from rl_prep.disk.column import carrier_of
from rl_prep.disk.workspace import Workspace

CHUNK_BYTES, _FILE_BYTES = 16 << 20, 256 << 20

Chunks = Iterator[tuple[Array, Sequence[Array]]]  # rows in rising order, and each stream's values as they are stored
File = tuple[str, str, tuple[int, ...]]  # a name, a type as a manifest has it, and a row's shape


@dataclass(frozen=True)
class Kept:
    """What the output already holds. Parts end where its files do, so a row is always computed in the same batch."""

    cuts: tuple[int, ...] = (0,)  # the rows at which its files begin, and at which the last one ends
    texts: tuple[str, ...] = ()  # these keep their numbers


@dataclass(frozen=True)
class Part:
    """One task's share, which is one file of each stream. It can be pickled."""

    rows: range
    chunks: Callable[[], Chunks]

    def write(self, files: Sequence[File], space: Workspace) -> None:
        """Zeros stand on the rows that get no value: fillers, and those of episodes that were not chosen."""
        sizes, done = [prod(shape) * carrier_of(dtype).itemsize for _, dtype, shape in files], self.rows.start
        with ExitStack() as stack:
            writers = [stack.enter_context(space.create(name)) for name, _, _ in files]
            for writer, (_, dtype, shape) in zip(writers, files, strict=True):
                writer.npy_header(carrier_of(dtype), (len(self.rows), *shape))

            def skip(rows: int) -> None:
                for writer, size in zip(writers, sizes, strict=True):
                    for start in range(0, rows * size, CHUNK_BYTES):
                        writer.write(bytes(min(CHUNK_BYTES, rows * size - start)))
                tick(rows)

            for rows, values in self.chunks():
                for start, stop in spans(np.diff(rows) > 1):
                    skip(int(rows[start]) - done)
                    for writer, own in zip(writers, values, strict=True):
                        writer.write(own[start:stop])
                    done = int(rows[stop - 1]) + 1
                tick(len(rows))
            skip(self.rows.stop - done)

    def first_difference(self, kept: Callable[[Array], Sequence[Array]], chunks: int | None) -> int | None:
        """The first row whose values are not the `kept` ones, in so many chunks or in all."""
        for rows, values in islice(self.chunks(), chunks):
            each = [(old != new).reshape(len(rows), -1).any(1) for old, new in zip(kept(rows), values, strict=True)]
            if (differs := np.any(each, 0)).any():
                return int(rows[differs][0])
        return None


@dataclass(frozen=True)
class Output:
    """One new stream."""

    name: str
    dtype: str  # as a manifest has it
    first: Array  # its first chunk
    texts: tuple[str, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.first.shape[1:])

    @property
    def description(self) -> str:
        kind = "text" if self.texts else self.dtype if self.dtype == BFLOAT16 else np.dtype(self.dtype).name
        return f"{kind} {list(self.shape)}"


@dataclass(frozen=True, kw_only=True)
class Values:
    outputs: Sequence[Output]
    input_hash: str  # of the function or the table. A model needs none, since other weights show in any chunk.
    parts: Sequence[Part]
    padding: Callable[[], Sequence[Array] | None] = lambda: None
    filler: bool = False

    @property
    def description(self) -> str:
        if len(self.outputs) == 1:
            return self.outputs[0].description
        return ", ".join(f"{output.name} as {output.description}" for output in self.outputs)


def converted(values: torch.Tensor, dtype: str | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The values as `dtype`, and for each row whether it is NaN, infinite or changed by more than rounding."""
    result = values.to(getattr(torch, dtype)) if dtype else values
    fine = result.isfinite() if result.is_floating_point() else result.to(values.dtype) == values
    return result, ~fine.reshape(len(values), -1).all(1)


def as_stored(values: torch.Tensor) -> Array:
    return (values.view(torch.uint16) if values.dtype == torch.bfloat16 else values).contiguous().numpy()


def from_chunks(
    chosen: EpisodeSet, name: str, read: Callable[[range], Chunks], row_bytes: int, dtype: str | None, kept: Kept
) -> Values:
    """One stream, whose values `read` gives for any range of the store's rows."""

    def chunks(span: range) -> Chunks:
        for rows, (values,) in read(span):
            if dtype:
                tensor, bad = converted(torch.tensor(values), dtype)
                for row in rows[bad.numpy()][:1]:
                    raise DataError(
                        f"{dtype} cannot hold the value at {chosen.episodes.place(row)}. Choose another --dtype."
                    )
                values = as_stored(tensor)
            yield rows, [values]

    each = max(_FILE_BYTES // row_bytes, 1)
    files = starmap(range, pairwise([*kept.cuts[:-1], *range(kept.cuts[-1], chosen.rows, each), chosen.rows]))
    _, (first,) = next(chunks(range(chosen.rows)))
    output = Output(name, BFLOAT16 if dtype == BFLOAT16 else first.dtype.str, first)
    return Values(outputs=[output], input_hash="", parts=[Part(span, partial(chunks, span)) for span in files])
