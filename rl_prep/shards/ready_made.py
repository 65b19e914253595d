"""Ready-made shards: the loader's epoch 0, saved as lists of batches."""

import shutil
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from math import prod

import msgspec
import numpy as np
import torch

from rl_prep.batches.memory import check_fits
from rl_prep.core.arrays import Array
from rl_prep.core.messages import count, size_text
from rl_prep.core.names import SOURCE
from rl_prep.core.plans import convert
from rl_prep.core.progress import note, warn
from rl_prep.core.tasks import tick
from rl_prep.disk.manifest import KeySpec, ReadyMadeManifest, ShardFile
from rl_prep.disk.specs import Counts
from rl_prep.disk.tensor_file import write_tensors
from rl_prep.disk.workspace import Workspace
from rl_prep.jobs.engine import Engine
from rl_prep.jobs.job import Job, Task
from rl_prep.loading.batcher import TEXT, Batcher, is_texts, key_specs
from rl_prep.loading.makers import FromSamples
from rl_prep.loading.order import Order
from rl_prep.loading.schedule import Schedule
from rl_prep.recipes.samples import Samples
from rl_prep.sets.dataset import Dataset
from rl_prep.shards.compact import compact_size
from rl_prep.shards.decode_ahead import decode_ahead, frames_to_decode, with_decoded
from rl_prep.shards.request import Request

_MOST_BATCHES = 1024  # in a file, because torch.load takes its time over each tensor
_TENSOR_OVERHEAD = 256
_TEXT_BYTES = 5  # a file spells each text once, and then refers to it


def _maker(request: Request, split: str, batcher: Batcher) -> FromSamples:
    options, size = request.options, len(batcher.samples)
    schedule = Schedule(min(size, options.max_samples or size), request.batches.batch_size, options.seed)
    return FromSamples(batcher, Order(size, options.shuffle and split == "train"), schedule)


def _item_bytes(spec: KeySpec) -> int:
    if spec.dtype == TEXT:
        return _TEXT_BYTES
    dtype: torch.dtype = getattr(torch, spec.dtype)
    return dtype.itemsize


def _empty(size: int, spec: KeySpec) -> object:
    return None if spec.dtype == TEXT else torch.empty((size, *spec.shape), dtype=getattr(torch, spec.dtype))


def _template(maker: FromSamples, keys: dict[str, KeySpec], number: int, size: int) -> dict[str, object]:
    """A batch with empty tensors. Its texts are real, because torch saves them ahead of the tensors' bytes."""
    batch = convert(keys, partial(_empty, size), maker.batcher.aliases)
    if not any(spec.dtype == TEXT for spec in keys.values()):
        return batch
    plan = maker.plan(0, maker.schedule.positions(number, 1))
    return batch | {key: part.tolist() for key, part in plan.keys.items() if is_texts(part)}


def _write(request: Request, split: str, decoded: bool, span: range, file: str, space: Workspace) -> ShardFile:
    if split not in request.shared:
        dataset = with_decoded(request.dataset, space.root) if decoded else request.dataset
        request.shared[split] = _maker(request, split, Batcher(dataset, split, request.normalizer, request.cropping))
    maker: FromSamples = request.shared[split]
    batcher, schedule, keys = maker.batcher, maker.schedule, key_specs(maker.batcher)
    sizes = [min(schedule.batch_size, schedule.size - number * schedule.batch_size) for number in span]

    def contents() -> Iterator[Array]:
        for number, size in zip(span, sizes, strict=True):
            prepared = maker.pending(0, number).prepared
            tensors = {key: part for key, part in prepared.items() if keys[key].dtype != TEXT}
            yield from batcher.executor.pieces(tensors, batcher.normalizer)
            tick(size)

    with space.create(file, cached=False) as writer:
        write_tensors(writer, list(map(partial(_template, maker, keys), span, sizes)), contents())
    return ShardFile(file, len(sizes), sum(sizes))


def _tasks(request: Request, split: str, schedule: Schedule, decoded: bool, each: int) -> Iterator[Task]:
    for number, first in enumerate(range(0, schedule.batches, each)):
        span = range(first, min(first + each, schedule.batches))
        samples = min(span.stop * schedule.batch_size, schedule.size) - first * schedule.batch_size
        call = partial(_write, request, split, decoded, span, f"{split}/shard-{number:05d}.pt")
        yield Task(f"{split}-{number}", samples, call)


def _decoded_bytes(dataset: Dataset, wanted: dict[str, Array]) -> int:
    return sum(int(runs["count"].sum()) * dataset.set.cameras[name].row_bytes for name, runs in wanted.items())


def _to_decode_ahead(job: Job, dataset: Dataset, makers: Collection[FromSamples]) -> dict[str, Array]:
    """Shards that go to an address need not fit on the disk, and nor need their frames."""
    wanted = frames_to_decode(dataset, makers)
    if job.space.send and 2 * (size := _decoded_bytes(dataset, wanted)) > shutil.disk_usage(job.out).free:
        warn(
            f"This disk cannot spare {size_text(size)} for the decoded frames, so each is decoded again for every "
            "sample that shows it. With --compact, each is decoded once."
        )
        return {}
    return wanted


def _check_room(job: Job, dataset: Dataset, train: Samples, size: int, samples: int, wanted: dict[str, Array]) -> None:
    temporary, compact = _decoded_bytes(dataset, wanted), size_text(compact_size(dataset, train))
    extra = f", and {size_text(temporary)} of decoded frames while it runs" if temporary else ""
    note(f"Size: {size_text(size)} for {count(samples, 'sample')}{extra}. With --compact: {compact}.")
    job.need_room(
        size + temporary, f"With --compact it would take {compact}. --resize, --dtype and --max-samples also shrink it."
    )


def write_ready_made(job: Job, engine: Engine, request: Request, batchers: Mapping[str, Batcher]) -> ReadyMadeManifest:
    dataset, train, keys = request.dataset, batchers["train"], key_specs(batchers["train"])
    makers = {split: _maker(request, split, batcher) for split, batcher in batchers.items()}
    distinct = {key: spec for key, spec in keys.items() if key not in train.aliases}
    sample_bytes = sum(prod(spec.shape) * _item_bytes(spec) for spec in distinct.values())
    samples = sum(maker.schedule.size for maker in makers.values())
    overhead = _TENSOR_OVERHEAD * len(keys)
    size = samples * sample_bytes + sum(maker.schedule.batches for maker in makers.values()) * overhead
    wanted = _to_decode_ahead(job, dataset, makers.values())
    _check_room(job, dataset, train.samples, size, samples, wanted)
    largest = min(request.batches.batch_size, max(maker.schedule.size for maker in makers.values()))
    check_fits({key: ((largest, *spec.shape), _item_bytes(spec)) for key, spec in distinct.items()})
    if wanted:
        decode_ahead(job, engine, request, wanted)
    batch_bytes = request.batches.batch_size * sample_bytes + overhead
    each = int(np.clip(int(request.options.shard_size) // batch_bytes, 1, _MOST_BATCHES))
    shards = {}
    for split, maker in makers.items():
        tasks = list(_tasks(request, split, maker.schedule, bool(wanted), each))
        shards[split] = msgspec.convert(job.run(engine, f"Writing {split}", "samples", tasks), list[ShardFile])
    kept = train.samples.keep | train.samples.keep_with_action | train.samples.keep_exact
    kept |= {SOURCE: SOURCE} if dataset.set.padded else {}
    counts = msgspec.convert(msgspec.to_builtins(dataset.store.spec), Counts)
    return ReadyMadeManifest(
        format_version=3 if dataset.set.padded else dataset.recipe.format_version,
        source=dataset.store.folder.manifest.source,
        options=request.options.saved(),
        batches=msgspec.structs.replace(request.batches, normalize=request.normalizer.mode),
        origin=msgspec.structs.replace(counts, episodes=len(dataset.set.episodes), rows=len(request.rows)),
        selection=dataset.describe({split: batcher.samples for split, batcher in batchers.items()}),
        keys=keys,
        frame_keys=list(train.first_plan().frames),
        texts={key: texts for key, name in kept.items() if (texts := dataset.set.columns[name].texts)},
        shards=shards,
    )
