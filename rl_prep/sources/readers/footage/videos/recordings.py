"""The episodes that videos and their tables make up: their ids, and their frames held against their steps."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from rl_prep.core import names
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import count, listing
from rl_prep.core.progress import track, warn
from rl_prep.disk.images import BadFrame
from rl_prep.jobs.engine import Threads
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.places.base import Files
from rl_prep.sources.readers.footage.file_names import Cameras, as_ids
from rl_prep.sources.readers.footage.frame_counts import fits, mismatch
from rl_prep.sources.readers.footage.videos.names import file_ids
from rl_prep.sources.readers.footage.videos.scan import Span
from rl_prep.sources.readers.source import Clip


@dataclass
class Recording:
    """An episode."""

    videos: Cameras
    spans: list[Span] = field(default_factory=list)
    id: int = 0
    steps: int | None = None  # None where only the video tells
    first_frame: int = 0  # these two are for a video that holds several episodes
    steps_after: int = 0
    frames: int = 0


def own_id(span: Span) -> int | None:
    return int(span.label) if span.label and re.fullmatch(r"\d{1,18}", span.label) else None


def gather(spans: list[Span], has_documents: bool) -> list[Recording]:
    found: dict[object, Recording] = {}
    for span in spans:
        table = span.table if has_documents or not span.videos else None
        key = table, span.label, span.part, tuple(span.videos.values())
        found.setdefault(key, Recording(span.videos)).spans.append(span)
    return list(found.values())


def give_ids(recordings: list[Recording], tables: list[str]) -> bool:
    """The tables' own numbers, else those of the files, else running ones. Says whether they are the tables' own."""
    own = as_ids([own_id(each.spans[0]) for each in recordings])
    files, by_file = [each.spans[0].table for each in recordings], dict(zip(tables, file_ids(tables), strict=True))
    ids = own or as_ids([by_file[name] for name in files]) or range(len(files))
    for recording, number in zip(recordings, ids, strict=True):
        recording.id = number
    return own is not None


def place_in_videos(recordings: list[Recording]) -> None:
    """Count the rows of step tables. Episodes that share a video follow each other in it."""
    totals: Counter[str] = Counter()
    shown = [(each, next(iter(each.videos.values()))) for each in recordings if each.videos]
    for recording, video in shown:
        recording.steps, recording.first_frame = sum(each.rows for each in recording.spans), totals[video]
        totals[video] += recording.steps
    for recording, video in shown:
        recording.steps_after = totals[video] - recording.first_frame - (recording.steps or 0)
        first, last = recording.spans[0].place, recording.spans[-1].place
        if recording.steps != totals[video] and last - first >= len(recording.spans):
            raise DataError(
                f"{video} holds several episodes, but their rows alternate in {recording.spans[0].table}. Put the "
                "rows in the order of the frames."
            )


def _measure(files: Files, name: str) -> tuple[int, float | None]:
    """A video's number of frames, and its frame rate."""
    from rl_prep.disk import video  # av takes a while to import

    try:
        facts = video.examine(files.root.path(name))
    except BadFrame as problem:
        remedy = "Encode it again as MP4" if isinstance(problem, video.UnreadVideo) else "Get the file again"
        raise DataError(f"Cannot read {name}: {problem}. {remedy}, or leave it out with --ignore.") from None
    if not len(facts.index):
        raise DataError(f"{name} has no frames. Get the file again, or leave it out with --ignore.")
    intervals = np.diff(facts.index["pts"]) * facts.tick
    usual = intervals[intervals <= 1.5 * np.median(intervals)] if intervals.any() else intervals
    return len(facts.index), round(float(1 / usual.mean()), 3) if usual.any() else None


def _own_frames(recording: Recording, counts: dict[str, int]) -> int:
    """`counts` has the frames in each of the episode's videos."""
    (first, frames), *others = counts.items()
    if recording.steps is not None:
        steps = recording.first_frame + recording.steps + recording.steps_after
        for video, found in counts.items():
            if not fits(found, steps):
                raise mismatch(video, found, "frame", recording.spans[0].table, count(steps, "step"))
    for video, found in others:
        if found != frames:
            raise DataError(
                f"{first} has {count(frames, 'frame')}, but {video} of the same episode has {found:,}. Repair either, "
                "choose one with --camera, or leave the episode out with --episodes."
            )
    return recording.steps if recording.steps and recording.steps_after else frames - recording.first_frame


def count_frames(files: Files, recordings: list[Recording], cameras: list[str], workers: int | None) -> float | None:
    """Download the videos, fill in each episode's frames, and give the frame rate if they agree on one."""
    for recording in recordings:
        if missing := [camera for camera in cameras if camera not in recording.videos]:
            raise DataError(
                f"Episode {recording.id} has {listing(recording.videos.values(), 3)}, but no video of {missing[0]!r}. "
                "Restore the file, choose other cameras with --camera, or leave the episode out with --episodes."
            )
    videos = list(dict.fromkeys(each.videos[camera] for each in recordings for camera in cameras))
    files.get(videos)
    with track("Counting frames", len(videos) if len(videos) > 1 else 0, "files") as advance:
        results = Threads(workers).map([(partial(_measure, files, name), 1) for name in videos], advance)
    measured = dict(zip(videos, results, strict=True))
    for recording in recordings:
        own = (recording.videos[camera] for camera in cameras)
        recording.frames = _own_frames(recording, {video: measured[video][0] for video in own})
    rates = sorted(rate for _, rate in results if rate)
    if rates and rates[-1] > 1.05 * rates[0]:
        warn(f"The videos have from {rates[0]:g} to {rates[-1]:g} frames a second, so no rate is kept without --fps.")
        return None
    return rates[len(rates) // 2] if rates else None


def chosen_cameras(cameras: list[str], options: FetchOptions) -> list[str]:
    found = {name: names.match(name, cameras) for name in options.cameras}
    if unknown := [name for name in found if not found[name]]:
        raise OptionError(f"The source has no video of {unknown[0]!r}. Give --camera one of: {listing(cameras, 100)}.")
    return list(dict.fromkeys(filter(None, found.values()))) or cameras


def clips(recordings: list[Recording], cameras: list[str]) -> dict[str, dict[int, Clip]]:
    return {
        camera: {each.id: Clip(each.videos[camera], first_frame=each.first_frame) for each in recordings}
        for camera in cameras
    }
