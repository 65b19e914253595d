"""Telling from their names which videos belong to which table, and which camera each shows."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from rl_prep.core.errors import DataError
from rl_prep.core.messages import listing
from rl_prep.sources.account import VIDEO_SUFFIXES
from rl_prep.sources.readers.footage.file_names import (
    CAMERA,
    EPISODE_WORDS,
    LENS_WORDS,
    SEPARATORS,
    VIEW_WORDS,
    Cameras,
    as_ids,
    path_parts,
)

Readings = Callable[[str], Iterator[tuple[str, str]]]  # the keys that a name may have, each with the rest of the name


_CONTENT = "videos?|actions?|labels?|controls?|inputs?|annotations?"
_SAYS_CONTENT = re.compile(rf"(?i)[-_. ]({_CONTENT})$|^({_CONTENT})[-_. ]")
_SAYS_NOTHING = re.compile(r"(?i)videos?|clips|mp4s?|chunk-\d+")
_SPLIT = re.compile(r"(?i)train(ing)?|test|val|valid|validation|eval|data")
_EPISODE_NUMBER = re.compile(rf"(?i)(?<![a-z])(?:{EPISODE_WORDS}|run)[-_ =]?(\d{{1,18}})(?!\d)")
_CAMERA_NUMBER = re.compile(rf"(?i)({LENS_WORDS})[-_ ]?\d+")
_CAMERA_WORD = rf"(?:{LENS_WORDS}|{VIEW_WORDS}|observation\.images)"
_CAMERA_PART = rf"(?:.*[-_. ])?{_CAMERA_WORD}(?![a-z]).*"
_SHOWCASE = re.compile(r"(?i)demo|preview|replay|teaser|render|sample|example|assets")


def videos_among(files: Iterable[str]) -> list[str]:
    return [name for name in files if name.lower().endswith(VIDEO_SUFFIXES)]


def parts(name: str) -> list[str]:
    """The folders, and last the file's name without its suffixes or a word such as `_actions`."""
    *folders, stem = path_parts(name)
    return [*folders, _SAYS_CONTENT.sub("", stem, count=1)]


def _whole_name(name: str) -> Iterator[tuple[str, str]]:
    yield parts(name)[-1], ""


def _in_name(video: str) -> Iterator[tuple[str, str]]:
    """A table's name may be the video's, its start or its end, or the name of its folder."""
    *folders, stem = parts(video)
    gaps = list(re.finditer(r"[-_. ]+", stem))
    yield stem, ""
    yield from ((stem[: gap.start()], stem[gap.end() :]) for gap in reversed(gaps))
    yield from ((stem[gap.end() :], stem[: gap.start()]) for gap in gaps)
    yield from ((folder, stem) for folder in reversed(folders))


def _number(name: str) -> Iterator[tuple[str, str]]:
    """The episode's number: one that is called so, else the only one in the file's name or its folder's."""
    *folders, stem = parts(name)
    folder = folders[-1] if folders and not _SAYS_NOTHING.fullmatch(folders[-1]) else ""
    if found := _EPISODE_NUMBER.search(stem):
        yield str(int(found[1])), stem.replace(found[0], "")
    elif found := _EPISODE_NUMBER.search("/".join(folders)) or re.fullmatch(r"(\d{1,18})", folder):
        yield str(int(found[1])), stem
    elif found := re.fullmatch(r"\D*(\d{1,18})\D*", _CAMERA_NUMBER.sub("", stem)):
        yield str(int(found[1])), re.sub(rf"(?<![a-zA-Z\d]){found[1]}(?!\d)|{found[1]}$", "", stem, count=1)


def _own_folder(table: str) -> Iterator[tuple[str, str]]:
    yield ["", *parts(table)][-2], ""


def _in_folder(video: str) -> Iterator[tuple[str, str]]:
    *folders, stem = parts(video)
    if not _SHOWCASE.search(video) or _EPISODE_NUMBER.search(video):
        yield from ((folder, stem) for folder in reversed(folders))
        if all(map(_SAYS_NOTHING.fullmatch, folders)):
            yield "", stem


# Ways to pair, each as the readings of a table's name and those of a video's.
SAME_NAME: tuple[Readings, Readings] = (_whole_name, _whole_name)
BY_NAME: tuple[Readings, Readings] = (_whole_name, _in_name)
BY_NUMBER: tuple[Readings, Readings] = (_number, _number)
BY_FOLDER: tuple[Readings, Readings] = (_own_folder, _in_folder)


def _likeliest(tables: list[str]) -> list[str]:
    """A JSON file beside another table is nearly always about the recording, not its steps."""
    tables = [name for name in tables if not name.lower().endswith(".json")] or tables
    return [name for name in tables if "action" in name.lower()] or tables


def _camera(video: str, table: str, key: str, rest: str) -> str:
    own = {key, *parts(table)}
    folders = [name for name in parts(video)[:-1] if name not in own and not _SPLIT.fullmatch(name)]
    words = [name for name in folders if not name.isdigit() and not _EPISODE_NUMBER.search(name)]
    words = [word for word in (*words, rest.strip(SEPARATORS)) if word and not _SAYS_NOTHING.fullmatch(word)]
    return ".".join(words) or CAMERA


def pair(videos: Sequence[str], tables: Sequence[str], way: tuple[Readings, Readings]) -> dict[str, Cameras]:
    """The videos of each table that has some. A video in a folder such as test/ never goes to a table in train/."""
    known = {part for table in tables for part in parts(table) if not _SAYS_NOTHING.fullmatch(part)}
    index: dict[tuple[str, str | None], list[str]] = defaultdict(list)
    for table in tables:
        for key, _ in way[0](table):
            for part in {None, *parts(table)}:
                index[key, part].append(table)
    paired: dict[str, Cameras] = defaultdict(dict)
    for video in videos:
        shared = known.intersection(parts(video)[:-1])
        for key, rest in way[1](video):
            near = min((index.get((key, part), []) for part in (None, *shared)), key=len)
            found = _likeliest([table for table in near if shared.issubset(parts(table))])
            if len(found) > 1 and way in (SAME_NAME, BY_NAME):
                raise DataError(f"{video} fits each of {listing(found, 3)}. Leave out all but one with --ignore.")
            if len(found) == 1:
                other = paired[found[0]].setdefault(_camera(video, found[0], key, rest), video)
                if other != video:
                    raise DataError(f"Both {other} and {video} fit {found[0]}. Leave one out with --ignore.")
                break
    return _with_one_camera(paired)


def _with_one_camera(paired: dict[str, Cameras]) -> dict[str, Cameras]:
    """Where no table has two videos, what differs in their names is not a camera."""
    labels = {camera for cameras in paired.values() for camera in cameras}
    if len(labels) > 1 and all(len(cameras) == 1 for cameras in paired.values()):
        return {table: {CAMERA: video} for table, cameras in paired.items() for video in cameras.values()}
    return dict(paired)


def _without_camera(video: str) -> tuple[str, str]:
    *folders, stem = parts(video)
    if found := re.fullmatch(rf"(?i)(.*?\d)[-_. ]((?=\D){_CAMERA_PART})", stem):
        return "/".join([*folders, found[1]]), found[2]
    cameras = [part for part in (*folders, stem) if re.fullmatch(_CAMERA_PART, part, re.IGNORECASE)][-1:]
    return "/".join(part for part in (*folders, stem) if part not in cameras), next(iter(cameras), CAMERA)


def alone(videos: Sequence[str]) -> list[Cameras]:
    """Videos without tables, as episodes. Those that differ only in a word such as `wrist` or `cam1` are one."""
    episodes: dict[str, Cameras] = defaultdict(dict)
    for video in videos:
        episode, camera = _without_camera(video)
        episodes[episode][camera] = video
    most = max(map(len, episodes.values()))
    cameras = {camera for each in episodes.values() for camera in each}
    if 1 < most == len(cameras) and sum(map(len, episodes.values())) == len(videos):
        return list(episodes.values())
    return [{CAMERA: video} for video in videos]


def file_ids(files: Sequence[str]) -> list[int]:
    """The numbers in names such as episode_12.mp4, else running numbers."""
    numbers = [next((int(number) for number, _ in _number(name)), None) for name in files]
    return as_ids(numbers) or list(range(len(files)))
