"""The values of a new stream, in one form whether a function or a table gives them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path

import numpy as np
import torch
import xxhash

from rl_prep.core.arrays import Array
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.errors import DataError
from rl_prep.core.options import as_path
from rl_prep.core.progress import warn
from rl_prep.core.streams import BFLOAT16
from rl_prep.deriving.computed import Computed
from rl_prep.deriving.function import as_stored, converted
from rl_prep.deriving.options import DeriveOptions
from rl_prep.disk.column import carrier_of, write_rows
from rl_prep.disk.manifest import digest, hash_file
from rl_prep.disk.specs import ColumnFile
from rl_prep.disk.workspace import Workspace
from rl_prep.sets.store import Store

_FILE_BYTES = 256 << 20


@dataclass(frozen=True)
class Values:
    dtype: str  # as a manifest has it
    shape: tuple[int, ...]
    identity: str  # differs where the values would
    parts: list[tuple[int, Callable[[str, Workspace], ColumnFile]]]  # each file's rows, and the call that writes it
    padding: Array | None = None
    filler: bool = False
    texts: tuple[str, ...] = ()

    @property
    def row_bytes(self) -> int:
        return prod(self.shape) * carrier_of(self.dtype).itemsize

    @property
    def description(self) -> str:
        kind = "text" if self.texts else self.dtype if self.dtype == BFLOAT16 else np.dtype(self.dtype).name
        return f"{kind} {list(self.shape)}"


def _write_computed(computed: Computed, samples: range, file: str, space: Workspace) -> ColumnFile:
    like, span = as_stored(computed.probe()), computed.rows(samples)

    def chunks() -> Iterator[Array]:
        """Zeros stand on the rows that the function does not get, whose observation is a filler."""
        done = span.start
        for rows, values in computed.chunks(samples):
            if rows[-1] + 1 - done > len(rows):
                values, given = np.zeros((rows[-1] + 1 - done, *like.shape[1:]), like.dtype), values
                values[rows - done] = given
            done += len(values)
            yield values
        yield np.zeros((span.stop - done, *like.shape[1:]), like.dtype)

    return write_rows(space, file, like.dtype, like.shape[1:], len(span), chunks())


def from_function(parent: Store, options: DeriveOptions) -> Values:
    computed = Computed(parent.folder.path, options)
    padding, probe = computed.padding(), computed.probe()
    if computed.takes_single_frames and (
        padding is None or (padding.shape[1:], padding.dtype) != (probe.shape[1:], probe.dtype)
    ):
        warn("The function gives no usable value for a black frame, so the new stream is padded with zeros.")
        padding = None
    known = [as_stored(probe), *([] if padding is None else [as_stored(padding)])]
    return Values(
        BFLOAT16 if probe.dtype == torch.bfloat16 else known[0].dtype.str,
        tuple(probe.shape[1:]),
        digest([[array.shape, array.dtype.str, xxhash.xxh3_128_hexdigest(array.tobytes())] for array in known]),
        [(len(computed.rows(span)), partial(_write_computed, computed, span)) for span in computed.spans()],
        None if padding is None else known[1],
        computed.lacks_filler_rows,
    )


def from_table(episodes: EpisodeSet, options: DeriveOptions, scratch: Path) -> Values:
    from rl_prep.deriving.tables import join_table

    path = as_path("table", options.table)
    table, texts = join_table(path, str(options.name), episodes.episodes, episodes.rows, scratch)
    each = max(_FILE_BYTES // table[:1].nbytes, 1)

    def stored(start: int, stop: int) -> Array:
        if not options.dtype:
            return table[start:stop]
        values, bad = converted(torch.tensor(table[start:stop]), options.dtype)
        if bad.any():
            place = episodes.episodes.place(start + int(bad.byte().argmax()))
            raise DataError(f"{options.dtype} cannot hold the table's value at {place}. Choose another --dtype.")
        return as_stored(values)

    def write(start: int, file: str, space: Workspace) -> ColumnFile:
        values = stored(start, start + each)
        return write_rows(space, file, values.dtype, values.shape[1:], len(values), [values])

    parts: list[tuple[int, Callable[[str, Workspace], ColumnFile]]]
    parts = [(min(each, len(table) - start), partial(write, start)) for start in range(0, len(table), each)]
    dtype = BFLOAT16 if options.dtype == BFLOAT16 else stored(0, 1).dtype.str
    return Values(dtype, table.shape[1:], digest([hash_file(path), options.changed()]), parts, texts=texts)
