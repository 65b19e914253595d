"""`fetch`: read a source's steps, put its episodes together, then copy the frames that they need."""

import os
import tempfile
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import msgspec

from rl_prep.core.errors import DataError
from rl_prep.core.messages import count
from rl_prep.core.options import StrPath, as_path
from rl_prep.core.progress import note, warn
from rl_prep.disk.episode_table import EPISODES_FILE
from rl_prep.disk.folder import ListedFiles
from rl_prep.disk.images import BadFrame
from rl_prep.disk.manifest import StoreManifest, digest
from rl_prep.disk.specs import EXTENTS_SUFFIX, StoreSpec
from rl_prep.ingest.alignment import settle_alignment
from rl_prep.ingest.choices import say_choices
from rl_prep.ingest.columns import write_columns
from rl_prep.ingest.frames import write_frames
from rl_prep.ingest.grouping import Grouping, group
from rl_prep.ingest.next_states import follow_next_states
from rl_prep.ingest.older_stores import difference, older_store, out_of_date
from rl_prep.ingest.results import run_tasks
from rl_prep.ingest.rows import StoreRows, choose_rows
from rl_prep.ingest.scratch import ScratchFile, ScratchTable, scratch_tasks
from rl_prep.ingest.unused_files import account_for_unused, ignore
from rl_prep.jobs.engine import Engine, open_engine
from rl_prep.jobs.job import Job, check_output, start_job
from rl_prep.sources.account import accounting
from rl_prep.sources.files.frames import as_frame
from rl_prep.sources.formats.registry import read_source
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.places.locate import open_files
from rl_prep.sources.readers.source import Source


def fetch(source: Any, out: StrPath, **options: Any) -> Path:
    """Read episodes from a Hub id or URL, a folder, a file or a `datasets.Dataset` into a store. Returns `out`.

    The options are those of `rl-prep fetch`, with underscores. Calling it again resumes an interrupted job.
    """
    out, chosen = as_path("out", out), FetchOptions.of(options)
    local = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    check_output(out, [local] if local and local.exists() else [])
    with (
        accounting() as left_out,
        open_engine(chosen) as engine,
        open_files(source, chosen, out.absolute().parent) as (files, chosen),
    ):
        ignore(files, chosen.ignore)
        opened = read_source(files, chosen)
        files, layout = opened.files, opened.reader.layout
        say_choices(layout, chosen)
        inputs = {*files.used, *(unit.name for unit in opened.units), *opened.pictures, *opened.videos}
        account_for_unused(opened, inputs, chosen)
        origin = files.origin(layout.format, files.fingerprint(inputs, engine))
        units = [(unit.name, unit.episodes) for unit in opened.units]
        key = digest(["fetch", origin.fingerprint, units, chosen.changed()])
        if old := older_store(out, chosen):
            _check_older(out, old, key, engine, opened, chosen)
        with start_job(out, key, chosen.overwrite) as job:
            if job:
                store = _write_store(job, engine, opened, chosen)
                job.finish(
                    StoreManifest(
                        format_version=store.format_version,
                        source=origin,
                        options=chosen.saved(),
                        store=store,
                        left_out=left_out,
                    )
                )
    return out


def _check_older(
    out: Path, old: StoreManifest, key: str, engine: Engine, source: Source, options: FetchOptions
) -> None:
    """Read the steps again, without the frames, to see whether the store still stands."""
    if old.job != key:
        raise out_of_date(out, "files")
    layout, stored = source.reader.layout, ListedFiles(out, old.files)
    with tempfile.TemporaryDirectory(prefix=".rl-prep-check-", dir=out.absolute().parent) as folder:
        job = Job(Path(folder), key)
        job.begin(overwrite=False)
        store = _write_steps(job, engine, source, options)[0]
    settled = msgspec.structs.replace(old.store, alignment=store.alignment)
    settle_alignment(stored, settled, layout, options)
    store.alignment = settled.alignment
    if what := difference(out, old, store, job.files, list(layout.cameras)):
        raise out_of_date(out, what)


def _has_enough(grouping: Grouping, newest: int, options: FetchOptions) -> bool:
    """Whether the episodes that were asked for are all there, and the newest file added nothing to them."""
    chosen = options.choose(grouping.ids, strict=False)
    wanted = min(sum(last - first + 1 for first, last in options.id_ranges) or 2**62, options.max_episodes or 2**62)
    added = set(grouping.runs["episode"][grouping.runs["unit"] == newest].tolist())
    return grouping.in_order and len(chosen) >= wanted and bool(added) and added.isdisjoint(chosen.tolist())


def _read_steps(job: Job, engine: Engine, source: Source, options: FetchOptions) -> tuple[ScratchTable, Grouping]:
    """On the Hub, a request for some episodes downloads one file at a time, and stops when it has them."""
    units, results = source.units, []
    sparing = source.files.remote and options.selects and not source.selected and source.lengths is None
    step = 1 if sparing else len(units)
    for start in range(0, len(units), step):
        wave = dict(enumerate(units[start : start + step], start))
        source.files.get(unit.name for unit in wave.values())
        tasks = scratch_tasks(source.reader, wave, source.files.sizes)
        for files in run_tasks(job, engine, "" if sparing else "Reading steps", "files", tasks, list[ScratchFile]):
            results += files
        scratch = ScratchTable(job.space.root, units[: start + step], results)
        grouping = group(scratch.runs(), scratch.units, source.reader.layout, options) if scratch.rows else None
        if grouping and len(scratch.units) < len(units) and _has_enough(grouping, start, options):
            note(
                f"Found the episodes in the first {count(len(scratch.units), 'file')} of {len(units):,}, and left the "
                "rest on the Hub."
            )
            break
    if grouping is None:
        raise DataError(f"{source.files.label} has no rows. Check that this is the right source and split.")
    return scratch, follow_next_states(grouping, source, scratch, engine)


def _expected_size(source: Source, scratch: ScratchTable, rows: StoreRows) -> int:
    """An estimate from the number of kept rows, and each camera's first frame."""
    total, reader, sizes = len(rows.ranges), source.reader, source.files.sizes
    size = sum(sizes.get(name, 0) for name in source.videos)
    size += total * sum(4 * prod(shape) for shape in reader.layout.shapes.values())
    unit = scratch.unit_of(0)
    for camera in (name for name in reader.layout.cameras if name not in source.clips):
        try:
            frame = as_frame(next(reader.frames(unit, camera), None), partial(reader.read_picture, unit))
        except BadFrame:
            continue  # reported with its episode and step if it is wanted
        size += total * (len(frame) if isinstance(frame, bytes) else frame.nbytes)
    return size


def _write_steps(
    job: Job, engine: Engine, source: Source, options: FetchOptions
) -> tuple[StoreSpec, ScratchTable, StoreRows]:
    """The store without its cameras."""
    layout = source.reader.layout
    scratch, grouping = _read_steps(job, engine, source, options)
    for message in grouping.notes:
        note(message)
    for message in grouping.warnings:
        warn(message)
    rows = choose_rows(grouping, scratch, source, options)
    source.files.get([*source.pictures, *source.videos])
    job.need_room(_expected_size(source, scratch, rows), "Use --max-episodes or --camera, or choose another disk.")
    job.space.save(EPISODES_FILE, rows.table)
    columns, num_actions = write_columns(job, source, scratch, rows, grouping.own_ids, options.workers)
    roles = {"action": layout.action, "reward": layout.role("reward")}
    roles["terminal"] = (layout.role("terminal") or layout.role("done")) if layout.inner_terminals else None
    store = StoreSpec(
        episodes=len(rows.table),
        rows=len(rows.ranges),
        alignment=layout.alignment,
        num_actions=num_actions,
        roles={role: name for role, name in roles.items() if name},
        columns=columns,
        cameras=[],
        fps=options.fps or source.fps,
    )
    for column in columns:
        named = [str(name) for part in column.name.split("+") for name in source.dimensions.get(part, ())]
        column.dimensions = tuple(named) if len(named) == prod(column.shape) else ()
    return store, scratch, rows


def _write_store(job: Job, engine: Engine, source: Source, options: FetchOptions) -> StoreSpec:
    store, scratch, rows = _write_steps(job, engine, source, options)
    cameras = write_frames(job, engine, source, scratch, rows)
    if source.clips:
        from rl_prep.ingest.videos import write_videos  # av takes a while to import

        cameras |= write_videos(job, engine, source, rows)
    store.cameras = [cameras[name] for name in source.reader.layout.cameras]
    settle_alignment(ListedFiles(job.space.root, job.files), store, source.reader.layout, options)
    contents = {name: entry for name, entry in job.files.items() if not name.endswith(EXTENTS_SUFFIX)}
    store.fingerprint = digest([store.without_descriptions(), contents])
    return store
