"""The columns that an edit makes: from parts of others, from a table of tasks, and for the rows that it keeps."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.episodes import Episodes
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import count, listing
from rl_prep.core.options import TableSource
from rl_prep.core.ranges import Ranges
from rl_prep.core.streams import PADDING, InMemory, Stream
from rl_prep.editing.rows import Kept, places_of, whole_numbers
from rl_prep.sources.files.tables import small_table, table_name
from rl_prep.sources.files.text_options import usual_role
from rl_prep.sources.roles import FLAGS

_PART = re.compile(r"(.+?)(?:\[(\d*)(:?)(\d*)\])?")
_ROLES = ("action", "reward", "state")


class Computed(Stream):
    """It is only written, so it is never asked for padding."""

    def __init__(
        self, like: Stream, name: str, values: Callable[[Array], Array], shape: tuple[int, ...] | None = None
    ) -> None:
        self.describe_as(like, name)
        self._values, self._shape = values, like.shape if shape is None else shape
        self.padding = like.padding if shape is None else np.zeros(shape, like.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    def read(self, rows: Array, out: Array) -> None:
        out[...] = self._values(rows).reshape(out.shape)


def _named_slices(chosen: EpisodeSet) -> dict[str, tuple[Stream, int, int]]:
    """Those of GR00T's modality.json, as `state.left_arm`, and the names of the action's and the state's components."""
    found: dict[str, tuple[Stream, int, int]] = {}
    for role, name in (("state", chosen.state), ("action", chosen.roles.get("action"))):
        column = chosen.columns.get(name or "")
        found |= {f"{role}.{own}": (column, at, at + 1) for at, own in enumerate(column.dimensions)} if column else {}
    return found | {name: (column, *span) for column in chosen.columns.values() for name, span in column.parts.items()}


def stream_name(chosen: EpisodeSet, name: str, flag: str, cameras: bool = False) -> str:
    """`state` is the main state, unless a stream has that very name."""
    if name == "state" and name not in chosen.streams and chosen.state:
        return chosen.state
    return chosen.find(name, flag, cameras)


def _part(chosen: EpisodeSet, text: str, role: str | None) -> tuple[Stream, int, int]:
    """A column, and where the part starts and stops among its values."""
    found, slices = _PART.fullmatch(text := text.strip()), _named_slices(chosen)
    name, first, colon, last = found.groups() if found and text not in chosen.streams else (text, None, "", "")
    if name not in chosen.streams and (named := slices.get(name) or slices.get(f"{role or 'state'}.{name}")):
        column, start, stop = named
    else:
        try:
            column = chosen.columns[stream_name(chosen, name, "--select")]
        except OptionError:
            offered = [own for column in chosen.columns.values() for own in (column.name, *column.parts)]
            raise OptionError(
                f"--select cannot find the column {name!r}. Give it some of: {listing(offered, 100)}."
            ) from None
        start, stop = 0, prod(column.shape)
    if column.texts or column.name in chosen.padded:
        problem = (
            "holds text" if column.texts else "has other parts in each source of this mix. Select them before merging"
        )
        raise OptionError(f"--select joins numbers, and {column.name!r} {problem}.")
    low = int(first or 0)
    high = stop - start if first is None or (colon and not last) else int(last) if colon else low + 1
    if not 0 <= low < high <= stop - start or stop > prod(column.shape):
        raise OptionError(
            f"--select asks for {text}, but {name!r} has {count(stop - start, 'value')}. "
            f"Give a slice within [0:{stop - start}]."
        )
    return column, start + low, start + high


def _arrives_with_frames(episodes: Episodes, column: Stream) -> bool:
    """A column that has values on the last states tells what each frame shows, and not what its action earned."""
    return not column.filler and bool((episodes.action_stops < episodes.stops).any())


def _next_frames(episodes: Episodes, rows: Array) -> Array:
    """The row that each row's action led to, or PADDING where that was not recorded."""
    own = episodes.holding(rows)
    later = rows + 1 - episodes.action_shifts.take(own, mode="clip")
    return np.where((rows >= 0) & (later < episodes.stops.take(own, mode="clip")), later, PADDING)


def _joined(chosen: EpisodeSet, name: str, text: str, role: str | None) -> Stream:
    parts = [_part(chosen, part, role) for part in text.split(",")]
    width, first = sum(stop - start for _, start, stop in parts), parts[0][0]
    if role == "reward" and width != 1:
        raise OptionError(f"A reward is one number, and --select {name}={text} has {width}. Select one.")

    is_late = role == "reward" and _arrives_with_frames(chosen.episodes, first)

    def values(rows: Array) -> Array:
        rows = _next_frames(chosen.episodes, rows) if is_late else rows
        return np.hstack([column.take(rows).reshape(len(rows), -1)[:, start:stop] for column, start, stop in parts])

    made = Computed(first, name, values, () if role == "reward" or (width == 1 and not first.shape) else (width,))
    made.dtype, made.is_bfloat16, made.derived = np.result_type(*(column.dtype for column, *_ in parts)), False, False
    made.filler = role in ("action", "reward") or any(column.filler for column, *_ in parts)
    own = (column.dimensions[start:stop] if column.shape else (column.name,) for column, start, stop in parts)
    made.dimensions = dimensions if len(dimensions := sum(own, ())) == width and made.shape else ()
    made.parts, offset = {}, 0
    for column, start, stop in parts:
        inside = {
            part: (low - start + offset, high - start + offset)
            for part, (low, high) in column.parts.items()
            if start <= low and high <= stop
        }
        made.parts, offset = {**made.parts, **inside}, offset + stop - start
    return made


def with_selected(chosen: EpisodeSet, select: Mapping[str, str]) -> EpisodeSet:
    """All parts are of the columns as they were. One that is named for a role, or like the role's column, gets it."""
    roles, made = {**chosen.roles, "state": chosen.state or ""}, {}
    for name, text in select.items():
        if name in chosen.cameras or name in chosen.padded:
            raise OptionError(f"--select cannot replace {name!r}. Give the new column another name.")
        role = name if name in _ROLES else next((role for role, own in roles.items() if own == name), None)
        made[name] = _joined(chosen, name, text, role)
        roles |= {role: name} if role else {}
    state = roles.pop("state")
    return replace(chosen, columns={**chosen.columns, **made}, roles=roles, named_state=state)


def with_tasks(chosen: EpisodeSet, table: TableSource) -> EpisodeSet:
    where, cells, episodes = table_name(table), small_table(table, ("episode", "task")), chosen.episodes
    ids, tasks = whole_numbers(cells["episode"], "episode", where), cells["task"]
    for line, task in enumerate(tasks, 1):
        if not (isinstance(task, str) and task.strip()):
            raise DataError(f"In {where}, the task is {task!r} in row {line}. Give its text there, or remove the row.")
    if len(set(zip(ids.tolist(), tasks, strict=True))) > len(set(ids.tolist())):
        twice = next(id for id, task in zip(ids, tasks, strict=True) if task != tasks[int((ids == id).argmax())])
        raise DataError(f"{where} gives episode {twice} two tasks. Keep one, or first part the episode with --spans.")
    old, name = chosen.task, chosen.task.name if chosen.task else "task_index"
    if not old and name in chosen.streams:
        raise OptionError(
            f"The store's {name!r} has no texts to add to. First edit it with --rename {name}=task_number."
        )
    known = old.texts if old else [""] * (len(set(ids.tolist())) < len(episodes))
    texts = (*known, *dict.fromkeys(str(task) for task in tasks if task not in set(known)))
    codes, new = {text: code for code, text in enumerate(texts)}, np.full(len(episodes), -1)
    new[places_of(episodes, ids, where)] = [codes[str(task)] for task in tasks]

    def values(rows: Array) -> Array:
        own = new.take(episodes.holding(rows))
        return np.where(own >= 0, own, old.take(rows).ravel() if old else 0)

    column = whole_column(name, values, old.shape if old else ())
    column.texts, column.filler = texts, bool(old and old.filler)
    return replace(chosen, columns={**chosen.columns, name: column})


def whole_column(name: str, values: Callable[[Array], Array], shape: tuple[int, ...] = ()) -> Stream:
    return Computed(InMemory(name, np.empty((0, *shape), np.int64)), name, values)


def _over_steps(
    column: Stream, kept: Kept, with_idle: bool, fold: np.ufunc | None, dimensions: list[int] | slice
) -> Computed:
    """The last of the joined steps' values, but in some `dimensions` all of them, folded."""

    def values(new: Array) -> Array:
        starts, stops = kept.steps(new, with_idle)
        found = column.take(np.where(starts < stops, stops - 1, PADDING)).astype(made.dtype)
        if fold and len(several := np.flatnonzero(stops - starts > 1)):
            steps = Ranges(starts[several], (stops - starts)[several])
            every = column.take(steps.numbers()).reshape(len(steps), -1)[:, dimensions]
            folded = fold.reduceat(
                every, steps.ends - steps.counts, dtype=np.float64 if every.dtype.kind == "f" else made.dtype
            )
            found.reshape(len(new), -1)[several[:, None], np.arange(prod(column.shape))[dimensions]] = folded
        return found

    made = Computed(column, column.name, values)
    made.filler = True
    if fold is np.add:  # a sum may not fit a narrow type
        made.dtype, made.is_bfloat16 = (
            np.result_type(column.dtype, np.float32 if column.dtype.kind == "f" else np.int64),
            False,
        )
    return made


def is_stepwise(chosen: EpisodeSet, name: str) -> bool:
    """Whether a column says what a step did, and not what a row shows."""
    is_flag = chosen.columns[name].filler and (chosen.columns[name].dtype == bool or usual_role(name) in FLAGS)
    return name in chosen.roles.values() or chosen.arrives_with_step(name) or is_flag


def at_kept_rows(chosen: EpisodeSet, name: str, kept: Kept, deltas: tuple[int, ...]) -> Stream:
    column = chosen.columns[name]
    if name == chosen.roles.get("action"):
        return _over_steps(column, kept, False, np.add if deltas else None, list(deltas))
    if name == chosen.roles.get("reward"):
        return _over_steps(column, kept, True, np.add, slice(None))
    is_flag = column.dtype == bool or usual_role(name) in FLAGS or name == chosen.roles.get("terminal")
    if is_stepwise(chosen, name):
        return _over_steps(column, kept, True, np.maximum if is_flag else None, slice(None))

    def values(new: Array) -> Array:
        rows = kept.rows(new)
        if column.filler:
            rows = np.where(np.less(*kept.steps(new, False)), rows, PADDING)
        elif usual_role(name) in FLAGS:  # the episode's end, which an idle row may have held
            owners = kept.ticks.locate(new)[0]
            rows = np.where(new == kept.ticks.ends.take(owners) - 1, kept.whole.stops.take(owners) - 1, rows)
        return column.take(rows)

    return Computed(column, name, values)
