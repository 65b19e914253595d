"""Moving batches to a device. On CUDA, uint8 goes through pinned memory on a stream of its own, so that the copy
overlaps the model's work, and is normalized there."""

import os

import torch

from rl_prep.core.errors import OptionError
from rl_prep.core.plans import Aliases, convert
from rl_prep.loading.batcher import Batch, TorchNormalizer, on_tensors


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


class Mover:
    def __init__(self, device: torch.device, normalizer: TorchNormalizer, aliases: Aliases) -> None:
        self.device, self._normalizer, self._aliases = device, normalizer, aliases
        self._stream: torch.cuda.Stream | None = None
        if device.type == "cuda":
            if device.index is None:
                self.device = torch.device("cuda", torch.cuda.current_device())
            self._stream = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    def stage(self, batch: Batch) -> Batch:
        """Runs on a loader thread. torch does not reuse pinned memory until the copy from it has finished."""
        if self._stream is None:
            return batch
        with torch.cuda.device(self.device):
            return convert(batch, on_tensors(torch.Tensor.pin_memory), self._aliases)

    def deliver(self, batch: Batch, frame_keys: list[str]) -> Batch:
        """Runs on the caller's thread, and does not wait for the device."""
        if self.is_cpu:
            return batch
        if self._stream is None:
            batch = convert(batch, on_tensors(lambda tensor: tensor.to(self.device)), self._aliases)
        else:
            current = torch.cuda.current_stream(self.device)
            with torch.cuda.stream(self._stream):
                move = on_tensors(lambda tensor: tensor.to(self.device, non_blocking=True))
                batch = convert(batch, move, self._aliases)
            current.wait_stream(self._stream)
            for tensor in filter(torch.is_tensor, batch.values()):
                tensor.record_stream(current)
        return batch | {name: self._normalizer.apply(batch[name]) for name in frame_keys}
