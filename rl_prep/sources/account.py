"""The account of what `fetch` leaves out. Each file and array of a source is either used, or entered here."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

from rl_prep.core import names
from rl_prep.core.messages import listing
from rl_prep.core.progress import note, warn
from rl_prep.disk.images import SUFFIXES
from rl_prep.disk.specs import LeftOut

VIDEO_SUFFIXES = (".mp4", ".mkv", ".avi", ".mov", ".webm", ".m4v", ".mpg", ".mpeg", ".ts", ".flv", ".wmv", ".ogv")

NO_DATA = re.compile(r"(?i)(^|/)(readme|licen[cs]e|citation)[^/]*$|\.(md|py|ipynb|sh)$|^meta/.*stats\.jsonl?$")
_NEEDED = re.compile(
    "^acts?$|^rews?$|action|reward|termin|trunc|timeout|done|episode|frame|image|img|pixel|rgb|cam|video"
)
_account: ContextVar[tuple[list[LeftOut], dict[tuple[str, str], bool]]] = ContextVar("left out")


@contextmanager
def accounting() -> Iterator[list[LeftOut]]:
    """Gives the list that `leave_out` adds to on this thread."""
    token = _account.set(([], {}))
    try:
        yield _account.get()[0]
    finally:
        _account.reset(token)


def is_left_out(kind: str, name: str) -> bool:
    return (kind, name) in _account.get(([], {}))[1]


def is_settled(kind: str, name: str) -> bool:
    """Whether it was left out on purpose, as the files of another split are."""
    return _account.get(([], {}))[1].get((kind, name), False)


def _looks_needed(name: str, kind: str) -> bool:
    if kind == "file":
        return name.lower().endswith((*SUFFIXES, *VIDEO_SUFFIXES))
    return bool(_NEEDED.search(names.plain(name)))


def leave_out(kind: Literal["file", "array"], left: Iterable[str], reason: str, warning: bool | None = None) -> None:
    """Say "Leaving out a, b: reason." once, and keep it for the manifest. A task returns what it leaves out instead.

    By default it is a warning for videos, pictures, and arrays named like frames, actions, rewards or bounds.
    `warning=False` says that nothing is lost by it.
    """
    entries, known = _account.get(([], {}))
    if new := [name for name in dict.fromkeys(left) if (kind, name) not in known]:
        known.update(((kind, name), warning is False) for name in new)
        entries.append(LeftOut(kind=kind, names=new, reason=reason))
        new = sorted(new, key=lambda name: not _looks_needed(name, kind))
        grave = _looks_needed(new[0], kind) if warning is None else warning
        (warn if grave else note)(f"Leaving out {listing(new, 4 if kind == 'file' else 40)}: {reason}.")


def is_video(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)
