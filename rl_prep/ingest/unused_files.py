"""Files that `fetch` does not read: those that the user ignores, and those that the format had no use for."""

import posixpath
import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from rl_prep.core import names
from rl_prep.core.errors import DataError
from rl_prep.core.messages import listing
from rl_prep.core.progress import warn
from rl_prep.sources.account import is_left_out, leave_out
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.places.base import Files
from rl_prep.sources.readers.footage.file_names import family
from rl_prep.sources.readers.source import Source
from rl_prep.sources.readers.zarr_listing import may_match_in_zip
from rl_prep.sources.roles import FLAGS

_NO_DATA = re.compile(r"(?i)(^|/)(readme|licen[cs]e|citation)[^/]*$|\.(md|py|ipynb|sh)$|^meta/.*stats\.jsonl?$")
_BOUNDS = re.compile(r"(ep|episode|traj)s?(end|start|len|length|offset|boundarie|bound)s?|dones|terminals|timeouts")


def _matching(pattern: str, files: Iterable[str]) -> list[str]:
    """A pattern may name a file from the top, by its last parts, or by a folder that it is in."""
    pattern = pattern.removeprefix("./").rstrip("/")
    return [name for name in files if any(fnmatchcase(f"/{name}", f"*/{pattern}{below}") for below in ("", "/*"))]


def ignore(files: Files, patterns: Iterable[str]) -> None:
    matches = {pattern: _matching(pattern, files.sizes) for pattern in patterns}
    for pattern, found in matches.items():
        if not found and not may_match_in_zip(files, pattern):
            warn(f"--ignore {pattern!r} matches no file. The source has: {listing(files.sizes, 5)}.")
        leave_out("file", found, "ignored on request", warning=False)
        for name in found:
            files.sizes.pop(name, None)


def _check_bounds(source: Source, unused: list[str]) -> None:
    layout = source.reader.layout
    if any(layout.role(role) for role in ("episode", "step", "first", "episode_starts", *FLAGS)):
        return
    for name in unused:
        if _BOUNDS.fullmatch(names.plain(posixpath.basename(name).partition(".")[0])):
            raise DataError(
                f"{name} looks like the episodes' bounds, but those are only read from the file that has the steps. "
                "Save them there, or if they are something else, leave the file out with --ignore."
            )


def account_for_unused(source: Source, used: Collection[str], options: FetchOptions) -> None:
    options.check_format(source.reader.layout.format)
    unused = [name for name in source.files.sizes if name not in used and not _NO_DATA.search(name)]
    _check_bounds(source, unused)
    unused = [name for name in unused if not is_left_out("file", name)]
    if source.selected:
        families = {family(name) for name in used}
        alike = [name for name in unused if family(name) in families]
        leave_out("file", alike, "not needed for the chosen episodes", warning=False)
    reason = (
        f"the format ({source.reader.layout.format}) has no use for such files, and --ignore leaves them out on purpose"
    )
    leave_out("file", unused, reason)
