"""Moving batches to a device. For CUDA, frames are gathered as uint8 into pinned memory, copied on a stream of their
own while the model works, and normalized on the GPU."""

import os
import weakref
from collections import deque
from functools import partial
from typing import Any, NamedTuple

import torch

from rl_prep.batches.buffers import Buffers
from rl_prep.core.arrays import Array
from rl_prep.core.errors import OptionError
from rl_prep.core.plans import Aliases, convert
from rl_prep.loading.batcher import Batch, TorchNormalizer, on_tensors

_MOST_COPIES = 3  # under way; a loop that outruns the bus waits, instead of pinning ever more memory


def checked_device(device: torch.device | str | int) -> torch.device:
    """It does not start CUDA, which a process must not do before it spawns its ranks."""
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError):
        raise OptionError(f'{device!r} is not a device. Give "cpu", "cuda", "cuda:1" or the like.') from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise OptionError(f'torch finds no GPU {device}. Use device="cpu", or install a CUDA build of torch.')
    return device


def own_device(device: torch.device) -> torch.device:
    """A bare "cuda" is the GPU that this process has chosen. torchrun chooses none, and so leaves all ranks on 0."""
    if device.type != "cuda" or device.index is not None:
        return device
    local = os.environ.get("LOCAL_RANK", "")
    of_rank = int(local) % torch.cuda.device_count() if local.isdecimal() else 0
    return torch.device("cuda", torch.cuda.current_device() or of_rank)


def _pinned(device: torch.device, size: int) -> Array:
    with torch.cuda.device(device):  # a loader thread would otherwise start CUDA on GPU 0
        return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()


def _finish(copies: deque[tuple[Any, Batch]], process: int) -> None:
    if copies and process == os.getpid():
        copies[-1][0].synchronize()


class Sent(NamedTuple):
    batch: Batch
    frame_keys: list[str]  # those that are still to be normalized
    arrived: "torch.cuda.Event | None" = None


class Mover:
    """One serves a loader for life: torch keeps GPU memory for each stream, so a new stream would strand it."""

    largest = 0  # the bytes of the largest group of batches so far

    def __init__(self, device: torch.device, normalizer: TorchNormalizer, aliases: Aliases) -> None:
        self.device, self._normalizer, self._aliases = device, normalizer, aliases
        self._stream: torch.cuda.Stream | None = None
        self.buffers: Buffers | None = None  # what batches are to be filled into, if not plain memory
        if device.type == "cuda":
            if device.index is None:
                self.device = torch.device("cuda", torch.cuda.current_device())
            self._stream = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]
            self.buffers = Buffers(partial(_pinned, self.device))
            # torch does not know that these tensors are views of its pinned memory. So each batch is held until its
            # copy has ended, also when the loader goes first.
            self._copies: deque[tuple[Any, Batch]] = deque()
            weakref.finalize(self, _finish, self._copies, os.getpid()).atexit = False

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def copies_aside(self) -> bool:
        return self._stream is not None

    def stage(self, batches: list[Batch]) -> list[Batch]:
        """Runs on a loader thread. It pins what was too small for `buffers`, and leaves the rest where it is."""
        size = sum(value.nbytes for value in batches[0].values() if isinstance(value, torch.Tensor))
        self.largest = max(self.largest, size * len(batches))
        if self._stream is None:
            return batches
        with torch.cuda.device(self.device):
            return [convert(batch, on_tensors(torch.Tensor.pin_memory), self._aliases) for batch in batches]

    def send(self, batch: Batch, frame_keys: list[str]) -> Sent:
        """Start the copy. This and `receive` run on the caller's thread, and neither waits for the model."""
        if self.is_cpu:
            return Sent(batch, frame_keys)
        if self._stream is None:
            return Sent(convert(batch, on_tensors(lambda tensor: tensor.to(self.device)), self._aliases), frame_keys)
        if len(self._copies) >= _MOST_COPIES:
            self._copies[0][0].synchronize()
        while self._copies and self._copies[0][0].query():
            self._copies.popleft()
        with torch.cuda.stream(self._stream):
            moved = convert(batch, on_tensors(lambda tensor: tensor.to(self.device, non_blocking=True)), self._aliases)
        self._copies.append((arrived := self._stream.record_event(), batch))
        return Sent(moved, frame_keys, arrived)

    def receive(self, sent: Sent) -> Batch:
        """The caller's stream waits for this batch alone, and not for a later one that is on its way."""
        if sent.arrived is not None:
            (current := torch.cuda.current_stream(self.device)).wait_event(sent.arrived)
            for tensor in filter(torch.is_tensor, sent.batch.values()):
                tensor.record_stream(current)
        if not sent.frame_keys:
            return sent.batch
        return sent.batch | {name: self._normalizer.apply(sent.batch[name]) for name in sent.frame_keys}
