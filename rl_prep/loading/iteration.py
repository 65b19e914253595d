"""One pass of a loop over a loader, with the batches made ahead of the caller, on threads."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain, count, islice, product
from typing import NamedTuple

import torch

from rl_prep.core.draws import key
from rl_prep.core.errors import OptionError
from rl_prep.loading.augment import transforming
from rl_prep.loading.batcher import Batch, Made
from rl_prep.loading.device import Mover, Sent
from rl_prep.loading.makers import BatchMaker, Group, Work
from rl_prep.loading.schedule import Place, Schedule

_THREAD_NAME = "rl-prep-loader"
AHEAD_BYTES = 1 << 30  # of batches that are being made or wait for the caller, unless two take more

Transform = Callable[[Batch, torch.Generator], Batch]


class Setup(NamedTuple):
    """What can be settled only when an iteration starts, since it depends on the rank."""

    maker: BatchMaker
    mover: Mover
    evaluates: bool
    workers: int


def _groups(maker: BatchMaker, epoch: int, first: int, infinite: bool) -> Iterator[Group]:
    for current in count(epoch) if infinite else [epoch]:
        while first < maker.schedule.batches:
            yield current, first, (size := maker.schedule.group(first, maker.group))
            first += size
        first = 0


def _staged(mover: Mover, work: Work) -> Made:
    batches, frame_keys = work()
    return mover.stage(batches), frame_keys


def _made_ahead(
    setup: Setup, pool: ThreadPoolExecutor, work: Iterator[Work], pending: deque[Future[Made]]
) -> Iterator[Made]:
    """Only two are under way until the first has shown how large they are."""
    mover = setup.mover
    for call in work:
        pending.append(pool.submit(_staged, mover, call))
        while len(pending) >= max(min(AHEAD_BYTES // (mover.largest or AHEAD_BYTES), setup.workers + 2), 2):
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def _delivered(mover: Mover, made: Iterator[Made], pending: deque[Future[Made]]) -> Iterator[Batch]:
    """Where the next batch is ready, its copy starts before this one is handed over. None that was handed over is
    held here, so that its memory can be used again."""
    waiting: deque[tuple[Batch, list[str]]] = deque()
    sent: deque[Sent] = deque()

    def send() -> bool:
        if not waiting:
            batches, frame_keys = next(made, ([], []))
            waiting.extend((batch, frame_keys) for batch in batches)
        if waiting:
            sent.append(mover.send(*waiting.popleft()))
        return bool(sent)

    while sent or send():
        if mover.copies_aside and (waiting or (pending and pending[0].done() and not pending[0].exception())):
            send()
        yield mover.receive(sent.popleft())


def accelerate_processes() -> int:
    """The processes of this run's `Accelerator`, or 0 where there is none."""
    state = sys.modules.get("accelerate.state")
    return state.PartialState().num_processes if state and state.is_initialized() else 0


class _Gathering:
    """Stands among accelerate's running DataLoaders for one pass. From the two public attributes, `gather_for_metrics`
    learns where the repeats begin, and drops them. The HF Trainer evaluates with it."""

    def __init__(self, schedule: Schedule) -> None:
        self.end_of_dataloader = False
        self.remainder = 0 if schedule.drop_last else schedule.size % schedule.global_batch
        self._state = sys.modules["accelerate.state"].GradientState()
        self._state.dataloader_references += [self]

    def close(self) -> None:
        self._state.dataloader_references = [other for other in self._state.dataloader_references if other is not self]


class Iteration(Iterator[Batch]):
    """Nothing is decided before the first `next`, because Lightning names the epoch only after it has called `iter`.

    Neither its threads nor its generators refer back to it, so that dropping it stops them at once.
    """

    # When Python exits, this module's names may be gone before this object, and the threads have ended.
    _getpid, _is_exiting = staticmethod(os.getpid), staticmethod(sys.is_finalizing)

    def __init__(self, place: Place, start: Callable[[], Setup], transform: Transform | None, infinite: bool) -> None:
        self._place, self._start, self._transform, self._infinite = place, start, transform, infinite
        self._setup: Setup | None = None
        self._pools: list[ThreadPoolExecutor] = []  # for batches, and for the work ahead, which must not hold them up
        self._gathering: _Gathering | None = None
        self._pending: deque[Future[Made]] = deque()
        self._process, self._jumps = os.getpid(), -1
        self._renewals = place.renewals
        self._since_jump = 0  # batches handed over
        self._has_ended = self._was_replaced = False

    def _running(self) -> Setup:
        if self._setup is None or self._process != os.getpid():  # a forked child has none of the threads
            is_new = self._setup is None
            self._setup, self._process, self._jumps, self._pending = self._start(), os.getpid(), -1, deque()
            workers, self._since_jump = self._setup.workers, 0
            self._pools = [ThreadPoolExecutor(workers, _THREAD_NAME) for _ in range(2 if workers else 0)]
            if is_new:
                self._place.begin()
                schedule = self._setup.maker.schedule
                if self._setup.evaluates and accelerate_processes() == schedule.world_size:
                    self._gathering = _Gathering(schedule)
        elif self._renewals != self._place.renewals:
            self._setup = self._start()
        self._renewals = self._place.renewals
        return self._setup

    def _from(self, setup: Setup, epoch: int, first: int) -> Iterator[Batch]:
        """Throw away what was made ahead, and go on from this batch. With no workers, the caller makes them.

        Weights are updated at a steady pace, so at first no more batches are made than were used the last time.
        """
        while self._pending:
            self._pending.pop().cancel()
        groups = _groups(setup.maker, epoch, first, self._infinite)
        expected, self._since_jump, at_once = self._since_jump, 0, partial(_staged, setup.mover)
        if not self._pools:
            return _delivered(setup.mover, map(at_once, setup.maker.work(groups, None)), self._pending)
        work, ahead = setup.maker.work(groups, self._pools[1].submit), partial(_made_ahead, setup, self._pools[0])
        early = map(at_once, islice(work, 1)) if expected == 1 else ahead(islice(work, expected), self._pending)
        return _delivered(setup.mover, chain(early, ahead(work, self._pending)), self._pending)

    def _transformed(self, setup: Setup, batch: Batch, epoch: int, number: int) -> Batch:
        """Runs on the caller's thread, with a generator that is seeded by the batch's position."""
        if self._transform is None:
            return batch
        schedule, device = setup.maker.schedule, setup.mover.device
        position = number * schedule.global_batch + schedule.rank * schedule.batch_size
        generator = torch.Generator(device if device.type == "cuda" else "cpu")
        with transforming(setup.maker.frames):
            batch = self._transform(batch, generator.manual_seed(key(schedule.seed, epoch, position, "transform")))
        if batch is None:
            raise OptionError("transform returned None. It must return the batch.")
        return batch

    def _next(self) -> Batch:
        setup, place = self._running(), self._place
        epoch, number, batches = place.epoch, place.batch, setup.maker.schedule.batches
        if number >= batches:
            if not self._infinite:
                place.end()
                raise StopIteration
            epoch, number = epoch + 1, 0
        if self._jumps != place.jumps:
            self._batches, self._jumps = self._from(setup, epoch, number), place.jumps
        batch = self._transformed(setup, next(self._batches), epoch, number)
        place.hand_over(epoch, number)
        self._since_jump += 1
        if self._gathering:
            self._gathering.end_of_dataloader = number == batches - 1
        return batch

    def __next__(self) -> Batch:
        if self._was_replaced:
            raise OptionError(
                "Another iteration over this loader began inside this one, and a loader has only one place in its run. "
                "To look at a batch meanwhile, use a second Loader, or index loader.dataset."
            )
        if self._has_ended:
            raise StopIteration
        try:
            return self._next()
        except BaseException:
            self.close()
            raise

    def replace(self) -> None:
        """Give way to a newer iteration. To go on with this one is then an error, not a silent end."""
        self._was_replaced = not self._has_ended
        self.close()

    def close(self) -> None:
        self._has_ended = True
        if self._process == self._getpid() and not self._is_exiting():
            if self._gathering:
                self._gathering.close()
            # The garbage collector may get here on one of the pools' own threads, which cannot wait for itself.
            is_own = threading.current_thread().name.startswith(_THREAD_NAME)
            for waits, pool in product([False] if is_own else [False, True], self._pools):
                pool.shutdown(waits, cancel_futures=True)
        self._setup, self._pools, self._gathering, self._batches = None, [], None, iter(())
        self._pending.clear()

    def __del__(self) -> None:
        self.close()
