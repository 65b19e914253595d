"""LeRobot data sets: step tables, with video that the metadata ties to the episodes."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from rl_prep.core.arrays import Json
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import listing, natural
from rl_prep.core.progress import warn
from rl_prep.sources.account import leave_out
from rl_prep.sources.episodes import TASK, Part, Source, Steps, TimedClip
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.kinds import kind_of_name
from rl_prep.sources.files.tables import Columns, as_arrays, column_names, table_batches
from rl_prep.sources.formats.contents import Contents, nested_sets
from rl_prep.sources.formats.lerobot_meta import INFO, LANGUAGE, SUBTASK, Meta, refuse_v1, template_pattern
from rl_prep.sources.formats.lerobot_videos import episode_clips, unusable_cameras, video_files
from rl_prep.sources.formats.tables import StepTables, head
from rl_prep.sources.mapping import Mapping
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.places.base import Files
from rl_prep.sources.places.splits import only_split
from rl_prep.sources.presets import WITH_INNER_TERMINALS
from rl_prep.sources.roles import likely_roles

_V1_INFO = "meta_data/info.json"
_V1_TABLE = re.compile(r"train/[^/]+\.arrow|data/train-[^/]+\.parquet")


def _subtasks(columns: Columns) -> Columns:
    """Each row has all of its episode's texts, with the times at which they begin. The latest so far holds."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if LANGUAGE not in columns or not pa.types.is_struct((entries := columns[LANGUAGE].flatten()).type):
        return {}
    rows = pc.list_parent_indices(columns[LANGUAGE]).to_numpy()
    begins, times = (
        np.ravel(own).astype(np.float32)
        for own in as_arrays({"begins": entries.field("timestamp"), "times": columns["timestamp"]}).values()
    )
    is_subtask = pc.equal(entries.field("style").cast(pa.string()), SUBTASK).fill_null(False)
    begun = np.flatnonzero(is_subtask.to_numpy(zero_copy_only=False) & (begins <= times[rows]))
    begun, latest = begun[np.argsort(begins[begun], kind="stable")], np.full(len(times), -1)
    latest[rows[begun]] = begun
    return {SUBTASK: entries.field("content").cast(pa.string()).take(pa.array(latest, mask=latest < 0))}


class _WithSubtasks(StepTables):
    def _steps(self, part: Part, batches: Iterable[tuple[int, Columns]]) -> Iterator[Steps]:
        return super()._steps(part, ((rows, columns | _subtasks(columns)) for rows, columns in batches))

    def read(self, parts: Sequence[Part], wanted: Collection[str] | None) -> Iterator[Steps]:
        return super().read(parts, [*wanted, LANGUAGE, "timestamp"] if wanted and SUBTASK in wanted else wanted)


def _in_split(files: Files, meta: Meta, ids: list[int], options: FetchOptions) -> list[int]:
    """A lone train split is taken as everything, because its stated range is often out of date."""
    splits, split = meta.info.get("splits") or {}, options.split or "train"
    only_split(files, replace(options, split=None))
    if split == "train" and set(splits) <= {"train"}:
        return ids
    bounds = re.fullmatch(r"(\d+):(\d+)", str(splits.get(split)))
    found = [episode for episode in ids if bounds and int(bounds[1]) <= episode < int(bounds[2])]
    if not found:
        raise OptionError(
            f"{files.label} has no episodes in the split {split!r}. Give --split one of: "
            f"{listing(splits or ['train'])}."
        )
    return found


def _all_tables(files: Files, meta: Meta) -> list[str]:
    return list(filter(template_pattern(meta.data_path).fullmatch, files.sizes))


def _tables(files: Files, meta: Meta, episodes: dict[int, Json], chosen: list[int]) -> list[str]:
    """The files that hold the chosen episodes. For all of them, every file is read, whatever the metadata says."""
    present = _all_tables(files, meta)
    stated = {episode: meta.path(episodes[episode]) for episode in chosen}
    lost = [episode for episode, name in stated.items() if name and not files.has(name)]
    if lost and not (meta.joined and present):
        raise DataError(
            f"Episode {lost[0]} has no table at {stated[lost[0]]}. Restore the file, or leave the episode out "
            "with --episodes."
        )
    if lost:
        warn(f"The stated file of episode {listing(lost)} does not exist. Looking for its rows in the others.")
    if not present:
        raise DataError(f"{files.label} has no tables at {meta.data_path}. Restore its data folder.")
    if lost or None in stated.values() or len(chosen) == len(episodes):
        return present
    return list(dict.fromkeys(map(str, stated.values())))


def _rows_by_episode(files: Files, name: str, column: str) -> Counter[int]:
    rows: Counter[int] = Counter()
    with reading(name):
        for _, columns in table_batches(files.path(name), name, [column]):
            rows.update(np.ravel(as_arrays(columns).get(column, [])).tolist())
    return rows


def _with_moved_rows(files: Files, meta: Meta, tables: list[str], lengths: dict[int, int], column: str) -> list[str]:
    """File numbers go stale when a set is edited. Other tables are then fetched one by one, until no row is missing."""
    present = _all_tables(files, meta)
    if not meta.joined or len(tables) == len(present):
        return tables
    files.get(tables)
    missing = Counter(lengths)
    for name in tables:
        missing -= _rows_by_episode(files, name, column)
    found = set(tables)
    for name in (name for name in present if name not in tables and missing):
        rows = _rows_by_episode(files, name, column)
        if moved := [episode for episode in missing if rows[episode]]:
            warn(f"meta/episodes gives the wrong file for episode {listing(moved)}. Found the rows in {name}.")
            found.add(name)
            missing -= rows
    return tables if len(found) == len(tables) else [name for name in present if name in found]


def _videos(files: Files, meta: Meta, clips: dict[str, dict[int, TimedClip]], tables: list[str]) -> list[str]:
    """Those of these clips. The other videos and tables are left out on purpose."""
    used = dict.fromkeys(clip.file for own in clips.values() for clip in own.values())
    for camera in meta.videos:
        reason = "of other episodes" if camera in clips else "of a camera that is left out"
        leave_out("file", (name for name in video_files(files, meta, camera) if name not in used), reason, False)
    leave_out("file", sorted(set(_all_tables(files, meta)).difference(tables), key=natural), "of other episodes", False)
    return list(used)


def _states(files: Files, name: str, *keys: str) -> bool:
    """Whether the file is there and has one of LeRobot's keys. Other tools use the same file names."""
    info = files.json(name) if name in files.sizes else None
    return isinstance(info, dict) and any(key in info for key in keys)


def _is_v1(files: Files) -> bool:
    """Its metadata may be left over beside data of another kind."""
    if INFO in files.sizes or _V1_INFO not in files.sizes:
        return False
    if any(map(_V1_TABLE.fullmatch, files.sizes)):
        return _states(files, _V1_INFO, "fps", "codebase_version")
    return not any(kind_of_name(name) for name in files.sizes if not name.startswith("meta_data/"))


def _recognises(files: Files) -> bool:
    nested = any(name.endswith(f"/{INFO}") for name in files.sizes)
    return nested or _states(files, INFO, "codebase_version", "data_path") or _is_v1(files)


def _check_top_level(files: Files) -> None:
    if _is_v1(files):
        raise refuse_v1(files.label)
    if INFO not in files.sizes:
        nested = [name.removesuffix(f"/{INFO}") for name in files.sizes if name.endswith(f"/{INFO}")]
        raise nested_sets(files, nested, "LeRobot data set")


def open_source(contents: Contents) -> Source | None:
    files, options = contents.files, contents.options
    if not _recognises(files):
        return None
    _check_top_level(files)
    files = files.at_tag(Meta(files).version)
    meta = Meta(files)
    episodes = meta.episodes()
    ids = _in_split(files, meta, list(episodes), options)
    chosen = np.array(ids)[options.choose(ids)].tolist()
    lengths = {episode: episodes[episode]["length"] for episode in chosen}
    tables = _tables(files, meta, episodes, chosen)
    unusable, columns = unusable_cameras(files, meta, options), head(files, tables[0])
    if not (ids_column := likely_roles(columns, options.roles).get("episode")):
        raise DataError(f"{tables[0]} has no episode_index. Name the column with --column episode=NAME.")
    tables = _with_moved_rows(files, meta, tables, lengths, ids_column[0])
    absent = [name for name in meta.features if name not in columns and name not in meta.videos]
    leave_out("array", absent if len(tables) == 1 else (), f"listed in {INFO}, but not in the tables")
    clips = cache(partial(episode_clips, files, meta, episodes, chosen))
    has_language = {LANGUAGE, "timestamp"} <= columns.keys() and SUBTASK not in columns
    reader = (_WithSubtasks if has_language else StepTables)(files.root, hidden=(*meta.videos, *unusable))
    filmed = [name for name in meta.videos if name not in unusable]
    stated = {"alignment": "from", "bounds": "marked", **({"fps": meta.fps} if meta.fps else {})}
    stated |= WITH_INNER_TERMINALS.entries if WITH_INNER_TERMINALS.fits(columns, ()) else {}
    return Source(
        title=f"LeRobot {meta.version}",
        files=files,
        reader=reader,
        look=reader.look,
        parts=[Part(name, continues=True) for name in tables],
        mapping=Mapping().offer(stated, "format", "LeRobot"),
        listing=lambda part: column_names(files.root.path(part.file), part.file),
        needs=lambda _, wanted: _videos(files, meta, {name: clips(name) for name in filmed if name in wanted}, tables),
        lengths=lengths,
        omits_episodes=options.selects or len(chosen) < len(episodes),
        clips=clips,
        filmed=filmed,
        texts={TASK: meta.texts("task"), "subtask_index": meta.texts(SUBTASK)},
        robot_type=meta.robot_type,
        dimensions=meta.dimensions(),
        parts_of=meta.slices(),
        depths={name: meta.depth_code(name) for name in meta.features if meta.is_depth(name) and name not in unusable},
        extras="",
    )
