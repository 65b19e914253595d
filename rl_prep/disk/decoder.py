"""An open video that gives any of its frames, by number."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, dropwhile
from math import inf
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, VideoReformatter

from rl_prep.core.arrays import Array
from rl_prep.disk.images import BadFrame
from rl_prep.disk.remote_file import File
from rl_prep.disk.video import OpenVideo, UnreadVideo, check_order, may_misplace_frames

_Packets = Iterator["av.Packet[Any]"]

_OPENING_FRAMES = 64
_SHORT_RUN = 16  # after more frames than this, being able to go on is worth more than the few that stopping saves
# An upper estimate of a decoder's memory: H.264 keeps up to sixteen frames, and the container a table of them all.
_BYTES_A_PIXEL, _BYTES_A_FRAME, _BYTES_BESIDES = 32, 64, 2 << 20

_AV_FOLLOWS_TAGS = int(av.__version__.partition(".")[0]) >= 17  # the release that also brought `threads`
_BT470BG, _SMPTE170M = 5, 6  # FFmpeg's two tags for the matrix of BT.601
_PLAIN_MATRICES = {0, 1, 2, 4, 5, 6, 7, 9}  # a newer av refuses the other tags, and an older one takes them for these


class Decoder:
    def __init__(self, path: File) -> None:
        self._path, self._converter = path, VideoReformatter()
        self._open()
        if may_misplace_frames(self._file):  # an older store may hold a video that `examine` refuses
            check_order(path, _OPENING_FRAMES)
        self.coming = 0  # the frame that decoding gives next
        self.is_sound = True  # whether it is open, and stands where `coming` says
        pixels = self._stream.codec_context.height * self._stream.codec_context.width
        self.size = pixels * _BYTES_A_PIXEL + self._stream.frames * _BYTES_A_FRAME + _BYTES_BESIDES

    def _open(self) -> None:
        self._video = OpenVideo(self._path)
        self._file, self._stream = self._video.file, self._video.stream
        self._frames = _sound_frames(self._stream, self._file.demux(self._stream), None)
        self._stop = inf  # the frame before which `_frames` was told to end

    def close(self) -> None:
        self.is_sound = False
        if hasattr(self, "_file"):
            self._file.close()

    __del__ = close  # PyAV's objects refer to each other, so they would keep the file open until a full collection

    def frame(self, stamps: Array, number: int, keys: Array, last: int, is_depth: bool = False) -> Array:
        """uint8 [H, W, 3], or the numbers [H, W, 1] of depth. It seeks only to go back, or to skip past a key frame.

        `keys` are the key frames up to it, and `last` is the last frame wanted before the next one.
        """
        self.is_sound, wanted, goes_on = False, int(stamps[number]), keys[-1] <= self.coming <= number
        with self._video.reading():
            frame = _reach(self._frames, wanted) if goes_on and number < self._stop else None
            if frame is None and (frame := self._seek(stamps, wanted, keys, None if goes_on else last)) is None:
                raise BadFrame(f"frame {number} of the video is damaged, or is decoded after one that is")
            pixels = _numbers(frame) if is_depth else to_rgb(frame, self._converter)
        self.coming, self.is_sound = number + 1, True
        return pixels

    def _seek(self, stamps: Array, wanted: int, keys: Array, last: int | None) -> av.VideoFrame | None:
        """Decode from ever earlier key frames. The first nearly always serves.

        A seek can land too late where frames are reordered. With intra refresh, a key frame only begins to renew the
        picture. The frames until that is done do not come out, so only an earlier start shows whether they are sound.
        """
        sources = []  # the pts of the key frames from which the wanted frame can be reached
        for key in keys[::-1]:
            self._file.seek(start := int(stamps[key]), stream=self._stream)
            packets: _Packets = self._file.demux(self._stream)
            self._stop = inf
            if last is not None and last - key < _SHORT_RUN and self._stream.codec_context.has_b_frames:
                packets, self._stop = _only_as_far_as(set(stamps[key : last + 1].tolist()), packets), last + 1
            frames = _sound_frames(self._stream, packets, start if key else None)
            if (first := next(frames, None)) is None or first.pts is None or first.pts > wanted:
                continue
            sources.append(start)
            if first.pts <= sources[0]:
                self._frames = chain([first], frames)
                return _reach(self._frames, wanted)
        self._file.close()  # the first frames of a cut video depend on hidden ones, which a seek may not find
        self._open()
        with self._video.reading():
            return _reach(self._frames, wanted)


def _only_as_far_as(stamps: set[int], packets: _Packets) -> _Packets:
    """Emptying the codec brings out its reordered frames at no cost, where going on would decode several more."""
    for packet in packets:
        yield packet
        if not packet.is_discard:
            stamps -= {packet.pts}
        if not stamps:
            return


def _unhidden(packet: "av.Packet[Any]") -> "av.Packet[Any]":
    """FFmpeg drops the frames that an edit list hides, and their damage goes unseen. A copy's frame has no pts."""
    copy = av.Packet(packet.size)
    copy.update(bytes(packet))
    return copy


def _sound_frames(stream: av.VideoStream, packets: _Packets, start: int | None) -> Iterator[av.VideoFrame]:
    """The frames in the order of display, up to the first damage. `start` is the pts of the key frame to begin at.

    FFmpeg marks a damaged frame, or leaves it out, but does not mark those that are predicted from it. B-frames among
    them come out before it does, so each frame is held until all that were decoded before it have come out sound.
    """
    if start is not None:  # a seek can land early, and damage there is of no concern
        packets = dropwhile(lambda packet: not (packet.is_keyframe and (packet.pts or 0) >= start), packets)
    awaited: dict[int, int] = {}  # the pts of each frame that has not come out sound, and its turn in decoding
    held: deque[tuple[int, av.VideoFrame]] = deque()
    failed: int | None = None  # the pts of a packet that the codec refused
    has_begun = is_damaged = False

    def decoded() -> Iterator[av.VideoFrame]:
        nonlocal failed
        for turn, packet in enumerate(packets):
            if is_damaged:
                break
            if not packet.size:  # it would empty the codec
                continue
            pts = None if packet.is_discard else packet.pts
            is_leading = start is not None and pts is not None and pts < start  # it may need what the seek skipped
            if pts is not None and not is_leading:
                awaited[pts] = turn
            try:
                yield from stream.decode(_unhidden(packet) if packet.is_discard else packet)
            except av.FFmpegError:
                if not is_leading:
                    failed = pts
                    break
        with suppress(av.FFmpegError):  # the frames that it costs stay awaited
            yield from stream.decode(None)

    for frame in decoded():
        if frame.pts is None and frame.is_corrupt:
            return
        if frame.pts not in awaited:
            continue
        if not has_begun:  # those before the first could not be decoded from here
            awaited, has_begun = {pts: turn for pts, turn in awaited.items() if pts >= frame.pts}, True
        is_sound = not frame.is_corrupt and frame.pts != failed
        is_damaged = is_damaged or not is_sound or min(awaited) < frame.pts
        if is_sound:
            turn = awaited.pop(frame.pts)
            if not is_damaged:
                held.append((turn, frame))
        while held and all(held[0][0] < turn for turn in awaited.values()):
            yield held.popleft()[1]


def _numbers(frame: av.VideoFrame) -> Array:
    if frame.format.name != "gray12le":
        raise UnreadVideo(f"depth is read from video of the pixel format gray12le, and this has {frame.format.name}")
    lines = np.frombuffer(frame.planes[0], "<u2").reshape(frame.height, -1)  # type: ignore[call-overload]
    return np.array(lines[:, : frame.width, None])


def to_rgb(frame: av.VideoFrame, converter: VideoReformatter) -> Array:
    """Convert with the matrix and the range that the frame is tagged with."""
    if _AV_FOLLOWS_TAGS:
        return converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
    grey = frame.format.name.startswith("gray")
    if frame.colorspace not in _PLAIN_MATRICES and not (grey or frame.format.is_rgb):
        raise UnreadVideo("it is tagged with a colour matrix that FFmpeg cannot turn into RGB")
    levels = ColorRange.JPEG if grey or frame.format.name.startswith("yuvj") else frame.color_range
    # An older av sets the matrix only where the two sides differ, and reads a 5 as "keep the last frame's".
    matrix = _SMPTE170M if frame.colorspace == _BT470BG else frame.colorspace
    return converter.reformat(
        frame, format="rgb24", src_colorspace=matrix, dst_colorspace=_BT470BG, src_color_range=levels
    ).to_ndarray()


def _reach(frames: Iterator[av.VideoFrame], pts: int) -> av.VideoFrame | None:
    frame = next((frame for frame in frames if frame.pts is not None and frame.pts >= pts), None)
    return frame if frame is not None and frame.pts == pts else None
