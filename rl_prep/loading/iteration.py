"""One pass of a loop over a loader."""

import os
from collections.abc import Callable, Iterator

from rl_prep.core.errors import OptionError
from rl_prep.loading.batcher import Batch
from rl_prep.loading.place import Place
from rl_prep.loading.prefetch import Prefetcher


class Iteration(Iterator[Batch]):
    """Nothing is decided before the first `next`, because Lightning names the epoch only after it has called `iter`."""

    def __init__(self, place: Place, start: Callable[[], Prefetcher], infinite: bool) -> None:
        self._place, self._start, self._infinite = place, start, infinite
        self._prefetcher: Prefetcher | None = None
        self._process, self._jumps = os.getpid(), -1
        self._has_ended = self._was_replaced = False

    def _running(self) -> Prefetcher:
        if self._prefetcher is None or self._process != os.getpid():  # a forked child has none of the threads
            is_new = self._prefetcher is None
            self._prefetcher, self._process, self._jumps = self._start(), os.getpid(), -1
            if is_new:
                self._place.begin()
        return self._prefetcher

    def _next(self) -> Batch:
        prefetcher, place = self._running(), self._place
        epoch, number = place.epoch, place.batch
        if number >= prefetcher.batches:
            if not self._infinite:
                place.end()
                raise StopIteration
            epoch, number = epoch + 1, 0
        if self._jumps != place.jumps:
            self._batches, self._jumps = prefetcher.start(epoch, number), place.jumps
        batch = prefetcher.transformed(next(self._batches), epoch, number)
        place.hand_over(epoch, number)
        prefetcher.handed_over(number)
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
        if self._prefetcher and self._process == self._getpid():
            self._prefetcher.close()
        self._prefetcher, self._batches = None, iter(())

    _getpid = staticmethod(os.getpid)  # when Python exits, this module's names may be gone before this object

    def __del__(self) -> None:
        self.close()
