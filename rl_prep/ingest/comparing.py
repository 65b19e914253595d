"""Whether the next observation that one row records is the observation of another row."""

from collections.abc import Iterator
from functools import partial
from math import prod

import numpy as np
import xxhash

from rl_prep.core.arrays import Array
from rl_prep.core.progress import track
from rl_prep.core.ranges import spans
from rl_prep.core.tasks import tick
from rl_prep.disk import images
from rl_prep.ingest import blocks
from rl_prep.ingest.scratch import ScratchTable
from rl_prep.jobs.engine import Engine
from rl_prep.sources.episodes import Reader, Unit
from rl_prep.sources.files.frames import as_frame
from rl_prep.sources.layout import Layout
from rl_prep.sources.paths import read_picture

_CHUNK_BYTES = 8 << 20
_UNKNOWN = 0  # the digest of a frame that cannot be read, which is reported if it is copied


def _frame_digest(frame: bytes | Array, channels: int, decode: bool) -> int:
    if isinstance(frame, bytes):
        if not decode:
            return xxhash.xxh3_64_intdigest(frame)
        frame = images.decode(frame, channels).transpose(2, 0, 1)
    if decode and len(frame) == 1:
        frame = frame.repeat(channels, 0)
    return xxhash.xxh3_64_intdigest(frame.tobytes(), seed=frame.shape[2])


def _frame_digests(
    reader: Reader, layout: Layout, unit: Unit, column: str, rows: Array, channels: int, decode: bool
) -> Array:
    """For these ascending rows of a unit, a digest of the frame's bytes, or with `decode` of its pixels."""
    digests, frames = np.full(len(rows), _UNKNOWN, np.uint64), enumerate(blocks.frames(reader, layout, unit, column))
    for place, row in enumerate(rows.tolist()):
        value = next((value for at, value in frames if at == row), None)
        tick(1)
        try:
            digests[place] = _frame_digest(
                as_frame(value, partial(read_picture, reader.root, unit.file)), channels, decode
            )
        except images.BadFrame:
            continue
    return digests


def _numbers_differ(recorded: Array, seen: Array) -> Array:
    """Fractions may differ by rounding, and whole numbers may not. A row of NaN records nothing."""
    recorded, seen = recorded.reshape(len(recorded), -1), seen.reshape(len(seen), -1)
    floats = [values.dtype for values in (recorded, seen) if values.dtype.kind == "f"]
    differ: Array = (recorded != seen).any(1)
    if floats and differ.any():
        tolerance = max(1e-5, *(float(np.finfo(dtype).eps) for dtype in floats))
        exact_below = min(2.0 ** np.finfo(dtype).nmant for dtype in floats)
        recorded, seen = recorded[differ].astype(np.float64), seen[differ].astype(np.float64)
        whole = (recorded == np.rint(recorded)) & (seen == np.rint(seen)) & (np.abs(seen) < exact_below)
        same = np.where(whole, recorded == seen, np.isclose(recorded, seen, tolerance, 1e-6, equal_nan=True))
        differ[differ.copy()] = ~same.all(1) & ~np.isnan(recorded).all(1)
    return differ


class Comparer:
    """Compares the column `following` at the addresses `rows` with the column `own` at the addresses `others`."""

    def __init__(self, reader: Reader, layout: Layout, scratch: ScratchTable, engine: Engine) -> None:
        self._reader, self._layout, self._scratch, self._engine = reader, layout, scratch, engine

    def differ(self, following: str, rows: Array, own: str, others: Array) -> Array:
        compare = self._frames_differ if own in self._layout.cameras else self._columns_differ
        return compare(following, rows, own, others) if len(rows) else np.zeros(0, bool)

    def _values(self, part: int, name: str, places: Array) -> Array | None:
        if not self._scratch.form(part, name):
            return None
        values, words = self._scratch.column(part, name)[places], self._scratch.files[part].texts.get(name)
        return values if words is None else np.array(words, object)[values]

    def _stretches(self, name: str, rows: Array, others: Array) -> Iterator[tuple[int, int, Array]]:
        """Two scratch files, and a bounded number of the pairs that lead from one to the other."""
        parts, other_parts = (self._scratch.parts.locate(addresses)[0] for addresses in (rows, others))
        order = np.lexsort((other_parts, parts))
        for start, stop in spans((np.diff(parts[order]) != 0) | (np.diff(other_parts[order]) != 0)):
            part, other = int(parts[order[start]]), int(other_parts[order[start]])
            form = self._scratch.form(part, name)
            step = max(_CHUNK_BYTES // (8 * prod(form[1] if form else ()) + 8), 1)
            yield from ((part, other, order[at : min(at + step, stop)]) for at in range(start, stop, step))

    def _columns_differ(self, following: str, rows: Array, own: str, others: Array) -> Array:
        """Columns that are missing or of another form are dealt with when they are written."""
        differ, starts = np.zeros(len(rows), bool), self._scratch.parts.starts
        for part, other, pairs in self._stretches(own, rows, others):
            recorded = self._values(part, following, rows[pairs] - starts[part])
            seen = self._values(other, own, others[pairs] - starts[other])
            if recorded is None or seen is None or recorded.shape != seen.shape:
                continue
            if recorded.dtype == object == seen.dtype:
                differ[pairs] = (recorded != seen) & (recorded != "")
            elif object not in (recorded.dtype, seen.dtype):
                differ[pairs] = _numbers_differ(recorded, seen)
        return differ

    def _digests(self, column: str, addresses: Array, channels: int, decode: bool) -> Array:
        wanted, places = np.unique(addresses, return_inverse=True)
        starts, work = self._scratch.unit_starts, []
        units = starts.searchsorted(wanted, side="right") - 1
        for start, stop in spans(np.diff(units) != 0):
            unit, rows = self._scratch.units[units[start]], wanted[start:stop] - starts[units[start]]
            work.append(
                (partial(_frame_digests, self._reader, self._layout, unit, column, rows, channels, decode), len(rows))
            )
        with track("Comparing frames" if len(wanted) > 1 else "", len(wanted) * (len(wanted) > 1), "frames") as advance:
            return np.concatenate(self._engine.map(work, advance))[places]

    def _frames_differ(self, following: str, rows: Array, own: str, others: Array) -> Array:
        """Only frames whose bytes differ are decoded."""
        differ, channels = np.ones(len(rows), bool), self._layout.channels.get(own, 3)
        for decode in (False, True):
            if len(left := np.flatnonzero(differ)):
                recorded = self._digests(following, rows[left], channels, decode)
                seen = self._digests(own, others[left], channels, decode)
                differ[left] = (recorded != seen) & (recorded != _UNKNOWN) & (seen != _UNKNOWN)
        return differ
