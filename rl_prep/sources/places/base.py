"""A source as a list of files, on this machine, on the Hub or in a bucket."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml

from rl_prep.core.errors import DataError, RlPrepError
from rl_prep.core.messages import natural
from rl_prep.disk.manifest import Linked
from rl_prep.disk.remote_file import File
from rl_prep.disk.specs import Origin
from rl_prep.jobs.engine import Engine
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.limits import MOST_JSON_BYTES
from rl_prep.sources.files.text_bytes import decode
from rl_prep.sources.places.root import Root

CARD, _MOST_CARD_BYTES = "README.md", 1 << 20
ZARR_METADATA = (".zarray", ".zgroup", ".zattrs", ".zmetadata")


def is_hidden(name: str) -> bool:
    parts = (part for part in name.split("/") if part not in ZARR_METADATA)
    return any(part.startswith((".", "__MACOSX", "__pycache__", "~$")) for part in parts)


def card_header(card: str) -> str | None:
    return found[1] if (found := re.match(r"\s*---\s*\n(.*?)\n---", card, re.DOTALL)) else None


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

    @abstractmethod
    def link(self, names: dict[str, str], out: Path) -> Linked:
        """How the store `out` finds these videos, which are given by its own names for them."""

    def shares_with(self, out: Path) -> bool:
        """Whether the store can have a video without a copy. The user's own files may change, so never those."""
        return False

    def check_room(self, names: Iterable[str]) -> None:
        """Refuse unless the disks can hold these files, and what the store keeps of them."""
        return

    def license(self) -> str | None:
        """As the header of its card names it."""
        if not 0 < self.sizes.get(CARD, 0) <= _MOST_CARD_BYTES:
            return None
        with suppress(RlPrepError, yaml.YAMLError):  # the episodes do not depend on the card
            header = yaml.safe_load(card_header(self.text(CARD)) or "")
            named = header.get("license") if isinstance(header, dict) else None
            return ", ".join(map(str, named)) if isinstance(named, list) else str(named) if named else None
        return None

    def get(self, names: Iterable[str]) -> None:
        """Make sure that these files are on this machine."""
        self.used.update(names)

    @contextmanager
    def glancing(self) -> Iterator[None]:
        """What is read meanwhile does not count as used, and so is no part of the fingerprint."""
        used = self.used.copy()
        yield
        self.used = used

    def at_tag(self, tag: str) -> "Files":
        """The same source at a version tag, where it has one and the user named no revision."""
        return self

    def path(self, name: str) -> Path:
        self.get([name])
        return self.root.path(name)

    def video(self, name: str) -> File:
        self.get([name])
        return self.root.video(name)

    def text(self, name: str) -> str:
        if self.sizes.get(name, 0) > MOST_JSON_BYTES:
            raise DataError(f"{name} is beyond the limit of 1 GiB for metadata. Check that it is the right file.")
        path = self.path(name)
        with reading(name):
            return decode(path.read_bytes(), name)

    def json(self, name: str) -> Any:
        text = self.text(name)
        with reading(name):
            return json.loads(text)
