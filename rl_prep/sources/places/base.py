"""A source as a list of files, on this machine or on the Hub."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from rl_prep.core.errors import DataError
from rl_prep.core.messages import natural
from rl_prep.disk.specs import Origin
from rl_prep.jobs.engine import Engine
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.limits import MOST_JSON_BYTES
from rl_prep.sources.files.text_bytes import decode
from rl_prep.sources.places.root import Root

ZARR_METADATA = (".zarray", ".zgroup", ".zattrs", ".zmetadata")


def is_hidden(name: str) -> bool:
    parts = (part for part in name.split("/") if part not in ZARR_METADATA)
    return any(part.startswith((".", "__MACOSX", "__pycache__", "~$")) for part in parts)


def matching(pattern: str, files: Iterable[str]) -> list[str]:
    """A pattern may name a file from the top, by its last parts, or by a folder that it is in."""
    pattern = pattern.removeprefix("./").rstrip("/")
    return [name for name in files if any(fnmatchcase(f"/{name}", f"*/{pattern}{below}") for below in ("", "/*"))]


class Files(ABC):
    """Names are relative to `root`, with forward slashes."""

    remote = False
    label: str
    root: Root
    single: bool  # whether the user named one file

    def __init__(self, sizes: dict[str, int]) -> None:
        self.sizes = {name: sizes[name] for name in sorted(sizes, key=natural) if not is_hidden(name)}
        self.used: set[str] = set()

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def fingerprint(self, names: Iterable[str], engine: Engine) -> str:
        """Changes when any of these files does."""

    @abstractmethod
    def origin(self, format: str, fingerprint: str) -> Origin:
        """What the manifest says of this source."""

    def get(self, names: Iterable[str]) -> None:
        """Make sure that these files are on this machine."""
        self.used.update(names)

    def at_tag(self, tag: str) -> "Files":
        """The same source at a version tag, where it has one and the user named no revision."""
        return self

    def path(self, name: str) -> Path:
        self.get([name])
        return self.root.path(name)

    def text(self, name: str, encoding: str | None = None) -> str:
        if self.sizes.get(name, 0) > MOST_JSON_BYTES:
            raise DataError(f"{name} is beyond the limit of 1 GiB for metadata. Check that it is the right file.")
        path = self.path(name)
        with reading(name):
            return decode(path.read_bytes(), name, encoding)

    def json(self, name: str) -> Any:
        text = self.text(name)
        with reading(name):
            return json.loads(text)
