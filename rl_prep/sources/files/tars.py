"""A WebDataset tar as a table. `datasets` groups the members into samples and decodes them. Nothing is extracted."""

import io
import re
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets.packaged_modules.webdataset.webdataset import WebDataset

from rl_prep.core.errors import DataError
from rl_prep.disk.images import SUFFIXES
from rl_prep.disk.npy import read_header
from rl_prep.sources.files.kinds import KEY_NUMBER, KEY_PREFIX
from rl_prep.sources.files.limits import BATCH_BYTES, MOST_ROW_BYTES, check_array, check_expansion

_DECODED = ("json", "jsn", "txt", "text", "cls", "index", "id", "npy")
_BATCH_ROWS = 1024


def _array(data: bytes) -> Any:
    shape, fortran, dtype = read_header(stream := io.BytesIO(data))
    if dtype.hasobject:
        return b""
    check_array("An array in the tar", (1, *shape), dtype.itemsize, len(data))
    array = np.frombuffer(data, dtype, offset=stream.tell()).reshape(shape, order="F" if fortran else "C")
    is_numbers = dtype.kind in "biuf" and array.size
    return array.astype(dtype.newbyteorder("="), copy=False) if is_numbers else array.tolist()


class _Samples(WebDataset):  # type: ignore[misc]
    """Without the library's other decoders, one of which calls torch.load."""

    DECODERS = {kind: WebDataset.DECODERS[kind] for kind in _DECODED} | {"npy": _array}

    @classmethod
    def of(cls, name: str, members: Iterator[tuple[str, io.BytesIO]]) -> Iterator[dict[str, Any]]:
        yield from cls._get_pipeline_from_tar(name, members)


class _Members:
    def __init__(self, archive: tarfile.TarFile, name: str, stored: int, wanted: Callable[[str], bool]) -> None:
        self._archive, self._name, self._stored, self._wanted = archive, name, stored, wanted
        self.bytes_read = 0

    def __iter__(self) -> Iterator[tuple[str, io.BytesIO]]:
        """A member that is not wanted, or of a kind that is not read, comes empty, so that its sample still counts."""
        while member := self._archive.next():
            self._archive.members.clear()  # type: ignore[attr-defined]  # it would keep every header
            folder, slash, file = member.name.rpartition("/")
            if not member.isfile() or file.startswith("."):
                continue
            if member.size > MOST_ROW_BYTES:
                raise DataError(f"{self._name}: {member.name} is beyond the limit of 256 MiB. Remove it from the tar.")
            check_expansion(self._name, member.offset_data + member.size, self._stored)
            stem, _, field = file.partition(".")
            is_read = field.lower().rpartition(".")[2] in _DECODED or file.lower().endswith(SUFFIXES)
            if is_read and self._wanted(field) and (content := self._archive.extractfile(member)):
                self.bytes_read += member.size
                yield member.name, io.BytesIO(content.read())
            else:
                yield f"{folder}{slash}{stem}.{field}.unread", io.BytesIO()


def _row(sample: dict[str, Any]) -> dict[str, Any]:
    key = re.fullmatch(r"(.+?)[_/-]+[a-z_]*(\d{1,18})", sample.pop("__key__"))
    row = {field.removesuffix(".unread"): value for field, value in sample.items() if field != "__url__"}
    return row | {KEY_PREFIX: key and key[1], KEY_NUMBER: key and int(key[2])}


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
        members, rows = _Members(archive, name, path.stat().st_size, wanted), []
        for sample in _Samples.of(name, iter(members)):
            rows.append(_row(sample))
            if len(rows) >= min(most, _BATCH_ROWS) or members.bytes_read > BATCH_BYTES:
                yield _batch(rows)
                members.bytes_read, rows = 0, []
        # tarfile takes the end of the file, or a broken header, for the end of the archive.
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it does not end as a tar does")
        if rows:
            yield _batch(rows)
