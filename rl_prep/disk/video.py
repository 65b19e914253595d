"""Video files, addressed by frame number. Time stamps are only used as the exact integers that the file holds."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, pairwise
from pathlib import Path

import av
import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.disk.images import BadFrame, check_size
from rl_prep.disk.orientation import orientation_of, upright_size
from rl_prep.disk.remote_file import File, Passing, Reader, RemoteFile

INDEX = np.dtype([("pts", "<i8"), ("key", "?")])

# A playlist that is named like a video could make FFmpeg open other files or addresses.
_OPTIONS = {"format_whitelist": "mov,matroska,avi", "protocol_whitelist": "file"}

_HIGH_RANGES = {16: "PQ", 18: "HLG"}  # by FFmpeg's number for the transfer function
_TONE_MAPPING = (
    "zscale=t=linear:npl=203,format=gbrpf32le,zscale=p=bt709,tonemap=mobius:desat=0,"
    "zscale=t=bt709:m=bt709:r=tv,format=yuv420p"
)


class UnreadVideo(BadFrame):
    """The video may well be sound, but is of a kind whose frames cannot be given exactly."""


@dataclass(frozen=True)
class VideoFacts:
    index: Array  # an INDEX record for each frame, in the order of display
    extents: Array  # [N, 2]: where the bytes that decoding each frame takes start and stop, from its key frame on
    tick: float  # the seconds in one unit of pts
    size: tuple[int, int]  # once upright
    orientation: int
    hash: str | None  # of a remote file, which so is downloaded only once


class OpenVideo:
    def __init__(self, path: File, reader: Reader | None = None) -> None:
        self._reader = reader or (path.open() if isinstance(path, RemoteFile) else None)
        with self.reading(was_open=False):
            self.file = av.open(self._reader or str(path), "r", options=_OPTIONS)
        videos = self.file.streams.video
        if not videos or videos[0].codec_context is None:
            with self.file:
                raise UnreadVideo("FFmpeg has no decoder for its codec" if videos else "the file has no video stream")
        self.stream = videos[0]
        self.stream.codec_context.thread_count = 1  # the callers already run one decoder a core

    @contextmanager
    def reading(self, was_open: bool = True) -> Iterator[None]:
        """Gives FFmpeg's errors in our words. A download that failed is never taken for damage, or for the end."""
        with self._reader.checked() if self._reader else nullcontext():
            try:
                yield
            except av.FFmpegError as error:
                raise _problem_of(error, was_open) from None


@contextmanager
def _opened(path: File, reader: Reader | None = None) -> Iterator[tuple[av.container.InputContainer, av.VideoStream]]:
    video = OpenVideo(path, reader)
    with video.reading(), video.file:
        yield video.file, video.stream


def _problem_of(error: av.FFmpegError, was_open: bool) -> BadFrame:
    if isinstance(error, av.InvalidDataError | av.EOFError):
        return BadFrame(f"the video is damaged ({error.strerror})" if was_open else "it is cut short, or is no video")
    if error.errno == errno.EINVAL and not was_open:  # how FFmpeg refuses a format that is not on the list
        return UnreadVideo("it is not in an MP4, MOV, Matroska, WebM or AVI container")
    return BadFrame(f"FFmpeg cannot read it ({error.strerror})")


def may_misplace_frames(file: av.container.InputContainer) -> bool:
    """AVI holds no time stamps. FFmpeg makes them up, and with B-frames it is right only for some codecs."""
    return file.format.name == "avi" and file.streams.video[0].codec_context.has_b_frames


@lru_cache(1024)
def _check_order(path: File, version: object, most: int | None) -> None:
    """Decode up to `most` frames, whose time stamps must rise. `version` tells a file from one that replaced it."""
    with _opened(path) as (file, stream):
        stamps = (frame.pts or 0 for frame in islice(file.decode(stream), most))
        if any(later <= earlier for earlier, later in pairwise(stamps)):
            raise UnreadVideo("it has B-frames in an AVI container, which does not say in what order they are shown")


def check_order(path: File, most: int | None) -> None:
    _check_order(path, ((status := path.stat()).st_size, status.st_mtime_ns) if isinstance(path, Path) else None, most)


def _orientation(path: File) -> int:
    """PyAV shows a video's display matrix only on its decoded frames."""
    matrix = None
    with _opened(path) as (file, stream), suppress(av.InvalidDataError):  # damage is reported with its row, later
        if (first := next(file.decode(stream), None)) is not None:
            matrix = first.side_data.get("DISPLAYMATRIX")
    orientation = 1 if matrix is None else orientation_of(np.frombuffer(bytes(matrix), np.int32).tolist())
    if orientation is None:
        raise UnreadVideo("it is tagged as turned by an angle that is no multiple of 90 degrees")
    return orientation


def _check_tones(stream: av.VideoStream) -> None:
    if curve := _HIGH_RANGES.get(stream.codec_context.color_trc):
        raise UnreadVideo(
            f"it is HDR video ({curve}), whose frames would come out dim and pale unless their tones are mapped, as by "
            f"`ffmpeg -i IN -vf {_TONE_MAPPING} -fps_mode passthrough OUT.mp4` with an FFmpeg that has zscale"
        )


def key_frames(index: Array) -> Array:
    """The numbers of the frames at which decoding can start."""
    return np.flatnonzero(index["key"] | (np.arange(len(index)) == 0))


def _extents(table: Array) -> Array:
    keys = key_frames(table)
    starts = table["start"][keys].repeat(np.diff(keys, append=len(table)))
    return np.stack([starts, np.maximum.accumulate(table["start"] + table["size"])], 1)


def examine(path: File) -> VideoFacts:
    """List a video's frames. All but the first are decoded only where their order is in doubt."""
    passing = Passing(path) if isinstance(path, RemoteFile) else None
    with _opened(path, passing) as (file, stream):
        stored_size = stream.codec_context.height, stream.codec_context.width
        check_size(*stored_size)
        _check_tones(stream)
        if may_misplace_frames(file):
            check_order(path, None)
        packets = (packet for packet in file.demux(stream) if packet.size and not packet.is_discard)
        frames = [
            (packet.pts, packet.is_keyframe, packet.pos or 0, packet.size)
            for packet in packets
            if not packet.is_corrupt
        ]
        if len(frames) != len({pts for pts, *_ in frames if pts is not None}):
            raise UnreadVideo("its frames lack distinct time stamps")
        orientation = _orientation(path)
        size = upright_size(stored_size, orientation)
        table = np.array(sorted(frames), [*INDEX.descr, ("start", "<i8"), ("size", "<i8")])
        index = table[["pts", "key"]].astype(INDEX)
        tick = float(stream.time_base or 0)
        return VideoFacts(index, _extents(table), tick, size, orientation, passing.hash() if passing else None)
