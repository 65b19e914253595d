"""Putting a recording's rows with its frames: by their numbers or times where some are lost, and else in order."""

import posixpath
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rl_prep.core import clocks
from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError
from rl_prep.core.messages import count, listing
from rl_prep.core.ranges import spans
from rl_prep.sources.episodes import TASK, Clip, Part, Reader, Steps
from rl_prep.sources.files.arrays import LazyArray
from rl_prep.sources.files.dtypes import TEXT
from rl_prep.sources.files.errors import examined
from rl_prep.sources.files.frames import first_value, is_path
from rl_prep.sources.files.tables import Columns, as_arrays
from rl_prep.sources.files.text_options import TextOptions
from rl_prep.sources.formats.footage.sheets import (
    ARRAY_SUFFIXES,
    Sheet,
    Table,
    array_sheet,
    as_sheet,
    list_entries,
    read_columns,
)
from rl_prep.sources.survey import OTHER_LENGTH, are_null

_NEEDED = ("action", "reward", "state")
_TIMES = 10**9  # from here on, a picture's number is a time stamp
_REMEDY = "or leave the episode out with --episodes or --ignore"


@dataclass(frozen=True)
class Film:
    """One camera's frames of a recording: a video, or pictures with their numbers."""

    files: tuple[str, ...]
    numbers: tuple[int, ...] = ()
    video: int | None = None  # its number in `Source.videos`


@dataclass(frozen=True)
class Recording:
    label: str
    films: dict[str, Film]
    tables: tuple[Table, ...] = ()

    @property
    def table_files(self) -> list[str]:
        return [name for table in self.tables for name in table.files]


@dataclass(frozen=True)
class _Frames:
    """The frames that all of a recording's cameras have."""

    name: str  # for messages
    noun: str
    keys: Array  # their numbers, or the beats of their times
    gaps: Array  # whether frames are lost after each but the last


def _video_frames(reader: Reader, name: str) -> _Frames:
    times = examined(reader.root.video(name), name).index["pts"]
    if not len(times):
        raise DataError(f"{name} has no frames. Get the file again, or leave it out with --ignore.")
    gaps = clocks.breaks(np.diff(times))
    return _Frames(name, "frame", clocks.beats(times) if gaps.any() else np.arange(len(times)), gaps)


def _picture_frames(film: Film, folder: str) -> _Frames:
    """Numbers with an even stride count the pictures, and any others are times."""
    strides = np.diff(np.array(film.numbers, object)).astype(np.float64)
    if (strides == 0).any():
        at = int(strides.argmin())
        raise DataError(f"{film.files[at]} and {film.files[at + 1]} have the same number. Leave one out with --ignore.")
    least = strides.min(initial=np.inf)
    if film.numbers[-1] < _TIMES and not (strides % least).any():
        return _Frames(folder, "picture", np.array(film.numbers), strides != least)
    return _Frames(folder, "picture", clocks.beats(np.append(0, np.cumsum(strides))), clocks.breaks(strides))


def _by_number(rows: Array, frames: Array, is_named: bool) -> bool:
    """Whether rows go with the frames of their numbers. `is_named` says that those are called the frames'."""
    if len(rows) == len(frames) and np.array_equal(np.diff(rows), np.diff(frames)):
        return False
    is_inside = rows[0] in frames[:2] and rows[-1] in frames[-2:]
    return is_inside and (is_named or rows[0] == frames[0])


def _beats(times: Array, frames: Array) -> Array | None:
    """The rows' times in the frames' beats, if rows or frames are lost and the two clocks then end together."""
    beats, frames = clocks.beats(times), frames - frames[0]
    if len(beats) == len(frames) and frames[-1] == len(frames) - 1:
        return None
    usual = clocks.usual_interval(np.diff(times.astype(np.float64)))
    beats += bool(usual and abs(times[0] / usual - 1) < 0.25 and beats[-1] + 1 == frames[-1])  # the first row is lost
    return beats if beats[-1] in frames[-2:] else None


@dataclass(frozen=True)
class Recordings(Reader):
    """A part's place is its `Recording`."""

    text: TextOptions
    cameras: tuple[str, ...] = ()
    keys: dict[str, list[str]] = field(default_factory=dict)  # for each multi-hot column

    def sheet(self, table: Table, held: dict[tuple[str, ...], Columns]) -> Sheet:
        """`held` keeps a table that recordings share."""
        if table.files[0].lower().endswith(ARRAY_SUFFIXES):
            return array_sheet(self.root, table.files[0])
        columns = held.get(table.files) or read_columns(self.root, table.files, self.text)
        if table.rows is not None:
            held[table.files] = columns
            if not table.is_document and max(map(len, columns.values())) == 1 and table.rows != (0,):
                columns = list_entries(columns)  # one document with a list of the episodes' ids
            columns = {name: values.take(list(table.rows)) for name, values in columns.items()}
        return as_sheet(columns, table.is_document)

    def _as_array(self, name: str, values: Any) -> Array:
        from rl_prep.sources.files.arrow_values import to_numpy
        from rl_prep.sources.files.key_lists import as_key_lists, multi_hot

        if isinstance(values, np.ndarray):
            return values
        lists = as_key_lists(name, values) if name in self.keys else None
        return to_numpy(values) if lists is None else multi_hot(lists, self.keys[name])

    def _numbers(self, arrays: dict[str, Array], role: str) -> tuple[str, Array | None]:
        name = next((name for name in arrays if self.text.role(name) == role), "")
        is_plain = name and arrays[name].dtype.kind in "iuf" and arrays[name].size == len(arrays[name]) > 0
        return name, arrays[name].reshape(-1) if is_plain and not np.ma.is_masked(arrays[name]) else None

    def _side_by_side(self, part: Part, held: dict[tuple[str, ...], Columns]) -> tuple[Steps, dict[str, Table]]:
        """A recording's tables without its frames, each sorted by its steps, and the table of each column."""
        arrays, values, unread, origins = dict[str, Array](), dict[str, Array](), dict[str, str](), dict[str, Table]()
        for table in part.place.tables:
            sheet = self.sheet(table, held)
            if not (sheet.lists or sheet.values or sheet.task or sheet.unread or table.is_document):
                raise DataError(f"{table.files[0]} has no rows. Export it again, or leave it out with --ignore.")
            own = {name: self._as_array(name, entries) for name, entries in sheet.lists.items()}
            steps = self._numbers(own, "step")[1]
            if not table.is_document and steps is not None and len(np.unique(steps)) == len(steps):
                own = {name: entries[np.argsort(steps)] for name, entries in own.items()}
            stem = posixpath.basename(table.files[0]).partition(".")[0].rstrip("0123456789_-") or "table"
            for found, kept in ((own, arrays), (as_arrays(sheet.values), values)):
                for name, entries in found.items():
                    if not (name in self.cameras and is_path(first_value(entries))):
                        name = f"{stem}.{name}" if name in (*arrays, *values, *self.cameras) else name
                        kept[name], origins[name] = entries, table
            if sheet.task is not None and TASK not in arrays and not first_value(values.get(TASK, np.zeros(0))):
                values[TASK] = np.array([sheet.task or None], TEXT)
            unread |= sheet.unread
        return Steps(part, arrays, values, unread), origins

    def _stretch(self, film: Film, first: int, stop: int) -> LazyArray:
        if film.video is not None:
            return Clip(film.video, first, stop - first)
        return np.array([f"{self.root.folder}/{name}" for name in film.files[first:stop]], object)

    def look(self, part: Part) -> Iterator[Steps]:
        """Without opening a video, so a list that has not an entry for each frame is left out only later."""
        steps = self._side_by_side(part, {})[0]
        cameras = {name: self._stretch(film, 0, 1) for name, film in part.place.films.items()}
        yield replace(steps, arrays={**cameras, **steps.arrays}, rows=1)

    def listing(self, part: Part) -> list[str]:
        steps = next(self.look(part))
        return [*steps.arrays, *(name for name, value in steps.values.items() if first_value(value) is not None)]

    def _frames(self, part: Part) -> _Frames:
        recording, found = part.place, {}
        for camera in self.cameras:
            if not (film := recording.films.get(camera)):
                shown = listing(film.files[0] for film in recording.films.values())
                raise DataError(
                    f"Episode {part.id} has {shown}, but no frames of {camera!r}. Restore them, choose other cameras "
                    f"with --camera, {_REMEDY}."
                )
            is_video = film.video is not None
            found[camera] = _video_frames(self, film.files[0]) if is_video else _picture_frames(film, recording.label)
        (name, first), *others = found.items()
        for camera, other in others:
            if len(other.keys) != len(first.keys):
                has = count(len(first.keys), first.noun)
                problem = f"{has} of the camera {name!r}, but {len(other.keys)} of {camera!r}"
            elif first.noun == other.noun == "picture" and not np.array_equal(other.keys, first.keys):
                problem = f"pictures of {name!r} and of {camera!r} with different numbers"
            else:
                continue
            raise DataError(f"{recording.label} has {problem}. Repair that, choose cameras with --camera, {_REMEDY}.")
        return first

    def _row_keys(self, arrays: dict[str, Array], table: Table, frames: _Frames) -> Array | None:
        """The key of each row's frame. None where they simply go in order."""
        name, numbers = ("frame", np.array(table.steps)) if table.steps else self._numbers(arrays, "step")
        if numbers is not None and (np.diff(numbers) > 0).all():
            may_differ = frames.noun == "picture" or len(numbers) != len(frames.keys)
            if may_differ and _by_number(numbers, frames.keys, "frame" in name.lower()):
                return numbers
        times = self._numbers(arrays, "time")[1]
        beats = None if times is None or len(times) < 3 else _beats(times, frames.keys)
        return None if beats is None else beats + frames.keys[0]

    def _joined(self, steps: Steps, origins: dict[str, Table]) -> Iterator[Steps]:
        frames, arrays = self._frames(steps.part), {name: rows[:] for name, rows in steps.arrays.items() if len(rows)}
        total, needed = len(frames.keys), [name for role in _NEEDED for name in arrays if self.text.role(name) == role]
        stepwise = [name for name in arrays if not origins[name].is_document]
        ends_in_state = [name for name in needed if self.text.role(name) == "action" and are_null(arrays[name][-1:])[0]]
        fitting = [name for name in arrays if total - len(arrays[name]) in (0, int(name not in ends_in_state))]
        main = next(iter(needed or sorted(fitting, key=lambda name: len(arrays[name])) or stepwise), None)
        count_rows = len(arrays[main]) if main else total
        own = {name: entries for name, entries in arrays.items() if len(entries) == count_rows}
        keys = self._row_keys(own, origins[main], frames) if main else None
        for name in [*needed, *filter(None, [main])]:
            if name not in (fitting if keys is None else own) and len(arrays[name]) != total:
                raise DataError(
                    f"{frames.name} has {count(total, frames.noun)}, but {listing(origins[name].files, 2)} has "
                    f"{count(len(arrays[name]), 'step')} in {name!r}. Each step needs a {frames.noun}, and there may "
                    f"be one more for the last state. Repair either, {_REMEDY}."
                )
        rows = places = np.arange(count_rows)
        if keys is not None:
            _, rows, places = np.intersect1d(keys, frames.keys, return_indices=True)
        per_frame = {name: entries for name, entries in arrays.items() if len(entries) == total and name not in own}
        unread = {**steps.unread, **dict.fromkeys(arrays.keys() - own.keys() - per_frame.keys(), OTHER_LENGTH)}
        gaps = (np.diff(rows) != 1) | (np.diff(places) != 1) | frames.gaps[places[:-1]]
        for start, stop in spans(gaps) if len(rows) else ():
            has_last = stop == len(rows) and places[-1] == total - 2 and not frames.gaps[-1]
            has_first = not start and places[0] == 1 and not has_last
            first, last = int(places[start] - has_first), int(places[stop - 1] + 1 + has_last)
            found: dict[str, LazyArray] = {
                **{name: self._stretch(steps.part.place.films[name], first, last) for name in self.cameras},
                **{
                    name: own[name][rows[start] : rows[stop - 1] + 1] if name in own else per_frame[name][first:last]
                    for name in arrays
                    if name not in unread
                },
            }
            yield replace(
                steps, arrays=found, unread=unread, opens=not start, after_gap=bool(start), lacks_first=bool(has_first)
            )

    def read(self, parts: Sequence[Part], wanted: Collection[str] | None) -> Iterator[Steps]:
        held: dict[tuple[str, ...], Columns] = {}
        for part in parts:
            yield from self._joined(*self._side_by_side(part, held))
