"""Footage as a source: videos or numbered pictures, listed as recordings with their tables, cameras and keys."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from rl_prep.core import names
from rl_prep.core.errors import DataError
from rl_prep.core.messages import count, listing, shell_word
from rl_prep.core.progress import note, warn
from rl_prep.disk.images import SUFFIXES
from rl_prep.sources.account import is_video, leave_out
from rl_prep.sources.episodes import Part, Source, ids_of, without_suffix
from rl_prep.sources.files.kinds import TABLE_KINDS
from rl_prep.sources.formats.contents import Contents
from rl_prep.sources.formats.footage.inference import Templates
from rl_prep.sources.formats.footage.joining import Recording, Recordings
from rl_prep.sources.formats.footage.pairing import Footage
from rl_prep.sources.formats.footage.sheets import (
    ARRAY_SUFFIXES,
    Sheet,
    Table,
    key_orders,
)
from rl_prep.sources.formats.footage.templates import Key
from rl_prep.sources.mapping import Mapping

_ILLUSTRATION = re.compile(
    r"(?i)(^|/)(assets?|docs?)/[^/]*$|(?<![a-z])(thumb(nail)?|preview)s?(?![a-z])"
    r"|(^|/|_)(plot|fig(ure)?|chart|teaser|logo)s?(/|[-_ ]?\d[^/]*$)"
)
_OTHER_DATA = (".pkl", ".pickle", ".pt", ".pth", ".zip", ".7z", ".rar")
_PICTURES_A_VIDEO = 2  # with more, the pictures are the data, not thumbnails


def _footage(contents: Contents) -> list[str]:
    """The videos, or else the numbered pictures."""
    sizes, given = contents.files.sizes, any(key.startswith("frame_files.") for key in contents.options.entries)
    videos, pictures = list(filter(is_video, sizes)), [name for name in sizes if name.lower().endswith(SUFFIXES)]
    if given:
        return videos + pictures
    pictures = [
        name for name in pictures if re.search(r"\d[^/]*$", without_suffix(name)) and not _ILLUSTRATION.search(name)
    ]
    found = videos if len(pictures) <= _PICTURES_A_VIDEO * len(videos) else pictures
    other = sum(size for name, size in sizes.items() if name.lower().endswith(_OTHER_DATA) or ".tfrecord" in name)
    return found if contents.kind or other < sum(sizes[name] for name in found) else []


def _paired(footage: Footage, recordings: dict[Key, Recording], orphans: dict[Key, Table]) -> list[Recording]:
    """A video may lack its table, and a table its video. Lost pictures are more likely a broken copy."""
    contents = footage.contents
    paired, bare = ([own for own in recordings.values() if bool(own.tables) == has] for has in (True, False))
    tables = sum(kind == contents.kind for kind in contents.kinds.values())
    is_split = bool(contents.kind) and len(contents.data_files) < tables
    if footage.are_pictures and contents.options.episodes is None and paired and (orphans or (bare and not is_split)):
        table = next(iter(orphans.values()), None)
        problem = (
            f"{listing(table.files, 2)} has steps of episode {listing(next(iter(orphans)))}, but 0 pictures"
            if table
            else f"{bare[0].label} has {count(len(next(iter(bare[0].films.values())).files), 'picture')}, but 0 rows"
        )
        raise DataError(
            f"{problem}, though other episodes have theirs. Add them, or choose the others with --episodes."
        )
    unused = (name for own in bare if paired for film in own.films.values() for name in film.files)
    leave_out("file", unused, "of another split" if is_split else "no table has its steps", warning=not is_split)
    leave_out(
        "file", (name for own in orphans.values() if own.rows is None for name in own.files), "it has no video", True
    )
    if lost := ["_".join(map(str, key)) for key, table in orphans.items() if table.rows is not None]:
        warn(f"Leaving out episode {listing(lost)}: there is no video.")
    return paired or bare


def _recordings(footage: Footage, mapping: Mapping) -> list[Recording]:
    entries = footage.options.entries
    cameras = {key.partition(".")[2]: own for key, own in entries.items() if key.startswith("frame_files.")}
    if not cameras and (named := footage.by_paths()):
        return named
    drafted = None if cameras and "step_files" in entries else footage.draft()
    if not drafted and not cameras:
        return []
    templates = Templates(
        cameras or (drafted.frames if drafted else {}), entries.get("step_files", drafted.tables if drafted else ())
    )
    recordings, orphans = footage.with_tables(templates)
    paired = sum(bool(own.tables) for own in recordings.values())
    is_sample = len(orphans) > paired or (templates.tables and not paired)
    if is_sample and not cameras and not footage.options.selects:
        return []
    drafts = {f"frame_files.{name}": own for name, own in templates.frames.items()} | {"step_files": templates.tables}
    mapping.offer(drafts, "name")
    return _paired(footage, recordings, orphans)


def _with_cameras(recordings: list[Recording], chosen: Sequence[str]) -> tuple[list[Recording], list[str]]:
    """The recordings with only these cameras, and with their videos numbered as in the list."""
    others = (
        name for own in recordings for camera, film in own.films.items() if camera not in chosen for name in film.files
    )
    leave_out("file", others, "not of a chosen camera", warning=False)
    videos: list[str] = []
    for at, recording in enumerate(recordings):
        films = {camera: film for camera, film in recording.films.items() if camera in chosen}
        for camera, film in films.items():
            if is_video(film.files[0]):
                films[camera] = replace(film, video=len(videos))
                videos += film.files
        recordings[at] = replace(recording, films=films)
    return recordings, videos


def _keys(footage: Footage, reader: Recordings, parts: list[Part]) -> dict[str, list[str]]:
    """The episodes and splits of a set must agree on what each multi-hot column means, so all their tables count."""
    contents, files = footage.contents, footage.files
    if contents.spares_downloads:
        parts = [parts[at] for at in contents.options.choose([part.id or 0 for part in parts], strict=False)[:64]]
    tables = list(dict.fromkeys(replace(table, rows=None) for part in parts for table in part.place.tables))
    tables.sort(key=lambda table: table.files[0].lower().endswith(ARRAY_SUFFIXES))
    if tables and not contents.spares_downloads and not contents.options.config:
        own, suffix = set(footage.tables), tables[0].files[0].rpartition(".")[2]
        tables += [
            Table((name,), tables[0].is_document)
            for name in contents.kinds
            if name not in own and name.endswith(suffix)
        ]

    def sheets() -> Iterator[Sheet]:
        for table in tables:
            files.get(table.files)
            yield reader.sheet(table, {})

    keys = key_orders(sheets(), leading=len(parts[0].place.tables) if parts else 0)
    if keys and contents.spares_downloads:
        warn("So as not to download every table, the multi-hot columns have only the keys of the chosen episodes.")
    for name, order in keys.items():
        note(f"{name!r} becomes multi-hot, in this order: {listing(order, 200)}.")
    if keys and "action" not in contents.options.roles and not names.first_of(["action", "actions"], keys):
        held = [name for name in keys if "new" not in name.lower()] or list(keys)
        note(f"To make these the action, say --column {shell_word('action=' + ','.join(held))}")
    return keys


def open_source(contents: Contents) -> Source | None:
    files, options, mapping = contents.files, contents.options, Mapping()
    if not (frames := _footage(contents)) or contents.kind not in (None, "npz", *TABLE_KINDS):
        return None
    if contents.kind and options.roles.get("frames") == ():
        return None
    footage = Footage(contents, frames)
    with files.glancing():  # a file that was only looked at still has to be accounted for
        recordings = _recordings(footage, mapping)
    if not recordings:
        return None
    every = list(dict.fromkeys(camera for own in recordings for camera in own.films))
    cameras = options.cameras_among(every) or tuple(every)
    recordings, videos = _with_cameras(recordings, cameras)
    ids = ids_of([own.label for own in recordings])
    parts = [
        Part(next(iter((*own.table_files, *(film.files[0] for film in own.films.values()), own.label))), own, id)
        for own, id in zip(recordings, ids, strict=True)
    ]
    reader = Recordings(files.root, options.text, cameras)
    reader = replace(reader, keys=_keys(footage, reader, parts))

    def needs(chosen: Sequence[Part], _: Collection[str]) -> list[str]:
        return [film.files[0] for part in chosen for film in part.place.films.values() if film.video is not None]

    return Source(
        title="numbered pictures" if footage.are_pictures else "videos",
        files=files,
        reader=reader,
        parts=parts,
        mapping=mapping.offer({"columns.next": ()}, "format"),
        look=reader.look,
        listing=reader.listing,
        tables=lambda part: part.place.table_files,
        needs=needs,
        videos=videos,
        all_files=[name for own in recordings for film in own.films.values() for name in film.files],
        dimensions=dict(reader.keys),
    )
