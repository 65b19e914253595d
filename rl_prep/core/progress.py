"""What the library tells while it works: notes go to the `rl_prep` logger, progress to the CLI's display."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from rl_prep.core.messages import printable

Advance = Callable[[int], None]
Display = Callable[[str, int, str], AbstractContextManager[Advance]]

logger = logging.getLogger("rl_prep")
display: Display | None = None
# On a terminal: shows lines, and gives the place of the answer that is chosen from so many, or None.
prompt: Callable[[list[str], int], int | None] | None = None


def note(message: str) -> None:
    logger.info("%s", printable(message))


def warn(message: str) -> None:
    logger.warning("%s", printable(message))


@contextmanager
def quiet(least: int = logging.WARNING) -> Iterator[None]:
    """Only warnings are told meanwhile, or only what is at least that grave."""
    level = logger.level
    logger.setLevel(max(level, least))
    try:
        yield
    finally:
        logger.setLevel(level)


def track(label: str, total: int, unit: str) -> AbstractContextManager[Advance]:
    """Show the progress of long work. The function that it gives may be called from any thread."""
    return display(label, total, unit) if display and total else nullcontext(lambda amount: None)
