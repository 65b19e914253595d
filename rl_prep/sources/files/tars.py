"""A WebDataset tar as a table. Members in a row that share a key make one sample. Nothing is extracted."""

import io
import json
import re
import tarfile
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from rl_prep.core.errors import DataError
from rl_prep.disk.images import SUFFIXES
from rl_prep.disk.npy import read_header
from rl_prep.sources.files.kinds import KEY_NUMBER, KEY_PREFIX
from rl_prep.sources.files.limits import BATCH_BYTES, MOST_ROW_BYTES, check_array, check_expansion

_BATCH_ROWS = 1024
_NUMBERED_KEY = re.compile(r"(?:(.+?)[_/-]+[a-z_]*|[A-Za-z_]*)(\d{1,18})")


def _array(data: bytes) -> Any:
    shape, fortran, dtype = read_header(stream := io.BytesIO(data))
    if dtype.hasobject:
        return b""
    check_array("An array in the tar", (1, *shape), dtype.itemsize, len(data))
    array = np.frombuffer(data, dtype, offset=stream.tell()).reshape(shape, order="F" if fortran else "C")
    is_numbers = dtype.kind in "biuf" and array.size
    return array.astype(dtype.newbyteorder("="), copy=False) if is_numbers else array.tolist()


# WebDataset also has pickles and torch files, which are left out because they would run code.
_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(("json", "jsn"), json.loads),
    **dict.fromkeys(("txt", "text"), bytes.decode),
    **dict.fromkeys(("cls", "index", "id"), int),
    "npy": _array,
}


def _members(archive: tarfile.TarFile, name: str, stored: int) -> Iterator[tuple[str, str, tarfile.TarInfo]]:
    """Each file with its sample's key and its field, which the first dot of its name divides."""
    while member := archive.next():
        archive.members.clear()  # type: ignore[attr-defined]  # it would keep every header
        folder, slash, file = member.name.rpartition("/")
        if not member.isfile() or file.startswith("."):
            continue
        if member.size > MOST_ROW_BYTES:
            raise DataError(f"{name}: {member.name} is beyond the limit of 256 MiB. Remove it from the tar.")
        check_expansion(name, member.offset_data + member.size, stored)
        stem, _, field = file.partition(".")
        yield folder + slash + stem, field, member


def _key_parts(key: str) -> dict[str, Any]:
    parts = _NUMBERED_KEY.fullmatch(key)
    return {KEY_PREFIX: parts and parts[1], KEY_NUMBER: parts and int(parts[2])}


def _rows(
    archive: tarfile.TarFile, name: str, stored: int, wanted: Callable[[str], bool]
) -> Iterator[tuple[dict[str, Any], int]]:
    """Each sample, and the bytes read for it. A field that is not wanted, or of a kind that is not read, is empty."""
    for key, members in groupby(_members(archive, name, stored), lambda entry: entry[0]):
        row: dict[str, Any] = {}
        size = 0
        for _, field, member in members:
            if field in row:
                raise DataError(f"{name} holds {member.name} twice. Remove one from the tar.")
            decode = _DECODERS.get(field.lower().rpartition(".")[2])
            is_read = (decode or member.name.lower().endswith(SUFFIXES)) and wanted(field)
            if is_read and (content := archive.extractfile(member)):
                row[field], size = (decode or bytes)(content.read()), size + member.size
            else:
                row[field] = b""
        yield row | _key_parts(key), size


def _column(values: list[Any]) -> pa.Array:
    """Arrays of one shape keep their type, which tells frames from other numbers."""
    forms = {(value.shape, value.dtype) if isinstance(value, np.ndarray) else None for value in values}
    if len(forms) > 1 or None in forms:
        return pa.array([value.tolist() if isinstance(value, np.ndarray) else value for value in values])
    column = pa.array(np.stack(values).ravel())
    for size in reversed(values[0].shape):
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column


def _batch(rows: list[dict[str, Any]]) -> pa.RecordBatch:
    fields = dict.fromkeys(field for row in rows for field in row)
    return pa.RecordBatch.from_pydict({field: _column([row.get(field) for row in rows]) for field in fields})


def tar_batches(path: Path, name: str, wanted: Callable[[str], bool], most: int) -> Iterator[pa.RecordBatch]:
    with tarfile.open(path) as archive:
        rows, held = [], 0
        for row, size in _rows(archive, name, path.stat().st_size, wanted):
            rows.append(row)
            held += size
            if len(rows) >= min(most, _BATCH_ROWS) or held > BATCH_BYTES:
                yield _batch(rows)
                rows, held = [], 0
        # tarfile takes the end of the file, or a broken header, for the end of the archive.
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it does not end as a tar does")
        if rows:
            yield _batch(rows)
