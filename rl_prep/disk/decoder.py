"""An open video that gives any of its frames, by number."""

from collections.abc import Iterator
from pathlib import Path

import av
from av.video.reformatter import ColorRange, VideoReformatter

from rl_prep.core.arrays import Array
from rl_prep.disk.images import BadFrame
from rl_prep.disk.video import UnreadVideo, check_order, may_misplace_frames, open_video, problem_of

_OPENING_FRAMES = 64
# An upper estimate of a decoder's memory: H.264 keeps up to sixteen frames, and the container a table of them all.
_BYTES_A_PIXEL, _BYTES_A_FRAME, _BYTES_BESIDES = 32, 64, 2 << 20

_AV_FOLLOWS_TAGS = int(av.__version__.partition(".")[0]) >= 17  # the release that also brought `threads`
_BT470BG, _SMPTE170M = 5, 6  # FFmpeg's two tags for the matrix of BT.601
_PLAIN_MATRICES = {0, 1, 2, 4, 5, 6, 7, 9}  # a newer av refuses the other tags, and an older one takes them for these


class Decoder:
    def __init__(self, path: Path) -> None:
        self._file, self._stream = open_video(path)
        if may_misplace_frames(self._file):  # an older store may hold a video that `examine` refuses
            check_order(path, _OPENING_FRAMES)
        self._frames, self._converter = self._file.decode(self._stream), VideoReformatter()
        self.coming = 0  # the frame that decoding gives next
        self.is_sound = True  # whether it is open, and stands where `coming` says
        pixels = self._stream.height * self._stream.width
        self.size = pixels * _BYTES_A_PIXEL + self._stream.frames * _BYTES_A_FRAME + _BYTES_BESIDES

    def close(self) -> None:
        self.is_sound = False
        if hasattr(self, "_file"):
            self._file.close()

    __del__ = close  # PyAV's objects refer to each other, so they would keep the file open until a full collection

    def frame(self, stamps: Array, number: int, keys: Array) -> Array:
        """uint8 [H, W, 3]. `keys` are the key frames up to it. It seeks only to go back, or to skip past one."""
        self.is_sound, wanted = False, int(stamps[number])
        try:
            frame = _reach(self._frames, wanted) if keys[-1] <= self.coming <= number else None
            # With reordered frames a seek can land too late, so fall back to the key frame before.
            for start in keys[:-3:-1]:
                if frame is None:
                    self._file.seek(int(stamps[start]), stream=self._stream)
                    self._frames = self._file.decode(self._stream)
                    frame = _reach(self._frames, wanted)
            if frame is None or frame.is_corrupt:
                raise BadFrame(f"frame {number} of the video cannot be decoded")
            pixels = _to_rgb(frame, self._converter)
        except av.FFmpegError as error:
            raise problem_of(error, was_open=True) from None
        self.coming, self.is_sound = number + 1, True
        return pixels


def _to_rgb(frame: av.VideoFrame, converter: VideoReformatter) -> Array:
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
