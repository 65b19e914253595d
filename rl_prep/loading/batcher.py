"""From sample numbers to tensors: the recipe plans, the executor fills, and torch wraps the arrays.

A key of texts is an array of `str` objects [B] in a plan, and a list of strings in a batch. Whatever moves or copies a
batch's tensors goes through `on_tensors`, so that such a key comes along.
"""

import sys
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import numpy as np
import torch

from rl_prep.batches.cropping import Cropping
from rl_prep.batches.executor import Executor, Gather, Prepared
from rl_prep.batches.memory import check_fits, refusing_too_large
from rl_prep.batches.normalize import AS_BYTES, Normalizer
from rl_prep.core.arrays import Array
from rl_prep.core.draws import Draws
from rl_prep.core.plans import Finish, Plan, Read, convert
from rl_prep.core.streams import BFLOAT16, Stream
from rl_prep.disk.manifest import KeySpec, digest
from rl_prep.recipes.samples import Samples
from rl_prep.sets.dataset import Dataset

Batch = dict[str, torch.Tensor]  # but a key of texts holds a list of strings
Made = tuple[list[Batch], list[str]]  # batches, and the keys whose frames are still to be normalized
TEXT = "str"  # the type that manifests give a key of texts


def is_texts(part: Array | Read) -> TypeGuard[Array]:
    return not isinstance(part, Read) and part.dtype.hasobject


def batch_value(array: Array) -> Any:
    """A tensor that shares the array's memory, or a list of its texts."""
    return array.tolist() if array.dtype.hasobject else torch.from_numpy(array)


def on_tensors(change: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[Any], Any]:
    """`change` for any value of a batch. A list of texts is copied, because a batch belongs to its caller."""
    return lambda value: list(value) if isinstance(value, list) else change(value)


class TorchNormalizer(Normalizer):
    """The kernel's arithmetic in torch, for frames that are normalized on a device."""

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype_name)
        return dtype

    def apply(self, frames: torch.Tensor) -> torch.Tensor:
        """Normalize uint8 [..., C, H, W], on whatever device it is."""
        if self.dtype == torch.uint8:
            return frames
        floats = frames.to(torch.float32)
        # Plain numbers as factors, because sending a tensor of them to a GPU would make the caller wait for it.
        planes = floats.unbind(-3) if self.mode == "imagenet" else (floats,)
        for plane, scale, shift in zip(planes, *(part.tolist() for part in self.line(len(planes))), strict=True):
            plane.mul_(scale).add_(shift)
        return floats.to(self.dtype)

    def undo(self, frames: torch.Tensor) -> Array:
        scale, shift = (part[:, None, None] for part in self.line(frames.shape[-3]))
        pixels: Array = np.rint((frames.float().numpy() - shift) / scale).clip(0, 255).astype(np.uint8)
        return pixels


@dataclass(frozen=True)
class Pending:
    """One batch or several, with all but the frames read."""

    prepared: Prepared
    frame_keys: list[str]
    bfloat16: dict[str, Stream]  # the other keys whose arrays only carry the bits
    finish: Finish | None


def remembered_cropping(dataset: Dataset) -> Cropping:
    """That of compact shards, unless the recipe has no frames for it."""
    batches = dataset.store.batches
    observed = [dataset.set.find(name, "--obs", cameras=True) for name in dataset.recipe.obs]
    has_frames = not observed or any(name in dataset.set.cameras for name in observed)
    return Cropping(batches.crop, batches.shift, batches.draw_per) if has_frames else Cropping()


class Batcher:
    @refusing_too_large
    def __init__(self, dataset: Dataset, split: str, normalizer: TorchNormalizer, cropping: Cropping) -> None:
        self.dataset, self.normalizer, self.aliases = dataset, normalizer, dataset.recipe.aliases
        self.split, self.samples = split, dataset.samples(split)
        self._cropping, self._augments = cropping, split == "train"
        self.draws = self.samples.draws or (bool(cropping) and split == "train")  # whether epochs differ
        self.fingerprint = digest([dataset.fingerprint, split])
        self.executor = Executor(self.aliases)
        for stream in self.samples.streams:
            if stream.is_camera and not stream.is_depth:
                normalizer.check(stream.name, stream.shape[0])  # the shape refuses frames of mixed sizes
        cropping.check([stream for stream in self.samples.streams if stream.is_camera])
        cameras = (self.samples.set.cameras[name] for name in self.samples.cameras)
        self.encoded = [camera for camera in cameras if not camera.is_decoded]

    def with_samples(self, samples: Samples, identity: object) -> "Batcher":
        """For some of its samples, which `identity` tells from any others."""
        part = copy(self)
        part.samples, part.fingerprint = samples, digest([self.fingerprint, identity])
        return part

    def on_every_row(self) -> "Batcher":
        """For looking at episodes: crops are in the middle, and nothing is shifted."""
        whole = Batcher(self.dataset.on_every_row(), self.split, self.normalizer, self._cropping)
        whole._augments = False
        return whole

    @refusing_too_large
    def plan(self, index: Array, draws: Draws) -> Plan:
        return self._cropping.applied(self.samples.plan(index, draws), draws if self._augments else None)

    def first_plan(self) -> Plan:
        """That of one sample, from which to learn the keys, shapes and types."""
        first = np.zeros(1, np.int64)
        return self.plan(first, Draws(0, 0, first))

    def check_fits(self, parts: Mapping[str, Array | Read | Gather], pixel_bytes: int) -> None:
        """Refuse these keys of a batch, if memory cannot hold them with `pixel_bytes` for each value of a frame."""

        def measure(part: Array | Read | Gather) -> tuple[tuple[int, ...], int]:
            part = part.read if isinstance(part, Gather) else part
            if not isinstance(part, Read):
                return part.shape, part.itemsize
            return (
                part.shape,
                pixel_bytes if part.stream.dtype == np.uint8 and part.stream.is_camera else part.stream.dtype.itemsize,
            )

        check_fits({key: measure(part) for key, part in parts.items() if key not in self.aliases})

    @refusing_too_large
    def prepare(self, plan: Plan) -> Pending:
        self.check_fits(plan.keys, pixel_bytes=0)  # the plan may be of many batches, whose frames come one by one
        bfloat16 = {key: read.stream for key, read in plan.keys.items() if isinstance(read, Read) and read.is_bfloat16}
        return Pending(self.executor.prepare(plan), list(plan.frames), bfloat16, plan.finish)

    def part(self, pending: Pending, samples: slice) -> Pending:
        return replace(pending, prepared=self.executor.part(pending.prepared, samples))

    @refusing_too_large
    def arrays(self, pending: Pending, executor: Executor | None = None) -> dict[str, Array]:
        """The batch, with uint8 frames, and float32 for bfloat16."""
        self.check_fits(pending.prepared, pixel_bytes=1)
        reads = pending.finish.reads if pending.finish else ()
        arrays, others = (executor or self.executor).fill_beside(pending.prepared, reads)
        arrays |= {key: stream.from_carrier(arrays[key]) for key, stream in pending.bfloat16.items()}
        return pending.finish.call(arrays, others) if pending.finish else arrays

    @refusing_too_large
    def batches(self, pending: Pending, size: int, late: bool = False, executor: Executor | None = None) -> list[Batch]:
        """Batches of `size` samples. With `late` their frames stay uint8, for the device to normalize."""
        self.check_fits(pending.prepared, 1 if late else self.normalizer.carrier.itemsize)
        if pending.finish:  # the user's functions see uint8
            arrays = self.arrays(pending, executor)
        else:
            arrays = (executor or self.executor).fill(pending.prepared, AS_BYTES if late else self.normalizer)

        def cut(array: Array) -> list[torch.Tensor]:
            """Each slice becomes a tensor of its own, so that saving one batch does not save its whole group."""
            return [batch_value(array[start : start + size]) for start in range(0, len(array), size)]

        parts, dtype = convert(arrays, cut, self.aliases), self.normalizer.dtype
        for key in pending.bfloat16:
            parts[key] = [part.bfloat16() if pending.finish else part.view(torch.bfloat16) for part in parts[key]]
        for key in () if late else pending.frame_keys:
            if pending.finish:
                parts[key] = list(map(self.normalizer.apply, parts[key]))
            elif parts[key][0].dtype != dtype:
                parts[key] = [tensor.view(dtype) for tensor in parts[key]]
        return [dict(zip(parts, tensors, strict=True)) for tensors in zip(*parts.values(), strict=True)]


def key_specs(batcher: Batcher) -> dict[str, KeySpec]:
    def spec(part: Array | Read) -> KeySpec:
        if is_texts(part):
            return KeySpec(TEXT, ())
        if isinstance(part, Read) and part.stream.is_camera:
            return KeySpec("float32" if part.stream.is_depth else batcher.normalizer.dtype_name, part.shape[1:])
        if isinstance(part, Read) and part.is_bfloat16:
            return KeySpec(BFLOAT16, part.shape[1:])
        return KeySpec((part.values if isinstance(part, Read) else part).dtype.name, part.shape[1:])

    return {key: spec(part) for key, part in batcher.first_plan().keys.items()}


# Loaders and samplers that release 0.2 pickled name this module.
sys.modules["rl_prep.loading.normalize"] = sys.modules[__name__]
