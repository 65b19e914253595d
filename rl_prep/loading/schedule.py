"""Which positions of an epoch go into which batch of which rank."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rl_prep.core.arrays import Array


@dataclass(frozen=True)
class Schedule:
    """An epoch of `size` positions is cut into global batches, of which each rank takes a slice of `batch_size`.

    The rest is dropped, or filled up with repeats, or shared out evenly. A rank that it does not reach saves a sample
    from its batch before, so that all ranks take as many steps, unless batches have one sample. With 9 positions, 2
    ranks and batches of 2:

        fills          rank 0: [0 1] [4 5] [8 9]    rank 1: [2 3] [6 7] [10 11]
        otherwise      rank 0: [0 1] [4 5] [8]      rank 1: [2 3] [6] [7]
    """

    size: int
    batch_size: int
    seed: int
    drop_last: bool = False
    rank: int = 0
    world_size: int = 1
    fills: bool = False

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.world_size

    @cached_property
    def _own(self) -> int:
        """How many positions this rank has."""
        full, rest = divmod(self.size, self.global_batch)
        if self.drop_last or not rest:
            return full * self.batch_size
        return full * self.batch_size + (
            self.batch_size if self.fills else len(range(self.rank, rest, self.world_size))
        )

    @cached_property
    def batches(self) -> int:
        return self.size // self.global_batch if self.drop_last else min(-(-self.size // self.global_batch), self._own)

    @property
    def marks_repeats(self) -> bool:
        return self.world_size > 1 and not self.drop_last

    def before(self, number: int) -> int:
        """How many positions this rank has in its batches before this one."""
        return min(number * self.batch_size, self._own - max(self.batches - number, 0))

    def positions(self, first: int, count: int) -> Array:
        """This rank's positions in `count` batches. Those from `size` on are repeats."""
        numbers, slots = np.divmod(np.arange(self.before(first), self.before(first + count)), self.batch_size)
        full, rest = divmod(self.size, self.global_batch)
        share, more = divmod(self.global_batch if self.fills else rest, self.world_size)
        starts = np.where(numbers < full, self.rank * self.batch_size, self.rank * share + min(self.rank, more))
        positions: Array = numbers * self.global_batch + starts + slots
        return positions

    def groups(self, first: int, most: int) -> Iterator[tuple[int, int]]:
        """The batches from `first` on, as (first, count), cut at multiples of `most`. Only a group's last is short."""
        last = self.batches - 1
        has_saved = self.before(last) < last * self.batch_size
        while first <= last:
            stop = min(first - first % most + most, last if has_saved and first < last else self.batches)
            yield first, stop - first
            first = stop
