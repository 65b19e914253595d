"""Writing one split as a LeRobot v3.0 data set."""

import io
import json
from functools import partial
from math import prod

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rl_prep.core.arrays import Array, Json
from rl_prep.core.errors import DataError
from rl_prep.disk.images import Loss
from rl_prep.disk.specs import Field
from rl_prep.disk.workspace import Workspace
from rl_prep.exporting.fields import depth_code, is_number, is_picture
from rl_prep.exporting.parquet import file_groups, nested, write_rows
from rl_prep.exporting.request import Request
from rl_prep.exporting.statistics import of_episodes, statistics
from rl_prep.exporting.table import Table, folder_of
from rl_prep.exporting.video import CHUNK_FILES, VIDEO_PATH, Filmed, video_groups, write_videos
from rl_prep.jobs.engine import Engine
from rl_prep.jobs.job import Job, Task
from rl_prep.sources.formats.lerobot_meta import DATA_PATHS, INFO, READER, VERSION, depth_details

_EPISODES_PATH = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_TASKS_INDEX = {  # LeRobot reads the text as the index of a pandas table
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {"name": "task", "field_name": "task", "pandas_type": "unicode", "numpy_type": "object", "metadata": None}
    ],
}


def _put_table(space: Workspace, name: str, table: pa.Table) -> None:
    pq.write_table(table, file := io.BytesIO())
    space.put(name, file.getvalue())


def _put_json(space: Workspace, name: str, value: Json) -> None:
    space.put(name, json.dumps(value, indent=1).encode())


def _task_texts(table: Table) -> tuple[str, ...]:
    return table.set.task.texts if table.set.task else ("",)


def _episode_tasks(request: Request, table: Table, episodes: range) -> list[list[str]]:
    field, texts = next(field for field in request.fields if field.name == "task_index"), _task_texts(table)
    codes = table.values(field, index := table.index_of(episodes)).ravel()
    if len(unknown := np.flatnonzero((codes < 0) | (codes >= len(texts)))):
        raise DataError(
            f"The source has no text for the task {codes[unknown[0]]}, at "
            f"{table.episodes.place(int(table.rows(index[unknown])[0]))}. Give it one with `rl-prep edit --tasks`."
        )
    each = np.split(codes, table.starts[episodes.start + 1 : episodes.stop] - index[0])
    return [[texts[code] for code in dict.fromkeys(own.tolist())] for own in each]


def _write_files(
    request: Request, split: str, number: int, episodes: range, clips: dict[str, Array], space: Workspace
) -> dict[str, Loss]:
    """Some episodes' rows, and their entries in the list of episodes."""
    table, part = request.tables[split], slice(episodes.start, episodes.stop)
    place = {"chunk_index": number // CHUNK_FILES, "file_index": number % CHUNK_FILES}
    columns = {
        "episode_index": np.array(episodes),
        "length": table.lengths[part],
        "dataset_from_index": table.starts[part],
        "dataset_to_index": table.stops[part],
        **{
            f"{kind}/{name}": np.full(len(episodes), place[name])
            for kind in ("data", "meta/episodes")
            for name in place
        },
        **clips,
        "store_episode": table.episodes.ids[part],
        **of_episodes(table, request.fields, episodes),
    }
    listed = {"tasks": pa.array(_episode_tasks(request, table, episodes))} | {
        name: nested(own) for name, own in columns.items()
    }
    _put_table(space, folder_of(split) + _EPISODES_PATH.format(**place), pa.table(listed))
    if request.options.link:
        return {}
    return write_rows(request, split, episodes, folder_of(split) + DATA_PATHS[1].format(**place), space)


def _film(job: Job, engine: Engine, request: Request, split: str) -> dict[str, list[Filmed]]:
    table, tasks, owners = request.tables[split], [], []
    for number, field in enumerate(() if request.options.link else request.fields):
        for episodes in video_groups(table, field) if field.dtype == "video" else ():
            call = partial(write_videos, request, split, field, episodes)
            tasks.append(Task(f"video-{split}-{number}-{episodes[0]}", int(table.lengths[episodes].sum()), call))
            owners.append(field.name)
    filmed: dict[str, list[Filmed]] = {}
    for owner, files in zip(owners, job.run(engine, "Writing videos", "frames", tasks), strict=True):
        filmed.setdefault(owner, []).extend(msgspec.convert(files, list[Filmed]))
    return filmed


def _clips(table: Table, name: str, files: list[Filmed]) -> dict[str, Array]:
    numbers, firsts = np.zeros((2, len(table.episodes)), np.int64)
    for file in files:
        numbers[file.episodes], firsts[file.episodes] = file.episodes[0], file.firsts
    place = {"chunk_index": numbers // CHUNK_FILES, "file_index": numbers % CHUNK_FILES}
    times = {"from_timestamp": firsts / (table.fps or 1), "to_timestamp": (firsts + table.lengths) / (table.fps or 1)}
    return {f"videos/{name}/{key}": values for key, values in (place | times).items()}


def _feature(table: Table, field: Field, files: list[Filmed]) -> Json:
    feature: Json = {"dtype": field.dtype, "shape": field.shape or (1,), "names": None}
    if not is_picture(field):
        names = table.set.columns[field.stream].dimensions if field.stream and is_number(field) else ()
        return feature | {"names": names if len(names) == prod(field.shape) and len(field.shape) < 2 else None}
    camera, (height, width, channels) = table.set.cameras[field.stream], field.shape
    details: Json = {"is_depth_map": camera.is_depth} | ({"depth_unit": "m"} if camera.is_depth else {})
    if files:
        facts = {"height": height, "width": width, "codec": files[0].codec, "pix_fmt": files[0].pixels}
        facts |= {"fps": table.fps or 0, "channels": channels}
        details |= {f"video.{name}": fact for name, fact in facts.items()} | {"has_audio": False}
    if field.dtype == "video" and (code := depth_code(table, camera)):
        details |= depth_details(code)
    return feature | {"names": ["height", "width", "channels"], "info": details}


def _info(request: Request, table: Table, filmed: dict[str, list[Filmed]]) -> Json:
    return {
        "codebase_version": VERSION,
        **({"storage_format": READER} if request.options.link else {}),
        "robot_type": request.dataset.store.folder.manifest.source.robot_type,
        "total_episodes": len(table.episodes),
        "total_frames": len(table),
        "total_tasks": len(_task_texts(table)),
        "chunks_size": CHUNK_FILES,
        "fps": table.fps,
        "splits": {"train": f"0:{len(table.episodes)}"},
        "data_path": DATA_PATHS[1],
        "video_path": VIDEO_PATH if any(field.dtype == "video" for field in request.fields) else None,
        "features": {field.name: _feature(table, field, filmed.get(field.name, [])) for field in request.fields},
    }


def write_set(
    job: Job, engine: Engine, request: Request, split: str
) -> tuple[dict[str, list[Filmed]], list[dict[str, Loss]]]:
    """Returns each camera's videos, and for each table what JPEG changed."""
    table, folder, filmed = request.tables[split], folder_of(split), _film(job, engine, request, split)
    clips = {key: values for name, files in filmed.items() for key, values in _clips(table, name, files).items()}
    written = [field for field in request.fields if not (request.options.link and is_picture(field))]
    tasks = []
    for number, episodes in enumerate(file_groups(table, written)):
        own = {key: values[episodes.start : episodes.stop] for key, values in clips.items()}
        call = partial(_write_files, request, split, number, episodes, own)
        tasks.append(Task(f"rows-{split}-{number}", int(table.lengths[episodes].sum()), call))
    losses = msgspec.convert(job.run(engine, "Writing steps", "rows", tasks), list[dict[str, Loss]])
    _put_json(job.space, f"{folder}meta/stats.json", statistics(job, engine, request, split, filmed))
    texts = pa.table({"task_index": np.arange(len(_task_texts(table))), "task": list(_task_texts(table))})
    _put_table(
        job.space, f"{folder}meta/tasks.parquet", texts.replace_schema_metadata({"pandas": json.dumps(_TASKS_INDEX)})
    )
    _put_json(job.space, folder + INFO, _info(request, table, filmed))
    return filmed, losses
