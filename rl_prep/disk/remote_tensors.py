"""The batches of a remote .pt file, each read as one range.

The file is a zip archive. It has an outline of the batches, and then an entry for each tensor, in the outline's order.
"""

import io
import pickle
import struct
import zipfile
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from rl_prep.core.arrays import Array
from rl_prep.core.errors import FolderError
from rl_prep.disk.folder import REPAIR
from rl_prep.disk.remote_file import RemoteFile

_ENTRY = struct.Struct("<4s22xHH")  # a signature, and the lengths of the two fields between this and the entry's bytes
_END_BYTES = 8 << 10


class _Filling(io.RawIOBase):
    """For libraries that take a short read for the file's end. Unlike a buffered reader, it reads nothing further."""

    def __init__(self, raw: io.RawIOBase) -> None:
        self._raw = raw

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        return self._raw.seek(offset, whence)

    def readinto(self, buffer: Any, /) -> int:
        view, done = memoryview(buffer).cast("B"), 0
        while more := self._raw.readinto(view[done:]):
            done += more
        return done


def _distinct(batch: dict[str, Any]) -> list[torch.Tensor]:
    return list({id(value): value for value in batch.values() if torch.is_tensor(value)}.values())


class RemoteBatches(Sequence[dict[str, torch.Tensor]]):
    def __init__(self, file: RemoteFile) -> None:
        self._file, reader = file, file.open()
        self._damaged = FolderError(f"{file} is damaged. {REPAIR}")
        held = [file.cover(0, _END_BYTES), file.cover(file.size - _END_BYTES)]
        try:
            with reader.checked(), zipfile.ZipFile(whole := _Filling(reader)) as archive:
                entries = sorted(archive.infolist(), key=lambda entry: entry.header_offset)
                places = [at for at, entry in enumerate(entries) if entry.filename.split("/")[-2:-1] == ["data"]]
                self._entries = entries[places[0] : places[-1] + 2]
                held += [file.cover(0, self._entries[0].header_offset), file.cover(self._entries[-1].header_offset)]
                whole.seek(0)
                with torch.serialization.skip_data():
                    self._outline: list[dict[str, Any]] = torch.load(whole, weights_only=True)  # type: ignore[arg-type]
        except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, IndexError):
            raise self._damaged from None
        tensors = list(map(_distinct, self._outline))
        self._firsts = [0, *accumulate(map(len, tensors))]
        expected = [(str(at), tensor.nbytes) for at, tensor in enumerate(one for own in tensors for one in own)]
        if expected != [(entry.filename.rpartition("/")[2], entry.file_size) for entry in self._entries[:-1]]:
            raise self._damaged

    def __len__(self) -> int:
        return len(self._outline)

    def _range(self, place: int) -> tuple[int, int]:
        return self._entries[self._firsts[place]].header_offset, self._entries[self._firsts[place + 1]].header_offset

    def reserve(self, place: int) -> object:
        return self._file.cover(*self._range(place))

    def _filled(self, tensor: torch.Tensor, data: Array) -> torch.Tensor:
        signature, *lengths = _ENTRY.unpack_from(data.data)
        if signature != b"PK\3\4":
            raise self._damaged
        filled = torch.empty_like(tensor)
        np.copyto(filled.view(-1).view(torch.uint8).numpy(), data[_ENTRY.size + sum(lengths) :][: tensor.nbytes])
        return filled

    def __getitem__(self, place: Any) -> Any:
        batch, (start, stop) = self._outline[place], self._range(place)
        data, entries = self._file.part(start, stop), self._entries[self._firsts[place] : self._firsts[place + 1]]
        tensors = zip(_distinct(batch), entries, strict=True)
        filled = {id(tensor): self._filled(tensor, data[entry.header_offset - start :]) for tensor, entry in tensors}
        return {key: filled.get(id(value), value) for key, value in batch.items()}
