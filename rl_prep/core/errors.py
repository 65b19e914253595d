"""Errors meant for users. Each message names the cause and the remedy."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rl_prep.core.keywords import with_keywords
from rl_prep.core.messages import printable


class RlPrepError(Exception):
    """The base of every error that rl-prep raises on purpose. Each argument is one line of the message.

    The lines name flags, and the command line prints them so. As a string, the error names Python's keywords.
    """

    def __init__(self, *lines: str) -> None:
        super().__init__(*map(printable, lines))

    def __str__(self) -> str:
        return "\n".join(map(with_keywords, self.args))


@contextmanager
def about(source: str) -> Iterator[None]:
    """Errors meanwhile say which source of a mix they are about, if there is one."""
    try:
        yield
    except RlPrepError as error:
        error.args = (
            (f"In the source {printable(source)!r}: {error.args[0]}", *error.args[1:]) if source else error.args
        )
        raise


class OptionError(RlPrepError, ValueError):
    """An option or argument is wrong."""


class TooLarge(OptionError, MemoryError):
    """A batch would not fit in memory."""


class DataError(RlPrepError, ValueError):
    """The data cannot be used as it is, so running the same command again cannot help."""


class Unanswered(DataError):
    """A fact about the data is not known. The finished work is kept for the run that states it."""

    def __init__(self, *lines: str, in_python: Sequence[str] = ()) -> None:
        """`in_python` has the lines with calls in place of commands."""
        super().__init__(*lines)
        self._in_python = in_python

    def __str__(self) -> str:
        return str(RlPrepError(*(self._in_python or self.args)))


class FolderError(RlPrepError):
    """A folder cannot be opened or written."""


class NoRoom(FolderError):
    """What was about to be written would not fit on the disk."""


class RemoteError(RlPrepError):
    """A bucket, a web server or the Hub refused, or could not be reached."""


class Changed(RemoteError):
    """A remote file is no longer the one that was first seen."""


class HubError(RemoteError):
    """The Hub refused, or could not be reached."""
