"""The files of a zarr store by their keys, in a folder or in a zip. A zip's names never reach the file system."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol
from zipfile import ZipFile

from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.limits import check_expansion

_MOST_METADATA_BYTES = 64 << 20


class Folder(Protocol):
    def has(self, name: str) -> bool: ...

    def path(self, name: str) -> Path: ...


@dataclass(frozen=True)
class Keys:
    has: Callable[[str], bool]
    open: Callable[[str], IO[bytes]]
    prefix: str = ""  # what comes before a key in a message

    def json(self, key: str) -> Any:
        with reading(self.prefix + key), self.open(key) as file:
            return json.loads(read_at_most(file, _MOST_METADATA_BYTES))


def read_at_most(file: IO[bytes], most: int) -> bytes:
    """In pieces, because one large read would reserve all that it asks for."""
    pieces, size = [], 0
    while piece := file.read(1 << 20):
        pieces.append(piece)
        if (size := size + len(piece)) > most:
            raise ValueError(f"it holds more than the {most:,} bytes that it may")
    return b"".join(pieces)


@contextmanager
def open_keys(folder: Folder, archive: str | None) -> Iterator[Keys]:
    """The keys of a zip in the folder, or else the folder's own names."""
    if archive is None:
        yield Keys(folder.has, lambda key: folder.path(key).open("rb"))
        return
    with reading(archive):
        zipped = ZipFile(folder.path(archive))

    def open_member(key: str) -> IO[bytes]:
        member = zipped.getinfo(key)
        check_expansion(f"{archive}/{key}", member.file_size, member.compress_size)
        return zipped.open(member)

    with zipped:
        yield Keys(frozenset(zipped.namelist()).__contains__, open_member, f"{archive}/")
