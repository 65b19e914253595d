"""LeRobot's cameras: which can be read, and where each episode lies in their videos."""

from rl_prep.core import names
from rl_prep.core.arrays import Json
from rl_prep.core.errors import DataError
from rl_prep.core.messages import listing
from rl_prep.sources.account import leave_out
from rl_prep.sources.episodes import TimedClip
from rl_prep.sources.files.errors import examined
from rl_prep.sources.formats.lerobot_meta import Meta, template_pattern
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.places.base import Files


def video_files(files: Files, meta: Meta, camera: str) -> list[str]:
    return list(filter(template_pattern(meta.video_path, video_key=camera).fullmatch, files.sizes))


def unusable_cameras(files: Files, meta: Meta, options: FetchOptions) -> list[str]:
    """Cameras that are left out with a warning, unless they were asked for."""
    cameras = [name for name, feature in meta.features.items() if feature.get("dtype") in ("video", "image")]
    problems = {
        name: "has no video files"
        for name in cameras
        if meta.features[name]["dtype"] == "video" and not video_files(files, meta, name)
    }
    problems |= {
        name: "holds depth as 8-bit video, without distances" for name in cameras if meta.has_depth_in_colour(name)
    }
    chosen = [names.match(asked, cameras) for asked in (*options.roles.get("frames", ()), *options.camera)]
    for name, problem in problems.items():
        if name in chosen:
            raise DataError(
                f"The camera {name!r} {problem}. Give --camera one of: {listing(set(cameras) - set(problems))}."
            )
        leave_out("array", [name], f"it {problem}", warning=not chosen)
    return list(problems)


def _counted_clips(files: Files, meta: Meta, camera: str, episodes: dict[int, Json]) -> dict[int, TimedClip]:
    """Without file numbers or times, the episodes must fill the videos exactly, one after another."""
    videos = video_files(files, meta, camera)
    files.get(videos)
    clips, waiting = {}, iter(episodes.items())
    for name in videos:
        frames, used = len(examined(files.video(name), name, "choose another --camera").index), 0
        while used < frames and (entry := next(waiting, None)):
            clips[entry[0]] = TimedClip(name, first_frame=used)
            used += entry[1]["length"]
        if used != frames:
            raise DataError(
                f"The metadata gives no place in the videos, and the lengths up to episode {max(clips, default=0)} add "
                f"up to {used} frames where {name} has {frames}. Repair meta/episodes, or choose another --camera."
            )
    return clips


def _check_overlap(meta: Meta, camera: str, episodes: dict[int, Json], chosen: list[int]) -> None:
    """Two episodes that claim the same start in one video betray a wrong file number, also if only one is fetched."""
    claims: dict[tuple[str | None, float], int] = {}
    for episode, record in episodes.items():
        if (start := record.get(f"videos/{camera}/from_timestamp")) is not None and record["length"]:
            other = claims.setdefault((meta.path(record, camera), start), episode)
            if other != episode and (other in chosen or episode in chosen):
                raise DataError(
                    f"The metadata puts episode {other} and episode {episode} at the same place in a video of "
                    f"{camera!r}. Repair meta/episodes, or leave both out with --episodes."
                )


def episode_clips(
    files: Files, meta: Meta, episodes: dict[int, Json], chosen: list[int], camera: str
) -> dict[int, TimedClip]:
    _check_overlap(meta, camera, episodes, chosen)
    clips = {}
    for episode in chosen:
        record = episodes[episode]
        name, start = meta.path(record, camera), record.get(f"videos/{camera}/from_timestamp")
        if name is None or (meta.joined and start is None):
            clips = _counted_clips(files, meta, camera, episodes)
            break
        clips[episode] = TimedClip(name, start, record.get(f"videos/{camera}/to_timestamp"), whole_file=not meta.joined)
    for episode in chosen:
        if episode not in clips or not files.has(clips[episode].file):
            place = f" at {clips[episode].file}" if episode in clips else ""
            raise DataError(
                f"Episode {episode} has no video of {camera!r}{place}. "
                "Restore the file, or leave the episode out with --episodes."
            )
    return {episode: clips[episode] for episode in chosen}
