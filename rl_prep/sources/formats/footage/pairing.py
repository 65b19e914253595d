"""Which videos or pictures, and which tables or rows, belong together: by paths in the tables, or by templates."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import listing, natural, near_matches
from rl_prep.sources.account import is_video, leave_out
from rl_prep.sources.episodes import own_number, without_suffix
from rl_prep.sources.files.errors import examined, reading
from rl_prep.sources.files.frames import is_camera
from rl_prep.sources.files.tables import Columns, as_arrays
from rl_prep.sources.formats.contents import Contents
from rl_prep.sources.formats.footage.inference import Templates, templates_alone, templates_by_name
from rl_prep.sources.formats.footage.joining import Film, Recording
from rl_prep.sources.formats.footage.sheets import (
    ARRAY_SUFFIXES,
    Table,
    are_documents,
    array_column,
    array_sheet,
    list_entries,
    path_columns,
    read_columns,
    video_paths,
)
from rl_prep.sources.formats.footage.templates import Key, Match, claimed, key_of, matches
from rl_prep.sources.formats.tables import head
from rl_prep.sources.paths import NamedFiles
from rl_prep.sources.places.splits import select_split

_NAMES_SPLIT = re.compile(r"(?<![a-z])(train|val|dev|test|eval)")
_MOST_LOOKS = 8  # at tables of different kinds


def _families(files: Sequence[str]) -> list[tuple[str, ...]]:
    """The files whose names differ only in their numbers."""
    found = defaultdict(list)
    for name in files:
        found[re.sub(r"\d+", "0", name)].append(name)
    return [tuple(own) for own in found.values()]


class Footage:
    def __init__(self, contents: Contents, frames: list[str]) -> None:
        self.contents, self.files, self.options = contents, contents.files, contents.options
        self.text, self.are_pictures = contents.options.text, not is_video(frames[0])
        arrays = [name for name in self.files.sizes if name.lower().endswith(".npy")]
        arrays = [name for name in arrays if array_column(name) or not (self.are_pictures or contents.kind)]
        self.tables = [*(contents.data_files if contents.kind else ()), *self._in_split(arrays)]
        self.frames = self._in_split(frames)
        self._heads: dict[str, Columns] = {}

    def _in_split(self, files: list[str]) -> list[str]:
        """Where only the tables are split, they decide."""
        if not files or (self.contents.kind and not any(map(_NAMES_SPLIT.search, files))):
            return files
        try:
            return select_split(self.files, files, self.options)
        except OptionError:
            if self.contents.kind:
                return files
            raise

    def head(self, file: str) -> Columns:
        if file not in self._heads:
            self._heads[file] = {} if file.lower().endswith(ARRAY_SUFFIXES) else head(self.files, file, self.text)
        return self._heads[file]

    @cached_property
    def kinds_of_table(self) -> list[tuple[str, ...]]:
        return _families(self.tables)[:_MOST_LOOKS]

    def are_documents(self, files: Sequence[str]) -> bool:
        """By the largest, since a table of one row may also be an episode of one step."""
        file = files[0] if self.contents.spares_downloads else max(files, key=self.files.sizes.__getitem__)
        return file.lower().endswith(ARRAY_SUFFIXES) or are_documents(file, self.head(file), self.text)

    def has_frames(self, file: str) -> bool:
        """Whether a table has pictures of its own, beside which the footage is only a preview."""
        self.files.get([file])
        with reading(file):
            lists = list_entries({name: values[:1] for name, values in self.head(file).items()})
            found = array_sheet(self.files.root, file).lists if file.lower().endswith(".npz") else {}
            heads = (as_arrays(self.head(file)), as_arrays({name: own[:1] for name, own in lists.items()}), found)
            return any(is_camera(name, rows[:1]) for own in heads for name, rows in own.items())

    def rows_by_episode(self, files: Sequence[str]) -> dict[str, tuple[int, ...]]:
        """For each id in a table's column of episodes, its rows."""
        first = self.head(files[0])
        is_one = max(map(len, first.values()), default=0) == 1 == len(files)
        lists = list_entries(first) if is_one else {}
        if not (column := next((name for name in (*lists, *first) if self.text.role(name) == "episode"), None)):
            return {}
        self.files.get(files)
        ids = lists[column] if column in lists else read_columns(self.files.root, files, self.text, [column])[column]
        if ids.null_count:
            raise DataError(
                f"{listing(files, 2)} has rows without {column!r}, so their frames are not known. Repair it."
            )
        labels, codes = np.unique(as_arrays({column: ids})[column].reshape(len(ids)), return_inverse=True)
        rows = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
        return {
            str(label).strip().removesuffix(".0"): tuple(own.tolist()) for label, own in zip(labels, rows, strict=True)
        }

    def by_paths(self) -> list[Recording]:
        """Where the tables name their videos."""
        finder, found, missing = NamedFiles(self.files), dict[tuple[str, ...], Recording](), list[str]()
        kinds = () if self.are_pictures or "step_files" in self.options.entries else self.kinds_of_table
        first = next((own[0] for own in kinds if path_columns(self.head(own[0]))), None)
        tables = [name for name in self.tables if first and name.rpartition(".")[2] == first.rpartition(".")[2]]
        is_document = bool(tables) and self.are_documents([first or ""] if self.files.remote else tables)
        self.files.get(tables)
        for file in tables:
            columns, places = read_columns(self.files.root, [file], self.text), defaultdict(list)
            pointers = path_columns(columns)
            for row, cells in enumerate(zip(*(columns[name].to_pylist() for name in pointers), strict=True)):
                places[tuple(video_paths(dict(zip(pointers, cells, strict=True))).items())].append(row)
            for paths, rows in places.items():
                videos = {camera: finder.find(file, path) for camera, path in paths}
                missing += [path for camera, path in paths if not videos[camera]]
                films = {camera: Film((name,)) for camera, name in videos.items() if name}
                table = Table((file,), is_document, tuple(rows) if len(places) > 1 else None)
                label = file if len(places) == 1 else next(iter(films.values()), table).files[0]
                new = Recording(without_suffix(label), films, (table,))
                if films and found.setdefault(tuple(map(str, videos.values())), new) is not new:
                    raise DataError(f"Both {file} and another table name {paths[0][1]}. Leave one out with --ignore.")
        leave_out("file", missing if found else (), "a table names it, but it is not in the data set")
        return list(found.values())

    def _matched(self, key: str, templates: Collection[str], files: Sequence[str]) -> None:
        for template in templates if key in self.options.entries else ():
            if not any(matches(template, files)):
                shapes = list(dict.fromkeys(re.sub(r"\d+", "0", name) for name in files))[:200]
                raise OptionError(
                    f"{self.options.where(key)}: the template {template!r} matches no file of the source. Its fields "
                    "are {episode}, {camera} and {step}, and * is any text. " + near_matches(template, shapes, 5)
                )

    def films(self, templates: Templates) -> dict[Key, Recording]:
        cameras: dict[Key, dict[str, list[Match]]] = defaultdict(lambda: defaultdict(list))
        for name, patterns in templates.frames.items():
            self._matched(f"frame_files.{name}", patterns, self.frames)
        pairs = [(name, template) for name, own in templates.frames.items() for template in own]
        for name, found in claimed(pairs, self.frames).items():
            for match in found:
                cameras[match.key][match.camera or name].append(match)
        if len(cameras) > 1 and self.are_pictures:
            cameras.pop((), None)  # pictures that lie beside the episodes' folders
        recordings = {}
        for key, own in cameras.items():
            films = {}
            for camera in sorted(own, key=natural):
                shots = sorted(own[camera], key=lambda match: match.step or 0)
                if len(shots) > 1 and shots[0].step is None:
                    raise DataError(
                        f"Both {shots[0].file} and {shots[1].file} are the camera {camera!r} of one episode. Leave one "
                        "out with --ignore, or give the files' templates in a mapping: see `fetch --plan`."
                    )
                films[camera] = Film(tuple(match.file for match in shots), tuple(match.step or 0 for match in shots))
            recordings[key] = Recording(shots[0].label.rstrip("/-_") or "The top folder", films)
        return dict(sorted(recordings.items(), key=lambda pair: natural(pair[1].label)))

    def _own_tables(self, template: str, found: list[Match]) -> Iterator[tuple[Key, Table]]:
        is_document = "{step}" not in template and self.are_documents([match.file for match in found])
        own = defaultdict(list)
        for match in sorted(found, key=lambda match: match.step or 0):
            own[match.key].append(match)
        for key, files in own.items():
            steps = tuple(match.step for match in files if match.step is not None)
            yield key, Table(tuple(match.file for match in files), is_document, steps=steps)

    def _shared_tables(self, files: tuple[str, ...], recordings: dict[Key, Recording]) -> Iterator[tuple[Key, Table]]:
        """An id goes with the recording that has it as its name, or else as its number."""
        rows, keys = self.rows_by_episode(files), dict[object, Key]()
        if len(recordings) == 1 and (len(rows) < 2 or self._fits(recordings, sum(map(len, rows.values())))):
            yield next(iter(recordings)), Table(files, self.are_documents(files))
            return
        for key, recording in recordings.items():
            keys |= dict.fromkeys((own_number(recording.label), key_of(recording.label.rpartition("/")[2]), key), key)
        for label, own in rows.items():
            number = own_number(label)
            key = keys.get(key_of(label)) or (number is not None and keys.get(number)) or key_of(label)
            yield key, Table(files, rows=own)

    def _fits(self, lone: dict[Key, Recording], rows: int) -> bool:
        """Whether there are about as many frames as rows."""
        file, *others = next(film for own in lone.values() for film in own.films.values()).files
        frames = len(examined(self.files.video(file), file).index) if is_video(file) else 1 + len(others)
        return frames > 0.75 * rows

    def with_tables(self, templates: Templates) -> tuple[dict[Key, Recording], dict[Key, Table]]:
        """The recordings, and the tables that are like theirs but have no frames."""
        recordings, orphans = self.films(templates), {}
        self._matched("step_files", templates.tables, self.tables)
        for template, found in claimed([(own, own) for own in templates.tables], self.tables).items():
            files = tuple(match.file for match in found)
            is_own = "{episode}" in template or "{step}" in template
            tables = self._own_tables(template, found) if is_own else self._shared_tables(files, recordings)
            for key, table in tables if found else ():
                if key in recordings:
                    recordings[key] = replace(recordings[key], tables=(*recordings[key].tables, table))
                elif not is_own or any(list(map(type, key)) == list(map(type, other)) for other in recordings):
                    orphans[key] = table
        return recordings, orphans

    def _rows_in(self, files: Sequence[str]) -> int:
        are_arrays = files[0].lower().endswith(ARRAY_SUFFIXES)
        columns = {} if are_arrays else read_columns(self.files.root, files[:1], self.text)
        rows = max(map(len, columns.values()), default=0)
        return len(files) * (max(map(len, list_entries(columns).values()), default=1) if rows == 1 else rows)

    def _has_steps(self, file: str) -> bool:
        columns = (*self.head(file), *list_entries(self.head(file)))
        return any(self.text.role(name) in ("action", "reward", "state") for name in columns)

    def _loose_tables(self, films: dict[Key, Recording], has_own: bool) -> tuple[str, ...] | None:
        """The templates of tables that no recording's name tells. None where such a table is the data instead."""
        kinds = sorted(self.kinds_of_table, key=lambda own: not self._has_steps(own[0]))
        if any(self.has_frames(own[0]) for own in kinds):
            return None
        templates = {own: own[0] if len(own) == 1 else re.sub(r"\d+", "*", own[0]) for own in kinds}
        acting = [own for own in kinds if "action" in map(self.text.role, self.head(own[0]))]
        if len(films) == 1 and not has_own and len(acting) < 2:
            rows = max((self._rows_in(own) for own in kinds[:1]), default=0)
            is_sample = len(self.rows_by_episode(kinds[0])) > 1 or not self._fits(films, rows // 2) if kinds else False
            if not is_sample or self._fits(films, rows):
                return tuple(templates.values())
        for own in kinds:
            if self.rows_by_episode(own) and (self._has_steps(own[0]) or not has_own):
                return (templates[own],)
        is_the_data = kinds and not has_own and (self._has_steps(kinds[0][0]) or self._rows_in(kinds[0]) > len(films))
        return None if is_the_data else ()

    def draft(self) -> Templates | None:
        """None where the tables are the data, and the footage only illustrates them."""
        named = templates_by_name(self.frames, self.tables, self.are_pictures) if self.tables else None
        own = claimed([("", template) for template in named.tables], self.tables)[""] if named else []
        if named and own:
            if self.has_frames(own[0].file):
                return None
            stems = {without_suffix(name).rpartition("/")[2] for name in self.frames}
            is_same = without_suffix(own[0].file).rpartition("/")[2] in stems
            if self.contents.kind == "npz" and not (is_same or self.are_pictures):
                return None  # renders often lie beside arrays
            if (
                is_same
                or len(self.rows_by_episode([own[0].file])) < 2
                or len({match.key for match in own}) == len(self.films(named))
            ):
                taken = {match.file for match in own}
                self.kinds_of_table = _families([name for name in self.tables if name not in taken])[:_MOST_LOOKS]
                needs_more = not any(self._has_steps(match.file) or match.file.endswith(".npy") for match in own[:1])
                more = self._loose_tables(self.films(named), True) if needs_more else ()
                return replace(named, tables=(*named.tables, *(more or ())))
        alone = templates_alone(self.frames, self.are_pictures)
        loose = self._loose_tables(self.films(alone), False) if alone.frames else None
        return None if loose is None else replace(alone, tables=loose)
