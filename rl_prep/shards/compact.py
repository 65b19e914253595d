"""Compact shards: a store of their own, with the frames decoded and resized, and the recipe beside it."""

from collections.abc import Mapping
from functools import partial
from math import prod

import msgspec
import numpy as np

from rl_prep.core.errors import NoRoom, OptionError
from rl_prep.core.messages import listing, size_text
from rl_prep.core.progress import note, warn
from rl_prep.core.streams import BFLOAT16, Stream
from rl_prep.disk.camera import frame_runs
from rl_prep.disk.column import write_rows
from rl_prep.disk.episode_table import EPISODES_FILE, table_of
from rl_prep.disk.manifest import CompactManifest
from rl_prep.disk.specs import ColumnFile, ColumnSpec
from rl_prep.disk.workspace import Workspace
from rl_prep.jobs.engine import Engine
from rl_prep.jobs.job import Job, Task
from rl_prep.loading.batcher import Batcher
from rl_prep.recipes.samples import Samples
from rl_prep.sets.dataset import Dataset
from rl_prep.sets.origins import ORIGINS_FILE, are_recorded
from rl_prep.shards.decoding import decode_cameras
from rl_prep.shards.jpeg import bytes_a_frame, fits_jpeg
from rl_prep.shards.request import Request

_FILE_BYTES, _CHUNK_BYTES = 1 << 30, 16 << 20
_SMALL_VALUES = 128  # in a row
_SHRINK = "Use a smaller --resize, fetch fewer episodes, or choose another disk."


def _columns(samples: Samples) -> list[Stream]:
    """The small ones are all kept, for other recipes, tests and weights."""
    used = {*samples.needed_columns, *samples.set.roles.values()}
    columns = samples.set.columns.values()
    return [column for column in columns if column.name in used or prod(column.shape) <= _SMALL_VALUES]


def _row_bytes(stream: Stream) -> int:
    return max(prod(stream.shape) * stream.carrier.itemsize, 1)


def compact_size(dataset: Dataset, samples: Samples) -> int:
    streams = [*_columns(samples), *(dataset.set.cameras[name] for name in samples.cameras)]
    return len(dataset.set.episodes.rows()) * sum(map(_row_bytes, streams))


def _write_column(request: Request, name: str, span: range, file: str, space: Workspace) -> ColumnFile:
    column, rows = request.dataset.set.columns[name], request.rows
    step = max(_CHUNK_BYTES // (_row_bytes(column) + 32), 1)
    pieces = (rows.locate(np.arange(start, min(start + step, span.stop)))[1] for start in span[::step])
    chunks = (column.to_carrier(column.take(piece)) for piece in pieces)
    return write_rows(space, file, column.carrier, column.shape, len(span), chunks)


def _write_columns(job: Job, engine: Engine, request: Request, columns: list[Stream]) -> list[ColumnSpec]:
    specs, tasks, total = [], [], len(request.rows)
    for number, column in enumerate(columns):
        padding = column.to_carrier(column.padding[None])
        spec = ColumnSpec(
            name=column.name,
            dtype=BFLOAT16 if column.is_bfloat16 else column.dtype.str,
            shape=column.shape,
            filler=column.filler,
            texts=column.texts,
            dimensions=column.dimensions,
            derived=column.derived,
            padding=job.space.save(f"columns/{number:03d}-padding.npy", padding) if padding.any() else None,
            files=[],
        )
        specs.append(spec)
        each = max(_FILE_BYTES // _row_bytes(column), 1)
        for part, start in enumerate(range(0, total, each)):
            span, file = range(start, min(start + each, total)), f"columns/{number:03d}-{part:05d}.npy"
            spec.files.append(ColumnFile(file=file, count=len(span)))
            call = partial(_write_column, request, column.name, span, file)
            tasks.append(Task(f"column-{number}-{part}", len(span), call, column.name))
    job.run(engine, "Copying steps", "values", tasks)
    return specs


def _jpeg_sizes(request: Request, samples: Samples) -> dict[str, int]:
    """For each camera that JPEG can hold, the bytes that a frame is expected to take."""
    cameras, quality = (request.dataset.set.cameras[name] for name in samples.cameras), request.options.jpeg_quality
    return {camera.name: bytes_a_frame(camera, request.rows, quality) for camera in cameras if fits_jpeg(camera)}


def _size_with_jpeg(request: Request, samples: Samples, jpeg_sizes: Mapping[str, int]) -> int:
    saved = sum(_row_bytes(request.dataset.set.cameras[name]) - size for name, size in jpeg_sizes.items())
    return compact_size(request.dataset, samples) - saved * len(request.rows)


def _check_room_for_raw(job: Job, request: Request, samples: Samples) -> None:
    size = compact_size(request.dataset, samples)
    note(f"Size: {size_text(size)} of compact shards.")
    try:
        job.need_room(size, _SHRINK)
    except NoRoom as refusal:
        if (smaller := _size_with_jpeg(request, samples, _jpeg_sizes(request, samples))) >= size:
            raise
        raise NoRoom(
            f"{refusal} With --codec jpeg, which is lossy, it would take about {size_text(smaller)}."
        ) from None


def _check_room_for_jpeg(job: Job, request: Request, samples: Samples, jpeg_sizes: Mapping[str, int]) -> None:
    if not jpeg_sizes:
        raise OptionError("--codec jpeg is for grey or RGB frames, and the recipe observes none. Leave it out.")
    if raw := [name for name in samples.cameras if name not in jpeg_sizes]:
        warn(f"JPEG holds only grey or RGB frames, so these stay raw: {listing(raw)}.")
    size = _size_with_jpeg(request, samples, jpeg_sizes)
    note(f"Size: about {size_text(size)} of compact shards.")
    job.need_room(size, f"{_SHRINK} A lower --quality also shrinks it.")


def write_compact(job: Job, engine: Engine, request: Request, batchers: Mapping[str, Batcher]) -> CompactManifest:
    dataset, train = request.dataset, batchers["train"].samples
    columns, jpeg_sizes = _columns(train), {}
    if request.options.codec == "jpeg":
        _check_room_for_jpeg(job, request, train, jpeg_sizes := _jpeg_sizes(request, train))
    else:
        _check_room_for_raw(job, request, train)
    taken = {*train.cameras, *(column.name for column in columns)}
    if unused := [name for name in dataset.set.streams if name not in taken]:
        note(f"Left out, because the recipe does not use them: {listing(unused)}.")
    if not request.options.shuffle:
        note("Compact shards have no order of their own. To read them in order, give the Loader shuffle=False.")
    episodes = dataset.set.episodes
    job.space.save(EPISODES_FILE, table_of(episodes, dataset.store.spec.alignment))
    wanted = frame_runs(episodes.starts, request.rows.ends - episodes.lengths, episodes.lengths)
    cameras = decode_cameras(job, engine, request, dict.fromkeys(train.cameras, wanted), "", jpeg_sizes)
    for number, camera in enumerate(cameras):
        camera.rows = job.space.save(
            f"frames/{number}/rows.npy", frame_runs(*np.array([[0], [0], [len(request.rows)]]))
        )
    store = msgspec.structs.replace(
        dataset.store.spec,
        episodes=len(episodes),
        rows=len(request.rows),
        columns=_write_columns(job, engine, request, columns),
        cameras=cameras,
        fps=dataset.set.fps,
    )
    origins = dataset.store.origins
    job.space.save(ORIGINS_FILE, kept := origins.of(episodes.ids))
    # An older reader would split several parts or recorded episodes otherwise, and measure a given scaling afresh.
    is_new = len(np.unique(kept["part"])) > 1 or are_recorded(kept).any() or dataset.measures.is_given
    return CompactManifest(
        format_version=max(
            store.format_version,
            request.batches.format_version,
            dataset.recipe.format_version,
            3 if is_new else 1 + (dataset.is_narrowed or bool(jpeg_sizes)),
        ),
        source=dataset.store.folder.manifest.source,
        options=request.options.saved(),
        batches=request.batches,
        store=store,
        sources=list(origins.names),
        selection=dataset.save(job.space, {split: batcher.samples for split, batcher in batchers.items()}, packed=True),
    )
