"""Arrow columns as NumPy arrays."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rl_prep.core.arrays import Array
from rl_prep.sources.files.dtypes import with_unit


def objects(values: Iterable[Any], length: int) -> Array:
    return np.fromiter(values, object, length)


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _is_image(kind: pa.DataType) -> bool:
    return (
        bool(pa.types.is_struct(kind)) and kind.num_fields > 0 and {field.name for field in kind} <= {"bytes", "path"}
    )


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def unwrap(column: pa.Array) -> pa.Array:
    """A column in its plainest type. Text in a dictionary stays there, since it may expand without bound."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if isinstance(column.type, pa.FixedShapeTensorType):
        values = pa.array(np.ascontiguousarray(column.to_numpy_ndarray()).reshape(-1))
        for side in reversed(column.to_numpy_ndarray().shape[1:]):
            values = pa.FixedSizeListArray.from_arrays(values, side)
        return values
    if isinstance(column, pa.ExtensionArray):
        return column.storage
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) and not _is_text(column.type) else column


def leaves(name: str, column: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """A struct's fields as columns of their own. An Image struct stays whole."""
    column = unwrap(column)
    if pa.types.is_struct(column.type) and not _is_image(column.type):
        for field, child in zip(column.type, column.flatten(), strict=True):
            yield from leaves(f"{name}.{field.name}", child)
    else:
        yield name, column


def _from_lists(column: pa.Array) -> Array:
    present = column.drop_null()
    values, lengths = to_numpy(present.flatten()), pc.list_value_length(present).to_numpy()
    places = np.flatnonzero(column.is_valid().to_numpy(zero_copy_only=False))
    if len(set(lengths.tolist())) > 1:
        ragged = np.full(len(column), None)
        ragged[places] = objects(np.split(values, np.cumsum(lengths)[:-1]), len(present))
        return ragged
    values = values.reshape(len(present), int(lengths[0]) if len(present) else 0, *values.shape[1:])
    if not column.null_count:
        return values
    full: Array = np.ma.array(np.zeros((len(column), *values.shape[1:]), values.dtype), mask=True)
    full[places] = values
    return full


def _from_text(column: pa.Array) -> Array:
    """Equal rows share one string."""
    coded = column if pa.types.is_dictionary(column.type) else column.dictionary_encode()
    used, places = np.unique(coded.indices.cast(pa.int64()).fill_null(-1).to_numpy(), return_inverse=True)
    return objects(coded.dictionary.take(pa.array(used, mask=used < 0)).to_pylist(), len(used))[places]


def _from_times(column: pa.Array) -> Array:
    kind = column.type
    unit = {pa.date32(): "day", pa.date64(): "ms"}.get(kind) or kind.unit
    return with_unit(to_numpy(column.view(pa.int64() if kind.bit_width == 64 else pa.int32())), unit)


def to_numpy(column: pa.Array) -> Array:
    """Numbers and regular lists of them give numeric arrays, masked where null. Anything else gives objects."""
    column = unwrap(column)
    kind = column.type
    if is_list(kind):
        return _from_lists(column)
    if _is_text(kind):
        return _from_text(column)
    if pa.types.is_temporal(kind):
        return _from_times(column)
    if _is_image(kind):
        images = column.to_pylist()
        return objects((image and (image.get("bytes") or image.get("path")) for image in images), len(column))
    if pa.types.is_null(kind) or pa.types.is_decimal(kind):
        column = column.cast(pa.bool_() if pa.types.is_null(kind) else pa.float64())
    elif not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        return objects(column.to_pylist(), len(column))
    values: Array = column.to_numpy(zero_copy_only=False)
    if not column.null_count:
        return values
    if not pa.types.is_floating(column.type):
        values = column.fill_null(pa.scalar(False).cast(column.type)).to_numpy(zero_copy_only=False)
    return np.ma.array(values, mask=column.is_null().to_numpy(zero_copy_only=False))


class ArrowArray:
    """An Arrow array that is converted only as far as it is sliced. `shape` restores rows that were flattened."""

    def __init__(self, column: pa.Array, shape: tuple[int, ...] | None = None) -> None:
        self._column, self._shape = column, shape

    @property
    def nbytes(self) -> int:
        return int(self._column.nbytes)

    def __len__(self) -> int:
        return len(self._column)

    def __getitem__(self, rows: slice) -> Array:
        values = to_numpy(self._column[rows])
        return values if self._shape is None or values.dtype == object else values.reshape(len(values), *self._shape)
