"""Printing. Notes and progress go to stderr, results to stdout, and no text is ever read as markup."""

import logging
import re
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

from rl_prep.core import progress
from rl_prep.core.messages import printable, size_text

_SECONDS_A_LINE = 5

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


def say(message: str, label: str = "", style: str = "", console: Console = out) -> None:
    console.print(Text.assemble((label, style), printable(message)), soft_wrap=True)


def say_wrapped(message: str, label: str = "", style: str = "") -> None:
    """Lines break only between words, and never inside a `command` or a [list]."""
    line = Text.assemble((label, style))
    for at, word in enumerate(re.findall(r"(?:`[^`]*`|\[[^][]*]|[^ ])+", printable(message))):
        if line.plain.strip() and line.cell_len + bool(at) + cell_len(word) > out.width:
            out.print(line, soft_wrap=True)
            line = Text(f"  {word}")
        else:
            line.append(f" {word}" if at else word)
    out.print(line, soft_wrap=True)


def say_table(headings: Sequence[str], rows: Sequence[Sequence[str]], words: int = 1) -> None:
    """The first `words` columns are text. No cell is split: a name that is too long gets a line of its own."""
    lines = [[printable(cell) for cell in line] for line in (headings, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    between = "  " if sum(widths) + 2 * len(widths[1:]) <= out.width else " "
    room = out.width - sum(width + len(between) for width in widths[1:])
    widths[0] = max((size for line in lines if (size := cell_len(line[0])) <= room), default=0)
    for at, line in enumerate(lines):
        if cell_len(line[0]) > widths[0]:
            say(line[0])
            line[0] = ""
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        cells = (
            cell + gap if place < words else gap + cell
            for place, (cell, gap) in enumerate(zip(line, gaps, strict=True))
        )
        say("", between.join(cells).rstrip(), "" if at else "underline")


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), "Warning: " if record.levelno >= logging.WARNING else "", "yellow", err)


class _Meter:
    def __init__(self, total: int, unit: str) -> None:
        self._total, self._unit, self._start = total, unit, time.monotonic()
        self.done, self.lock = 0, threading.Lock()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def _amount(self, amount: float) -> str:
        return size_text(amount) if self._unit == "B" else f"{amount:,.0f} {self._unit}"

    def status(self) -> str:
        rate = self.done / max(self.elapsed, 1e-6)
        done = size_text(self.done) if self._unit == "B" else f"{self.done:,}"
        left = timedelta(seconds=round((self._total - self.done) / rate)) if rate else "?"
        ending = f"took {self.elapsed:.1f} s" if self.done >= self._total else f"{left} left"
        return f"{done} of {self._amount(self._total)}, {self._amount(rate)}/s, {ending}"


@contextmanager
def _bar(label: str, total: int, unit: str) -> Iterator[progress.Advance]:
    meter = _Meter(total, unit)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(24),
        TextColumn("{task.fields[status]}", markup=False),
    )
    with Progress(*columns, console=err, transient=True) as bar:
        task = bar.add_task(printable(label), total=total, status="")

        def advance(amount: int) -> None:
            with meter.lock:
                meter.done += amount
                bar.update(task, completed=meter.done, status=meter.status())

        yield advance
    if meter.elapsed > 0.2:
        say(f"{label}: {meter.status()}", console=err)


@contextmanager
def _lines(label: str, total: int, unit: str) -> Iterator[progress.Advance]:
    meter, due = _Meter(total, unit), _SECONDS_A_LINE

    def advance(amount: int) -> None:
        nonlocal due
        with meter.lock:
            meter.done += amount
            if meter.elapsed > due:
                due += _SECONDS_A_LINE
                say(f"{label}: {meter.status()}", console=err)

    yield advance
    say(f"{label}: {meter.status()}", console=err)


def _prompt(lines: list[str], answers: int) -> int | None:
    say(lines[0], "Question: ", "bold yellow", err)
    for line in lines[1:]:
        say(line, console=err)
    choices = [str(number) for number in range(1, answers + 1)]
    with suppress(EOFError):
        while typed := err.input(f"Type {' or '.join(choices)}, or only Enter to stop: ").strip():
            if typed in choices:
                return choices.index(typed)
    return None


@contextmanager
def reporting() -> Iterator[None]:
    """Show the library's notes and progress while a command runs."""
    handler, level = _Notes(), progress.logger.level
    progress.logger.addHandler(handler)
    progress.logger.setLevel(logging.INFO)
    progress.display = _bar if err.is_terminal else _lines
    progress.prompt = _prompt if err.file.isatty() and sys.stdin and sys.stdin.isatty() else None
    try:
        yield
    finally:
        progress.display = progress.prompt = None
        progress.logger.setLevel(level)
        progress.logger.removeHandler(handler)
