"""Tasks, and what the code inside one tells the engine that runs it. Outside a task those calls do nothing."""

import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

from rl_prep.core.container import cpu_quota

T = TypeVar("T")
Work = tuple[Callable[[], T], int]  # a call that can be pickled, and its share of the progress bar

_current = threading.local()


def cores(process: int = 0) -> int:
    """Those that a process may run on, or fewer where a container's quota would only throttle the rest."""
    allowed = len(os.sched_getaffinity(process)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(allowed, cpu_quota()))


def fair_cores(ranks: int) -> int:
    """This process's share of its launcher's cores. A launcher that binds each rank to some has shared them already."""
    return cores() if ranks == 1 else min(cores(), max(max(cores(), cores(os.getppid())) // ranks, 1))


@contextmanager
def running(on_tick: Callable[[int], None], on_wait: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """For engines: this thread now runs a task."""
    _current.on_tick, _current.on_wait = on_tick, on_wait
    try:
        yield
    finally:
        del _current.on_tick, _current.on_wait


def tick(amount: int = 0) -> None:
    """Report progress. This is also where a task stops once its job has failed."""
    if on_tick := getattr(_current, "on_tick", None):
        on_tick(amount)


def waiting_for_disk() -> AbstractContextManager[None]:
    """Let another task start meanwhile. Merely running more tasks would not do: they would all sync at once."""
    return getattr(_current, "on_wait", nullcontext)()
