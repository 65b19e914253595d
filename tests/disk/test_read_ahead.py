import ctypes
import gc
import json
import os
import resource
from itertools import islice

import av
import numpy as np
import pytest
from episodes import as_lists, encode, frame, make_episodes
from writers import write_gamengen, write_lerobot

from rl_prep import EpisodeDataset, Goals, Loader, Windows, fetch, merge, shard
from rl_prep.core import compiled
from rl_prep.disk import column, read_ahead
from rl_prep.disk.manifest import digest

SINGLE = Windows(context=0)


@pytest.fixture(autouse=True)
def quiet_disk(monkeypatch):
    monkeypatch.setattr(read_ahead, "_watch", read_ahead._DiskWatch())


@pytest.fixture
def asked(monkeypatch):
    """The bytes of each range that the disk was asked for, a list for each call."""
    calls, real = [], compiled.will_need

    def will_need(addresses, sizes):
        real(addresses, sizes)
        calls.append(list(map(ctypes.string_at, addresses.tolist(), sizes.tolist())))

    monkeypatch.setattr(compiled, "will_need", will_need)
    return calls


@pytest.fixture
def busy_disk(monkeypatch, quiet_disk):
    monkeypatch.setattr(read_ahead._watch, "is_busy", lambda: True)


def bytes_read(folder, work):
    """From the disk, once the folder's files have left the page cache."""
    gc.collect()
    for path in (path for path in folder.rglob("*") if path.is_file()):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    work()
    return 512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before)


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="files cannot be evicted here")
def test_a_cold_set_is_read_only_where_it_is_needed(tmp_path):
    np.savez(tmp_path / "episode.npz", image=np.ones((6000, 64, 64, 3), np.uint8), action=np.zeros(5999, int))
    store = fetch(tmp_path / "episode.npz", tmp_path / "store")

    def work():
        return next(iter(Loader(EpisodeDataset(store, SINGLE, dtype="uint8"), 64, workers=0)))

    work()  # imports and compiles
    if not (read := bytes_read(store, work)):
        pytest.skip("the temporary folder is not on a disk")
    assert read < 6000 * 64 * 64 * 3 / 3  # the loader fills eight batches at once, which is a twelfth of the frames


def test_cached_data_asks_for_nothing(store, asked):
    list(Loader(store, 4))  # brings the files, and the libraries' own, into the cache
    asked.clear(), read_ahead._watch.__init__()
    assert list(Loader(store, 4, workers=0)) and not asked


def test_asking_stops_when_the_reading_does(monkeypatch):
    clock, reads, byte = [0.0], iter([0, 1, 2, 2, 2]), np.zeros(1, np.uint8)
    monkeypatch.setattr(read_ahead.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(read_ahead, "_reads", lambda: next(reads))
    assert read_ahead._watch.probe(read_ahead.Mapped(np.array([byte.ctypes.data]), np.ones(1), [byte]))
    states = []
    for clock[0] in (50, 50.5, 52):
        states.append(read_ahead.disk_is_busy())
    assert states == [True, True, False]


def test_exactly_the_frames_bytes_are_asked_for(store, tmp_path, asked, busy_disk):
    images = fetch(write_gamengen(tmp_path, make_episodes()), tmp_path / "images")
    bare, encoded = (lambda pixels: pixels.transpose(2, 0, 1).tobytes()), encode
    for path, options, stored, first in [  # the table lacks each episode's first state
        (store, {}, bare, 0),
        (store, {"resize": 8}, bare, 0),
        (shard(images, tmp_path / "compact", compact=True, shard_size="5kB"), {}, bare, 1),
        (images, {}, encoded, 1),
    ]:
        asked.clear()
        batch = EpisodeDataset(path, Windows(context=1), **options)[[12, 0, 4]]
        places = zip(batch["episode"].tolist(), batch["step"].tolist(), strict=True)
        expected = [
            stored(frame(episode, first + at)) for episode, step in places for at in (step - 1, step) if at >= 0
        ]
        assert [sorted(call) for call in asked] == [sorted(expected)]


@pytest.mark.parametrize("codec", ["h264", "b-frames"])
def test_a_video_is_asked_for_from_the_key_frame_to_the_frame(tmp_path, asked, busy_disk, codec):
    store = fetch(write_lerobot(tmp_path / "source", make_episodes([40]), codec=codec), tmp_path / "store")
    with av.open(next(store.rglob("*.mp4"))) as file:
        packets = sorted((packet.pts, packet.is_keyframe, bytes(packet)) for packet in file.demux() if packet.size)
    EpisodeDataset(store, SINGLE)[17]
    key = max(number for number in range(18) if packets[number][1])
    (range_,) = asked[-1]
    assert len(range_) < sum(len(data) for *_, data in packets)
    assert range_.startswith(packets[key][2]) and all(data in range_ for *_, data in packets[key:18])


def test_a_videos_extents_are_no_part_of_the_fingerprint(tmp_path):
    store = fetch(write_lerobot(tmp_path / "source", make_episodes([4])), tmp_path / "store")
    manifest = json.loads((store / "manifest.json").read_text())
    spec = {name: value for name, value in manifest["store"].items() if name not in ("fps", "aligned_by", "evidence")}
    del manifest["files"][spec["cameras"][0]["files"][0].pop("extents")]
    assert spec.pop("fingerprint") == digest([spec, manifest["files"]])


def test_large_columns_and_ready_made_batches_are_asked_for(store, tmp_path, asked, busy_disk, monkeypatch):
    data = EpisodeDataset(store, Windows(context=0, obs="state"))
    assert data[[3, 9]] and not asked
    monkeypatch.setattr(column, "LARGE_BYTES", 0)
    assert [state.numpy().tobytes() for state in data[[3, 9]]["observations"]] in asked
    batch = next(iter(Loader(shard(store, tmp_path / "ready"), workers=0)))
    assert asked[-1] == [tensor.numpy().tobytes() for tensor in batch.values()]


def test_the_loader_asks_before_it_gets_there(tmp_path, asked, busy_disk):
    """When the first batch is taken, two or three are made, and the disk is asked three batches ahead of each."""
    store = fetch(write_gamengen(tmp_path, make_episodes([30])), tmp_path / "store")
    loader = Loader(EpisodeDataset(store, SINGLE), 1, shuffle=False, workers=1, cache=0)
    asked.clear()
    next(batches := iter(loader))
    for pool in batches._pools:
        pool.submit(int).result()
    steps = [[encode(frame(0, 1 + step)) for step in range(30)].index(call[0]) for call in asked]
    assert sorted(steps) in ([0, 1, 3, 4], [0, 1, 2, 3, 4, 5])


def test_asking_changes_no_batch(store, tmp_path, monkeypatch):
    both = merge(
        [store, fetch(write_gamengen(tmp_path, make_episodes()), tmp_path / "table")],
        tmp_path / "both",
        rename={"frame": "image"},
    )

    def batches():
        return as_lists(islice(Loader(EpisodeDataset(both, Goals(), dtype="uint8"), 9, infinite=True), 12))

    expected = batches()
    monkeypatch.setattr(read_ahead._watch, "is_busy", lambda: True)
    assert batches() == expected
