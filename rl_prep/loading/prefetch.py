"""Making batches ahead of the caller, on threads."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice, tee, zip_longest

import torch

from rl_prep.core.draws import key
from rl_prep.core.errors import OptionError
from rl_prep.disk.read_ahead import disk_is_busy
from rl_prep.loading.augment import normalization
from rl_prep.loading.batcher import Batch
from rl_prep.loading.device import Mover
from rl_prep.loading.frameworks import Gathering, accelerate_processes
from rl_prep.loading.makers import BatchMaker, Made

_THREAD_NAME = "rl-prep-loader"
_GROUPS_AHEAD = 3  # how far asking the disk runs ahead of making batches

Transform = Callable[[Batch, torch.Generator], Batch]


class Prefetcher:
    """Gives the batches from a position on, in order. With no workers it makes them on the caller's thread."""

    def __init__(
        self,
        maker: BatchMaker,
        device: torch.device,
        transform: Transform | None,
        workers: int,
        infinite: bool,
        evaluates: bool,
    ) -> None:
        self._maker, self._transform, self._workers, self._infinite = maker, transform, workers, infinite
        self._mover, self.batches = Mover(device, maker.normalizer, maker.aliases), maker.schedule.batches
        self._pool = ThreadPoolExecutor(workers, _THREAD_NAME) if workers else None
        self._is_exiting = sys.is_finalizing  # by then the threads have ended, and this module's names may be gone
        self._pending: deque[Future[Made]] = deque()
        is_gathered = evaluates and accelerate_processes() == maker.schedule.world_size
        self._gathering = Gathering(maker.schedule) if is_gathered else None

    def _groups(self, epoch: int, first: int) -> Iterator[tuple[int, int, int]]:
        while True:
            yield from ((epoch, *group) for group in self._maker.schedule.groups(first, self._maker.group))
            if not self._infinite:
                return
            epoch, first = epoch + 1, 0

    def _make(self, group: tuple[int, int, int]) -> Made:
        batches, frame_keys = self._maker.make(*group, late=not self._mover.is_cpu)
        return [self._mover.stage(batch) for batch in batches], frame_keys

    def _made(self, groups: Iterator[tuple[int, int, int]]) -> Iterator[Made]:
        if self._pool is None:
            yield from map(self._make, groups)
            return
        groups, later = tee(groups)
        for group, coming in zip_longest(groups, islice(later, _GROUPS_AHEAD, None)):
            self._pending.append(self._pool.submit(self._make, group))
            if coming and disk_is_busy():
                self._pool.submit(self._maker.read_ahead, *coming)  # a fault in it comes up again in `make`
            if len(self._pending) > self._workers + 1:
                yield self._pending.popleft().result()
        while self._pending:
            yield self._pending.popleft().result()

    def start(self, epoch: int, first: int) -> Iterator[Batch]:
        """Throw away what was made ahead, and go on from this batch of this epoch."""
        while self._pending:
            self._pending.pop().cancel()
        for batches, frame_keys in self._made(self._groups(epoch, first)):
            batches.reverse()
            while batches:  # holding no batch that was handed over lets its memory be used again
                yield self._mover.deliver(batches.pop(), frame_keys)

    def transformed(self, batch: Batch, epoch: int, number: int) -> Batch:
        """Runs on the caller's thread, with a generator that is seeded by the batch's position."""
        if self._transform is None:
            return batch
        schedule, device = self._maker.schedule, self._mover.device
        position = number * schedule.global_batch + schedule.rank * schedule.batch_size
        generator = torch.Generator(device if device.type == "cuda" else "cpu")
        with normalization(self._maker.normalizer.mode):
            batch = self._transform(batch, generator.manual_seed(key(schedule.seed, epoch, position, "transform")))
        if batch is None:
            raise OptionError("transform returned None. It must return the batch.")
        return batch

    def handed_over(self, number: int) -> None:
        if self._gathering:
            self._gathering.end_of_dataloader = number == self.batches - 1

    def close(self) -> None:
        if self._gathering and not self._is_exiting():
            self._gathering.close()
        if self._pool and not self._is_exiting():
            # The garbage collector may get here on one of the pool's own threads, which cannot wait for itself.
            self._pool.shutdown(wait=not threading.current_thread().name.startswith(_THREAD_NAME), cancel_futures=True)
        self._pending.clear()
