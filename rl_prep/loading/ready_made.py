"""Whole batches from ready-made shards."""

import threading
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import msgspec
import numpy as np
import torch

from rl_prep.batches.buffers import Buffers
from rl_prep.batches.pool import Aside
from rl_prep.core.arrays import Array
from rl_prep.core.draws import Permutation, key
from rl_prep.core.errors import OptionError
from rl_prep.core.options import choice, dtype_name, parse_sizes
from rl_prep.core.plans import convert
from rl_prep.core.ranges import Ranges
from rl_prep.disk.folder import ListedFiles
from rl_prep.disk.manifest import ReadyMadeManifest, ShardFile
from rl_prep.disk.read_ahead import Mapped, ReadAhead
from rl_prep.disk.remote_file import RemoteFile
from rl_prep.disk.remote_tensors import RemoteBatches
from rl_prep.loading.augment import Frames
from rl_prep.loading.batcher import Batch, Made, TorchNormalizer, on_tensors
from rl_prep.loading.makers import REQUESTS_AHEAD, Group, Work, downloading_ahead
from rl_prep.loading.schedule import Schedule
from rl_prep.remote.service import soon
from rl_prep.sets.dataset import saved_recipe

_BATCHES_AHEAD = 32


class ReadyMade:
    """One split of a folder of ready-made shards."""

    def __init__(self, folder: ListedFiles, manifest: ReadyMadeManifest, split: str) -> None:
        if choice("split", split, ("train", "val")) not in manifest.shards:
            raise OptionError(f"{folder.path} has no val split. Make one with --val, such as --val 0.1.")
        self._folder, self.manifest, self.files = folder, manifest, manifest.shards[split]
        self.is_remote = bool(folder.remote)
        self.recipe = saved_recipe(manifest.selection)
        self.normalizer = TorchNormalizer.of(manifest.batches.normalize, manifest.batches.dtype)

    def load(self, file: ShardFile) -> Sequence[Batch]:
        if isinstance(path := self._folder.file(file.file), RemoteFile):
            return RemoteBatches(path)
        batches: list[Batch] = torch.load(path, weights_only=True, mmap=True)
        return batches

    def check(self, asked: dict[str, Any]) -> None:
        """Refuse the loader's arguments that would need other batches."""
        made = msgspec.structs.asdict(self.manifest.batches) | {"resize": self.manifest.batches.resized_to}
        for name, value in asked.items():
            if value is None:
                continue
            if name in ("resize", "crop"):
                value = parse_sizes(value)
            elif name == "dtype":
                value = dtype_name(value)
            if name not in made or made[name] != value:
                fixed = f" (they were made with {name}={made[name]})" if name in made else ""
                raise OptionError(
                    f"Ready-made shards are finished batches, so the loader cannot apply {name}{fixed}. "
                    "Make the shards with --compact, which leaves that open."
                )


class FromReadyMade:
    """It shuffles the files, and the batches within each, and so reads each file once an epoch.

    A position is a whole batch, or a sample where the schedule has batches of several: those are cut anew.
    """

    group = 1

    def __init__(self, shards: ReadyMade, counts: Array, shuffle: bool, schedule: Schedule, buffers: Buffers) -> None:
        self._copy = on_tensors(partial(_copy, buffers))
        self._files, self._counts, self._shuffle, self.schedule = shards.files, counts, shuffle, schedule
        self.normalizer, self.aliases = shards.normalizer, shards.recipe.aliases
        keys = dict.fromkeys(shards.manifest.frame_keys, "")
        self.frames = Frames(self.normalizer.mode, keys, getattr(shards.recipe, "stack", 1))
        self._lock, self._ahead = threading.Lock(), ReadAhead()
        self._shards, load = shards, lambda number: shards.load(shards.files[number])
        self._load = lru_cache(_BATCHES_AHEAD + 4 if shards.is_remote else 4)(partial(soon, load))
        self._epoch: tuple[int, Array, Ranges] | None = None
        self._cuts = schedule.batch_size > 1

    def _shuffled(self, size: int, *stream: int | str) -> Array:
        """To be cut anew, the one short batch must stay last."""
        places = np.arange(size)
        if self._shuffle:
            moved = size - self._cuts
            places[:moved] = Permutation(moved, key(self.schedule.seed, *stream))[places[:moved]]
        return places

    def _find(self, epoch: int, position: int) -> tuple[Sequence[Batch], int]:
        """A file's batches, and a place among them."""
        with self._lock:
            if self._epoch is None or self._epoch[0] != epoch:
                files = self._shuffled(len(self._files), epoch, "files")
                self._epoch = epoch, files, Ranges(np.zeros(len(files), np.int64), self._counts[files])
            _, files, ranges = self._epoch
            (turn,), (place,) = ranges.locate(np.array([position]))
            file = int(files[turn])
            saved = self._load(file)
        return saved.result(), int(self._shuffled(int(self._counts[file]), epoch, file)[place])

    def _saved(self, epoch: int, position: int) -> Batch:
        saved, place = self._find(epoch, position)
        chosen = saved[place]
        tensors = [value for value in chosen.values() if isinstance(value, torch.Tensor)]
        self._ahead.ask(np.arange(len(tensors)), lambda some: _mapped([tensors[place] for place in some]))
        return chosen

    def _cut(self, epoch: int, positions: Array) -> Batch:
        numbers, slots = (part.tolist() for part in np.divmod(positions, self.schedule.batch_size))
        saved = {number: self._saved(epoch, number) for number in set(numbers)}
        samples = {
            name: [saved[number][name][slot] for number, slot in zip(numbers, slots, strict=True)]
            for name in saved[numbers[0]]
        }
        return convert(samples, _stacked, self.aliases)

    def _reserve(self, epoch: int, first: int, count: int) -> object:
        numbers = self.schedule.positions(first, count) % self.schedule.size // self.schedule.batch_size
        found = [self._find(epoch, number) for number in set(numbers.tolist())]
        return [saved.reserve(place) for saved, place in found if isinstance(saved, RemoteBatches)]

    def _make(self, epoch: int, first: int, count: int) -> Made:
        positions, size = self.schedule.positions(first, count), self.schedule.size
        if self._cuts:
            batch = self._cut(epoch, positions % size)
        else:
            batch = convert(self._saved(epoch, positions[0] % size), self._copy, self.aliases)
        if self.schedule.marks_repeats:
            batch["repeat"] = torch.from_numpy(positions >= size).expand(batch["index"].shape).clone()
        return [batch], []

    def work(self, groups: Iterator[Group], aside: Aside | None) -> Iterator[Work]:
        if not self._shards.is_remote:
            return (partial(self._make, *group) for group in groups)
        size = max(self._shards.manifest.files[file.file].size // file.batches for file in self._files)
        return downloading_ahead(groups, self._reserve, self._make, REQUESTS_AHEAD // _BATCHES_AHEAD, 4 * size)


def _stacked(values: list[Any]) -> Any:
    return values if isinstance(values[0], str) else torch.stack(values)


def _mapped(tensors: list[torch.Tensor]) -> Mapped:
    addresses, sizes = np.array([(tensor.data_ptr(), tensor.nbytes) for tensor in tensors]).T.copy()
    return Mapped(addresses, sizes, tensors)


def _copy(buffers: Buffers, tensor: torch.Tensor) -> torch.Tensor:
    data = tensor.view(torch.uint8).numpy()
    np.copyto(copy := buffers.empty(data.shape, data.dtype), data)
    return torch.from_numpy(copy).view(tensor.dtype)
