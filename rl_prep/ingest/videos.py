"""Copying videos into the store as they are, and finding the frame of each row in them."""

import posixpath
from collections.abc import Mapping
from functools import partial

import msgspec
import numpy as np

from rl_prep.core.arrays import Array, Size
from rl_prep.core.episodes import Episodes
from rl_prep.core.errors import DataError
from rl_prep.core.messages import count, listing
from rl_prep.core.progress import warn
from rl_prep.disk import video
from rl_prep.disk.camera import frame_runs
from rl_prep.disk.images import BadFrame
from rl_prep.disk.npy import load_array
from rl_prep.disk.specs import EXTENTS_SUFFIX, CameraSpec, VideoFile
from rl_prep.disk.workspace import Workspace
from rl_prep.ingest.frames import CopiedFrames, camera_spec
from rl_prep.ingest.results import run_tasks
from rl_prep.ingest.rows import StoreRows
from rl_prep.jobs.engine import Engine
from rl_prep.jobs.job import Job, Task
from rl_prep.sources.places.root import Root
from rl_prep.sources.readers.source import Clip, Source


class _CopiedVideo(msgspec.Struct):
    file: VideoFile
    size: Size
    tick: float  # the seconds in one unit of its time stamps


def _copy(root: Root, name: str, episode: int, stem: str, space: Workspace) -> _CopiedVideo:
    try:
        facts = video.examine(root.path(name))
    except BadFrame as problem:
        remedy = "Encode it again as MP4" if isinstance(problem, video.UnreadVideo) else "Get the file again"
        raise DataError(
            f"Cannot read {name}, the video of episode {episode}: {problem}. {remedy}, or use --episodes."
        ) from None
    file = stem + posixpath.splitext(name)[1]
    space.copy(file, root.path(name))
    index = space.save(f"{stem}.index.npy", facts.index)
    extents = space.save(stem + EXTENTS_SUFFIX, facts.extents)
    spec = VideoFile(
        file=file, count=len(facts.index), index=index, extents=extents, source=name, orientation=facts.orientation
    )
    return _CopiedVideo(spec, facts.size, facts.tick)


def _frame_at(times: Array, seconds: float) -> int:
    """The nearest frame. Flooring would often give the one before, because the stated times are rounded."""
    if len(times) < 2:
        return int(seconds > 0)
    beyond = np.append(times, 2 * times[-1] - times[-2])
    return int(((beyond[:-1] + beyond[1:]) / 2).searchsorted(seconds))


def _first_frames(times: Array, clips: Mapping[int, Clip]) -> dict[int, int]:
    """Where each episode of one video starts."""
    return {
        episode: clip.first_frame if clip.start is None else _frame_at(times, clip.start)
        for episode, clip in clips.items()
    }


def _gaps(times: Array, firsts: Mapping[int, int], lengths: Mapping[int, int]) -> list[str]:
    """The first place in each episode where a frame comes over one and a half usual intervals after the last."""
    intervals = np.diff(times)
    if not len(intervals):
        return []
    late = np.flatnonzero(intervals > 1.5 * np.quantile(intervals, 0.5, method="lower")) + 1
    places = []
    for episode, first in firsts.items():
        after = late[late.searchsorted(first, side="right") :]
        if len(after) and after[0] < first + lengths[episode]:
            places.append(f"episode {episode} before step {after[0] - first}")
    return places


def _warn_of_gaps(camera: str, places: list[str]) -> None:
    if places:
        warn(
            f"The video of {camera!r} has a gap in its time stamps in {listing(places)}. Each row gets the next frame, "
            "so if the recorder dropped frames there, the later rows show later moments. Repair the video, or leave "
            "such episodes out with --episodes."
        )


def _check_lengths(
    name: str,
    times: Array,
    firsts: Mapping[int, int],
    clips: Mapping[int, Clip],
    lengths: Mapping[int, int],
    metadata: str,
) -> None:
    """Each episode of one video must fit before its own end, the next episode and the video's end."""
    ordered = sorted(firsts, key=firsts.__getitem__)
    for episode, limit in zip(ordered, [*(firsts[other] for other in ordered[1:]), len(times)], strict=True):
        stop = clips[episode].stop
        room = min(limit, len(times), len(times) if stop is None else _frame_at(times, stop)) - firsts[episode]
        if room < lengths[episode]:
            gaps = _gaps(times, {episode: firsts[episode]}, {episode: room})
            cause = f"Its time stamps have a gap in {gaps[0]}. " if gaps else ""
            raise DataError(
                f"The video is too short for episode {episode}: it has {lengths[episode]} rows, but only "
                f"{max(room, 0)} frames in {name}. {cause}"
                f"Repair the video or its times in {metadata}, or leave the episode out with --episodes."
            )


def _warn_of_unused_frames(camera: str, episodes: list[int]) -> None:
    if episodes:
        warn(
            f"{camera!r} has more frames than rows in {count(len(episodes), 'episode')} ({listing(episodes)}). "
            "The frames at the end go unused."
        )


def _write_camera(job: Job, engine: Engine, source: Source, episodes: Episodes, camera: str) -> CameraSpec:
    number, clips = source.reader.layout.cameras.index(camera), source.clips[camera]
    lengths = dict(zip(episodes.ids.tolist(), episodes.lengths.tolist(), strict=True))
    videos: dict[str, dict[int, Clip]] = {}
    for episode in lengths:
        videos.setdefault(clips[episode].file, {})[episode] = clips[episode]
    tasks = [
        Task(
            f"video-{number}-file-{part}",
            source.files.sizes.get(name, 0),
            partial(_copy, source.reader.root, name, min(inside), f"frames/{number}/{part:05d}"),
        )
        for part, (name, inside) in enumerate(videos.items())
    ]
    copies = run_tasks(job, engine, f"Copying {camera}", "B", tasks, _CopiedVideo)
    frames: dict[int, int] = {}
    gaps: list[str] = []
    offset, longer, untrimmed = 0, [], source.lengths or lengths
    for copy, (name, inside) in zip(copies, videos.items(), strict=True):
        stamps = load_array(job.space.root / copy.file.index)["pts"]
        times = (stamps - stamps[:1]) * copy.tick
        firsts = _first_frames(times, inside)
        _check_lengths(name, times, firsts, inside, lengths, source.metadata)
        gaps += _gaps(times, firsts, lengths)
        frames |= {episode: offset + first for episode, first in firsts.items()}
        offset += copy.file.count
        longer += [episode for episode in inside if clips[episode].whole_file and copy.file.count > untrimmed[episode]]
    _warn_of_gaps(camera, gaps)
    _warn_of_unused_frames(camera, longer)
    table = frame_runs(episodes.starts, np.array([frames[episode] for episode in lengths]), episodes.lengths)
    files = [CopiedFrames(copy.file, [(3, *copy.size)]) for copy in copies]
    return camera_spec(camera, job.space.save(f"frames/{number}/rows.npy", table), files)


def write_videos(job: Job, engine: Engine, source: Source, rows: StoreRows) -> dict[str, CameraSpec]:
    return {camera: _write_camera(job, engine, source, rows.episodes, camera) for camera in source.clips}
