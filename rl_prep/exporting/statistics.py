"""The statistics that LeRobot scales by."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain
from math import prod

import numpy as np

from rl_prep.core.arrays import Array, Json
from rl_prep.core.draws import Permutation, key
from rl_prep.core.ranges import in_chunks
from rl_prep.core.tasks import tick
from rl_prep.disk.column import SMALL_VALUES
from rl_prep.disk.specs import Field
from rl_prep.disk.workspace import Workspace
from rl_prep.exporting.fields import ACTION, is_number, is_picture
from rl_prep.exporting.pictures import frames_of, levels_of
from rl_prep.exporting.request import Request
from rl_prep.exporting.table import Table
from rl_prep.exporting.video import Filmed
from rl_prep.jobs.engine import Engine
from rl_prep.jobs.job import Job, Task
from rl_prep.sets.statistics import MOST_EXACT_VALUES, QUANTILES, measure

_CHUNK_VALUES, _TASK_PIXELS, _MOST_TASKS = 1 << 20, 1 << 23, 256
_FEWEST_FRAMES, _SAMPLED_PIXELS = 100, 1 << 24
_LEVELS = np.arange(256) / 255


def _as_json(figures: dict[str, Array], shape: tuple[int, ...], count: int) -> Json:
    return {name: values.reshape(shape).tolist() for name, values in figures.items()} | {"count": [count]}


def _of_column(request: Request, split: str, field: Field, _: Workspace) -> Json:
    """The quantiles take a few dimensions at a time. Those of a wide column, such as latents, are from a sample."""
    table, size = request.tables[split], prod(field.shape)
    step = max(_CHUNK_VALUES // size, 1)

    def chunks(dimensions: slice) -> Iterator[Array]:
        for index in in_chunks(range(len(table)), step):
            tick()
            yield table.values(field, index).reshape(-1, size)[:, dimensions]

    each = max(MOST_EXACT_VALUES // len(table), 1) if size <= SMALL_VALUES else size
    parts = [
        measure(
            partial(chunks, slice(first, first + each)), (min(each, size - first),), 0, size <= SMALL_VALUES
        ).figures
        for first in range(0, size, each)
    ]
    return _as_json(
        {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}, field.shape or (1,), len(table)
    )


def _sample(table: Table, field: Field) -> Array:
    wanted = min(max(_SAMPLED_PIXELS // prod(field.shape[:2]), _FEWEST_FRAMES), len(table))
    return np.sort(Permutation(len(table), key(0, "pictures"))[np.arange(wanted)])


def _of_depth(request: Request, split: str, field: Field, _: Workspace) -> Json:
    table = request.tables[split]
    rows = table.rows(_sample(table, field))
    metres = [frame.reshape(-1, 1) for frame in frames_of(table.set.cameras[field.stream], field, rows)]
    return _as_json(measure(lambda: metres, (1,), 0, exact=True).figures, (1, 1, 1), len(rows))


def _histogram(request: Request, split: str, field: Field, index: range | list[int], _: Workspace) -> list[int]:
    table, counts = request.tables[split], np.zeros(3 * len(_LEVELS), np.int64)
    for frame in frames_of(table.set.cameras[field.stream], field, table.rows(np.array(index))):
        counts += levels_of(frame)
        tick(1)
    return list(counts.tolist())


def _of_histogram(levels: Array, field: Field) -> Json:
    """A quantile is interpolated as NumPy does it."""
    counts = levels.reshape(3, -1)
    total, below = counts[0].sum(), counts.cumsum(1)
    mean = counts @ _LEVELS / total

    def quantile(share: float) -> Array:
        place = share * (total - 1)
        low, high = (_LEVELS[(below > rank).argmax(1)] for rank in (np.floor(place), np.ceil(place)))
        return np.asarray(low + (high - low) * (place % 1))

    deviation = np.sqrt((counts * (_LEVELS - mean[:, None]) ** 2).sum(1) / total)
    figures = {"min": quantile(0), "max": quantile(1), "mean": mean, "std": deviation}
    return _as_json(
        figures | {name: quantile(share) for name, share in QUANTILES.items()},
        (3, 1, 1),
        int(total) // prod(field.shape[:2]),
    )


def _tasks(request: Request, split: str, number: int, field: Field) -> list[Task]:
    """Frames that are copied or linked are measured on a sample, since decoding would take longer than all else."""
    table, name = request.tables[split], f"statistics-{split}-{number}"
    if is_number(field) or (is_picture(field) and field.shape[2] == 1):
        return [Task(name, 0, partial(_of_column if is_number(field) else _of_depth, request, split, field))]
    if not is_picture(field):
        return []
    index = range(len(table)) if field.dtype == "image" else _sample(table, field).tolist()
    step = max(_TASK_PIXELS // prod(field.shape[:2]), len(index) // _MOST_TASKS + 1)
    parts = {start: index[start : start + step] for start in range(0, len(index), step)}
    return [
        Task(f"{name}-{at}", len(part), partial(_histogram, request, split, field, part)) for at, part in parts.items()
    ]


def statistics(job: Job, engine: Engine, request: Request, split: str, filmed: Mapping[str, list[Filmed]]) -> Json:
    encoded = {
        name: [file.levels for file in files] for name, files in filmed.items() if all(file.loss for file in files)
    }
    tasks = {
        field.name: [] if field.name in encoded and field.shape[2] == 3 else _tasks(request, split, number, field)
        for number, field in enumerate(request.fields)
    }
    results, found = iter(job.run(engine, "Measuring", "frames", [*chain(*tasks.values())])), {}
    for field in request.fields:
        if parts := [next(results) for _ in tasks[field.name]] or encoded.get(field.name):
            found[field.name] = parts[0] if isinstance(parts[0], dict) else _of_histogram(np.sum(parts, 0), field)
    return found


def of_episodes(table: Table, fields: list[Field], episodes: range) -> dict[str, Array]:
    """For the vectors that policies scale. LeRobot's tools make a set's statistics anew from these when they cut it."""
    columns, lengths = dict[str, Array](), table.lengths[episodes.start : episodes.stop]
    shares = {"min": 0, "max": 1, **QUANTILES}
    for field in fields:
        if is_number(field) and field.name.startswith((ACTION, "observation")) and prod(field.shape) <= SMALL_VALUES:
            values = (
                table.values(field, table.index_of(episodes)).astype(np.float64).reshape(-1, *(field.shape or (1,)))
            )
            each = np.split(values, np.cumsum(lengths)[:-1])
            figures = np.stack([[*np.quantile(own, [*shares.values()], 0), own.mean(0), own.std(0)] for own in each], 1)
            columns |= {
                f"stats/{field.name}/{name}": own for name, own in zip([*shares, "mean", "std"], figures, strict=True)
            }
            columns[f"stats/{field.name}/count"] = lengths[:, None]
    return columns
