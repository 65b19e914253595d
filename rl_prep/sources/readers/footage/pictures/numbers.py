"""Checking that an episode's pictures follow each other, and that its cameras agree."""

import posixpath
from collections.abc import Mapping, Sequence
from itertools import pairwise

from rl_prep.core.errors import DataError
from rl_prep.core.messages import count, listing
from rl_prep.core.progress import warn
from rl_prep.sources.readers.footage.pictures.episodes import PictureEpisode
from rl_prep.sources.readers.footage.pictures.names import split_stem

_TIMES = 10**9  # from here on, a number is a time stamp
_REMEDY = "or leave the episode out with --episodes"


def _numbers(files: Sequence[str]) -> list[int]:
    splits = (split_stem(posixpath.splitext(posixpath.basename(name))[0]) for name in files)
    return [split[2] for split in splits if split]


def _counts_up(files: Sequence[str], numbers: Sequence[int]) -> bool:
    """Whether the numbers go up by one. Time stamps and even strides pass, but a gap or a repeat is refused."""
    strides = [after - before for before, after in pairwise(numbers)]
    least = min(strides, default=1)
    if least == 0:
        at = strides.index(0)
        raise DataError(f"{files[at]} and {files[at + 1]} have the same number. Leave one out with --ignore.")
    is_counter = all(stride % least == 0 for stride in strides) and (least == 1 or numbers[0] < _TIMES)
    if is_counter and (gaps := [at for at, stride in enumerate(strides) if stride != least]):
        at = gaps[0]
        raise DataError(
            f"There is a gap in the numbers: {files[at + 1]} follows {files[at]}, and {numbers[at] + least} is "
            f"missing. Restore it, give each stretch a folder of its own, {_REMEDY}."
        )
    return least == 1 and (bool(strides) or numbers[0] < _TIMES)


def _check_cameras(episode: PictureEpisode, cameras: Sequence[str]) -> None:
    first, *others = cameras
    sizes = {camera: len(episode.pictures.get(camera, ())) for camera in cameras}
    for camera in others:
        if sizes[camera] != sizes[first]:
            raise DataError(
                f"{episode.folder} has {count(sizes[first], 'picture')} of the camera {first!r}, but {sizes[camera]} "
                f"of {camera!r}. Repair that, choose cameras with --camera, {_REMEDY}."
            )
    if not sizes[first]:
        raise DataError(f"{episode.folder} has no pictures of the camera {first!r}. Choose another, {_REMEDY}.")


def _counted_ranges(episode: PictureEpisode) -> tuple[list[tuple[int, int]], bool]:
    """The first and last number of each series of files that counts up, and whether another series does not."""
    stepwise = [table for table in episode.tables if len(table) >= max(episode.length - 1, 2)]
    ranges, firsts, is_uneven = [], {}, False
    for files in (*episode.pictures.values(), *stepwise):
        numbers = _numbers(files)
        if numbers and _counts_up(files, numbers):
            firsts[numbers[0]] = files[0]
            ranges.append((numbers[0], numbers[-1]))
        elif len(numbers) > 1:
            is_uneven = True
    if len(firsts) > 1:
        raise DataError(
            f"The files of {episode.folder} begin at different numbers: {listing(firsts.values())}. Number them "
            f"alike, choose cameras with --camera, {_REMEDY}."
        )
    return ranges, is_uneven


def _warn_of_late_starts(ranges: Mapping[str, tuple[int, int]]) -> None:
    ordered = sorted(ranges.values())
    late = [folder for folder, (first, _) in ranges.items() if first > ordered[0][0]]
    if late and any(after[0] <= before[1] for before, after in pairwise(ordered)):  # else they are numbered through
        warn(f"The pictures of {listing(late, 3)} do not begin at {ordered[0][0]} as others do. Are some missing?")


def check_numbers(episodes: Sequence[PictureEpisode], cameras: Sequence[str]) -> None:
    """Covers the pictures, and tables that have a file for each picture."""
    uneven, ranges = [], {}
    for episode in episodes:
        _check_cameras(episode, cameras)
        counted, is_uneven = _counted_ranges(episode)
        if counted:
            ranges[episode.folder] = counted[-1]
        if is_uneven:
            uneven.append(episode.folder)
    if uneven:
        warn(
            f"The pictures' numbers in {listing(dict.fromkeys(uneven), 3)} do not go up by one. They are taken as "
            "times, and each picture as the step after the one before it."
        )
    _warn_of_late_starts(ranges)
