"""The second pass of `fetch`: copying the frames of the rows that are kept, as they are."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby, islice, pairwise
from math import prod
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError
from rl_prep.core.messages import listing
from rl_prep.core.ranges import firsts_of, spans, spans_of_about
from rl_prep.core.tasks import tick
from rl_prep.disk import images
from rl_prep.disk.depth import in_metres
from rl_prep.disk.frame_files import turned, write_bounds
from rl_prep.disk.manifest import digest
from rl_prep.disk.npy import load_array
from rl_prep.disk.runs import frame_runs
from rl_prep.disk.specs import ArrayFile, CameraSpec, DepthCode, FrameFile, ImagesFile
from rl_prep.disk.workspace import SCRATCH, Workspace
from rl_prep.ingest import blocks
from rl_prep.ingest.reading import Reading
from rl_prep.ingest.rows import StoreRows
from rl_prep.ingest.scratch import ScratchTable
from rl_prep.jobs.engine import Engine
from rl_prep.jobs.job import Job, Task
from rl_prep.sources.episodes import Reader, Unit
from rl_prep.sources.files.frames import as_depth, as_frame, first_value, is_float, is_path, white_of
from rl_prep.sources.layout import Layout
from rl_prep.sources.paths import read_picture

FILE_BYTES = 256 << 20
_PACK_BYTES, _FEWEST_PACKS, _MOST_UNPACKED = 32 << 20, 16, 32
_MOST_SIZES = 16
_WANTED_FILE = f"{SCRATCH}wanted.npy"
_WANTED = np.dtype([("offset", "<i8"), ("length", "<i8"), ("episode", "<i8"), ("step", "<i8")])

Frame = tuple[bytes | Array, tuple[int, ...]]  # its data, and its channels, height and width


class _Stretch(NamedTuple):
    """The frames that are wanted from one column of one unit, as a span of the table of wanted frames."""

    unit: Unit
    column: str
    start: int
    stop: int


class CopiedFrames(msgspec.Struct):
    file: FrameFile
    shapes: list[tuple[int, ...]]  # some of the [C, H, W] that its frames have


def frame_settings(layout: Layout) -> dict[str, bool]:
    """Arrays are turned as they are copied. Images and videos keep their bytes, and are turned when decoded."""
    return {"flipped": layout.mapping.flip, "bgr": layout.mapping.colors == "bgr"}


def _depth_frame(value: object, read: Callable[[str], bytes], code: DepthCode) -> bytes | Array:
    frame = as_depth(value, read)
    return frame if isinstance(frame, bytes) else in_metres(frame, code).transpose(2, 0, 1)


def _wanted_frames(
    reader: Reader, layout: Layout, unit: Unit, column: str, wanted: Array, white: int
) -> Iterator[Frame]:
    values, position = blocks.frames(reader, layout, unit, column), 0
    camera = next((own for own, twin in layout.next_columns.items() if twin == column), column)
    depth = layout.depths.get(camera)
    channels = 1 if depth else layout.channels.get(column, 3)
    for offset, length, episode, first_step in wanted.tolist():
        for _ in islice(values, offset - position):
            tick()
        for step in range(first_step, first_step + length):
            try:
                value, read = next(values, None), partial(read_picture, reader.root, unit.file)
                frame = _depth_frame(value, read, depth) if depth else as_frame(value, read, white)
                if not isinstance(frame, bytes) and (layout.mapping.flip or layout.mapping.colors == "bgr"):
                    frame = turned(frame.transpose(1, 2, 0), **frame_settings(layout)).transpose(2, 0, 1)
                yield (
                    frame,
                    (channels, *images.measure(frame, bool(depth))) if isinstance(frame, bytes) else frame.shape,
                )
            except images.BadFrame as problem:
                file = str(value).removeprefix(f"{reader.root.folder}/") if is_path(value) else unit.file
                raise DataError(
                    f"{file}: cannot decode the frame {column!r} at episode {episode}, step {step}: {problem}. "
                    "Repair it, or leave that episode out with --episodes."
                ) from None
            tick(1)
        position = offset + length
    next(values, None)  # reaching the end lets an archive check its CRC


def _write_file(space: Workspace, stem: str, source: str, frames: Iterator[Frame], first: Frame) -> CopiedFrames:
    """Images go in end to end, followed by their int64 bounds. Arrays go in as bare [N, C, H, W] bytes."""
    encoded = isinstance(first[0], bytes)
    file, bounds, shapes = (
        f"{stem}.{'images' if encoded else 'u8' if np.asarray(first[0]).itemsize == 1 else 'f32'}",
        [0],
        set(),
    )
    with space.create(file) as writer:
        for data, shape in chain([first], frames):
            writer.write(data)
            bounds.append(writer.size)
            shapes.add(shape)
            if writer.size >= FILE_BYTES:
                break
        if encoded:
            write_bounds(writer, bounds)
    count, (channels, height, width) = len(bounds) - 1, first[1]
    spec = (
        ImagesFile(file=file, count=count, source=source)
        if encoded
        else ArrayFile(file=file, count=count, source=source, offset=0, shape=(channels, height, width))
    )
    return CopiedFrames(spec, sorted(shapes)[:_MOST_SIZES])


def _copy_frames(
    reader: Reader, layout: Layout, stretches: list[_Stretch], white: int, stem: str, space: Workspace
) -> list[CopiedFrames]:
    wanted, files = load_array(space.root / _WANTED_FILE), list[CopiedFrames]()
    source = " to ".join(dict.fromkeys([stretches[0].unit.file, stretches[-1].unit.file]))
    frames = chain.from_iterable(
        _wanted_frames(reader, layout, unit, column, wanted[start:stop], white)
        for unit, column, start, stop in stretches
    )
    for _, alike in groupby(frames, lambda frame: None if isinstance(frame[0], bytes) else frame[1]):
        while (first := next(alike, None)) is not None:
            files.append(_write_file(space, f"{stem}-{len(files):03d}", source, alike, first))  # noqa: B031
    return files


def _packs(sizes: Array) -> list[tuple[int, int]]:
    """Runs of stretches that share a file, given their bytes. A few stretches stay apart, for the cores to share."""
    if len(sizes) <= _MOST_UNPACKED:
        return list(pairwise(range(len(sizes) + 1)))
    aim = np.clip(sizes.sum() // _FEWEST_PACKS, 1, _PACK_BYTES)
    return list(spans_of_about(sizes, aim))


def camera_spec(name: str, table: str, copies: Sequence[CopiedFrames], layout: Layout) -> CameraSpec:
    shapes = sorted({shape for copy in copies for shape in copy.shapes})
    if len(channels := {shape[0] for shape in shapes}) > 1:
        raise DataError(
            f"The frames of {name!r} differ in their channels ({listing(channels)}). Fetch episodes that agree, "
            "with --episodes."
        )
    sizes = [(height, width) for _, height, width in shapes[:_MOST_SIZES]]
    depth = layout.depths.get(name)
    files = [
        msgspec.structs.replace(own.file, depth=depth and DepthCode(1))
        if isinstance(own.file, ArrayFile)
        else msgspec.structs.replace(own.file, depth=depth, **frame_settings(layout))
        for own in copies
    ]
    return CameraSpec(name=name, channels=shapes[0][0], sizes=sizes, rows=table, files=files)


def _frame_bytes(reading: Reading, scratch: ScratchTable, camera: str) -> int:
    """Those of the camera's first frame."""
    source = reading.source
    if files := reading.pictures.get((0, camera)):
        return source.files.sizes.get(files[0] or "", 0)
    try:
        read = partial(read_picture, source.reader.root, scratch.unit_of(0).file)
        first, depth = first_value(reading.survey.rows[camera]), reading.layout.depths.get(camera)
        frame = _depth_frame(first, read, depth) if depth else as_frame(first, read)
    except images.BadFrame:  # reported with its episode and step if it is wanted
        return 0
    return len(frame) if isinstance(frame, bytes) else frame.nbytes


def expected_bytes(reading: Reading, scratch: ScratchTable, rows: StoreRows, out: Path) -> int:
    """An estimate of the store's size from the number of kept rows, and each camera's first frame."""
    source, layout = reading.source, reading.layout
    row = sum(4 * prod(shape) for shape in layout.shapes.values())
    row += sum(_frame_bytes(reading, scratch, name) for name in layout.cameras if name not in layout.videos)
    are_copied = layout.videos and not (reading.options.link or source.files.shares_with(out))
    videos = sum(source.files.sizes.get(name, 0) for name in reading.needed) if are_copied else 0
    return len(rows.ranges) * row + videos


def _merged(wanted: Array) -> list[tuple[int, int]]:
    """The rows of a unit that are wanted, whichever episodes they are in."""
    starts, stops = wanted["offset"], wanted["offset"] + wanted["length"]
    return [(int(starts[first]), int(stops[last - 1])) for first, last in spans(starts[1:] != stops[:-1])]


def write_frames(
    job: Job, engine: Engine, reading: Reading, scratch: ScratchTable, rows: StoreRows, key: str
) -> dict[str, CameraSpec]:
    """The specs of the cameras that are not video. Their frames stay in the source's order, behind a table of rows."""
    reader, layout, episodes = reading.source.reader, reading.layout, rows.episodes
    cameras = {name: number for number, name in enumerate(layout.cameras) if name not in layout.videos}
    if not cameras:
        return {}
    order = np.argsort(rows.addresses)
    first_rows, first_frames = firsts_of(rows.lengths), np.empty_like(order)
    first_frames[order] = np.cumsum(rows.lengths[order]) - rows.lengths[order]
    is_next, addresses = np.divmod(rows.addresses[order], rows.next_base)
    units = scratch.unit_starts.searchsorted(addresses, side="right") - 1
    places = episodes.holding(first_rows[order])
    wanted = np.empty(len(order), _WANTED)
    wanted["offset"], wanted["length"] = addresses - scratch.unit_starts[units], rows.lengths[order]
    wanted["episode"], wanted["step"] = episodes.ids[places], first_rows[order] - episodes.starts[places]
    job.space.save(_WANTED_FILE, wanted)
    bounds = list(spans((np.diff(units) != 0) | (np.diff(is_next) != 0)))
    counts = np.add.reduceat(wanted["length"], [start for start, _ in bounds])
    tasks, pictures = {name: list[Task]() for name in cameras}, list[str]()
    for name, number in cameras.items():
        are_floats = is_float(first_value(reading.survey.rows[name]))
        white = white_of(blocks.frames(reader, layout, scratch.units[units[0]], name) if are_floats else ())
        stretches, inputs = [], []
        for start, stop in bounds:
            unit, column = scratch.units[units[start]], layout.next_columns[name] if is_next[start] else name
            ranges = _merged(wanted[start:stop])
            if files := reading.pictures.get((int(units[start]), column)):
                pictures += (own for first, last in ranges for own in files[first:last] if own)
            stretches.append(_Stretch(unit, column, start, stop))
            inputs.append([unit.file, unit.parts[0].id, column, ranges])
        for part, (start, stop) in enumerate(_packs(counts * max(_frame_bytes(reading, scratch, name), 1))):
            call = partial(_copy_frames, reader, layout, stretches[start:stop], white, f"frames/{number}/{part:05d}")
            identity = digest(
                [key, *chain(*inputs[start:stop]), frame_settings(layout), *filter(None, [layout.depths.get(name)])]
            )
            tasks[name].append(Task(f"frames-{number}-stretch-{part}", int(counts[start:stop].sum()), call, identity))
    reading.source.files.get(pictures)
    done = job.run(engine, "Copying frames", "frames", [*chain(*tasks.values())])
    results = iter(msgspec.convert(done, list[list[CopiedFrames]]))
    copies = {name: [*chain(*islice(results, len(tasks[name])))] for name in cameras}
    table = frame_runs(first_rows, first_frames, rows.lengths)
    return {
        name: camera_spec(name, job.space.save(f"frames/{number}/rows.npy", table), copies[name], layout)
        for name, number in cameras.items()
    }
