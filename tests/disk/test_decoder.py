"""Any frame, in any order, is the one that decoding the sound video in order gives, or it is refused."""

import av
import numpy as np
import pytest
from av.video.reformatter import VideoReformatter
from episodes import decode_video
from writers_video import COUNT, KINDS, record

from rl_prep.disk import decoder, video
from rl_prep.disk.images import BadFrame

pytestmark = pytest.mark.filterwarnings("error")

ORDERS = [range(COUNT), range(COUNT)[::-1], np.random.default_rng(0).permutation(COUNT).tolist()]


def in_order(path):
    with av.open(path) as file:
        return [decoder.to_rgb(frame, VideoReformatter()) for frame in file.decode(video=0)]


def packets(path):
    """The frame number, place and size of each packet, in the order of decoding."""
    with av.open(path) as file:
        return [(round(one.pts * one.time_base * 30), one.pos, one.size) for one in file.demux() if one.size]


def damage(path, number, keep=0.5):
    """Overwrite the end of one frame's bytes."""
    start, size = next((start, size) for at, start, size in packets(path) if at == number)
    data, kept = bytearray(path.read_bytes()), int(size * keep)
    data[start + kept : start + size] = b"\xff" * (size - kept)
    path.write_bytes(data)


def refused(path, expected):
    """The frames that are refused, which must be the same in every order. All others must be right."""
    index, outcomes = video.examine(path).index, []
    keys = video.key_frames(index)
    assert len(index) == COUNT
    for order in ORDERS:
        opened, numbers = decoder.Decoder(path), []
        for number in order:
            try:
                frame = opened.frame(index["pts"], number, keys[keys <= number], number)
                assert np.array_equal(frame, expected[number])
            except BadFrame as problem:
                assert "damaged" in str(problem)
                opened, numbers = decoder.Decoder(path), [*numbers, number]
        outcomes.append(sorted(numbers))
    assert outcomes == [outcomes[0]] * len(ORDERS)
    return outcomes[0]


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_frame_of_a_sound_video_comes(tmp_path, kind, suffix):
    path = record(tmp_path / f"a.{suffix}", kind)
    assert refused(path, in_order(path)) == []


@pytest.mark.parametrize("hidden", [5, 14])
@pytest.mark.parametrize("kind", ["b-frames", "open-gop", "hevc"])
def test_every_frame_of_a_cut_video_comes(tmp_path, kind, hidden):
    path = record(tmp_path / "a.mp4", kind, hidden)
    assert refused(path, in_order(path)) == []


@pytest.mark.parametrize("keep", [0.5, 0], ids=["concealed", "undecodable"])
@pytest.mark.parametrize(
    ("kind", "number", "first", "stop"),
    [
        ("plain", 20, 20, 30),
        ("plain", 15, 15, 30),
        ("plain", 0, 0, 15),
        ("plain", 59, 59, 60),
        ("b-frames", 23, 20, 30),  # 20 to 22 are predicted from it
        ("open-gop", 30, 28, 45),
        ("mpeg4", 21, 19, 30),
    ],
)
def test_damage_is_refused_up_to_the_next_key_frame(tmp_path, kind, number, first, stop, keep):
    expected = in_order(path := record(tmp_path / "a.mp4", kind))
    damage(path, number, keep)
    assert refused(path, expected) == list(range(first, stop))


@pytest.mark.parametrize("keep", [0.5, 0], ids=["concealed", "undecodable"])
@pytest.mark.parametrize("number", [20, 21, 22])
def test_damage_to_a_b_frame_is_refused_up_to_the_next_key_frame(tmp_path, number, keep):
    expected = in_order(path := record(tmp_path / "a.mp4", "b-frames"))
    damage(path, number, keep)
    assert set(range(number, 30)) <= set(refused(path, expected)) <= set(range(20, 30))


def test_a_seek_decodes_no_frame_that_is_not_needed(tmp_path, monkeypatch):
    index, sent, real = video.examine(path := record(tmp_path / "a.mp4", "b-frames")).index, [], decoder._sound_frames

    def watched(stream, packets, start):
        return real(stream, (sent.append(packet) or packet for packet in packets), start)

    monkeypatch.setattr(decoder, "_sound_frames", watched)
    assert len(list(decode_video(path, index, [17, 19]))) == 2
    assert sorted(packet.pts for packet in sent) == index["pts"][15:20].tolist()


def test_damage_to_a_hidden_frame_is_seen(tmp_path):
    expected = in_order(path := record(tmp_path / "a.mp4", "plain", hidden=5))
    damage(path, -3)
    assert refused(path, expected) == list(range(10))


def test_damage_during_an_intra_refresh_is_refused_until_the_picture_is_renewed(tmp_path):
    expected = in_order(path := record(tmp_path / "a.mp4", "intra-refresh"))
    damage(path, 20)
    numbers = refused(path, expected)
    assert numbers == list(range(20, numbers[-1] + 1)) and 30 < numbers[-1] < COUNT - 1


def test_a_frame_that_the_codec_passes_over_counts_as_damage(tmp_path):
    expected = in_order(path := record(tmp_path / "a.mp4", "hevc"))
    start = next(start for number, start, _ in packets(path) if number == 23)
    data = bytearray(path.read_bytes())
    data[start + 4] = 41 << 1  # a reserved type of unit
    path.write_bytes(data)
    assert {23, 24, 29} <= set(refused(path, expected)) <= set(range(16, 30))
