"""Finding the pictures and videos that a table names by their paths."""

import posixpath
import re
from collections.abc import Callable

from rl_prep.core.errors import DataError
from rl_prep.disk.images import BadFrame
from rl_prep.sources.files.limits import MOST_ROW_BYTES
from rl_prep.sources.places.base import Files
from rl_prep.sources.places.root import Root

_ABSOLUTE = re.compile(r"([A-Za-z]:|~)?/")


def _find(root: Root, has: Callable[[str], bool], table: str, path: str) -> tuple[str | None, str]:
    """The file, and the start of the path that was dropped to find it.

    A path starts beside its table or at the top. One that was written from elsewhere is looked for by its longest
    tail, and never followed out of the data set.
    """
    path, folder = path.strip().replace("\\", "/"), posixpath.dirname(table)
    if path.startswith(f"{root.folder}/"):
        return name if has(name := root.name(path)) else None, ""
    parts, is_absolute = posixpath.normpath(path).split("/"), bool(_ABSOLUTE.match(path))
    for start in range(is_absolute, len(parts)):
        tail = "/".join(parts[start:])
        for name in (posixpath.normpath(posixpath.join(folder, tail)), tail):
            if not name.startswith(("/", "../")) and has(name):
                return name, "/".join(parts[:start])
        if not start and parts[0] != ".." and any((root.folder / own / parts[0]).is_dir() for own in (folder, "")):
            break  # its folder is here, so the file is missing, and another of its name must not stand in
    root.name(path if is_absolute or "://" in path else posixpath.join(folder, path))  # refuses one that leads outside
    return None, ""


def read_picture(root: Root, table: str, path: str) -> bytes:
    if not (name := _find(root, lambda name: root.path(name).is_file(), table, path)[0]):
        raise BadFrame(f"its file {path} is missing")
    if (file := root.path(name)).stat().st_size > MOST_ROW_BYTES:
        raise BadFrame(f"its file {path} is beyond the limit of 256 MiB")
    return file.read_bytes()


class NamedFiles:
    """Finds files, and refuses to let one stand in for two."""

    def __init__(self, files: Files) -> None:
        self._files, self._dropped = files, dict[str, tuple[str, str]]()

    def find(self, table: str, path: str) -> str | None:
        name, dropped = _find(self._files.root, self._files.has, table, path)
        if name and (first := self._dropped.setdefault(name, (dropped, path if dropped else name)))[0] != dropped:
            raise DataError(
                f"{table} names both {first[1]!r} and {path!r}, but the data set has only {name} for them. "
                "Add the missing folder, or make the paths relative."
            )
        return name
