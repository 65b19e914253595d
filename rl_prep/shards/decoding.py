"""Decoding a camera's frames, each once, into .pt files or JPEG: compact shards, for good or for one job."""

from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain, islice
from math import prod

import msgspec
import numpy as np
import torch

from rl_prep.core.arrays import Array
from rl_prep.core.progress import note
from rl_prep.core.tasks import tick
from rl_prep.disk.camera import Camera
from rl_prep.disk.npy import load_array
from rl_prep.disk.pixels import fit
from rl_prep.disk.specs import ArrayFile, CameraSpec, DepthCode, ImagesFile
from rl_prep.disk.tensor_file import write_tensors
from rl_prep.disk.workspace import SCRATCH, Workspace
from rl_prep.jobs.engine import Engine
from rl_prep.jobs.job import Job, Task
from rl_prep.shards.jpeg import Encoded, describe, write_jpegs
from rl_prep.shards.request import Request

# Small sets are cut finer than --shard-size asks, so that all cores have work.
_TASKS, _FEWEST_FRAMES = 16, 128
_WRITE_BYTES = 1 << 20
_JPEG_SHRINKS = 4  # at least, as a rule. Where it does not, a task writes several files
_CACHED_BYTES = 4 << 30  # more than this would push everything else out of the page cache


def _total(runs: Array) -> int:
    return int(runs["frame"][-1] + runs["count"][-1])


def _rows(runs: Array, start: int, stop: int) -> Array:
    """The rows of the frames from `start` to `stop`."""
    near = runs[max(runs["frame"].searchsorted(start, side="right") - 1, 0) : runs["frame"].searchsorted(stop)]
    frames = np.arange(start, stop)
    found = near[near["frame"].searchsorted(frames, side="right") - 1]
    rows: Array = found["row"] + frames - found["frame"]
    return rows


def _cuts(camera: Camera, runs: Array, most: int) -> Iterator[tuple[int, int]]:
    """Spans of at most `most` frames. In a video they begin at key frames, where that is possible."""
    total = _total(runs)
    aim, start = min(most, max(-(-total // _TASKS), _FEWEST_FRAMES)), 0
    while start < total:
        length = min(aim, total - start)
        if "video" in camera.kinds and start + length < total:
            cheap = np.flatnonzero(camera.cheap_starts(_rows(runs, start, min(start + most + 1, total))))[1:]
            cheap = np.append(cheap, total - start) if total - start <= most else cheap
            length = int(cheap[np.abs(cheap - aim).argmin()]) if len(cheap) else most
        yield start, start + length
        start += length


def _decoded(camera: Camera, rows: Array) -> Iterator[Array]:
    """The frames at their final size, a few at a time, in one buffer."""
    frames = camera.decode(rows)
    buffer = np.empty((max(1, _WRITE_BYTES // camera.row_bytes), *camera.shape), camera.dtype)
    for start in range(0, len(rows), len(buffer)):
        part = buffer[: len(rows) - start]
        for slot in part:
            fit(next(frames), slot, camera.fit)
        tick(len(part))
        yield part


def _write_raw(
    request: Request, name: str, table: str, span: tuple[int, int], stem: str, space: Workspace
) -> ArrayFile:
    camera, runs = request.dataset.set.cameras[name], load_array(space.root / table)
    rows, shape, file = _rows(runs, *span), camera.shape, f"{stem}.pt"
    with space.create(file, cached=_total(runs) * camera.row_bytes <= _CACHED_BYTES) as writer:
        template = torch.empty((len(rows), *shape), dtype=torch.float32 if camera.is_depth else torch.uint8)
        offset = write_tensors(writer, template, _decoded(camera, rows))
    return ArrayFile(
        file=file, count=len(rows), offset=offset, shape=shape, depth=DepthCode(1) if camera.is_depth else None
    )


def _write_jpeg(request: Request, name: str, table: str, span: tuple[int, int], stem: str, space: Workspace) -> Encoded:
    parts = _decoded(request.dataset.set.cameras[name], _rows(load_array(space.root / table), *span))
    options = request.options
    return write_jpegs(space, stem, chain.from_iterable(parts), options.jpeg_quality, int(options.shard_size))


def _jpeg_files(job: Job, request: Request, name: str, results: list[Encoded]) -> list[ImagesFile]:
    files = [file for result in results for file in result.files]
    size = sum(job.space.written[file.file].size for file in files)
    raw_size = sum(file.count for file in files) * prod(request.dataset.set.cameras[name].shape)
    note(describe(name, request.options.jpeg_quality, [result.loss for result in results], size, raw_size))
    return files


def decode_cameras(
    job: Job, engine: Engine, request: Request, wanted: dict[str, Array], prefix: str, as_jpeg: Collection[str] = ()
) -> list[CameraSpec]:
    """Decode the FRAME_RUNS that are `wanted` of each camera, into files below `prefix`. The runs stay scratch."""
    specs: list[CameraSpec] = []
    tasks: dict[str, list[Task]] = {name: [] for name in wanted}
    for number, (name, runs) in enumerate(wanted.items()):
        camera = request.dataset.set.cameras[name]
        table = job.space.save(f"{SCRATCH}frames/{number}/rows.npy", runs)
        sizes = [camera.shape[1:]]
        specs.append(
            CameraSpec(name=name, channels=camera.channels, sizes=sizes, resized=camera.resized, rows=table, files=[])
        )
        write, shrinking = (_write_jpeg, _JPEG_SHRINKS) if name in as_jpeg else (_write_raw, 1)
        most = max(1, int(request.options.shard_size) * shrinking // camera.row_bytes)
        for part, span in enumerate(_cuts(camera, runs, most)):
            call = partial(write, request, name, table, span, f"{prefix}frames/{number}/shard-{part:05d}")
            tasks[name].append(Task(f"decode-{number}-{part}", span[1] - span[0], call))
    results = iter(job.run(engine, "Decoding", "frames", [*chain(*tasks.values())]))
    for spec in specs:
        own = list(islice(results, len(tasks[spec.name])))
        if spec.name in as_jpeg:
            spec.files += _jpeg_files(job, request, spec.name, msgspec.convert(own, list[Encoded]))
        else:
            spec.files += msgspec.convert(own, list[ArrayFile])
    return specs
