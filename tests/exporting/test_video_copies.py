"""Each frame of an exported video is found as LeRobot finds it: by a seek to its time, and by its number."""

import ctypes
import json
import re

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from av.video.reformatter import VideoReformatter
from episodes import everything, make_episodes
from writers import tag_as_turned, write_lerobot
from writers_video import COUNT, KINDS, record, save_rows

from rl_prep import Chunks, Windows, edit, export, fetch
from rl_prep.disk.decoder import to_rgb
from rl_prep.disk.manifest import read_manifest
from rl_prep.sets.dataset import open_dataset

SPANS = {"episode": [0, 0, 0], "start": [18, 33, 50], "stop": [24, 40, 58]}


def sought(file, seconds):
    with av.open(file) as video:
        stream = video.streams.video[0]
        video.seek(round(seconds / stream.time_base) - 1, stream=stream)
        found = next(own for own in video.decode(stream) if own.time >= seconds - 1e-4)
        assert abs(found.time - seconds) < 1e-4
        return to_rgb(found, VideoReformatter())


def shown(out):
    """The first camera's frames [N, C, H, W]."""
    info, frames = json.loads((out / "meta/info.json").read_text()), []
    key, fps = next(iter(info["features"])), info["fps"]
    for episode in pq.read_table(out / "meta/episodes").to_pylist():
        place = {name: episode[f"videos/{key}/{name}"] for name in ("chunk_index", "file_index")}
        file, start = out / info["video_path"].format(video_key=key, **place), episode[f"videos/{key}/from_timestamp"]
        with av.open(file) as video:
            assert video.streams.video[0].average_rate == fps
            in_order = [to_rgb(own, VideoReformatter()) for own in video.decode(video=0)]
        for step in range(episode["length"]):
            frames.append(sought(file, start + step / fps))
            assert np.array_equal(frames[-1], in_order[round(start * fps) + step])
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)


def packets(files):
    found = set()
    for file in files:
        with av.open(file) as video:
            found |= {bytes(packet) for packet in video.demux(video=0) if packet.size}
    return found


def filmed(folder, kind="plain", hidden=0, suffix="mp4"):
    save_rows(folder / "source/run_0.csv", [{"action": step / 7, "state": step} for step in range(COUNT)])
    return record(folder / f"source/run_0.{suffix}", kind, hidden)


def check(store, folder, is_copied):
    out = export(store, folder / "out", format="lerobot")
    errors = (
        shown(out).int() - everything(store, Chunks(obs=[next(iter(cameras(store)))]))["pixel_values"][:, 0]
    ).abs()
    told = " ".join(read_manifest(out).changes)
    assert ("Copied" in told, "Encoded" in told) == (is_copied, not is_copied)
    assert errors.max() == (0 if is_copied else int(re.search(r"at most (\d+)", told)[1]))
    if is_copied:
        assert packets(out.rglob("*.mp4")) <= packets((folder / "source").rglob("*.m[pk][4v]"))
    else:
        assert f"error is {errors.float().mean():.2f} levels" in told
    return told


def cameras(store):
    return open_dataset(store).set.cameras


@pytest.mark.parametrize("is_cut", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_only_video_that_lerobot_can_seek_in_is_copied(kind, is_cut, tmp_path):
    store = fetch(filmed(tmp_path, kind).parent, tmp_path / "store", alignment="from")
    store = edit(store, tmp_path / "cut", spans=SPANS) if is_cut else store
    check(store, tmp_path, kind in ("plain", "b-frames"))


def test_a_copy_has_only_the_frames_that_decoding_needs(tmp_path):
    store = fetch(filmed(tmp_path).parent, tmp_path / "store", alignment="from")
    told = check(edit(store, tmp_path / "cut", spans=SPANS), tmp_path, True)
    assert "Copied 29 frames" in told and "11 lie outside" in told  # 15 to 22, 30 to 38 and 45 to 56


def test_runs_of_av1_share_a_file(tmp_path):
    store = fetch(write_lerobot(tmp_path / "source", make_episodes((7, 9, 6, 11)), codec="av1"), tmp_path / "store")
    spans = {"episode": [3, 0, 0, 2], "start": [5, 1, 4, 0], "stop": [9, 4, 7, 3]}
    check(edit(store, tmp_path / "cut", spans=spans), tmp_path, True)
    assert len(list((tmp_path / "out").rglob("*.mp4"))) == 1


def test_matroska_gets_exact_times(tmp_path):
    check(
        fetch(filmed(tmp_path, "b-frames", suffix="mkv").parent, tmp_path / "store", alignment="from"), tmp_path, True
    )


@pytest.mark.parametrize("change", ["hidden frames", "turned", "flipped", "slower", "region"])
def test_frames_that_are_not_shown_as_stored_are_encoded(change, tmp_path):
    video = filmed(tmp_path, hidden=4 * (change == "hidden frames"))
    if change == "turned":
        tag_as_turned(video, 90)
    store = fetch(video.parent, tmp_path / "store", alignment="from", flip=change == "flipped")
    edits = {"slower": {"fps": 10, "delta": "none"}, "region": {"region": {next(iter(cameras(store))): "0:33,5:70"}}}
    check(edit(store, tmp_path / "edited", **edits[change]) if change in edits else store, tmp_path, False)


def test_video_that_was_left_in_a_bucket_is_copied(buckets, tmp_path):
    buckets.publish(write_lerobot(tmp_path / "source", make_episodes()), "set")
    check(fetch("s3://lab/set", tmp_path / "store", link=True, episodes="2,5"), tmp_path, True)


@pytest.mark.parametrize("settings", ["open-gop=0", "open-gop=1:keyint=4:b-adapt=0"])
def test_depth_video_keeps_its_numbers(settings, tmp_path, said):
    source, key = write_lerobot(tmp_path / "source", make_episodes((9,))), "observation.images.front"
    info = json.loads((source / "meta/info.json").read_text())
    info["features"][key]["info"] = {"is_depth_map": True, "video.pix_fmt": "gray12le", "video.depth_max": 6}
    (source / "meta/info.json").write_text(json.dumps(info))
    with av.open(next(source.rglob("*.mp4")), "w") as file:
        stream = file.add_stream("libx265", 30, options={"x265-params": f"lossless=1:log-level=none:{settings}"})
        stream.height, stream.width, stream.pix_fmt = 64, 128, "gray12le"
        for step in range(9):
            levels = (np.arange(64 * 128, dtype=np.uint16).reshape(64, 128) + step) % 4096
            file.mux(stream.encode(av.VideoFrame.from_ndarray(levels, "gray12le")))
        file.mux(stream.encode())
    store = fetch(source, tmp_path / "store")
    back = fetch(export(store, tmp_path / "out", format="lerobot"), tmp_path / "back")
    torch.testing.assert_close(*(everything(own, Windows(0))["depth"] for own in (store, back)), rtol=0, atol=1e-6)
    assert ("Copied 9 frames" if settings == "open-gop=0" else "without loss") in said()


def test_encoding_gives_the_same_bytes_whatever_fresh_memory_holds(doom, tmp_path):
    mallopt, perturb, videos = ctypes.CDLL(None).mallopt, -6, set()  # glibc then fills what it allocates
    try:
        for byte in (0x01, 0x3F, 0x80, 0xBE, 0xC0, 0xFF):
            mallopt(perturb, byte)
            out = export(doom, tmp_path / str(byte), format="lerobot", fps=35, resize=224, episodes=0)
            videos.add(next(out.glob("videos/**/*.mp4")).read_bytes())
    finally:
        mallopt(perturb, 0)
    assert len(videos) == 1
