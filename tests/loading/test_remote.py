"""A folder gives the same batches from an address as from a disk, and little else is downloaded."""

import gc
import json
from functools import partial
from itertools import islice

import numpy as np
import pytest
from episodes import ROOT, as_lists, assert_same, everything, make_episodes, on_ranks, run
from writers import write_lerobot, write_npz

import rl_prep
from rl_prep import (
    Chunks,
    Critic,
    EpisodeDataset,
    Goals,
    Loader,
    Pairs,
    Scaling,
    Transitions,
    Windows,
    build,
    fetch,
    push,
    shard,
)
from rl_prep.disk import mapped
from rl_prep.disk.manifest import read_manifest, seal

RECIPES = [
    Windows(2),
    Critic(context=1),
    Pairs(length=2, size=24),
    Transitions(),
    Goals(),
    Chunks(horizon=3, scale={"state": "standard"}),
]
LAYOUTS = {
    "dataset": None,
    "raw": {"compact": True},
    "jpeg": {"compact": True, "codec": "jpeg"},
    "ready": {"batch_size": 3},
}


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    folder = tmp_path_factory.mktemp("video")
    source = write_lerobot(folder / "source", make_episodes([9, 40, 3, 17, 12]), codec="b-frames", cameras="ab", each=2)
    return fetch(source, folder / "store")


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    """Frames that take about 5 kB as JPEG, and a column of 2 kB a row."""
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("noise")
    episodes = [
        {"image": random.integers(0, 256, (101, 48, 48, 3), np.uint8), "action": np.arange(100) % 3} for _ in range(12)
    ]
    store = fetch(episodes, folder / "store")
    return shard(store, folder / "jpeg", compact=True, codec="jpeg", context=4, dtype="uint8")


def through_a_resume(path, **options):
    """On two ranks, and past the end of an epoch."""
    make = partial(Loader, path, seed=3, infinite=True, **options)
    before, state = on_ranks(make, 2, 6, batches=2)
    return before + on_ranks(make, 2, 6, state, len(make(batch_size=3)) // 2 + 1)[0]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.name)
def test_every_recipe_and_layout_while_one_request_in_twenty_fails(recipe, layout, store, buckets, tmp_path):
    folder = build(store, tmp_path / "set", recipe, val_episodes=[0])
    if LAYOUTS[layout]:
        folder = shard(folder, tmp_path / "shards", shard_size="40kB", **LAYOUTS[layout])
    buckets.drops_every = 20
    url = push(folder, "s3://lab/x")
    assert through_a_resume(url) == through_a_resume(folder)
    assert as_lists(Loader(url, split="val")) == as_lists(Loader(folder, split="val"))
    assert len(buckets.requests) > 40


@pytest.mark.parametrize(
    "options",
    [
        {"cache": 0},
        {"order": "blocks", "cache": 0},
        {"order": "streams"},
        {"disk_cache": "100kB", "cache": 0},
        {"workers": 0},
    ],
)
@pytest.mark.parametrize("url", ["gs://lab/x", "az://lab/x", "hf://datasets/lab/set/a/b"])
def test_video_from_every_service_while_one_request_in_twenty_fails(url, options, video, buckets, hub, tmp_path):
    push(data := build(video, tmp_path / "set", Windows(2)), url)
    buckets.drops_every, hub.drops_every, hub.signature = 20, 20, "s3cret"
    options = options | {"resize": 8}
    assert through_a_resume(url, **options) == through_a_resume(data, **options)


@pytest.mark.parametrize("by_ranges", [False, True])
@pytest.mark.parametrize("order", ["global", "blocks"])
def test_merged_and_derived_stores(order, by_ranges, store, buckets, tmp_path, monkeypatch):
    for name in ("_MOST_NARROW_BYTES", "REQUEST_BYTES") if by_ranges else ():
        monkeypatch.setattr(mapped, name, 0)
    other = fetch(write_npz(tmp_path / "more", make_episodes((5, 8))), tmp_path / "other")
    merged = rl_prep.merge([store, other], tmp_path / "merged")
    latents = rl_prep.derive(
        merged, tmp_path / "z", name="z", function=lambda batch: batch["pixel_values"].flatten(1), dtype="bfloat16"
    )
    url = push(data := build(latents, tmp_path / "set", Windows(2, obs=["z"], keep=["source"])), "s3://lab/x")
    assert through_a_resume(url, order=order) == through_a_resume(data, order=order)
    assert rl_prep.verify(url) == rl_prep.verify(data)


STORED = [path.parent for path in sorted(ROOT.glob("tests/format_v*/**/manifest.json"))]
OLD = [folder for folder in STORED if read_manifest(folder).kind != "export"]  # no Loader takes an export


@pytest.mark.parametrize("folder", OLD, ids=lambda path: path.relative_to(ROOT / "tests").as_posix())
def test_what_every_release_wrote_goes_up_and_comes_back(folder, buckets, tmp_path):
    copy = fetch(url := push(folder, "s3://lab/x"), tmp_path / "copy")
    options = {} if read_manifest(folder).kind == "shards" else {"resize": 8}
    assert as_lists(islice(Loader(url, **options), 3)) == as_lists(islice(Loader(folder, **options), 3))
    assert as_lists(islice(Loader(copy, **options), 3)) == as_lists(islice(Loader(folder, **options), 3))
    assert rl_prep.verify(copy) == rl_prep.verify(folder)


@pytest.mark.parametrize("layout", ["dataset", "ready"])
def test_inspect_preview_and_scaling(layout, video, buckets, tmp_path):
    folder = build(video, tmp_path / "set", Chunks(horizon=2, scale={"state": "minmax"}))
    folder = shard(folder, tmp_path / "shards", resize=16) if layout == "ready" else folder
    url = push(folder, "s3://lab/x")
    here, there = (json.loads(run("inspect", path, "--json").stdout) for path in (folder, url))
    assert here | {"parents": None} == there | {"parents": None} and url in run("inspect", url).output
    for name in ("a.png", "a.gif"):
        assert (
            rl_prep.preview(url, tmp_path / name).read_bytes() == rl_prep.preview(folder, tmp_path / name).read_bytes()
        )
    assert Scaling.load(url).to_json() == Scaling.load(folder).to_json()


def frame_bytes(buckets):
    return sum(stop - start for key, start, stop in buckets.sent if "shard-" in key)


def stored_bytes(folder, pattern="shard-*"):
    return sum(path.stat().st_size for path in folder.rglob(pattern))


def on_disk(tmp_path):
    return sum(path.stat().st_blocks * 512 for path in (tmp_path / "cache/remote").glob("*"))


def test_a_few_samples_take_little_more_than_their_own_bytes(noise, buckets):
    buckets.publish(noise, "x")
    batch = EpisodeDataset("s3://lab/x")[[50, 51, 700]]
    assert_same(batch, EpisodeDataset(noise)[[50, 51, 700]])
    assert 1 <= frame_bytes(buckets) / (11 * stored_bytes(noise) / 1212) < 1.1


@pytest.mark.parametrize(
    ("options", "most"),
    [({}, 1.01), ({"order": "blocks", "cache": 0, "pool": "3MB"}, 1.1), ({"cache": 0, "disk_cache": "20MB"}, 1.01)],
)
def test_an_epoch_downloads_each_frame_once(options, most, noise, buckets):
    buckets.publish(noise, "x")
    list(loader := Loader("s3://lab/x", 16, **options))
    assert 0.99 <= frame_bytes(buckets) / stored_bytes(noise) < most
    buckets.sent.clear()
    list(loader)
    assert bool(frame_bytes(buckets)) == ("order" in options)


def test_ranks_download_only_their_own_ready_made_batches(noise, buckets, tmp_path):
    buckets.publish(ready := shard(noise, tmp_path / "ready", batch_size=8), "x")
    list(Loader("s3://lab/x", rank=1, world_size=4))
    assert 0.24 < frame_bytes(buckets) / stored_bytes(ready) < 0.27


def test_the_disk_cache_is_shared_bounded_and_checked(noise, buckets, tmp_path):
    def epoch(url, bound):
        buckets.sent.clear()
        for batch, own in zip(Loader(url, 64, cache=0, disk_cache=bound), Loader(noise, 64), strict=True):
            assert_same(batch, own)
        gc.collect()
        return frame_bytes(buckets) / stored_bytes(noise)

    buckets.publish(noise, "x")
    buckets.publish(noise, "y")
    assert epoch("s3://lab/x", "20MB") > 0.99 and epoch("s3://lab/x", "20MB") < 0.01
    (pages,) = (tmp_path / "cache/remote").glob("*.pages")
    with open(pages, "r+b") as file:  # as after a power cut
        file.seek(1 << 20)
        file.write(bytes(1 << 20))
    assert 0.1 < epoch("s3://lab/x", "20MB") < 0.3
    assert epoch("s3://lab/y", "2MB") > 1 and 1_500_000 < on_disk(tmp_path) <= 2_000_000 and not pages.exists()


def test_an_open_folder_keeps_its_pages_when_another_wants_room(noise, buckets, tmp_path):
    buckets.publish(noise, "x")
    buckets.publish(noise, "y")
    first, second = (EpisodeDataset(f"s3://lab/{name}", disk_cache="8MB") for name in "xy")
    for data in (first, second):
        assert_same(data[:], everything(noise))
    buckets.sent.clear()
    assert_same(first[:], everything(noise))
    assert not buckets.sent and on_disk(tmp_path) <= 8_000_000


def test_nothing_is_kept_on_disk_unless_asked(noise, buckets, tmp_path):
    buckets.publish(noise, "x")
    next(iter(Loader("s3://lab/x")))
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("target", ["{store}", "../../../../../../..{store}", "../other", "s3://lab/other"])
def test_a_remote_manifest_leads_nowhere_else(target, store, buckets, tmp_path):
    manifest = read_manifest(data := build(store, tmp_path / "set", Windows(1)))
    manifest.store_path = target.format(store=store)
    buckets.publish(data, "x")
    buckets.publish(store, "other")
    buckets.objects["x/manifest.json"] = seal(manifest)
    for command in (["inspect"], ["verify"], ["fetch", "-o", tmp_path / "copy"]):
        run(*command, "s3://lab/x", code=1)
    assert all(request.split(" ", 1)[1].startswith("x/") for request in buckets.requests if request != "LIST ")
    assert not (tmp_path / "copy").exists()


def test_nor_does_a_link_in_it_or_the_name_of_a_file(video, buckets, tmp_path):
    buckets.publish(fetch(video.parent / "source", tmp_path / "linked", link=True), "x")
    for command in (["inspect"], ["fetch", "-o", tmp_path / "copy"]):
        assert "may not lead outside" in " ".join(run(*command, "s3://lab/x", code=1).output.split())
    manifest = read_manifest(video)
    manifest.files["../other/a"] = manifest.files["episodes.npy"]
    buckets.objects["x/manifest.json"] = seal(manifest)
    assert "damaged" in run("fetch", "s3://lab/x", "-o", tmp_path / "copy", code=1).output


def test_commands_that_point_to_their_input_want_it_here(store, buckets, tmp_path):
    with pytest.raises(rl_prep.RlPrepError, match="`rl-prep fetch` downloads"):
        build(push(store, "s3://lab/x"), tmp_path / "set", Windows())
