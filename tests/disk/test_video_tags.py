"""A video's tags are followed on every av. The planes come from the standards' formulas, not from FFmpeg."""

import av
import numpy as np
import pytest
from episodes import decode_video
from writers import tag_as_turned, write_video

from rl_prep.disk import video
from rl_prep.disk.images import BadFrame

COLOURS = np.array([[200, 40, 60], [20, 200, 240], [30, 180, 50], [12, 12, 12], [240, 240, 240]])
# FFmpeg's number for each matrix, and its weights of red and blue.
MATRICES = {
    "untagged": (2, 0.299, 0.114),
    "bt601-pal": (5, 0.299, 0.114),
    "bt601-ntsc": (6, 0.299, 0.114),
    "bt709": (1, 0.2126, 0.0722),
    "bt2020": (9, 0.2627, 0.0593),
}
ENCODERS = {  # FFmpeg tells full range by the pixel format for the first, and by the tag alone for the second
    "libx264": {"qp": "0"},
    "libvpx-vp9": {"lossless": "1", "deadline": "realtime"},
}


def planes(colour, matrix, full):
    """One flat 32x64 frame of yuv420p."""
    _, of_red, of_blue = MATRICES[matrix]
    red, green, blue = colour / 255
    luma = of_red * red + (1 - of_red - of_blue) * green + of_blue * blue
    chroma = np.array([(blue - luma) / (1 - of_blue), (red - luma) / (1 - of_red)]) / 2
    values = [255 * luma, *(128 + 255 * chroma)] if full else [16 + 219 * luma, *(128 + 224 * chroma)]
    return np.repeat(np.rint(values).astype(np.uint8), [32 * 64, 8 * 64, 8 * 64]).reshape(48, 64)


def record(path, matrix, full, encoder="libx264", layout="yuv420p", tag=None, curve=2):
    with av.open(path, "w") as file:
        stream = file.add_stream(encoder, 30, options=ENCODERS[encoder])
        stream.height, stream.width, stream.pix_fmt = 32, 64, layout
        tags = tag or MATRICES[matrix][0], 2 if full else 1
        stream.codec_context.colorspace, stream.codec_context.color_range = tags
        stream.codec_context.color_trc = curve
        for colour in COLOURS:
            picture = av.VideoFrame.from_ndarray(planes(colour, matrix, full), "yuv420p")
            picture.colorspace, picture.color_range = tags
            file.mux(stream.encode(picture))
        file.mux(stream.encode())
    return path


def decoded(path):
    facts = video.examine(path)
    return np.stack(list(decode_video(path, facts.index, range(len(facts.index)), facts.orientation))).astype(int)


@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize("full", [False, True], ids=["limited", "full"])
@pytest.mark.parametrize("matrix", MATRICES)
def test_colours_follow_the_matrix_and_the_range(tmp_path, matrix, full, encoder):
    frames = decoded(record(tmp_path / "a.mp4", matrix, full, encoder))
    assert np.abs(frames - COLOURS[:, None, None]).max() <= 3


def test_colours_of_ten_bits_follow_the_matrix(tmp_path):
    frames = decoded(record(tmp_path / "a.mp4", "bt709", False, layout="yuv420p10le"))
    assert np.abs(frames - COLOURS[:, None, None]).max() <= 3


def test_a_matrix_that_ffmpeg_cannot_convert_is_refused(tmp_path):
    path = record(tmp_path / "a.mp4", "bt709", False, tag=10)  # BT.2020 with constant luminance
    with pytest.raises(BadFrame, match="FFmpeg cannot"):
        decoded(path)


@pytest.mark.parametrize(("name", "encoder"), [("a.mp4", "libx264"), ("a.webm", "libvpx-vp9")])
@pytest.mark.parametrize(("curve", "called"), [(16, "PQ"), (18, "HLG")])
def test_hdr_is_refused_but_decodes_in_an_older_store(tmp_path, curve, called, name, encoder):
    plain = record(tmp_path / f"plain-{name}", "bt2020", False, encoder, curve=1)
    path = record(tmp_path / name, "bt2020", False, encoder, curve=curve)
    with pytest.raises(video.UnreadVideo, match=rf"HDR video \({called}\).*ffmpeg -i .*tonemap"):
        video.examine(path)
    assert np.array_equal(list(decode_video(path, video.examine(plain).index, range(5))), decoded(plain))


def test_colours_follow_tags_that_change_within_a_video(tmp_path):
    parts = [("bt709", False), ("bt601-pal", False), ("bt709", True), ("bt601-ntsc", False)]
    with av.open(tmp_path / "joined.mp4", "w") as file:
        stream = None
        for number, (matrix, full) in enumerate(parts):
            with av.open(record(tmp_path / "part.webm", matrix, full, "libvpx-vp9")) as part:
                stream = stream or file.add_stream_from_template(part.streams.video[0], opaque=True)
                for packet in (packet for packet in part.demux() if packet.size):
                    packet.pts = packet.dts = packet.pts + 1000 * number
                    packet.stream = stream
                    file.mux(packet)
    expected = np.tile(COLOURS, (len(parts), 1))
    assert np.abs(decoded(tmp_path / "joined.mp4") - expected[:, None, None]).max() <= 3


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_frames_follow_the_display_matrix(tmp_path, quarters, mirrored):
    path = tmp_path / "a.mp4"
    write_video(path, np.random.default_rng(0).integers(256, size=(2, 16, 32, 3), dtype=np.uint8))
    expected = np.rot90(decoded(path), quarters, (1, 2))[:, :, :: -1 if mirrored else 1]
    tag_as_turned(path, 90 * quarters, mirrored)
    assert np.array_equal(decoded(path), expected)
