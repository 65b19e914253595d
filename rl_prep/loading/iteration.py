"""One pass of a loop over a loader, with the batches made ahead of the caller, on threads."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import count, islice, tee, zip_longest
from typing import NamedTuple

import torch

from rl_prep.core.draws import key
from rl_prep.core.errors import OptionError
from rl_prep.disk.read_ahead import disk_is_busy
from rl_prep.loading.augment import normalization
from rl_prep.loading.batcher import Batch, Made
from rl_prep.loading.device import Mover
from rl_prep.loading.schedule import Place, Schedule
from rl_prep.loading.supply import BatchMaker

_THREAD_NAME = "rl-prep-loader"
_GROUPS_AHEAD = 3  # how far asking the disk runs ahead of making batches

Transform = Callable[[Batch, torch.Generator], Batch]
Group = tuple[int, int, int]  # an epoch, a first batch and a count


class Setup(NamedTuple):
    """What can be settled only when an iteration starts, since it depends on the rank."""

    maker: BatchMaker
    mover: Mover
    evaluates: bool


def _groups(maker: BatchMaker, epoch: int, first: int, infinite: bool) -> Iterator[Group]:
    for current in count(epoch) if infinite else [epoch]:
        for group in maker.schedule.groups(first if current == epoch else 0, maker.group):
            yield current, *group


def _make(setup: Setup, group: Group) -> Made:
    batches, frame_keys = setup.maker.make(*group, late=not setup.mover.is_cpu)
    return [setup.mover.stage(batch) for batch in batches], frame_keys


def _made_ahead(
    setup: Setup, groups: Iterator[Group], pool: ThreadPoolExecutor, pending: deque[Future[Made]], most: int
) -> Iterator[Made]:
    groups, later = tee(groups)
    for group, coming in zip_longest(groups, islice(later, _GROUPS_AHEAD, None)):
        pending.append(pool.submit(_make, setup, group))
        if coming and disk_is_busy():
            pool.submit(setup.maker.read_ahead, *coming)  # a fault in it comes up again in `make`
        if len(pending) > most:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def _delivered(mover: Mover, made: Iterator[Made]) -> Iterator[Batch]:
    for batches, frame_keys in made:
        batches.reverse()
        while batches:  # holding no batch that was handed over lets its memory be used again
            yield mover.deliver(batches.pop(), frame_keys)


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

    def __init__(
        self, place: Place, start: Callable[[], Setup], transform: Transform | None, workers: int, infinite: bool
    ) -> None:
        self._place, self._start, self._transform = place, start, transform
        self._workers, self._infinite = workers, infinite
        self._setup: Setup | None = None
        self._pool: ThreadPoolExecutor | None = None
        self._gathering: _Gathering | None = None
        self._pending: deque[Future[Made]] = deque()
        self._process, self._jumps = os.getpid(), -1
        self._has_ended = self._was_replaced = False

    def _running(self) -> Setup:
        if self._setup is None or self._process != os.getpid():  # a forked child has none of the threads
            is_new = self._setup is None
            self._setup, self._process, self._jumps, self._pending = self._start(), os.getpid(), -1, deque()
            self._pool = ThreadPoolExecutor(self._workers, _THREAD_NAME) if self._workers else None
            if is_new:
                self._place.begin()
                schedule = self._setup.maker.schedule
                if self._setup.evaluates and accelerate_processes() == schedule.world_size:
                    self._gathering = _Gathering(schedule)
        return self._setup

    def _from(self, setup: Setup, epoch: int, first: int) -> Iterator[Batch]:
        """Throw away what was made ahead, and go on from this batch. With no workers, the caller makes them."""
        while self._pending:
            self._pending.pop().cancel()
        groups = _groups(setup.maker, epoch, first, self._infinite)
        if self._pool is None:
            return _delivered(setup.mover, map(partial(_make, setup), groups))
        return _delivered(setup.mover, _made_ahead(setup, groups, self._pool, self._pending, self._workers + 1))

    def _transformed(self, setup: Setup, batch: Batch, epoch: int, number: int) -> Batch:
        """Runs on the caller's thread, with a generator that is seeded by the batch's position."""
        if self._transform is None:
            return batch
        schedule, device = setup.maker.schedule, setup.mover.device
        position = number * schedule.global_batch + schedule.rank * schedule.batch_size
        generator = torch.Generator(device if device.type == "cuda" else "cpu")
        with normalization(setup.maker.normalizer.mode):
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
            if self._pool:
                # The garbage collector may get here on one of the pool's own threads, which cannot wait for itself.
                is_own = threading.current_thread().name.startswith(_THREAD_NAME)
                self._pool.shutdown(wait=not is_own, cancel_futures=True)
        self._setup, self._pool, self._gathering, self._batches = None, None, None, iter(())
        self._pending.clear()

    def __del__(self) -> None:
        self.close()
