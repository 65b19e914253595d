"""The parts of a DataLoader that frameworks reach for, so that a Loader can stand in for one.

Lightning names each epoch through `loader.sampler.set_epoch`. accelerate resumes by building a DataLoader of its own
from `loader.batch_sampler`, less its first items, and `loader.collate_fn`. Here the items are empty, and the collate
function gives the loader's batch with the number of the latest one. So the skipped batches are never made.

accelerate's `gather_for_metrics`, which the HF Trainer evaluates with, needs batches of one size on all ranks. It then
drops the repeats, if the loader that is under way tells it where they begin.
"""

import sys
from collections.abc import Iterator
from typing import Protocol

from rl_prep.loading.batcher import Batch
from rl_prep.loading.place import Place
from rl_prep.loading.schedule import Schedule


def accelerate_processes() -> int:
    """The processes of this run's `Accelerator`, or 0 where there is none."""
    state = sys.modules.get("accelerate.state")
    return state.PartialState().num_processes if state and state.is_initialized() else 0


class Gathering:
    """Stands among accelerate's running DataLoaders for one pass. accelerate reads the two public attributes."""

    def __init__(self, schedule: Schedule) -> None:
        self.end_of_dataloader = False
        self.remainder = 0 if schedule.drop_last else schedule.size % schedule.global_batch
        self._state = sys.modules["accelerate.state"].GradientState()
        self._state.dataloader_references += [self]

    def close(self) -> None:
        self._state.dataloader_references = [other for other in self._state.dataloader_references if other is not self]


class _Batches(Protocol):
    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Batch]: ...


class StandInSampler:
    def __init__(self, loader: _Batches, place: Place) -> None:
        self._loader, self._place = loader, place
        self._number = 0
        self._batches: Iterator[Batch] | None = None

    def set_epoch(self, epoch: int) -> None:
        self._place.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[int]]:
        self._place.begin()
        self._batches = None
        for self._number in range(len(self)):  # noqa: B020
            yield []
        self._place.hand_over(self._place.epoch, self._number)  # also if every batch was skipped
        self._place.end()
        self._batches = None

    def collate(self, _: object) -> Batch:
        if self._batches is None:
            self._place.jump(self._place.epoch, self._number)
            self._batches = iter(self._loader)
        return next(self._batches)
