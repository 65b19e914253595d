"""Running a function or a model over a store's rows, in their order."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, islice, pairwise, starmap
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import torch

from rl_prep.batches.cropping import Cropping
from rl_prep.core.arrays import Array
from rl_prep.core.draws import Draws
from rl_prep.core.errors import FolderError, OptionError
from rl_prep.core.messages import listing
from rl_prep.core.options import as_path, parse_sizes
from rl_prep.core.plans import Plan
from rl_prep.core.progress import warn
from rl_prep.core.ranges import in_chunks
from rl_prep.core.streams import BFLOAT16, PADDING, Stream
from rl_prep.core.tasks import cores
from rl_prep.deriving.decoded_once import DecodedOnce
from rl_prep.deriving.evaluating import Evaluating
from rl_prep.deriving.function import Function, FunctionError, apply, load_function
from rl_prep.deriving.ingredients import ingredients
from rl_prep.deriving.options import DeriveOptions
from rl_prep.deriving.values import Chunks, Kept, Output, Part, Values, as_stored
from rl_prep.disk.manifest import hash_file
from rl_prep.loading.batcher import Batch, Batcher, TorchNormalizer
from rl_prep.loading.device import Mover, checked_device
from rl_prep.recipes.windows import Windows
from rl_prep.sets.dataset import open_dataset
from rl_prep.sets.portable import once_a_run

_TASKS, _TASK_BYTES, _FEWEST_BATCHES = 64, 256 << 20, 4


class Computed:
    """The values of a function. A worker in another process opens the store, and loads the function, for itself."""

    def __init__(self, path: Path, contents: str, options: DeriveOptions, kept: Kept) -> None:
        self._options, self._run, self._device = options, uuid4(), checked_device(options.device)
        resize = None if options.resize is None else parse_sizes(options.resize)
        dataset = open_dataset(path, contents=contents).with_split(0.0, 0)
        colours = dataset.set.colour_cameras
        dataset = dataset.with_recipe(Windows(options.context, obs=options.obs or [*colours] * bool(options.model)))
        self._dataset = dataset.resized(resize, options.fit)
        self._normalizer = TorchNormalizer.of(options.normalize or "symmetric", "uint8" if options.model else "float32")
        self._batcher = Batcher(self._dataset, "train", self._normalizer, Cropping())
        samples, self._kept = self._batcher.samples, kept
        # The first sample of each file that is kept, and the first after them.
        self._cuts = [bisect_left(range(len(samples)), row, key=self._row) for row in kept.cuts]
        if options.model and (len(samples.obs) > 1 or samples.obs[0] not in colours):
            raise OptionError(f"A model takes one camera. Give --obs one of: {listing(colours)}.")
        self._file_hash = _file_hash(options)
        function = self._load()
        self._hash, modules = ("", []) if options.model else ingredients(function)
        self._function = Evaluating(function, modules)
        self._first: Batch | None = None
        self._after_first: dict[str, DecodedOnce] | None = None  # the cameras, while no other batch has followed it

    def _load(self) -> Function:
        function = self._options.function
        if function is None:
            from rl_prep.deriving.encoders import open_encoder

            return open_encoder(str(self._options.model), self._device)
        return load_function(function) if isinstance(function, str) else function

    def __reduce__(self) -> tuple[Any, ...]:
        path, store = self._dataset.folder.path, self._dataset.store
        made_of = path, store.link.checksum, store.contents, self._file_hash, self._options, self._kept
        return once_a_run, (self._run, partial(_reopened, *made_of))

    def _batch(self, plan: Plan, mover: Mover) -> tuple[Batch, list[str]]:
        pending, late = self._batcher.prepare(plan), not mover.is_cpu
        batches = self._batcher.batches(pending, self._options.batch_size, late)
        return mover.stage(batches)[0], pending.frame_keys if late else []

    @cached_property
    def _mover(self) -> Mover:
        device = torch.device("cpu") if self._options.model else self._device  # a model prepares its frames itself
        return Mover(device, self._normalizer, self._batcher.aliases)

    def _plan(self, index: Array, cameras: Mapping[str, Stream]) -> Plan:
        plan = self._batcher.plan(index, Draws(0, 0, index))
        if self._options.function is not None and (task := self._dataset.set.task):
            plan |= {"task": self._tasks(task, index)}
        frames = plan.pictures.items()
        return plan | {key: replace(read, stream=cameras.get(read.stream.name, read.stream)) for key, read in frames}

    @cached_property
    def _texts(self) -> Array:
        return np.array([*(self._dataset.set.task.texts if self._dataset.set.task else ()), ""], object)

    def _tasks(self, task: Stream, index: Array) -> Array:
        """A row without an action has the task of its episode's nearest step. A number without a text gives ""."""
        (episodes, rows), bounds = self._batcher.samples.locate(index), self._batcher.samples.episodes
        if task.filler:
            rows = rows.clip(bounds.action_starts.take(episodes), bounds.action_stops.take(episodes) - 1)
        codes = task.take(rows).ravel().astype(np.int64)
        has_text = (codes >= 0) & (codes < len(task.texts)) & (rows >= bounds.starts.take(episodes))
        return self._texts.take(np.where(has_text, codes, -1))

    def _row(self, index: int) -> int:
        return int(self._batcher.samples.locate(np.array([index]))[1][0])

    def _cameras(self, samples: range) -> dict[str, DecodedOnce]:
        (episode, _), (first, last) = self._batcher.samples.locate(np.array([samples[0], samples[-1]]))
        rows = range(max(first - self._options.context, self._batcher.samples.episodes.starts[episode]), last + 1)
        cameras = (self._dataset.set.cameras[name] for name in self._batcher.samples.cameras)
        return {
            camera.name: DecodedOnce(camera, rows, self._options.batch_size)
            for camera in cameras
            if not camera.is_decoded
        }

    def _values(self, samples: range, cameras: dict[str, DecodedOnce], like: Batch | None) -> Iterator[Batch]:
        """Threads make the batches ahead, and the function gets them on this one."""
        size, mover, workers = self._options.batch_size, self._mover, self._options.workers or cores()
        indexes = in_chunks(samples, size)
        with ThreadPoolExecutor(workers, "rl-prep-derive") as pool:
            coming = (pool.submit(self._batch, self._plan(index, cameras), mover) for index in indexes)
            waiting = deque(islice(coming, workers + 1))
            for start in samples[::size]:
                batch = mover.receive(mover.send(*waiting.popleft().result()))
                waiting.extend(islice(coming, 1))
                for camera in cameras.values():
                    camera.forget_before(self._row(start) - self._options.context)
                yield apply(self._function, batch, self._options.dtype, like)

    def _padding(self) -> list[Array] | None:
        """The value of a black frame, where single frames are all that goes in."""
        if self._options.context or self._batcher.samples.cameras != self._batcher.samples.obs:
            return None
        plan, mover, self._after_first = self._batcher.first_plan(), self._mover, None
        plan |= {key: replace(read, rows=np.full_like(read.rows, PADDING)) for key, read in plan.pictures.items()}
        try:
            batch = mover.receive(mover.send(*self._batch(plan, mover)))
            return list(map(as_stored, apply(self._function, batch, self._options.dtype, self._probe()).values()))
        except FunctionError:
            warn("The function gives no usable value for a black frame, so the new stream is padded with zeros.")
            return None

    def _probe(self) -> Batch:
        """The first batch's values, which tell the shape and the type."""
        if self._first is None:
            stop = next(cut for cut in (*self._cuts, len(self._batcher.samples)) if cut)
            first = range(min(self._options.batch_size, stop))
            cameras = self._cameras(range(min(self._options.batch_size * _FEWEST_BATCHES, stop)))
            self._first, self._after_first = next(self._values(first, cameras, None)), cameras
        return self._first

    def _spans(self) -> list[range]:
        """Each task's samples. A function may keep a state, so only a model's tasks ever begin inside an episode."""
        samples, fewest = self._batcher.samples, _FEWEST_BATCHES * self._options.batch_size
        row_bytes = sum(values[0].nbytes for values in self._probe().values())
        aim = max(min(len(samples) // _TASKS, _TASK_BYTES // row_bytes), fewest)
        ends, cuts = samples.ranges.ends, self._cuts[-1:]
        while cuts[-1] < len(samples):
            end = int(ends[ends.searchsorted(min(cuts[-1] + aim, len(samples)))])
            cuts.append(cuts[-1] + aim if self._options.model and end - cuts[-1] > 4 * aim else end)
        return [range(start, stop) for start, stop in pairwise(cuts)]

    def _parts(self) -> list[Part]:
        spans, done = self._spans(), self._kept.cuts[-1]
        starts = [done, *(self._row(span.start) for span in spans[1:])]
        if not spans and done < self._dataset.set.rows:  # none of the new episodes is chosen
            spans = [range(0)]
        cuts = [*self._kept.cuts[:-1], *starts[: len(spans)], self._dataset.set.rows]
        spans = [*starmap(range, pairwise(self._cuts)), *spans]
        return [
            Part(range(*rows), partial(self.chunks, span)) for rows, span in zip(pairwise(cuts), spans, strict=True)
        ]

    def chunks(self, samples: range) -> Chunks:
        if not samples:
            return
        size, probe, cameras = self._options.batch_size, self._probe(), self._cameras(samples)
        ahead, self._after_first = self._after_first, None
        batches: Iterator[Batch]
        if samples.start == 0 and ahead is not None:
            for name, camera in cameras.items():
                camera.adopt(ahead[name])
            batches = chain([probe], self._values(samples[size:], cameras, probe))
        else:
            batches = self._values(samples, cameras, probe)
        for index, values in zip(in_chunks(samples, size), batches, strict=True):
            yield self._batcher.samples.locate(index)[1], list(map(as_stored, values.values()))

    def _output(self, key: str, first: torch.Tensor) -> Output:
        if not (name := ".".join(filter(None, (self._options.name, key)))):
            raise OptionError("Give the new stream a name, with --name. Only a dict of streams needs none.")
        return Output(name, BFLOAT16 if first.dtype == torch.bfloat16 else as_stored(first).dtype.str, as_stored(first))

    @contextmanager
    def values(self) -> Iterator[Values]:
        """Afterwards the function's modules are back in the mode that they had."""
        try:
            probe, samples = self._probe(), self._batcher.samples
            yield Values(
                outputs=list(starmap(self._output, probe.items())),
                input_hash=self._hash,
                parts=self._parts(),
                padding=self._padding,
                filler=len(samples) < len(self._dataset.set.episodes.rows()),
            )
        finally:
            self._function.restore()


def _file_hash(options: DeriveOptions) -> str:
    file = as_path("--function", options.function.rpartition(":")[0]) if isinstance(options.function, str) else None
    return hash_file(file) if file and file.is_file() else ""


def _reopened(path: Any, checksum: str, contents: str, file_hash: str, options: DeriveOptions, kept: Kept) -> Computed:
    if open_dataset(path, contents=contents).store.link.checksum != checksum:
        raise FolderError(f"{path} changed while it was being read. Run the command again.")
    if _file_hash(options) != file_hash:
        raise FolderError(
            f"A worker finds another {options.function} than this command did, or none. Give every node the same "
            "file, and leave it as it is while the command runs."
        )
    return Computed(path, contents, options, kept)
