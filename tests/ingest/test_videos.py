import av
import numpy as np
import pytest
from episodes import decode_video, frame, make_episodes, read_off
from writers import tag_as_turned, write_lerobot

from rl_prep import EpisodeDataset, RlPrepError, Windows, fetch, shard
from rl_prep.disk import video
from rl_prep.disk.images import BadFrame

B_FRAMES = {"bf": "2", "x264-params": "b-adapt=0:scenecut=0"}


def record(path, frames, container="mp4", codec="libx264", settings=None, stamps=None, turn=None):
    with av.open(path, "w", container) as file:
        stream = file.add_stream(codec, 30, options=settings or {})
        stream.height, stream.width = frames[0].shape[:2]
        for number, pixels in enumerate(frames):
            picture = av.VideoFrame.from_ndarray(pixels, "rgb24")
            picture.pts = stamps[number] if stamps else number
            file.mux(stream.encode(picture))
        file.mux(stream.encode())
    if turn:
        tag_as_turned(path, *turn)


def numbered(episode, steps=12):
    return [frame(episode, step, (64, 128)) for step in range(steps)]


def shown(store):
    return EpisodeDataset(store, Windows(context=0), dtype="uint8")[:]["pixel_values"][:, 0].numpy()


@pytest.fixture
def source(tmp_path):
    """Two episodes of twelve rows, and the video of the second."""
    folder = write_lerobot(tmp_path / "source", make_episodes([12, 12]), "v2.1")
    return folder, sorted(folder.rglob("*.mp4"))[1]


def test_h264_with_b_frames_in_avi_is_refused_at_fetch(source, tmp_path):
    record(source[1], numbered(1), "avi", settings=B_FRAMES)
    with pytest.raises(RlPrepError, match=r"episode 1: it has B-frames in an AVI.*Encode it again as MP4"):
        fetch(source[0], tmp_path / "store")


def test_such_a_video_in_an_older_store_gives_no_frame(tmp_path):
    record(tmp_path / "a.avi", numbered(1), "avi", settings=B_FRAMES)
    index = np.array([(stamp, stamp == 1) for stamp in range(1, 13)], video.INDEX)
    with pytest.raises(BadFrame, match="B-frames"):
        next(decode_video(tmp_path / "a.avi", index, [2]))


@pytest.mark.parametrize(
    ("container", "codec", "settings"),
    [
        ("avi", "libx264", {"bf": "0"}),
        ("avi", "mpeg4", {"bf": "2", "b": "4M"}),
        ("mp4", "libx264", B_FRAMES),
        ("matroska", "libx264", B_FRAMES),
    ],
)
def test_other_videos_give_the_right_frames(source, tmp_path, container, codec, settings):
    record(source[1], numbered(1), container, codec, settings)
    assert read_off(shown(fetch(source[0], tmp_path / "store"))) == [[at, step] for at in (0, 1) for step in range(12)]


def test_a_gap_in_the_time_stamps_is_a_question(source, tmp_path):
    record(source[1], numbered(1), stamps=[*range(5), *range(8, 15)])
    (tmp_path / "plan.toml").write_text(fetch(source[0], plan=True))
    for options in ({}, {"mapping": tmp_path / "plan.toml"}):
        with pytest.raises(RlPrepError, match=r"gap in its time stamps in episode 1 before step 5\."):
            fetch(source[0], tmp_path / "store", **options)
    store = fetch(source[0], tmp_path / "store", set={"gaps": "ignore"})
    assert read_off(shown(store)) == [[at, step] for at in (0, 1) for step in range(12)]


@pytest.mark.parametrize(("gaps", "episodes"), [("end", [0] * 5 + [1] * 7), ("ignore", [0] * 12)])
def test_a_gap_in_a_video_beside_a_table_is_a_question(tmp_path, gaps, episodes):
    (source := tmp_path / "source").mkdir()
    record(source / "run.mp4", numbered(0), stamps=[*range(5), *range(8, 15)])
    (source / "run.csv").write_text("action\n" + "".join(f"{step}\n" for step in range(12)))
    with pytest.raises(RlPrepError, match="gap after its first 5 rows"):
        fetch(source, tmp_path / "store", alignment="from")
    store = fetch(source, tmp_path / "store", alignment="from", set={"gaps": gaps})
    assert read_off(shown(store)) == [[0, step] for step in range(12)]
    assert EpisodeDataset(store, Windows(context=0))[:]["episode"].tolist() == episodes


def test_a_gap_explains_a_short_video(source, tmp_path):
    record(source[1], numbered(1, 9), stamps=[*range(5), *range(8, 12)])
    with pytest.raises(RlPrepError, match=r"too short for episode 1.*gap in episode 1 before step 5"):
        fetch(source[0], tmp_path / "store")


def test_only_a_damaged_video_is_called_so(tmp_path):
    def problem(name):
        with pytest.raises(BadFrame) as caught:
            list(decode_video(tmp_path / name, video.examine(tmp_path / name).index, range(12)))
        return str(caught.value)

    record(tmp_path / "stream.mp4", numbered(0), "mpegts")
    record(tmp_path / "sound.mp4", numbered(0))
    data = (tmp_path / "sound.mp4").read_bytes()
    start, stop = data.index(b"mdat") + 4, data.index(b"moov") - 4
    (tmp_path / "cut.mp4").write_bytes(data[:stop])
    (tmp_path / "wiped.mp4").write_bytes(data[:start] + b"\xff" * (stop - start) + data[stop:])
    (tmp_path / "codec.mp4").write_bytes(data.replace(b"avc1", b"zzzz").replace(b"avcC", b"zzzC"))
    assert problem("stream.mp4") == "it is not in an MP4, MOV, Matroska, WebM or AVI container"
    assert problem("codec.mp4") == "FFmpeg has no decoder for its codec"
    assert problem("cut.mp4") == "it is cut short, or is no video"
    assert problem("absent.mp4") == "FFmpeg cannot read it (No such file or directory)"
    assert "damaged" in problem("wiped.mp4")


CORNERS = np.array([[20, 90], [160, 230]], np.uint8)


def turned_source(path, turn):
    """Its frames are 32x64, with another grey in each corner."""
    folder = write_lerobot(path, make_episodes([3]), "v2.1")
    record(next(folder.rglob("*.mp4")), [CORNERS[..., None].repeat(16, 0).repeat(32, 1).repeat(3, 2)] * 3, turn=turn)
    return folder


def corners(frames):
    return frames[..., [0, -1], :][..., [0, -1]].astype(int)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_a_turned_video_is_upright(tmp_path, quarters, mirrored):
    store = fetch(turned_source(tmp_path / "source", (90 * quarters, mirrored)), tmp_path / "store")
    expected = np.rot90(CORNERS, quarters)[:, :: -1 if mirrored else 1]
    frames = shown(store)
    assert frames.shape == ((3, 3, 64, 32) if quarters % 2 else (3, 3, 32, 64))
    assert np.abs(corners(frames) - expected).max() < 8
    assert np.abs(corners(shown(shard(store, tmp_path / "small", compact=True, resize=16))) - expected).max() < 8
    assert ("orientation" in (store / "manifest.json").read_text()) == bool(quarters or mirrored)


def test_a_store_without_an_orientation_keeps_its_frames_as_stored(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(video, "orientation_of", lambda matrix: 1)  # as release 0.1 took every video
        store = fetch(turned_source(tmp_path / "source", (90,)), tmp_path / "store")
    frames = shown(store)
    assert frames.shape == (3, 3, 32, 64) and np.abs(corners(frames) - CORNERS).max() < 8


def test_a_slanted_video_is_refused(tmp_path):
    with pytest.raises(RlPrepError, match="no multiple of 90 degrees"):
        fetch(turned_source(tmp_path / "source", (30,)), tmp_path / "store")


@pytest.mark.parametrize("content", ["", "action,reward\n"])
def test_a_failed_export_beside_a_video_gives_no_store_without_actions(tmp_path, content):
    (source := tmp_path / "source").mkdir()
    record(source / "run.mp4", numbered(0))
    (source / "run.csv").write_text(content)
    with pytest.raises(RlPrepError, match=r"run\.csv (has no rows|could be the actions)"):
        fetch(source, tmp_path / "store")
    assert len(shown(fetch(source, tmp_path / "store", ignore="run.csv"))) == 12
