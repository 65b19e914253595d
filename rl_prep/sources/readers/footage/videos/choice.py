"""The episodes and cameras that the options ask for, with their frames counted and held against their steps."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from rl_prep.core import names
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import count, listing
from rl_prep.core.progress import track, warn
from rl_prep.disk.images import BadFrame
from rl_prep.jobs.engine import Threads
from rl_prep.sources.account import leave_out
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.places.base import Files
from rl_prep.sources.readers.footage.frame_counts import fits, mismatch
from rl_prep.sources.readers.footage.videos.recordings import Recording
from rl_prep.sources.readers.source import Clip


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


def _check_cameras(recordings: list[Recording], cameras: list[str]) -> None:
    for recording in recordings:
        if missing := [camera for camera in cameras if camera not in recording.videos]:
            raise DataError(
                f"Episode {recording.id} has {listing(recording.videos.values(), 3)}, but no video of {missing[0]!r}. "
                "Restore the file, choose other cameras with --camera, or leave the episode out with --episodes."
            )


def _common_rate(rates: list[float]) -> float | None:
    if rates and rates[-1] > 1.05 * rates[0]:
        warn(f"The videos have from {rates[0]:g} to {rates[-1]:g} frames a second, so no rate is kept without --fps.")
        return None
    return rates[len(rates) // 2] if rates else None


def _count_frames(files: Files, recordings: list[Recording], cameras: list[str], workers: int | None) -> float | None:
    """Download the videos, fill in each episode's frames, and give the frame rate if they agree on one."""
    _check_cameras(recordings, cameras)
    videos = list(dict.fromkeys(each.videos[camera] for each in recordings for camera in cameras))
    files.get(videos)
    with track("Counting frames", len(videos) if len(videos) > 1 else 0, "files") as advance:
        results = Threads(workers).map([(partial(_measure, files, name), 1) for name in videos], advance)
    measured = dict(zip(videos, results, strict=True))
    for recording in recordings:
        own = (recording.videos[camera] for camera in cameras)
        recording.frames = _own_frames(recording, {video: measured[video][0] for video in own})
    return _common_rate(sorted(rate for _, rate in results if rate))


def _chosen_cameras(cameras: list[str], options: FetchOptions) -> list[str]:
    found = {name: names.match(name, cameras) for name in options.cameras}
    if unknown := [name for name in found if not found[name]]:
        raise OptionError(f"The source has no video of {unknown[0]!r}. Give --camera one of: {listing(cameras, 100)}.")
    return list(dict.fromkeys(filter(None, found.values()))) or cameras


@dataclass(frozen=True)
class Choice:
    recordings: list[Recording]
    found_cameras: list[str]
    cameras: list[str]  # those to keep
    fps: float | None

    @property
    def clips(self) -> dict[str, dict[int, Clip]]:
        return {
            camera: {each.id: Clip(each.videos[camera], first_frame=each.first_frame) for each in self.recordings}
            for camera in self.cameras
        }


def choose_videos(files: Files, recordings: list[Recording], options: FetchOptions) -> Choice:
    chosen = [recordings[at] for at in options.choose([each.id for each in recordings])]
    found = list(dict.fromkeys(camera for each in chosen for camera in each.videos))
    cameras = _chosen_cameras(found, options)
    used = {each.videos.get(camera) for each in chosen for camera in cameras}
    unused = (video for each in recordings for video in each.videos.values() if video not in used)
    leave_out("file", unused, "not of the chosen episodes and cameras", warning=False)
    return Choice(chosen, found, cameras, _count_frames(files, chosen, cameras, options.workers))
