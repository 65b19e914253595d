"""A folder or a file on this machine."""

import os
import stat
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import listing
from rl_prep.core.progress import track
from rl_prep.disk.manifest import MANIFEST, Linked, LinkedFile, digest, hash_file, is_export, is_output
from rl_prep.disk.specs import Origin
from rl_prep.jobs.engine import Engine
from rl_prep.remote.connect import read_small
from rl_prep.sources.places.base import Files, is_hidden
from rl_prep.sources.places.root import Root


def _walk(folder: Path) -> Iterator[tuple[str, int]]:
    def fail(error: OSError) -> None:
        raise DataError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.")

    root = Root(folder)
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        here = Path(parent)
        folders[:] = [
            name
            for name in folders
            if not is_hidden(name)
            and not is_output(here / name)
            and not here.resolve().is_relative_to((here / name).resolve())
        ]
        for name in folders:
            root.path((here / name).relative_to(folder).as_posix())  # refuses a link to a folder outside
        prefix = "" if here == folder else f"{here.relative_to(folder).as_posix()}/"
        for name in names:
            try:
                status = os.stat(os.path.join(parent, name))
            except OSError:
                yield prefix + name, 1  # a broken link is reported when it is read
            else:
                if stat.S_ISREG(status.st_mode):
                    yield prefix + name, status.st_size


class LocalFiles(Files):
    def __init__(self, source: Path, subdir: str | None) -> None:
        path = source / Root(source).name(subdir) if subdir else source
        if not path.exists():
            inside = sorted(item.name for item in source.iterdir() if item.is_dir()) if source.is_dir() else []
            raise OptionError(f"{source} has no folder {subdir!r}. Give --subdir one of: {listing(inside, 30)}.")
        if is_output(path) and not is_export(read_small(path / MANIFEST) or b""):
            raise OptionError(f"rl-prep wrote {path}, so it needs no fetching. Give it to a build command or to shard.")
        self.label, self.single = str(path), path.is_file()
        path = Path(os.path.abspath(path))
        if self.single and path.is_symlink() and "snapshots" not in path.parts:
            path = path.resolve()  # the user's own link
        self.root = Root(path.parent if self.single else path)
        self._name = path.name
        super().__init__({path.name: path.stat().st_size} if self.single else dict(_walk(path)))
        if is_output(path):
            self.sizes.pop(MANIFEST)

    def has(self, name: str) -> bool:
        return (self.root.folder / name).is_file()

    def origin(self, format: str, fingerprint: str) -> Origin:
        return Origin(name=self._name, format=format, fingerprint=fingerprint, license=self.license())

    def link(self, names: dict[str, str], out: Path) -> Linked:
        place = os.path.relpath(self.root.folder.resolve(), out.resolve())
        return Linked(os.path.join(".", place), {own: LinkedFile(name) for own, name in names.items()})

    def fingerprint(self, names: Iterable[str], engine: Engine) -> str:
        names = sorted(names)
        each = len(names) // 1024 + 1
        groups = [names[start : start + each] for start in range(0, len(names), each)]
        work = [
            (partial(_hash_all, self.root, group), sum(self.sizes.get(name, 0) for name in group)) for group in groups
        ]
        with track("Checking the source", sum(size for _, size in work), "B") as advance:
            return digest([names, engine.map(work, advance)])


def _hash_all(root: Root, names: list[str]) -> list[str]:
    try:
        return [hash_file(root.path(name)) for name in names]
    except OSError as error:
        raise DataError(
            f"Cannot read {error.filename}: {error.strerror}. Restore the file, or remove it from the source."
        ) from error
