"""Compact shards: a store of their own, with the frames decoded and resized, and the recipe beside it."""

from collections.abc import Mapping
from functools import partial
from math import prod

import msgspec
import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.errors import NoRoom, OptionError
from rl_prep.core.messages import listing, size_text
from rl_prep.core.progress import note, warn
from rl_prep.core.ranges import firsts_of
from rl_prep.core.streams import Stream
from rl_prep.disk.column import SMALL_VALUES, column_spec, write_part
from rl_prep.disk.episode_table import EPISODES_FILE, table_of
from rl_prep.disk.manifest import CompactManifest
from rl_prep.disk.runs import BLACK, frame_runs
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

_SHRINK = "Use a smaller --resize, fetch fewer episodes, or choose another disk."


def _columns(samples: Samples) -> list[Stream]:
    """The small ones are all kept, for other recipes, tests and weights."""
    used = {*samples.needed_columns, *samples.set.roles.values()}
    columns = samples.set.columns.values()
    return [column for column in columns if column.name in used or prod(column.shape) <= SMALL_VALUES]


def _is_filmed(chosen: EpisodeSet, name: str) -> Array:
    """For each episode, whether its frames are written. Black ones are not, unless the camera would have no file."""
    has_frames: Array = chosen.cameras[name].with_frames(chosen.episodes.starts) >= 0
    has_frames[0] |= not has_frames.any()
    return has_frames


def _frames(chosen: EpisodeSet, name: str) -> int:
    return int(chosen.episodes.lengths[_is_filmed(chosen, name)].sum())


def compact_size(dataset: Dataset, samples: Samples) -> int:
    frames = sum(_frames(dataset.set, name) * dataset.set.cameras[name].row_bytes for name in samples.cameras)
    return frames + len(dataset.set.episodes.rows()) * sum(column.row_bytes for column in _columns(samples))


def _write_column(request: Request, name: str, span: range, file: str, space: Workspace) -> ColumnFile:
    return write_part(request.dataset.set.columns[name], request.rows, span, file, space)


def _write_columns(job: Job, engine: Engine, request: Request, columns: list[Stream]) -> list[ColumnSpec]:
    specs, tasks = [], []
    for number, column in enumerate(columns):
        spec, spans = column_spec(job.space, column, number, len(request.rows))
        specs.append(spec)
        for part, (file, span) in enumerate(spans.items()):
            call = partial(_write_column, request, column.name, span, file)
            tasks.append(Task(f"column-{number}-{part}", len(span), call, column.name))
    job.run(engine, "Copying steps", "values", tasks)
    return specs


def _jpeg_sizes(request: Request, samples: Samples) -> dict[str, int]:
    """For each camera that JPEG can hold, the bytes that a frame is expected to take."""
    cameras, quality = (request.dataset.set.cameras[name] for name in samples.cameras), request.options.jpeg_quality
    rows = {
        camera: request.dataset.set.episodes.where(_is_filmed(request.dataset.set, camera.name)).rows()
        for camera in cameras
    }
    return {camera.name: bytes_a_frame(camera, own, quality) for camera, own in rows.items() if fits_jpeg(camera)}


def _size_with_jpeg(request: Request, samples: Samples, jpeg_sizes: Mapping[str, int]) -> int:
    chosen = request.dataset.set
    saved = sum((chosen.cameras[name].row_bytes - size) * _frames(chosen, name) for name, size in jpeg_sizes.items())
    return compact_size(request.dataset, samples) - saved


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
    wanted, tables = {}, []
    for name in train.cameras:
        lengths = episodes.lengths * (is_filmed := _is_filmed(dataset.set, name))
        firsts = firsts_of(lengths)
        wanted[name] = frame_runs(episodes.starts, firsts, lengths)[is_filmed]
        starts = np.flatnonzero(np.diff(is_filmed, prepend=~is_filmed[0]))
        rows = (request.rows.ends - episodes.lengths)[starts]
        tables.append(
            frame_runs(rows, np.where(is_filmed, firsts, BLACK)[starts], np.diff(rows, append=len(request.rows)))
        )
    cameras = decode_cameras(job, engine, request, wanted, "", jpeg_sizes)
    for number, (camera, table) in enumerate(zip(cameras, tables, strict=True)):
        camera.rows = job.space.save(f"frames/{number}/rows.npy", table)
    store = msgspec.structs.replace(
        dataset.store.spec,
        episodes=len(episodes),
        rows=len(request.rows),
        columns=_write_columns(job, engine, request, columns),
        cameras=cameras,
        fps=dataset.set.fps,
        padded={name: own for name, own in dataset.store.spec.padded.items() if name in taken},
    )
    origins = dataset.store.origins
    job.space.save(ORIGINS_FILE, kept := origins.of(episodes.ids))
    # An older reader would split parts, pieces or recorded episodes otherwise, and measure a given scaling afresh.
    has_pieces = len(np.unique(kept["part_episode"])) < len(kept)
    is_new = len(np.unique(kept["part"])) > 1 or has_pieces or are_recorded(kept).any() or dataset.measures.is_given
    # A normalization that the input was told overrules the recipe's here too.
    made, wanted_mode = request.batches.normalize, dataset.recipe.decisions.get("normalize")
    return CompactManifest(
        format_version=max(
            store.format_version,
            request.batches.format_version,
            dataset.recipe.format_version,
            3 if is_new else 1 + (dataset.is_narrowed or bool(jpeg_sizes)),
        ),
        source=dataset.store.folder.manifest.source,
        options=request.options.saved() | ({"normalize": made} if wanted_mode not in (None, made) else {}),
        batches=request.batches,
        store=store,
        sources=list(origins.names),
        selection=dataset.save(job.space, {split: batcher.samples for split, batcher in batchers.items()}, packed=True),
    )
