"""The columns of an export: what each stream is called there, and which are computed."""

import re
from collections.abc import Collection, Iterator
from math import prod

import msgspec
import numpy as np

from rl_prep.core import names
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.ranges import in_chunks
from rl_prep.disk.camera import Camera
from rl_prep.disk.frame_files import Video
from rl_prep.disk.specs import DepthCode, Field
from rl_prep.exporting.options import ExportOptions
from rl_prep.exporting.table import DONE, TRUNCATED, Table
from rl_prep.sources.formats.lerobot_meta import LANGUAGE, SUBTASK
from rl_prep.sources.roles import MARKS, usual_roles

ACTION, STATE, ENVIRONMENT_STATE = "action", "observation.state", "observation.environment_state"
_ROLES = {"action": ACTION, "reward": "next.reward", "terminal": "next.terminated"}
_MOST_AXES = 5  # that `datasets` has a type for
_COMPARED_ROWS = 1 << 18
_SAME_WITHIN = 1e-4  # LeRobot's tolerance for a time


def is_picture(field: Field) -> bool:
    return field.dtype in ("image", "video")


def is_number(field: Field) -> bool:
    return not is_picture(field) and field.dtype not in ("string", "language")


def depth_code(table: Table, camera: Camera) -> DepthCode | None:
    """That of a depth camera's videos, where it has only such, and all have the same."""
    files = (file for file, _, _ in camera.stored(table.episodes.starts))
    codes = {file.spec.depth if isinstance(file, Video) else None for file in files}
    return codes.pop() if len(codes) == 1 else None


def _pictures(table: Table, options: ExportOptions) -> Iterator[Field]:
    """Policies take RGB. So grey becomes that, and a stack of frames becomes a camera for each."""
    for name, camera in table.set.cameras.items():
        channels, height, width = camera.shape
        each, key = 1 if channels % 3 else 3, name
        if options.is_lerobot:
            key = re.sub(r"[^\w.-]+", "_", name.replace("/", "."))
            own = re.sub(r"(?i)^(obs(ervations?)?\.)?(images?\.)?(?=.)", "", key)
            key = key if re.match(r"observation\.image($|s\.)", key) else f"observation.images.{own}"
        is_video = options.has_video and (not camera.is_depth or bool(depth_code(table, camera)))
        for first in range(0, channels, each):
            yield Field(
                name=f"{key}_{first // each}" if channels > each else key,
                dtype="video" if is_video else "image",
                shape=(height, width, 1 if camera.is_depth else 3),
                stream=name,
                channels=(first, first + each),
            )


def _column(chosen: EpisodeSet, stream: str, name: str, **changes: object) -> Field:
    column = chosen.columns[stream]
    is_text = bool(column.texts) and column.shape in ((), (1,)) and stream not in chosen.roles.values()
    with_action = column.filler or stream in chosen.roles.values() or chosen.arrives_with_step(stream)
    field = Field(
        name=name,
        dtype="string" if is_text else column.dtype.name,
        shape=() if is_text else column.shape,
        stream=stream,
        with_action=with_action,
    )
    return msgspec.structs.replace(field, **changes)


def _vector(chosen: EpisodeSet, stream: str, name: str) -> Field:
    """As a policy takes it. Actions that are no floats stay as they are."""
    column, is_action = chosen.columns[stream], name == ACTION
    if is_action and column.dtype.kind != "f":
        return _column(chosen, stream, name, shape=column.shape and (prod(column.shape),))
    return _column(chosen, stream, name, dtype="float32", shape=(prod(column.shape),), with_action=is_action)


def _main(chosen: EpisodeSet, options: ExportOptions) -> Iterator[Field]:
    """The fields whose names others look for."""
    if (state := chosen.state) and options.is_lerobot:
        yield _vector(chosen, state, STATE)
        if not chosen.cameras and ENVIRONMENT_STATE not in chosen.columns:  # policies need one of the two
            yield _vector(chosen, state, ENVIRONMENT_STATE)
    elif state:
        yield _column(chosen, state, state if names.main_state(chosen.columns) == state else STATE)
    for role, stream in chosen.roles.items():
        yield (_vector if role == "action" and options.is_lerobot else _column)(chosen, stream, _ROLES[role])
    yield from (Field(name=name, dtype="bool", with_action=True) for name in (DONE, TRUNCATED))
    counted = ["episode_index", "frame_index", *["index"] * options.is_lerobot]
    yield from (Field(name=name, dtype="int64") for name in counted)
    if options.is_lerobot:
        yield Field(name="timestamp", dtype="float32")
    if task := chosen.task:
        yield _column(chosen, task.name, "task_index", dtype="int64")
        yield from [_column(chosen, task.name, "task")] * (not options.is_lerobot)
    elif options.is_lerobot:
        yield Field(name="task_index", dtype="int64")
    if subtask := chosen.subtask:
        yield _column(chosen, subtask.name, SUBTASK)
        yield from [_column(chosen, subtask.name, LANGUAGE, dtype="language")] * options.is_lerobot


def _is_same(table: Table, own: Field, computed: Field) -> bool:
    if computed.stream or not is_number(own) or prod(own.shape) != 1:
        return False
    for index in in_chunks(range(len(table)), _COMPARED_ROWS):
        index = index[~table.lacks(computed, index)]
        values = (table.values(field, index).ravel().astype(np.float64) for field in (own, computed))
        if not (np.abs(np.subtract(*values)) <= _SAME_WITHIN).all():
            return False
    return True


def _would_mislead(field: Field, taken: Collection[str], options: ExportOptions) -> bool:
    """Whether a reader would take the name for something that the column is not."""
    is_observed_text = field.dtype == "string" and field.name.startswith(("observation", ACTION))
    is_lerobots = field.name in ("task", LANGUAGE, "language_events") or is_observed_text
    has_role = not usual_roles([field.name]).keys().isdisjoint((*MARKS, "action", "reward"))
    return field.name in taken or has_role or (options.is_lerobot and is_lerobots)


def fields_of(table: Table, options: ExportOptions) -> tuple[list[Field], list[str]]:
    """Also the columns that the format has no type for."""
    chosen, fields, unfit = table.set, {field.name: field for field in _main(table.set, options)}, []
    pictures: dict[str, Field] = {}
    for field in _pictures(table, options):
        while field.name in fields or field.name in pictures:
            field.name += "_"
        pictures[field.name] = field
    fields, used = pictures | fields, {field.stream for field in fields.values()}
    for stream, column in ((name, column) for name, column in chosen.columns.items() if name not in used):
        if not prod(column.shape) or (options.is_lerobot and len(column.shape) > _MOST_AXES):
            unfit.append(stream)
            continue
        field = _column(chosen, stream, stream.replace("/", ".") if options.is_lerobot else stream)
        if field.with_action and table.episodes.action_shifts.any() and not names.without_next(stream):
            field.name = f"next.{field.name}"  # the source had it beside the next frame
        if field.name in fields and _is_same(table, field, fields[field.name]):
            continue
        while _would_mislead(field, fields, options):
            field.name = f"extra.{field.name}"
        fields[field.name] = field
    for field in fields.values() if options.is_lerobot and not options.link else ():
        field.shape = () if field.shape == (1,) else field.shape  # LeRobot's tables have no vector of one
    return list(fields.values()), unfit
