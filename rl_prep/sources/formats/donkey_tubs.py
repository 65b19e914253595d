"""Donkey Car tubs: JSON Lines in catalog_N.catalog, which name the pictures in images/, and a manifest.json."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError
from rl_prep.core.messages import count
from rl_prep.core.progress import note, warn
from rl_prep.sources.account import leave_out
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.frames import first_value, is_path
from rl_prep.sources.files.tables import as_arrays
from rl_prep.sources.files.text_options import TextOptions
from rl_prep.sources.places.base import Files
from rl_prep.sources.places.splits import select_split
from rl_prep.sources.readers.footage.pictures.episodes import PictureEpisode
from rl_prep.sources.readers.footage.pictures.pairing import with_rows
from rl_prep.sources.readers.footage.pictures.source import chosen_episodes, picture_source, with_chosen_cameras
from rl_prep.sources.readers.footage.pictures.tables import Table, joined, table_parts
from rl_prep.sources.readers.source import Source
from rl_prep.sources.readers.survey import Survey
from rl_prep.sources.readers.table_samples import head

_CATALOG = re.compile(r"(^|/)catalog_\d+\.catalog$")
_ACTIONS = ["user/angle", "user/throttle"]
_PAUSE_MS = 1000  # a car records only while its throttle is open


def _deleted(files: Files, tub: str) -> list[int]:
    """The last of the manifest's five lines lists the records that the user deleted. They stay in the catalogs."""
    name = posixpath.join(tub, "manifest.json")
    if name not in files.sizes:
        warn(f"There is no {name}, so records that were deleted from the tub are read too.")
        return []
    with reading(name):
        return [int(index) for index in json.loads(files.text(name).strip().splitlines()[-1])["deleted_indexes"]]


def _drives(records: Mapping[str, Array], deleted: list[int]) -> list[Array]:
    """The rows of each drive that no deleted record, new session or pause interrupts."""
    kept = np.flatnonzero(~np.isin(records["_index"], deleted))
    breaks = np.diff(records["_index"][kept]) != 1
    if "_session_id" in records:
        breaks |= records["_session_id"][kept][1:] != records["_session_id"][kept][:-1]
    if "_timestamp_ms" in records and len(waits := np.diff(records["_timestamp_ms"][kept])):
        breaks |= np.abs(waits) > max(_PAUSE_MS, 5 * np.median(waits))
    return np.split(kept, np.flatnonzero(breaks) + 1) if len(kept) else []


def _picture(files: Files, tub: str, value: object) -> str:
    if not is_path(value):
        raise DataError(f"A record of the tub {tub or '.'} names no picture. Delete that record from the tub.")
    return files.root.name(posixpath.join(tub, "images", re.split(r"[/\\]", str(value).strip())[-1]))


def _episodes(files: Files, tub: str, catalogs: Table, text: TextOptions) -> Iterator[PictureEpisode]:
    files.get(catalogs)
    parts = [list(table_parts(files.root, (name,), text)) for name in catalogs]
    starts = np.cumsum([0, *(sum(map(len, own)) for own in parts)]).tolist()
    with reading(catalogs[0]):
        records = {"_index": np.arange(starts[-1])} | as_arrays(joined([part for own in parts for part in own]))
    cameras = [name for name, values in records.items() if is_path(first_value(values))]
    if not cameras:
        raise DataError(f"The records of {catalogs[0]} name no pictures. Leave that tub out with --ignore.")
    if "user/mode" in records and (piloted := int(np.count_nonzero(records["user/mode"] != "user"))):
        warn(f"A pilot drove in {count(piloted, 'record')} of {tub or 'the tub'}, where user/angle is not what it did.")
    deleted = _deleted(files, tub)
    gone = (value for name in cameras for value in records[name][np.isin(records["_index"], deleted)])
    names = (_picture(files, tub, value) for value in gone if is_path(value))
    leave_out("file", filter(files.sizes.__contains__, names), "deleted from the tub", warning=False)
    for rows in _drives(records, deleted):
        pictures = {name: [_picture(files, tub, value) for value in records[name][rows]] for name in cameras}
        yield with_rows(PictureEpisode(0, tub or ".", pictures), catalogs, starts, rows)


def recognises(survey: Survey) -> bool:
    return any(_CATALOG.search(name) for name in survey.files.sizes)


def open_source(survey: Survey) -> Source:
    files, options, text = survey.files, survey.options, TextOptions.of(survey.options)
    if files.single:
        raise DataError(f"{files.label} is one file of a Donkey Car tub. Fetch the folder that holds it.")
    tubs: dict[str, list[str]] = defaultdict(list)
    for name in select_split(files, [name for name in files.sizes if _CATALOG.search(name)], options):
        tubs[posixpath.dirname(name)] += [name] * bool(files.sizes[name])
    found = (episode for tub, own in tubs.items() if own for episode in _episodes(files, tub, tuple(own), text))
    if not (episodes := [replace(episode, id=id) for id, episode in enumerate(found)]):
        raise DataError(f"{files.label} has no records, or only deleted ones. Check that this is the right tub.")
    note("An episode ends with its session, at a deleted record, and at a pause in the recording.")
    leave_out("file", (name for name in files.sizes if name.endswith(".catalog_manifest")), "only an index", False)
    episodes, cameras = with_chosen_cameras(files, chosen_episodes(episodes, options), options)
    if lacking := [episode.folder for episode in episodes if len(episode.pictures) < len(cameras)]:
        raise DataError(f"The tub {lacking[0]} lacks a camera that others have. Choose cameras with --camera.")
    if set(_ACTIONS) <= head(files, episodes[0].shared[0], text).keys():
        options = replace(options, column={"action": _ACTIONS} | options.roles)
    return picture_source("Donkey Car tub", files, episodes, options)
