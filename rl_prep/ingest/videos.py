"""Copying or linking videos into the store as they are, and finding the frame of each row in them."""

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
from rl_prep.core.ranges import firsts_of
from rl_prep.disk.manifest import FileEntry, digest, hash_file
from rl_prep.disk.npy import load_array
from rl_prep.disk.remote_file import File, RemoteFile
from rl_prep.disk.runs import frame_runs
from rl_prep.disk.specs import EXTENTS_SUFFIX, CameraSpec, VideoFile
from rl_prep.disk.workspace import Workspace
from rl_prep.ingest.frames import CopiedFrames, camera_spec
from rl_prep.ingest.reading import Reading
from rl_prep.ingest.rows import StoreRows
from rl_prep.ingest.scratch import ScratchTable
from rl_prep.jobs.engine import Engine
from rl_prep.jobs.job import Job, Task
from rl_prep.sources.episodes import TimedClip
from rl_prep.sources.files.errors import examined
from rl_prep.sources.questions import Answer, Asked, Question


class _CopiedVideo(msgspec.Struct):
    file: VideoFile
    size: Size
    tick: float  # the seconds in one unit of its time stamps
    linked: FileEntry | None = None


def _copy(video: File, name: str, episode: int, stem: str, how: str, space: Workspace) -> _CopiedVideo:
    facts = examined(video, f"{name}, the video of episode {episode}", "use --episodes")
    file, linked = stem + posixpath.splitext(name)[1], None
    if isinstance(video, RemoteFile):
        linked = FileEntry(video.size, str(facts.hash))
    elif how == "link":
        linked = FileEntry(video.stat().st_size, hash_file(video))
    else:
        (space.share if how == "share" else space.copy)(file, video)
    index = space.save(f"{stem}.index.npy", facts.index)
    extents = space.save(stem + EXTENTS_SUFFIX, facts.extents)
    spec = VideoFile(
        file=file, count=len(facts.index), index=index, extents=extents, source=name, orientation=facts.orientation
    )
    return _CopiedVideo(spec, facts.size, facts.tick, linked)


def _frame_at(times: Array, seconds: float) -> int:
    """The nearest frame. Flooring would often give the one before, because the stated times are rounded."""
    if len(times) < 2:
        return int(seconds > 0)
    beyond = np.append(times, 2 * times[-1] - times[-2])
    return int(((beyond[:-1] + beyond[1:]) / 2).searchsorted(seconds))


def _first_frames(times: Array, clips: Mapping[int, TimedClip]) -> dict[int, int]:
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


def _ask_about_gaps(camera: str, places: list[str]) -> None:
    if places:
        problem = (
            f"The video of {camera!r} has a gap in its time stamps in {listing(places)}. If the recorder dropped "
            "frames there, the later rows would show later moments. Repair the video, or leave such episodes out with "
            "--episodes."
        )
        raise Asked(Question(problem, [Answer("No frame is lost, so each row has the next one", {"gaps": "ignore"})]))


def _check_lengths(
    name: str, times: Array, firsts: Mapping[int, int], clips: Mapping[int, TimedClip], lengths: Mapping[int, int]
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
                f"Repair the video or its times in meta/episodes, or leave the episode out with --episodes."
            )


def _warn_of_unused_frames(camera: str, episodes: list[int]) -> None:
    if episodes:
        warn(
            f"{camera!r} has more frames than rows in {count(len(episodes), 'episode')} ({listing(episodes)}). "
            "The frames at the end go unused."
        )


def _copies(
    job: Job, engine: Engine, reading: Reading, camera: str, videos: Mapping[str, int], key: str
) -> list[_CopiedVideo]:
    """`videos` has an episode of each, for messages."""
    number, files = reading.layout.cameras.index(camera), reading.source.files
    how = "link" if reading.options.link else "share" if files.shares_with(job.out) else "copy"
    tasks = [
        Task(
            f"video-{number}-file-{part}",
            files.sizes.get(name, 0),
            partial(_copy, files.video(name), name, episode, f"frames/{number}/{part:05d}", how),
            digest([key, name, reading.options.link]),
        )
        for part, (name, episode) in enumerate(videos.items())
    ]
    label = f"{'Indexing' if reading.options.link else 'Copying'} {camera}"
    copies = msgspec.convert(job.run(engine, label, "B", tasks), list[_CopiedVideo])
    job.linked |= {copy.file.file: copy.linked for copy in copies if copy.linked}
    return copies


def _times(job: Job, copy: _CopiedVideo) -> Array:
    stamps = load_array(job.space.root / copy.file.index)["pts"]
    return np.asarray((stamps - stamps[:1]) * copy.tick)


def _by_clips(
    job: Job, engine: Engine, reading: Reading, episodes: Episodes, camera: str, key: str
) -> tuple[list[_CopiedVideo], Array]:
    """Where the metadata says which stretch of a video each episode is."""
    assert reading.source.clips
    clips = reading.source.clips(camera)
    lengths = dict(zip(episodes.ids.tolist(), episodes.lengths.tolist(), strict=True))
    videos: dict[str, dict[int, TimedClip]] = {}
    for episode in lengths:
        videos.setdefault(clips[episode].file, {})[episode] = clips[episode]
    copies = _copies(job, engine, reading, camera, {name: min(inside) for name, inside in videos.items()}, key)
    frames, gaps, offset, longer, untrimmed = dict[int, int](), list[str](), 0, [], reading.source.lengths or lengths
    for copy, (name, inside) in zip(copies, videos.items(), strict=True):
        firsts = _first_frames(times := _times(job, copy), inside)
        _check_lengths(name, times, firsts, inside, lengths)
        gaps += _gaps(times, firsts, lengths)
        frames |= {episode: offset + first for episode, first in firsts.items()}
        offset += copy.file.count
        longer += [episode for episode in inside if clips[episode].whole_file and copy.file.count > untrimmed[episode]]
    _ask_about_gaps(camera, gaps * (reading.layout.mapping.gaps != "ignore"))
    _warn_of_unused_frames(camera, longer)
    return copies, frame_runs(episodes.starts, np.array([frames[episode] for episode in lengths]), episodes.lengths)


def _by_rows(
    job: Job, engine: Engine, reading: Reading, scratch: ScratchTable, rows: StoreRows, camera: str, key: str
) -> tuple[list[_CopiedVideo], Array]:
    """Where each row came with its video and its frame."""
    numbers, frames = scratch.numbers(camera, rows.addresses, (2,)).astype(np.int64).T
    starts, episodes = firsts_of(rows.lengths), rows.episodes
    ids = episodes.ids[episodes.holding(starts)].tolist()
    videos = dict(zip(numbers.tolist(), ids, strict=True))
    copies = _copies(job, engine, reading, camera, {reading.source.videos[own]: id for own, id in videos.items()}, key)
    offsets = dict(zip(videos, np.cumsum([0, *(copy.file.count for copy in copies)]).tolist(), strict=False))
    return copies, frame_runs(starts, frames + [offsets[number] for number in numbers.tolist()], rows.lengths)


def _common_rate(job: Job, copies: list[_CopiedVideo]) -> float | None:
    intervals = (own for copy in copies if (own := np.diff(_times(job, copy))).any())
    rates = sorted(round(float(1 / own[own <= 1.5 * np.median(own)].mean()), 3) for own in intervals)
    if rates and rates[-1] > 1.05 * rates[0]:
        warn(f"The videos have from {rates[0]:g} to {rates[-1]:g} frames a second, so no rate is kept without --fps.")
        return None
    return rates[len(rates) // 2] if rates else None


def write_videos(
    job: Job, engine: Engine, reading: Reading, scratch: ScratchTable, rows: StoreRows, key: str
) -> tuple[dict[str, CameraSpec], float | None]:
    """The specs of the cameras that are video, and their frame rate where the mapping has none."""
    layout, specs, every = reading.layout, {}, []
    for camera in layout.videos:
        if camera in reading.source.filmed:
            copies, table = _by_clips(job, engine, reading, rows.episodes, camera, key)
        else:
            copies, table = _by_rows(job, engine, reading, scratch, rows, camera, key)
        name = job.space.save(f"frames/{layout.cameras.index(camera)}/rows.npy", table)
        specs[camera] = camera_spec(
            camera,
            name,
            [CopiedFrames(copy.file, [(1 if camera in layout.depths else 3, *copy.size)]) for copy in copies],
            layout,
        )
        every += copies
    return specs, None if layout.mapping.fps or reading.source.filmed else _common_rate(job, every)
