"""Writing LeRobot's videos: MP4 files whose frame n stands at exactly n / fps.

Where episodes are runs of a store's video, its packets are copied, from the key frame before each run. LeRobot seeks to
a frame's key frame and decodes on from there, so a video for which that fails is encoded, as all other frames are.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import chain, dropwhile
from typing import Any

import av
import msgspec
import numpy as np
from av.video.frame import PictureType
from av.video.reformatter import VideoReformatter

from rl_prep.core.arrays import Array
from rl_prep.core.ranges import Ranges, firsts_of, spans_of_about
from rl_prep.core.tasks import tick
from rl_prep.disk.camera import Camera
from rl_prep.disk.decoder import to_rgb
from rl_prep.disk.depth import as_stored
from rl_prep.disk.frame_files import Video
from rl_prep.disk.images import BadFrame, Loss
from rl_prep.disk.specs import DepthCode, Field
from rl_prep.disk.video import OpenVideo
from rl_prep.disk.workspace import Workspace
from rl_prep.exporting.fields import depth_code
from rl_prep.exporting.pictures import frames_of, is_whole, levels_of
from rl_prep.exporting.request import Request
from rl_prep.exporting.table import Table, folder_of

VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
CHUNK_FILES = 1000

# A key frame every 2 is LeRobot's own choice, since it reads frames at random.
# With x264's macroblock tree, the bytes depend on what fresh memory holds, at least on CPUs with AVX-512.
_COLOUR = {"g": "2", "bf": "0", "crf": "18", "preset": "veryfast", "tune": "psnr", "mbtree": "0"}
_DEPTH = {"g": "2", "bf": "0", "x265-params": "lossless=1:open-gop=0:log-level=error:pools=none"}
_COPIED = ("h264", "hevc", "av1", "vp9")
_JOINED = ("av1", "vp9")  # whose key frames start everything afresh, so that runs can follow each other in one file
_MOST_REORDERED = 16
_SMALL_PIXELS = 128 * 128  # up to here a pixel is a whole feature, so colour keeps its full resolution
_FEWEST_FILES, _FEWEST_VALUES, _MOST_VALUES = 32, 1 << 26, 1 << 33  # of an encoded file's frames

Packet = Any


class Filmed(msgspec.Struct):
    """One file. Its number is that of its first episode, so no task depends on another."""

    episodes: list[int]
    firsts: list[int]  # the frame at which each begins
    frames: int
    codec: str
    pixels: str
    loss: Loss | None = None  # None where the packets were copied
    levels: list[int] = []  # of the encoded frames, so that the statistics need not decode them again


class _Uncopyable(Exception):
    pass


def _run_of(table: Table, camera: Camera, episode: int) -> tuple[Video, int] | None:
    """The video and the first frame of an episode whose frames follow each other there, just as they are shown."""
    (file, _, places), *others = camera.stored(table.rows(table.index_of(range(episode, episode + 1))))
    if isinstance(file, Video) and is_whole(camera) and not others and (np.diff(places) == 1).all():
        return file, int(places[0])
    return None


def _encoded_together(table: Table, field: Field, episodes: Sequence[int]) -> list[list[int]]:
    values = table.lengths[episodes] * int(np.prod(field.shape))
    size = np.clip(len(table) * int(np.prod(field.shape)) // _FEWEST_FILES, _FEWEST_VALUES, _MOST_VALUES)
    return [list(episodes[start:stop]) for start, stop in spans_of_about(values, size)]


def video_groups(table: Table, field: Field) -> list[list[int]]:
    """The episodes of each task: those of one video of the store, or some that are to be encoded."""
    camera, by_video = table.set.cameras[field.stream], dict[Video | None, list[int]]()
    for episode in range(len(table.episodes)):
        run = _run_of(table, camera, episode) if "video" in camera.kinds else None
        by_video.setdefault(run[0] if run else None, []).append(episode)
    others = by_video.pop(None, [])
    return [*by_video.values(), *(_encoded_together(table, field, others) if others else [])]


def _packets(
    video: OpenVideo, numbers: dict[int, int], start: int, stamp: int, stop: int
) -> Iterator[tuple[int, Packet]]:
    """With their frames' numbers, from the key frame `start` until `stop` is reached and none is missing."""
    video.file.seek(stamp, stream=video.stream)
    packets = dropwhile(lambda own: not (own.is_keyframe and own.pts == stamp), video.file.demux(video.stream))
    key = highest = start
    for done, packet in enumerate(packets, 1):
        number = numbers.get(packet.pts, -1)  # type: ignore[arg-type]
        key = number if packet.is_keyframe else key
        if (
            number < max(key, start) or packet.is_discard or packet.is_corrupt
        ):  # it needs what lies before its key frame
            break
        yield number, packet
        if (highest := max(highest, number)) + 1 >= stop and done == highest + 1 - start:
            return
    raise _Uncopyable


def _check_key_frame(video: OpenVideo, data: bytes) -> None:
    """With intra refresh, a key frame gives no picture by itself. And other players turn one that is tagged so."""
    context = video.stream.codec_context
    frames = [*context.decode(av.Packet(data)), *context.decode(None)]
    context.flush_buffers()
    if not frames or frames[0].is_corrupt or frames[0].rotation:
        raise _Uncopyable


@contextmanager
def _mp4(space: Workspace, file: str) -> Iterator[av.container.OutputContainer]:
    with space.open(file) as sink, av.open(sink, "w", format="mp4", buffer_size=1 << 20) as container:
        yield container


def _copy(video: OpenVideo, file: Video, runs: Array, fps: int, space: Workspace, name: str) -> tuple[list[int], int]:
    """`runs` [n, 2] are frames from a key frame on. Returns where each begins in the copy, and the frames in all."""
    stamps, interval = file.index["pts"].tolist(), Fraction(1, fps)
    numbers, delay = {stamp: number for number, stamp in enumerate(stamps)}, _MOST_REORDERED * video.stream.has_b_frames
    firsts, done, last_key, tried = [], 0, int(file.keys[file.groups(runs[-1:, 1] - 1)[0]]), b""
    with _mp4(space, name) as container:
        stream = container.add_stream_from_template(video.stream, opaque=True)
        stream.time_base = interval
        for start, stop in runs.tolist():
            firsts.append(first := done)
            for number, packet in _packets(video, numbers, start, stamps[start], stop):
                if first + number - start < done - delay:
                    raise _Uncopyable
                tried = bytes(packet) if number == last_key else tried
                packet.stream, packet.time_base, packet.duration = stream, interval, 1
                packet.pts, packet.dts = first + number - start, done - delay
                container.mux_one(packet)
                done += 1
            tick(stop - start)
        _check_key_frame(video, tried)
    return firsts, done


def _runs(file: Video, firsts: Array, stops: Array) -> tuple[Array, Array]:
    """The frames [n, 2] to copy for some episodes, and the run that each episode is in."""
    order = np.argsort(firsts, kind="stable")
    starts, reached = file.keys[file.groups(firsts[order])], np.maximum.accumulate(stops[order])
    opens = np.append(True, starts[1:] > reached[:-1])
    places = np.empty(len(order), np.int64)
    places[order] = np.cumsum(opens) - 1
    return np.stack([starts[opens], reached[np.roll(opens, -1)]], 1), places


class _Filmer:
    def __init__(self, table: Table, field: Field, prefix: str, space: Workspace) -> None:
        assert table.fps
        self._table, self._field, self._prefix, self._space, self._fps = table, field, prefix, space, table.fps
        self._camera = table.set.cameras[field.stream]

    def _name(self, episodes: Sequence[int]) -> str:
        chunk, file = divmod(episodes[0], CHUNK_FILES)
        return self._prefix + VIDEO_PATH.format(video_key=self._field.name, chunk_index=chunk, file_index=file)

    def copied(self, episodes: Array) -> Iterator[Filmed]:
        """The files that could be copied."""
        found = [run for episode in episodes.tolist() if (run := _run_of(self._table, self._camera, episode))]
        if not found:
            return
        file, firsts = found[0][0], np.array([first for _, first in found])
        runs, places = _runs(file, firsts, firsts + self._table.lengths[episodes])
        video = OpenVideo(file.folder.file(file.spec.file))
        with video.file:
            codec, pixels = video.stream.codec.canonical_name, str(video.stream.codec_context.pix_fmt)
            if codec not in _COPIED or video.file.format.name == "avi":
                return
            every = np.arange(len(runs))
            for own in [every] if codec in _JOINED else every[:, None]:
                inside = np.isin(places, own)
                with suppress(_Uncopyable, BadFrame), video.reading():
                    name = self._name(held := episodes[inside].tolist())
                    begins, frames = _copy(video, file, runs[own], self._fps, self._space, name)
                    moved = (np.array(begins) - runs[own, 0])[places[inside] - own[0]]
                    yield Filmed(held, (firsts[inside] + moved).tolist(), frames, codec, pixels)

    def encoded(self, episodes: list[int]) -> Filmed:
        table, (height, width, _) = self._table, self._field.shape
        lengths = table.lengths[episodes]
        firsts = firsts_of(lengths).tolist()
        rows = table.rows(Ranges(table.starts[episodes], lengths).numbers())
        frames = frames_of(self._camera, self._field, rows)
        code = depth_code(table, self._camera) if self._camera.is_depth else None
        halves_colour = height * width > _SMALL_PIXELS and not (height % 2 or width % 2)
        pixels = "gray12le" if code else "yuv420p" if halves_colour else "yuv444p"
        with _mp4(self._space, self._name(episodes)) as container:
            stream = container.add_stream("libx265" if code else "libx264", self._fps, _DEPTH if code else _COLOUR)
            assert isinstance(stream, av.VideoStream)
            stream.height, stream.width, stream.pix_fmt, stream.codec_context.thread_count = height, width, pixels, 1
            container.start_encoding()
            meter, starts = _Meter(stream), set(firsts)
            for number, frame in enumerate(chain(frames, [None])):
                picture = None if frame is None else _picture(frame, code, number, number in starts)
                packets = stream.encode(picture)
                if not code:
                    meter.add(frame, packets)
                container.mux(packets)
                tick(1)
        return Filmed(
            episodes, firsts, len(rows), stream.codec.canonical_name, pixels, meter.loss, meter.levels.tolist()
        )


def _picture(frame: Array, code: DepthCode | None, number: int, is_key: bool) -> av.VideoFrame:
    if code:
        picture = av.VideoFrame.from_ndarray(as_stored(frame, code), "gray12le")
    else:
        picture = av.VideoFrame.from_ndarray(frame, "rgb24")
    picture.pts, picture.pict_type = number, PictureType.I if is_key else PictureType.NONE
    return picture


class _Meter:
    """Decodes each packet as it is written, and compares the frame with the one that went in."""

    def __init__(self, stream: av.VideoStream) -> None:
        self.loss, self.levels = Loss(), np.zeros(3 * 256, np.int64)
        self._decoder = av.CodecContext.create("h264", "r")
        self._decoder.extradata, self._decoder.thread_count = stream.codec_context.extradata, 1
        self._waiting, self._converter = deque[Array](), VideoReformatter()

    def add(self, frame: Array | None, packets: Sequence[Packet]) -> None:
        """None ends the video."""
        if frame is not None:
            self._waiting.append(frame)
            self.levels += levels_of(frame)
        for packet in [*packets, None] if frame is None else packets:
            for decoded in self._decoder.decode(packet):
                self.loss.add(self._waiting.popleft(), to_rgb(decoded, self._converter))


def write_videos(request: Request, split: str, field: Field, episodes: list[int], space: Workspace) -> list[Filmed]:
    filmer = _Filmer(request.tables[split], field, folder_of(split), space)
    files = list(filmer.copied(np.array(episodes)))
    done = {episode for file in files for episode in file.episodes}
    left = [episode for episode in episodes if episode not in done]
    return files + ([filmer.encoded(left)] if left else [])
