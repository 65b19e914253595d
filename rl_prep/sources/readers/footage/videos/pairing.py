"""Finding how a source's videos and tables belong together: by a path in the table, by name, or by episode."""

import posixpath
import re
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field

from rl_prep.core.errors import DataError
from rl_prep.sources.account import leave_out
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.frames import is_camera
from rl_prep.sources.files.kinds import is_metadata, kind_of_name
from rl_prep.sources.files.tables import Columns
from rl_prep.sources.files.text_options import TextOptions
from rl_prep.sources.places.base import Files
from rl_prep.sources.readers.footage.columns import find_roles
from rl_prep.sources.readers.footage.documents import ARRAY_SUFFIXES, documents, path_columns
from rl_prep.sources.readers.footage.file_names import Cameras, families
from rl_prep.sources.readers.footage.samples import as_steps
from rl_prep.sources.readers.footage.videos.names import BY_FOLDER, BY_NAME, BY_NUMBER, SAME_NAME, pair, parts
from rl_prep.sources.readers.footage.videos.scan import Scan, Span
from rl_prep.sources.readers.survey import Survey
from rl_prep.sources.readers.table_samples import head

_ABSOLUTE = re.compile(r"(\w+:)?[/\\]")
_MOST_LOOKS = 8  # at tables of different kinds, for one that belongs to the videos


def _find(files: Files, table: str, path: str) -> str | None:
    """A path starts beside its table or at the top. Of another machine's, the longest tail inside the set counts."""
    is_absolute, path = _ABSOLUTE.match(path), posixpath.normpath(path.replace("\\", "/"))
    tails = [path.split("/", start)[-1] for start in range(1, path.count("/") + 1)] if is_absolute else [path]
    for tail in tails:
        for place in (files.root.name(posixpath.join(posixpath.dirname(table), tail)), tail):
            if place in files.sizes:
                return place
    return None


def _follow_paths(files: Files, spans: list[Span]) -> None:
    absolute: dict[str, str] = {}  # the absolute path that led to each file
    missing = []
    for span in spans:
        paths, span.videos = span.videos, {}
        for camera, path in paths.items():
            if not (video := _find(files, span.table, path)):
                missing.append(path)
            elif _ABSOLUTE.match(path) and absolute.setdefault(video, path) != path:
                raise DataError(
                    f"Both {absolute[video]!r} and {path!r} are named, but the data set has only {video} for them. "
                    "Add the missing folder, or make the paths relative."
                )
            else:
                span.videos[camera] = video
    leave_out("file", missing, "a table names it, but it is not in the data set")


def _episode_name(span: Span) -> str:
    """What the episode's table would be called if it had one of its own."""
    label = str(span.label)
    return posixpath.join(posixpath.dirname(span.table), f"episode_{label}.id" if label.isdigit() else f"{label}.id")


def _by_episode(videos: list[str], spans: Iterable[Span]) -> dict[str, Cameras]:
    episodes = list(dict.fromkeys(_episode_name(each) for each in spans if each.label is not None))
    return pair(videos, episodes, BY_NUMBER) or pair(videos, episodes, BY_NAME)


@dataclass(frozen=True)
class Pairing:
    by: str  # "path", "name" or "episode"
    tables: list[str]
    has_documents: bool
    first: list[Span]  # those of the first table
    named: dict[str, Cameras] = field(default_factory=dict)

    def give_videos(self, files: Files, spans: list[Span], videos: list[str]) -> None:
        """Put each span's video files in the place of the paths that it may have."""
        if self.by == "path":
            _follow_paths(files, spans)
            return
        missing = (path for span in spans for path in span.videos.values())
        leave_out("file", missing, f"a table names it, but it is not there, so the videos are paired by {self.by}")
        episodes = _by_episode(videos, spans) if self.by == "episode" else {}
        for span in spans:
            span.videos = self.named.get(span.table) or episodes.get(_episode_name(span), {})


def all_tables(survey: Survey) -> list[str]:
    """Those of every split."""
    if survey.kind is None:
        return [name for name in survey.files.sizes if name.lower().endswith(".npy")]
    return [name for name in survey.files.sizes if kind_of_name(name) == survey.kind and not is_metadata(name)]


def of_other_splits(videos: list[str], chosen: list[str], tables: list[str]) -> set[str]:
    """The videos in folders, such as val/, that only the other splits' tables are named after."""
    others = {part for name in set(tables) - set(chosen) for part in parts(name)}
    others -= {part for name in chosen for part in parts(name)}
    return {video for video in videos if not others.isdisjoint(parts(video)[:-1])}


def _has_documents(table: str, columns: Columns, survey: Survey) -> bool:
    """Whether a row is a whole episode. A lone row may also be an episode of one step."""
    from rl_prep.sources.files.arrow_values import is_list

    lists = {name: values.type.value_type for name, values in columns.items() if is_list(values.type)}
    single, listed = find_roles(columns.keys() - lists, survey.options), find_roles(lists, survey.options)
    rows, pointers = len(next(iter(columns.values()))), path_columns(columns)
    if rows > 1:
        different = {str(path) for name in pointers[:1] for path in columns[name].to_pylist()}
        return "step" not in single and len(different) == rows
    has_steps = "reward" in listed or any(is_list(lists[name]) for name in listed.get("action", ()))
    return not single.keys() & {"step", "action"} and bool(has_steps or pointers or re.search(r"(?i)\.json\b", table))


def _has_frames(survey: Survey, table: str, columns: Columns, has_documents: bool) -> bool:
    """Whether the table has pictures of its own, beside which a video is only a preview."""
    with reading(table), closing(documents(survey.files.root, table, TextOptions.of(survey.options))) as found:
        steps = next(found).lists if has_documents else columns
        return any(is_camera(name, as_steps(rows[:1])) for name, rows in steps.items() if len(rows))


def _first_spans(survey: Survey, table: str, is_named: bool) -> tuple[list[Span], bool] | None:
    """A table's spans and whether they are documents, unless its first rows show that it has no use for videos."""
    files, options = survey.files, survey.options
    is_arrays = table.lower().endswith(ARRAY_SUFFIXES)
    if is_arrays and not is_named:
        return None
    files.get([table])
    if is_arrays:
        columns, has_documents = {}, True
    else:
        columns = head(files, table, TextOptions.of(options))
        if not columns or not (is_named or path_columns(columns) or "episode" in find_roles(columns, options)):
            return None
        has_documents = _has_documents(table, columns, survey)
    if _has_frames(survey, table, columns, has_documents):
        return None
    return Scan(files, options, has_documents).spans([table]), has_documents


def _try_table(
    survey: Survey, table: str, tables: list[str], videos: list[str], named: dict[str, Cameras]
) -> Pairing | None:
    """How all the tables pair, as judged by this one. `named` has the videos that their names give them."""
    if not (found := _first_spans(survey, table, table in named)):
        return None
    first, has_documents = found
    if any(_find(survey.files, table, path) for each in first for path in each.videos.values()):
        alike = [name for name in tables if posixpath.splitext(name)[1] == posixpath.splitext(table)[1]]
        return Pairing("path", alike, has_documents, first)
    episodes = len({(each.label, each.part) for each in first})
    is_own = table in named and (episodes == 1 or bool(pair(videos, [table], SAME_NAME)))
    if not is_own and 2 * len(_by_episode(videos, first)) >= max(episodes, 1):  # fewer are only samples
        return Pairing("episode", tables, has_documents, first)
    if is_own or (table in named and pair(videos, [table], BY_NAME)):
        return Pairing("name", [name for name in tables if name in named], has_documents, first, named)
    return None


def find_pairing(survey: Survey, tables: list[str], videos: list[str]) -> Pairing | None:
    """`tables` are those of the chosen split. Arrays pair only by name, since renders often lie beside them."""
    ways = [BY_NAME] if survey.kind == "npz" else [BY_NAME, BY_NUMBER, BY_FOLDER]
    named = next(filter(None, (pair(videos, tables, way) for way in ways)), {})
    kinds = families(sorted(tables, key=lambda name: name not in named))
    looks = [table for alike in kinds for table in alike[: 1 if survey.files.remote else 2]][:_MOST_LOOKS]
    return next(filter(None, (_try_table(survey, table, tables, videos, named) for table in looks)), None)
