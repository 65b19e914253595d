"""Which epoch's draws a dataset makes inside a plain DataLoader, and how that reaches the DataLoader's workers."""

import inspect
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from rl_prep.core.arrays import Array
from rl_prep.loading.schedule import Ranks

_EPOCH, _WAS_SET, _PASSES = range(3)  # from `_PASSES` on, each worker has a cell that counts its passes
_MOST_WORKERS = 256
_LAP = 1 << 32  # keeps the epochs of a long pass apart from those of later passes


def callers() -> Iterator[FrameType]:
    """The calls under way on this thread, innermost first. torch and accelerate tell a dataset or a sampler nothing
    of how they use it, so only these can."""
    frame = inspect.currentframe()
    frame = frame and frame.f_back
    while frame:
        yield frame
        frame = frame.f_back


def _is_fetching(frame: FrameType) -> bool:
    return frame.f_code.co_name == "fetch" and frame.f_globals.get("__name__", "").startswith("torch.utils.data.")


def _fetcher() -> Any:
    """The object with which a DataLoader is reading samples, or None. Each pass has its own, in each worker."""
    return next((frame.f_locals["self"] for frame in callers() if _is_fetching(frame)), None)


def is_forwarded() -> bool:
    """Whether the `__getitems__` that is being looked up was asked of a wrapper, which passed the question on."""
    for frame in callers():
        if frame.f_code.co_name in ("__getattr__", "__getattribute__"):
            return True
        if _is_fetching(frame):  # a proxy that is written in C has left no frame
            return not hasattr(type(frame.f_locals["self"].dataset), "__getitems__")
    return False


class NumberInEpoch(int):
    """A sample's number from one of our samplers. It carries its epoch, however far ahead a DataLoader draws."""

    epoch: int


def in_epoch(number: int, epoch: int) -> NumberInEpoch:
    tagged = NumberInEpoch(number)
    tagged.epoch = epoch
    return tagged


@dataclass
class _Pass:
    """One worker's part in one pass of a DataLoader. A sampler may make that pass longer than the dataset."""

    number: int
    readers: int  # the workers of all the ranks
    served: int = 0
    latest: tuple[int, int] = (-1, 0)  # a sample and its epoch, which a wrapper that reads it twice must get again

    def epoch(self, numbers: Array, size: int) -> int:
        if len(numbers) > 1 or numbers[0] != self.latest[0]:
            self.latest = int(numbers[0]), self.number + self.served * self.readers // size * _LAP
            self.served += len(numbers)
        return self.latest[1]


class SharedEpoch:
    """The epoch that `set_epoch` gave, or else the passes so far, in memory that a process shares with its workers.

    Each process that starts others first takes a copy of its own, so that ranks never share one.
    """

    def __init__(self) -> None:
        self._cells, self._owner = torch.zeros(_PASSES + _MOST_WORKERS, dtype=torch.int64), os.getpid()
        self._passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
        _live.add(self)

    def _own(self) -> None:
        if self._owner != os.getpid():
            self._cells, self._owner = torch.tensor(self._cells.tolist()), os.getpid()

    def share(self) -> None:
        self._own()
        self._cells.share_memory_()  # type: ignore[no-untyped-call]

    def set(self, epoch: int) -> None:
        self._own()
        self._cells.numpy()[[_EPOCH, _WAS_SET]] = epoch, 1

    def get(self) -> int:
        return int(self._cells.numpy()[_EPOCH])

    def of_pass(self, numbers: Array, size: int) -> int:
        """The epoch for these of `size` samples. Until one is set, each pass of a DataLoader has its own."""
        if self._cells.numpy()[_WAS_SET] or (fetcher := _fetcher()) is None:
            return self.get()
        if fetcher not in self._passes:
            self._passes[fetcher] = self._begin_pass()
        return self._passes[fetcher].epoch(numbers, size)

    def _begin_pass(self) -> _Pass:
        """Between them the workers write every cell, so that the count holds for a later pass with more workers."""
        if (info := torch.utils.data.get_worker_info()) is None:
            self._own()
        worker, workers = (info.id % _MOST_WORKERS, info.num_workers) if info else (0, 1)
        counts = self._cells.numpy()[_PASSES + worker :: workers]
        number = int(counts[0])
        counts[:] = number + 1
        return _Pass(number, workers * Ranks(None, None).count)

    def __getstate__(self) -> dict[str, Any]:
        self._own()  # torch then moves the tensor to shared memory, if it is being sent to a new process
        return {"_cells": self._cells, "_owner": self._owner}

    def __setstate__(self, state: dict[str, Any]) -> None:
        SharedEpoch.__init__(self)
        if len(state["_cells"]) == len(self._cells):
            vars(self).update(state)
        else:  # release 0.2 counted no passes
            self._cells[:_PASSES] = state["_cells"][:_PASSES]


_live: weakref.WeakSet[SharedEpoch] = weakref.WeakSet()


def _share_all() -> None:
    for epoch in list(_live):
        epoch.share()


os.register_at_fork(before=_share_all)
