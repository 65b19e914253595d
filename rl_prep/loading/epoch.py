"""How the epoch reaches a dataset's copies in the workers of a DataLoader."""

import os
import weakref
from typing import Any

import torch

from rl_prep.core.progress import warn

_EPOCH, _WAS_SET, _SERVED, _HAS_WARNED = range(4)


class NumberInEpoch(int):
    """A sample's number from one of our samplers. It carries its epoch, however far ahead a DataLoader draws."""

    epoch: int


def in_epoch(number: int, epoch: int) -> NumberInEpoch:
    tagged = NumberInEpoch(number)
    tagged.epoch = epoch
    return tagged


class SharedEpoch:
    """The epoch that `set_epoch` gave, in memory that a process shares with the workers that it starts.

    Each process that starts others first takes a copy of its own, so that ranks never share one.
    """

    def __init__(self, epoch: int = 0) -> None:
        self._cells, self._owner = torch.tensor([epoch, epoch > 0, 0, 0]), os.getpid()
        _live.add(self)

    def _own(self) -> None:
        if self._owner != os.getpid():
            self._cells, self._owner = torch.tensor(self._cells.tolist()), os.getpid()

    def share(self) -> None:
        self._own()
        self._cells.share_memory_()  # type: ignore[no-untyped-call]

    def get(self) -> int:
        return int(self._cells.numpy()[_EPOCH])

    def set(self, epoch: int) -> None:
        self._own()
        self._cells.numpy()[[_EPOCH, _WAS_SET]] = epoch, 1

    def count(self, samples: int, size: int) -> None:
        """Warn once where a DataLoader goes through the samples again, and nothing has named an epoch."""
        cells = self._cells.numpy()
        cells[_SERVED] += samples
        if cells[_SERVED] > size and not (cells[_WAS_SET] or cells[_HAS_WARNED]):
            cells[_HAS_WARNED] = 1
            warn(
                "Nothing has called the dataset's set_epoch, so each sample gets the same random draws in every epoch. "
                "Call dataset.set_epoch(epoch) before each epoch, or use rl_prep.Loader or one of its samplers."
            )

    def __getstate__(self) -> dict[str, Any]:
        self._own()  # torch then moves the tensor to shared memory, if it is being sent to a new process
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _live.add(self)


_live: weakref.WeakSet[SharedEpoch] = weakref.WeakSet()


def _share_all() -> None:
    for epoch in list(_live):
        epoch.share()


os.register_at_fork(before=_share_all)
