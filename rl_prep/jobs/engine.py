"""One `map` over tasks, on this machine's threads or on Ray."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Protocol

from rl_prep.core.options import RunOptions
from rl_prep.core.progress import Advance
from rl_prep.core.tasks import T, Work, cores, running


class Engine(Protocol):
    def map(self, work: Sequence[Work[T]], advance: Advance) -> list[T]:
        """Run all the calls and give their results in order, or raise the first call's error."""


class _Turns:
    """Lets a task start only while fewer than `most` are computing."""

    def __init__(self, most: int) -> None:
        self._free, self._changed = most, threading.Condition()

    def take(self, wait: bool) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._free > 0 or not wait)
            self._free -= 1

    def give(self) -> None:
        with self._changed:
            self._free += 1
            self._changed.notify()

    @contextmanager
    def lent(self) -> Iterator[None]:
        self.give()
        try:
            yield
        finally:
            self.take(wait=False)


class Threads:
    """Decoders, hashing and file writes release the GIL, so threads use all cores and need no shared memory."""

    def __init__(self, workers: int | None = None) -> None:
        self.workers = workers or cores()

    def map(self, work: Sequence[Work[T]], advance: Advance) -> list[T]:
        stop, failed, turns = threading.Event(), threading.Event(), _Turns(self.workers)

        def run(call: Callable[[], T], left: int) -> T:
            def hook(amount: int) -> None:
                nonlocal left
                if stop.is_set():
                    raise CancelledError
                amount = min(amount, left)
                left -= amount
                advance(amount)

            try:
                with running(hook, turns.lent):
                    result = call()
            except BaseException:
                failed.set()  # the calls before it go on, since one of them may have the first error
                raise
            finally:
                turns.give()
            advance(left)
            return result

        pool = ThreadPoolExecutor(2 * self.workers, "rl-prep-task")
        pending: deque[Future[T]] = deque()
        results = []
        try:
            for call, weight in work:
                turns.take(wait=True)
                if failed.is_set():
                    break
                while pending and pending[0].done():
                    results.append(pending.popleft().result())
                pending.append(pool.submit(run, call, weight))
            return results + [future.result() for future in pending]
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)


@contextmanager
def open_engine(options: RunOptions) -> Iterator[Engine]:
    if options.engine == "local":
        yield Threads(options.workers)
        return
    from rl_prep.jobs.ray_engine import Ray

    engine = Ray(options.ray_address, options.workers)
    try:
        yield engine
    finally:
        engine.close()
