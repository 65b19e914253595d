"""Keeping the paths that a data set names inside the data set."""

import os
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from rl_prep.core.errors import DataError
from rl_prep.disk.remote_file import File, remote_files
from rl_prep.remote.address import Address
from rl_prep.remote.service import Stat


@dataclass(frozen=True)
class Root:
    """The folder that a source's paths may not leave."""

    folder: Path
    address: Address | None = field(default=None, compare=False)  # where its files are downloaded from
    linked: Mapping[str, Stat] = field(default_factory=dict, compare=False)  # the videos that are not

    def name(self, path: str) -> str:
        """`path` relative to the folder, in its plain form."""
        name = posixpath.normpath(os.path.relpath(path, self.folder) if os.path.isabs(path) else path)
        if name.split("/")[0] == ".." or "\0" in name or "://" in path:
            raise DataError(
                f"The data set names the path {path!r}, which leads outside it. Put that file inside the data set."
            )
        return name

    @cached_property
    def _real(self) -> Path:
        return self.folder.resolve()

    def video(self, name: str) -> File:
        if self.address and name in self.linked:
            return remote_files(self.address, {name: self.linked[name]})[name]
        return self.path(name)

    def path(self, name: str) -> Path:
        path = self.folder / (name := self.name(name))
        parts = name.split("/")
        if not any(os.path.islink(os.path.join(self.folder, *parts[: at + 1])) for at in range(len(parts))):
            return path
        real, folder = path.resolve(), self._real
        # The Hub cache links CACHE/datasets--owner--name/snapshots/COMMIT/file to a blob elsewhere in CACHE.
        caches = (
            parent.parent.parent
            for parent in folder.parents
            if parent.name == "snapshots" and "--" in parent.parent.name
        )
        is_blob = any(real.is_relative_to(cache) and "blobs" in real.relative_to(cache).parts for cache in caches)
        if not (real.is_relative_to(folder) or is_blob):
            raise DataError(
                f"{name} is a link that leads outside the data set. Replace it with a copy, or fetch the folder that "
                "holds the real files."
            )
        return path
