"""Turning a parser's error into one that names the file, and that calls it damaged only when it is."""

import re
import zlib
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import TYPE_CHECKING
from zipfile import BadZipFile

from rl_prep.core.errors import DataError, RlPrepError
from rl_prep.disk.images import BadFrame
from rl_prep.disk.remote_file import File

if TYPE_CHECKING:
    from rl_prep.disk import video

# Arrow and HDF5 raise the same types for damage as for what they do not support.
_DAMAGE = re.compile(
    "truncated|corrupt|magic bytes|signature|checksum|crc|unexpected end|end of (file|stream)|thrift|"
    "expected to (be able to )?read|buffer is smaller|incorrect header|not an arrow file",
    re.IGNORECASE,
)


def _problem(error: Exception) -> tuple[str, str]:
    if isinstance(error, MemoryError):
        return "it needs more memory than there is", "Save it in smaller files."
    if isinstance(error, OSError) and error.errno and not _DAMAGE.search(str(error)):
        return "the system would not give it", "Check that it is there, and its permissions."
    if isinstance(error, BadZipFile | zlib.error | EOFError) or _DAMAGE.search(str(error)):
        return "it is truncated or damaged", "Get the file again, or leave it out with --ignore."
    return "its content was not understood", "Check that it holds episodes, or leave it out with --ignore."


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Name the file in any error that a parser raises over it. Parsers raise all kinds."""
    try:
        yield
    except (RlPrepError, CancelledError):
        raise
    except Exception as error:
        detail = (str(error).strip().splitlines() or [""])[0][:200]
        problem, remedy = _problem(error)
        raise DataError(f"Cannot read {name}: {problem} ({type(error).__name__}: {detail}). {remedy}") from error


def examined(path: File, what: str, way_out: str = "leave it out with --ignore") -> "video.VideoFacts":
    from rl_prep.disk import video  # av takes a while to import

    try:
        return video.examine(path)
    except BadFrame as problem:
        remedy = "Encode it again as MP4" if isinstance(problem, video.UnreadVideo) else "Get the file again"
        raise DataError(f"Cannot read {what}: {problem}. {remedy}, or {way_out}.") from None
