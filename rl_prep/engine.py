"""One `map` over tasks, on this machine's threads or on Ray."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Protocol, TypeVar

from rl_prep.options import RunOptions
from rl_prep.progress import Advance

T = TypeVar("T")
Work = tuple[Callable[[], T], int]  # a call that can be pickled, and its share of the progress bar

_WAITING_FOR_DISK = 2  # tasks beyond one a core, so that no core idles while a file is synced
_current = threading.local()


class Engine(Protocol):
    def map(self, work: Sequence[Work[T]], advance: Advance) -> list[T]:
        """Run all the calls and give their results in order, or raise the first call's error."""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def tick(amount: int = 0) -> None:
    """Report progress from inside a task. This is also where a task stops once its job has failed."""
    if hook := getattr(_current, "hook", None):
        hook(amount)


class Threads:
    """Decoders, hashing and file writes release the GIL, so threads use all cores and need no shared memory."""

    def __init__(self, workers: int | None = None) -> None:
        self.workers = workers or cores()

    def map(self, work: Sequence[Work[T]], advance: Advance) -> list[T]:
        return list(self.stream(work, advance))

    def stream(self, work: Iterable[Work[T]], advance: Advance) -> Iterator[T]:
        stop = threading.Event()

        def run(call: Callable[[], T], left: int) -> T:
            def hook(amount: int) -> None:
                nonlocal left
                if stop.is_set():
                    raise CancelledError
                amount = min(amount, left)
                left -= amount
                advance(amount)

            _current.hook = hook
            result = call()
            advance(left)
            return result

        pool = ThreadPoolExecutor(self.workers, "rl-prep-task")
        pending: deque[Future[T]] = deque()
        try:
            for call, weight in work:
                pending.append(pool.submit(run, call, weight))
                if len(pending) > 16 * self.workers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)


@contextmanager
def open_engine(options: RunOptions) -> Iterator[Engine]:
    if options.engine == "local":
        yield Threads(options.workers or cores() + _WAITING_FOR_DISK)
        return
    from rl_prep.ray_engine import Ray

    engine = Ray(options.ray_address, options.workers)
    try:
        yield engine
    finally:
        engine.close()
