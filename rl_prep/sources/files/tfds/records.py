"""The lists of one record as arrays with a row for each step."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError
from rl_prep.sources.files.arrays import LazyArray
from rl_prep.sources.files.dtypes import TEXT
from rl_prep.sources.files.limits import MOST_ROW_BYTES, check_array
from rl_prep.sources.files.tfds.example import ValueList
from rl_prep.sources.files.tfds.features import Feature


def _misfit(where: str, feature: Feature, problem: str) -> DataError:
    return DataError(
        f"{where}: {feature.key} {problem}. Check that features.json is this set's own, or leave the episode out with "
        "--episodes."
    )


@dataclass(frozen=True)
class _Strings:
    """A list of pictures, texts or encoded tensors, which is decoded only as far as it is sliced."""

    where: str
    feature: Feature
    strings: Sequence[bytes]
    rows: int
    each: int = 1  # strings in a row
    size: int = 0  # of an encoded tensor, in bytes
    shape: tuple[int, ...] = ()

    def __len__(self) -> int:
        return self.rows

    @property
    def nbytes(self) -> int:
        return self.rows * self.each * (self.size or 8)

    def __getitem__(self, rows: slice, /) -> Array:
        start, stop, _ = rows.indices(self.rows)
        strings = self.strings[start * self.each : stop * self.each]
        if self.feature.kind == "image":
            return np.array([data or None for data in strings], object)
        if self.feature.kind == "text":
            texts = {data: data.decode(errors="replace") for data in set(strings)}
            return np.array([texts[data] for data in strings], TEXT)
        raw = [_raw(self.feature, data, self.size) for data in strings]
        if any(len(data) != self.size for data in raw):
            raise _misfit(
                self.where, self.feature, f"has a value that is not of {self.size:,} bytes, as its shape asks"
            )
        return np.frombuffer(b"".join(raw), self.feature.dtype).reshape(-1, *self.shape)


def _raw(feature: Feature, data: bytes, most: int) -> bytes:
    """An encoded tensor's bytes. Unpacking stops just beyond `most`."""
    return zlib.decompressobj().decompress(data, most + 1) if feature.encoding == "zlib" else data


def spelled_texts(codes: Array) -> Array | None:
    """The text of each row of integers, if all are UTF-8 bytes that are padded with zeros, as in Language Table."""
    if codes.ndim != 2 or codes.dtype.kind not in "iu" or codes.min() < 0 or codes.max() > 255:
        return None
    rows = np.ascontiguousarray(codes, np.uint8).view(f"S{codes.shape[1]}").ravel().tolist()
    try:
        texts = {data: data.decode() for data in set(rows)}
    except UnicodeDecodeError:
        return None
    is_text = all("".join(text.split()).isprintable() for text in texts.values())
    return np.array([texts[data] for data in rows], TEXT) if is_text else None


class Record:
    def __init__(self, lists: dict[str, ValueList], size: int, where: str) -> None:
        self.lists, self.where, self._size = lists, where, size

    def _list(self, feature: Feature) -> ValueList | None:
        found = self.lists.get(feature.list_key)
        if found is not None and found.kind != feature.list_kind and len(found):
            raise _misfit(self.where, feature, f"holds {found.kind}, not {feature.list_kind}")
        return found

    def steps(self, features: Iterable[Feature]) -> int:
        """By the first of the smallest features that the record has."""
        counted = [each for each in features if each.stepwise and each.entries and each.list_key in self.lists]
        if not counted:
            raise DataError(
                f"{self.where} has none of the steps that features.json lists. Check that it is this set's."
            )
        feature = min(counted, key=lambda each: (each.entries, each.list_kind == "strings"))
        return len(self.lists[feature.list_key]) // (feature.entries or 1)

    def has_first(self, feature: Feature) -> bool:
        """Whether the first value is there. An empty string stands for a picture that was not taken."""
        found = self._list(feature)
        return found is not None and (found.kind != "strings" or any(found.strings[:1]))

    def check_length(self, feature: Feature, rows: int) -> None:
        found = self._list(feature)
        entries = 0 if found is None else len(found)
        if feature.entries and entries != rows * feature.entries:
            needs = f"{rows:,} steps need" if feature.stepwise else "its shape needs"
            raise _misfit(self.where, feature, f"has {entries:,} values, where {needs} {rows * feature.entries:,}")

    def _is_ragged(self, feature: Feature) -> bool:
        levels = (self.lists[f"{feature.key}/ragged_row_lengths_{at}"] for at in range(len(feature.sequences) - 1))
        return any(len(np.unique(lengths.numbers(np.dtype(np.int64)))) > 1 for lengths in levels)

    def _tensors(self, feature: Feature, strings: Sequence[bytes], rows: int) -> LazyArray | None:
        itemsize, each = np.dtype(feature.dtype).itemsize, len(strings) // rows
        size = prod(feature.shape) * itemsize
        if -1 in feature.shape:
            sizes = {len(_raw(feature, data, MOST_ROW_BYTES)) for data in strings}
            if len(sizes) > 1 or not (size := sizes.pop()):
                return None
        check_array(f"{self.where}: {feature.key}", (rows, each * size), 1, self._size)
        shape = np.broadcast_to(False, each * size // itemsize).reshape(feature.row_shape).shape
        return _Strings(self.where, feature, strings, rows, each, size, shape)

    def _rows(self, feature: Feature, rows: int) -> LazyArray | None:
        if (found := self._list(feature)) is None or not (entries := len(found)):
            return None
        if feature.entries and entries != rows * feature.entries:
            self.check_length(feature, rows)
        if entries % rows or self._is_ragged(feature):
            return None
        if feature.kind != "numbers":
            return _Strings(self.where, feature, found.strings, rows)
        if feature.encoding != "none":
            return self._tensors(feature, found.strings, rows)
        dtype = np.dtype(feature.dtype)
        check_array(f"{self.where}: {feature.key}", (rows, entries // rows), dtype.itemsize, self._size)
        return found.numbers(dtype).reshape(rows, *feature.row_shape)

    def array(self, feature: Feature, steps: int) -> LazyArray | None:
        """None where the record lacks it, or its rows differ in shape. An episode's own value is one row."""
        if feature.spells_text:
            codes = self.array(replace(feature, spells_text=False), steps)
            return None if codes is None else spelled_texts(codes[:])
        if feature.stepwise:
            return self._rows(feature, steps)
        if (found := self._rows(feature, 1)) is not None:
            value = found[:1]
        elif feature.row_shape:
            return None
        else:
            value = np.array([""], object) if feature.kind == "text" else np.full(1, np.nan, np.float32)
        return value
