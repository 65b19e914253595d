"""Sources in buckets, and videos that are linked or shared."""

import os
import shutil
import threading
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
from episodes import Episode, as_lists, assert_same, contents, everything, make_episodes, run
from writers import write_d4rl, write_gamengen, write_lerobot
from writers_video import save_video, write_video_tables

from rl_prep import Loader, RlPrepError, Windows, build, fetch, push, shard, verify
from rl_prep.disk.manifest import read_manifest


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    source = write_lerobot(tmp_path_factory.mktemp("robot") / "source", make_episodes([9, 30, 4, 12, 7]), each=2)
    (source / "README.md").write_text("---\nlicense: mit\n---\n")
    return source, fetch(source, source.with_name("store"))


@pytest.mark.parametrize("write", [write_lerobot, write_gamengen, write_d4rl, write_video_tables])
@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_a_source_in_a_bucket_gives_the_same_store(scheme, write, buckets, tmp_path):
    source, options = (
        write(tmp_path / "source", make_episodes()),
        {"alignment": "from"} if write is write_video_tables else {},
    )
    buckets.publish(tmp_path / "source", "a/source")
    buckets.objects["a/source/"] = buckets.objects["a/source-2/other.csv"] = b""
    url = f"{scheme}://lab/a/{source.relative_to(tmp_path)}"
    there, here = fetch(url, tmp_path / "there", **options), fetch(source, tmp_path / "here", **options)
    assert read_manifest(there).files == read_manifest(here).files and "alignment" in fetch(url, plan=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["here", "source", "there"]


def test_only_what_is_chosen_is_downloaded_and_a_change_is_noticed(robot, buckets, tmp_path):
    buckets.publish(robot[0], "x")
    fetch("s3://lab", tmp_path / "store", subdir="x", episodes=[4])
    assert [key[-12:] for key, *_ in buckets.sent if key.endswith(".mp4")] == ["file-002.mp4"]
    buckets.objects["x/meta/info.json"] += b" "
    with pytest.raises(RlPrepError, match="another input"):
        fetch("s3://lab", tmp_path / "store", subdir="x", episodes=[4])
    assert "nothing at that address" in " ".join(
        run("fetch", "s3://lab/y", "-o", tmp_path / "y", code=1).output.split()
    )


def test_a_video_is_shared_with_the_hubs_cache_and_outlives_it(robot, hub, tmp_path):
    hub.publish("lab/set", robot[0])
    store = fetch("lab/set", tmp_path / "store")
    assert [video.stat().st_nlink for video in store.rglob("*.mp4")] == [2] * 3
    assert {video.stat().st_nlink for video in robot[1].rglob("*.mp4")} == {1}
    shutil.rmtree(tmp_path / "hub-cache")
    assert verify(store) and read_manifest(store).source.license == "mit"


def test_room_is_checked_for_the_videos_before_the_tables_come(robot, hub, tmp_path, monkeypatch):
    hub.publish("lab/set", robot[0])
    sizes = {
        kind: sum(file.stat().st_size for file in (robot[0] / kind).rglob("file-*")) for kind in ("data", "videos")
    }
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2 * sizes["data"] + sizes["videos"] // 2))
    assert "--link" in run("fetch", "lab/set", "-o", tmp_path / "store", code=1).output
    assert len([name for name in hub.downloads if not name.startswith("meta/")]) == 1  # the first table's columns
    run("fetch", "lab/set", "-o", tmp_path / "store", "--link")


@pytest.mark.parametrize("place", ["s3://lab/x", "lab/set", "folder"])
def test_a_linked_store_is_the_copied_one_without_its_videos(place, robot, buckets, hub, tmp_path):
    buckets.publish(robot[0], "x")
    hub.publish("lab/set", robot[0])
    source = shutil.copytree(robot[0], tmp_path / "pair/source") if place == "folder" else place
    fetch(source, tmp_path / "pair/linked", link=True)
    linked = (tmp_path / "pair").rename(tmp_path / "moved") / "linked"
    assert not list(linked.rglob("*.mp4")) and not list((tmp_path / "hub-cache").rglob("*.mp4"))
    assert read_manifest(linked).store == read_manifest(robot[1]).store and read_manifest(linked).format_version == 3
    sets = [build(store, tmp_path / f"set{at}", Windows(2), val=0.4) for at, store in enumerate((linked, robot[1]))]
    assert as_lists(Loader(sets[0], resize=8)) == as_lists(Loader(sets[1], resize=8))
    assert (
        verify(linked) == verify(robot[1])
        and "Nothing to do"
        in run("fetch", *[linked.with_name("source") if place == "folder" else place], "--link", "-o", linked).output
    )
    run("inspect", linked)
    url = push(sets[0], "s3://lab/pushed")
    hub.reset()
    buckets.objects = {key: data for key, data in buckets.objects.items() if key.startswith("pushed/")}
    shutil.rmtree(linked.with_name("source"), ignore_errors=True)
    assert_same(everything(url), everything(sets[1]))


def test_a_store_changes_between_linked_and_whole(robot, tmp_path):
    for link in (False, True, False):
        store = fetch(robot[0], tmp_path / "store", link=link, overwrite=True)
        assert verify(store) and bool(list(store.rglob("*.mp4"))) != link
    assert contents(store) == contents(robot[1])


def test_a_linked_video_that_changes_is_an_error(robot, buckets, tmp_path):
    buckets.publish(source := shutil.copytree(robot[0], tmp_path / "source"), "x")
    stores = [fetch(place, tmp_path / name, link=True) for name, place in (("a", "s3://lab/x"), ("b", source))]
    video = next(source.rglob("*.mp4"))
    video.write_bytes(bytes(video.stat().st_size))
    buckets.publish(source, "x")
    video.write_bytes(b"shorter")
    for store in stores:
        assert "1 damaged file" in run("verify", store, code=1).output
        with pytest.raises(RlPrepError, match="changed"):
            everything(store)


def test_videos_beside_tables_are_linked_too(buckets, tmp_path):
    buckets.publish(source := write_video_tables(tmp_path / "source", make_episodes()), "x")
    linked = fetch("s3://lab/x", tmp_path / "linked", link=True, alignment="from")
    assert_same(everything(linked), everything(fetch(source, tmp_path / "copied", alignment="from")))
    assert not list(linked.rglob("*.mp4"))


def test_a_set_of_ten_times_the_disk_is_linked_sharded_and_trained_on(buckets, tmp_path, monkeypatch):
    episodes, random = [Episode(id, [0.0] * 30, False) for id in range(24)], np.random.default_rng(0)
    source = write_lerobot(tmp_path / "source", episodes, each=4)
    for video in source.rglob("*.mp4"):
        save_video(video, random.integers(0, 256, (120, 128, 128, 3), np.uint8))
    buckets.publish(source, "source")
    bound = sum(map(len, buckets.objects.values())) // 10
    assert bound < min(video.stat().st_size for video in source.rglob("*.mp4"))
    options = {"compact": True, "resize": 96, "shard_size": bound // 6, "workers": 2, "context": 1, "dtype": "uint8"}
    expected = shard(fetch(source, tmp_path / "copied"), tmp_path / "expected", **options)
    (disk := tmp_path / "disk").mkdir()
    for name in ("RL_PREP_CACHE", "TMPDIR"):
        monkeypatch.setenv(name, str(disk))
    monkeypatch.setattr("tempfile.tempdir", None)
    used, looking = [0], threading.Lock()

    def measure(request=None):
        with looking:
            sizes = []
            for folder, _, names in os.walk(disk):
                for name in names:
                    with suppress(FileNotFoundError):
                        sizes.append(os.stat(f"{folder}/{name}").st_blocks * 512)
            used.append(sum(sizes))

    buckets.on_request = measure
    url = shard(fetch("s3://lab/source", disk / "store", link=True), "s3://lab/shards", **options)
    assert sum(map(len, buckets.files("shards").values())) > 10 * bound
    for batch, own in zip(Loader(url, cache=0, disk_cache=bound // 2), Loader(expected), strict=True):
        assert_same(batch, own)
    measure()
    assert bound / 3 < max(used) <= bound
