"""Telling each picture's episode, camera and number from its path alone."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache

from rl_prep.core.messages import natural
from rl_prep.disk.images import SUFFIXES
from rl_prep.sources.readers.footage.file_names import EPISODE_WORDS, LENS_WORDS, SEPARATORS, VIEW_WORDS

Parts = tuple[str, ...]
Numbered = list[tuple[int, str]]  # one camera's pictures of one episode, each with its number, in order

_ILLUSTRATION = re.compile(
    r"(?i)(^|/)(assets?|docs?)/[^/]*$|(?<![a-z])(thumb(nail)?|preview)s?(?![a-z])"
    r"|(^|/|_)(plot|fig(ure)?|chart|teaser|logo)s?(/|[-_ ]?\d[^/]*$)"
)
_NUMBER = re.compile(r"\d{4}(?:[-_:.T ]?\d\d){5}[-_.]\d{1,9}|\d{4}(?:[-_:.T ]\d\d){5}|\d{9,}\.\d{1,9}|\d+")
_EPISODE = re.compile(rf"(?i)(?<![a-z])({EPISODE_WORDS})[-_ =]?\d+")
_BEFORE_STEP = re.compile(r"(?i)(?<![a-z])(frame|step|t)[-_ ]?$")
_BEFORE_LENS = re.compile(rf"(?i)(?<![a-z])({LENS_WORDS})[-_ ]?$")
_LENS = re.compile(r"(?i)cam(era)?s?(?![a-z])|view(?![a-z])")
_CAMERA = re.compile(
    rf"{_LENS.pattern}|(?<![a-z])(rgb|depth|colou?r|images?|imgs?|frames?|wrist)(?![a-z])"
    rf"|^([-_ ]?({VIEW_WORDS}))+$"
)


def numbered_pictures(names: Iterable[str]) -> list[str]:
    """The pictures that have a number, and are not named like the illustrations of a README."""
    pictures = (name for name in names if name.lower().endswith(SUFFIXES))
    return [name for name in pictures if re.search(r"\d[^/]*$", name) and not _ILLUSTRATION.search(name)]


def _value(number: str) -> int:
    """A time stamp's fraction is given nine digits, so that .5 comes after .25."""
    whole, fraction = found.groups() if (found := re.fullmatch(r"(.{9,})[._-](\d+)", number)) else (number, "")
    return int(re.sub(r"\D", "", whole) + (fraction and fraction.ljust(9, "0")))


def split_stem(stem: str) -> tuple[str, str, int] | None:
    """What a file's name says of its episode and its camera, and its number: `ep3_cam1_007` gives ep3, cam1 and 7."""
    episode = [found[0] for found in _EPISODE.finditer(stem)]
    stem = _EPISODE.sub("", stem)
    numbers = list(_NUMBER.finditer(stem))
    free = [number for number in numbers if not _BEFORE_LENS.search(stem[: number.start()])] or numbers[-1:]
    if not free:
        return None
    step = next((number for number in free if _BEFORE_STEP.search(stem[: number.start()])), free[-1])
    before, after = _BEFORE_STEP.sub("", stem[: step.start()]), stem[step.end() :]
    if earlier := [number for number in free if number.start() < step.start()]:
        episode.append(before[: earlier[-1].end()].strip(SEPARATORS))
        before = before[earlier[-1].end() :]
    camera = "_".join(filter(None, (before.strip(SEPARATORS), after.strip(SEPARATORS))))
    return "_".join(episode), camera, _value(step[0])


def _sequences(pictures: Iterable[str]) -> dict[tuple[Parts, str], Numbered]:
    """The pictures by their folders, which an episode in the file's name counts among, and the rest of the name."""
    found: dict[tuple[Parts, str], Numbered] = defaultdict(list)
    for name in pictures:
        *folders, stem = posixpath.splitext(name)[0].split("/")
        for folder in folders:  # as in walk/walk_001.png
            stem = stem.removeprefix(f"{folder}_") if re.search(r"\d", stem.removeprefix(f"{folder}_")) else stem
        if split := split_stem(stem):
            episode, rest, number = split
            found[(*folders, episode) if episode else tuple(folders), rest].append((number, name))
    for (path, rest), numbered in list(found.items()):
        numbered.sort()
        if 2 * len(dict(numbered)) <= len(numbered):  # as in 0.jpg for the colours beside 0.png for the depth
            for number, name in found.pop((path, rest)):
                found[path, f"{rest}_{name.rpartition('.')[2]}".lstrip("_")].append((number, name))
    return found


@lru_cache(1024)
def _episode_level(path: Parts) -> int:
    """The last part that names the episode. Those below it name the camera."""
    numbered = [level for level, part in enumerate(path) if re.search(r"\d", part)]
    levels = (
        [level for level in numbered if _EPISODE.search(path[level])]
        or [level for level in numbered if not _CAMERA.search(path[level])]
        or [level for level in numbered if not _LENS.search(path[level])]
        or [level for level, part in enumerate(path) if not _CAMERA.search(part)]
    )
    return max(levels, default=-1)


def _camera_parents(lengths: Mapping[Parts, int]) -> set[Parts]:
    """The folders above the episodes that hold a folder for each camera, and not for each task or day.

    One of those is named like a camera, or else all hold the same episodes with the same, uneven lengths.
    """
    below: dict[Parts, dict[str, dict[Parts, int]]] = defaultdict(lambda: defaultdict(dict))
    for path, length in lengths.items():
        for level in range(_episode_level(path)):
            below[path[:level]][path[level]][path[level + 1 :]] = length
    parents = set()
    for parent, children in below.items():
        first, *others = children.values()
        alike = bool(others) and all(other == first for other in others) and len(set(first.values())) > 1
        shared = all(other.keys() & first.keys() for other in others)
        if alike or (shared and any(_CAMERA.search(child) and not _EPISODE.search(child) for child in children)):
            parents.add(parent)
    return parents


def _camera_names(cameras: set[Parts]) -> dict[Parts, str]:
    """Each camera goes by the parts that tell it from the others."""
    common = set.intersection(*map(set, cameras))
    names = {
        parts: ".".join([part for part in parts if part not in common] or parts[-1:]) or "image" for parts in cameras
    }
    return names if len(set(names.values())) == len(names) else {parts: "/".join(parts) or "." for parts in cameras}


def _by_camera(sequences: Mapping[tuple[Parts, str], Numbered]) -> dict[Parts, dict[Parts, Numbered]]:
    """Each path is split into the parts that name the camera, and those that name the episode."""
    parents = _camera_parents({path: len(numbered) for (path, _), numbered in sequences.items()})
    cameras: dict[Parts, dict[Parts, Numbered]] = defaultdict(dict)
    for (path, rest), numbered in sequences.items():
        own = [level for level in range(_episode_level(path) + 1) if path[:level] not in parents]
        camera = (*(part for level, part in enumerate(path) if level not in own), *filter(None, [rest]))
        cameras[camera][tuple(path[level] for level in own)] = numbered
    return cameras


def _true_cameras(cameras: Mapping[Parts, Mapping[Parts, Numbered]]) -> set[Parts]:
    """A picture or two beside many, such as goal_1.png, are no camera."""
    sizes = {camera: [len(numbered) for numbered in found.values()] for camera, found in cameras.items()}
    most = max(map(sum, sizes.values()), default=0)
    return {camera for camera, own in sizes.items() if max(own) > 2 or 2 * sum(own) > most > 1}


def sort_pictures(pictures: Iterable[str]) -> dict[Parts, dict[str, Numbered]]:
    """The pictures by episode and camera. An episode is given by the parts of the path that name it."""
    cameras = _by_camera(_sequences(pictures))
    if not (kept := _true_cameras(cameras)):
        return {}
    episodes: dict[Parts, dict[str, Numbered]] = defaultdict(dict)
    for camera, name in sorted(_camera_names(kept).items(), key=lambda pair: natural(pair[1])):
        for episode, numbered in cameras[camera].items():
            episodes[episode][name] = numbered
    return {episode: episodes[episode] for episode in sorted(episodes, key=lambda parts: natural("/".join(parts)))}
