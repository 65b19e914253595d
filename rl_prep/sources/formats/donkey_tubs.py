"""Donkey Car tubs: JSON Lines in catalog_N.catalog, which name the pictures in images/, and a manifest.json."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError
from rl_prep.core.messages import count
from rl_prep.core.progress import note, warn
from rl_prep.sources.episodes import Part, Reader, Source, Steps
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.frames import first_value, is_path
from rl_prep.sources.files.tables import as_arrays
from rl_prep.sources.files.text_bytes import decode
from rl_prep.sources.formats.contents import Contents
from rl_prep.sources.mapping import Mapping
from rl_prep.sources.places.base import Files
from rl_prep.sources.places.root import Root
from rl_prep.sources.places.splits import select_split

_CATALOG = re.compile(r"(^|/)catalog_\d+\.catalog$")
_ACTIONS = ("user/angle", "user/throttle")
_PAUSE_MS = 1000  # a car records only while its throttle is open


def _records(root: Root, catalogs: Sequence[str]) -> tuple[dict[str, Array], list[str]]:
    """A tub's columns, and the catalogs whose last line was cut short, as a loss of power leaves it."""
    from rl_prep.sources.files.text_json import as_columns

    records, cut = [], []
    for name in catalogs:
        with reading(name):
            *lines, last = decode(root.path(name).read_bytes().rstrip(b"\0\r\n "), name).split("\n")
            records += [json.loads(line) for line in lines if line.strip()]
            try:
                records.append(json.loads(last))
            except ValueError:
                cut.append(name)
    with reading(catalogs[0]):
        return {"_index": np.arange(len(records))} | as_arrays(as_columns(records)), cut


@dataclass(frozen=True)
class Drives(Reader):
    """A part's place is its tub's catalogs, and its rows in them."""

    def read(self, parts: Sequence[Part], wanted: Collection[str] | None) -> Iterator[Steps]:
        records, images = _records(self.root, parts[0].place[0])[0], posixpath.dirname(parts[0].file)
        for name in [name for name, values in records.items() if is_path(first_value(values))]:
            files = (value and re.split(r"[/\\]", value)[-1] for value in records[name])
            records[name] = np.array([file and f"{self.root.folder / images}/images/{file}" for file in files], object)
        for part in parts:
            rows = np.array(part.place[1])
            yield Steps(part, {name: values[rows] for name, values in records.items()}, rows=len(rows))


def _deleted(files: Files, tub: str) -> list[int]:
    """The last of the manifest's five lines lists the records that the user deleted. They stay in the catalogs."""
    name = posixpath.join(tub, "manifest.json")
    if name not in files.sizes:
        warn(f"There is no {name}, so records that were deleted from the tub are read too.")
        return []
    with reading(name):
        return [int(index) for index in json.loads(files.text(name).strip().splitlines()[-1])["deleted_indexes"]]


def _drives(files: Files, tub: str, catalogs: tuple[str, ...], by_user: bool) -> Iterator[tuple[int, ...]]:
    """The rows of each drive that no deleted record, new session or pause interrupts."""
    files.get(catalogs)
    records, cut = _records(files.root, catalogs)
    for name in cut:
        warn(f"The last line of {name} is cut short, so it is read without that line.")
    is_kept = ~np.isin(records["_index"], _deleted(files, tub))
    if "user/mode" in records and by_user and (piloted := is_kept & (records["user/mode"] != "user")).any():
        warn(
            f"Leaving out {count(int(piloted.sum()), 'record')} of {tub or 'the tub'}: a pilot drove, so user/angle "
            "is not what the car did. To read them, name other columns with --column action=A,B."
        )
        is_kept &= ~piloted
    kept = np.flatnonzero(is_kept)
    breaks = np.diff(records["_index"][kept]) != 1
    if "_session_id" in records:
        breaks |= records["_session_id"][kept][1:] != records["_session_id"][kept][:-1]
    if "_timestamp_ms" in records and len(waits := np.diff(records["_timestamp_ms"][kept])):
        breaks |= np.abs(waits) > max(_PAUSE_MS, 5 * np.median(waits))
    return (tuple(rows.tolist()) for rows in np.split(kept, np.flatnonzero(breaks) + 1) if len(rows))


def open_source(contents: Contents) -> Source | None:
    files, tubs = contents.files, defaultdict(list)
    if not (found := list(filter(_CATALOG.search, files.sizes))):
        return None
    if files.single:
        raise DataError(f"{files.label} is one file of a Donkey Car tub. Fetch the folder that holds it.")
    for name in filter(files.sizes.get, select_split(files, found, contents.options)):
        tubs[posixpath.dirname(name)].append(name)
    by_user = not set(_ACTIONS).isdisjoint(contents.options.roles.get("action", _ACTIONS))
    places = [(tuple(own), rows) for tub, own in tubs.items() for rows in _drives(files, tub, tuple(own), by_user)]
    if not places:
        raise DataError(
            f"{files.label} has no records, or only deleted or piloted ones. Check that this is the right tub."
        )
    note("An episode ends with its session, at a deleted record, and at a pause in the recording.")
    stated = {"alignment": "from", "bounds": "whole", "gaps": "ignore", "columns.action": _ACTIONS}
    return Source(
        title="Donkey Car tub",
        files=files,
        reader=Drives(files.root),
        parts=[Part(place[0][0], place, id) for id, place in enumerate(places)],
        mapping=Mapping().offer(stated | {"columns.time": ("_timestamp_ms",)}, "format"),
        listed=True,
        listing=lambda part: [part.file],
        extras=r"\.catalog(_manifest)?$|(^|/)images/",
    )
