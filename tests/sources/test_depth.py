"""Depth comes out in metres, however it was saved."""

import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from episodes import assert_same, encode, everything, make_episodes, refused, run
from writers import write_lerobot

from rl_prep import (
    Chunks,
    Critic,
    EpisodeDataset,
    Goals,
    Loader,
    Pairs,
    RlPrepError,
    Transitions,
    Windows,
    build,
    edit,
    fetch,
    inspect,
    merge,
)

MILLIMETRES = np.random.default_rng(0).integers(300, 5000, (7, 16, 32)).astype(np.uint16)
MILLIMETRES[:, 0] = 0
METRES = (MILLIMETRES / 1000).astype(np.float32)
GREY = (MILLIMETRES // 20).astype(np.uint8)[..., None].repeat(3, -1)
KEY = "observation.images.depth"


def metres(store, **options):
    depth = everything(store, Windows(0), **options)["depth"]
    assert depth.dtype == torch.float32
    return depth[:, 0, 0].numpy()


def arrays(path, depth=MILLIMETRES, **options):
    episode = {"front": GREY, "front_depth": depth, "action": np.arange(6.0), "reward": np.arange(6.0) % 2}
    return fetch([episode], path, **options)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return arrays(tmp_path_factory.mktemp("depth") / "store")


@pytest.mark.parametrize(
    "saved", [MILLIMETRES, MILLIMETRES[..., None], METRES[:, None], np.where(METRES > 0, METRES, np.nan)]
)
def test_arrays(saved, tmp_path):
    np.testing.assert_allclose(metres(arrays(tmp_path / "store", saved)), METRES, rtol=1e-6)


def test_numbers_in_an_unlikely_unit_are_asked_about(tmp_path):
    with refused(RlPrepError, "(?s)unit in doubt.*depth_scale.: 0.001"):
        arrays(tmp_path / "store", METRES * 1000)
    np.testing.assert_allclose(
        metres(arrays(tmp_path / "store", METRES * 1000, set="depth_scale=0.001")), METRES, rtol=1e-6
    )


def test_folders_of_16_bit_pngs(tmp_path):
    for name, frames in (("rgb", GREY), ("depth", MILLIMETRES)):
        (folder := tmp_path / "source/episode_0" / name).mkdir(parents=True)
        for step, pixels in enumerate(frames):
            (folder / f"{step}.png").write_bytes(encode(pixels))
    np.testing.assert_allclose(metres(fetch(tmp_path / "source", tmp_path / "store")), METRES, rtol=1e-6)


def lerobot(path, codec, **details):
    write_lerobot(path, make_episodes([7]), codec=codec, cameras=("front", "depth"))
    info = json.loads((file := path / "meta/info.json").read_text())
    info["features"][KEY]["info"] = {"is_depth_map": True, **details}
    file.write_text(json.dumps(info))
    return path


@pytest.mark.parametrize(("saved", "unit"), [(MILLIMETRES, "mm"), (METRES, "m")])
def test_lerobots_pictures(saved, unit, tmp_path):
    table = pq.read_table(
        file := next((lerobot(tmp_path / "source", None, depth_unit=unit) / "data").rglob("*.parquet"))
    )
    pictures = pa.array([{"bytes": encode(own, "TIFF"), "path": None} for own in saved])
    pq.write_table(table.set_column(table.column_names.index(KEY), KEY, pictures), file)
    np.testing.assert_allclose(metres(fetch(tmp_path / "source", tmp_path / "store")), METRES, rtol=1e-6)


def test_lerobots_video(tmp_path):
    details = {"video.pix_fmt": "gray12le", "video.depth_min": 0.1, "video.depth_max": 6, "video.shift": 2}
    source = lerobot(tmp_path / "source", "h264", **details)
    levels = np.rint(4095 * np.log((np.maximum(METRES, 0.1) + 2) / 2.1) / np.log(8 / 2.1)).astype(np.uint16)
    with av.open(next((source / "videos" / KEY).rglob("*.mp4")), "w") as file:
        stream = file.add_stream("libx265", 30, options={"x265-params": "lossless=1:log-level=none"})
        stream.height, stream.width, stream.pix_fmt = 64, 128, "gray12le"
        for own in levels:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(own.repeat(4, 0).repeat(4, 1), "gray12le")))
        file.mux(stream.encode())
    store = fetch(source, tmp_path / "store")
    np.testing.assert_allclose(metres(store, resize=(16, 32)), METRES, atol=0.002)
    run("shard", store, "-o", tmp_path / "compact", "--compact", "--resize", "16x32")
    assert np.array_equal(metres(tmp_path / "compact"), metres(store, resize=(16, 32)))


def test_each_camera_has_its_size_and_depth_takes_the_nearest_pixel(store, tmp_path):
    flags = "--resize", "12x24", "--resize", "front_depth=8x16", "--context", 0, "--dtype", "bfloat16", "--no-shuffle"
    run("shard", store, "-o", tmp_path / "ready", *flags)
    (batch,) = Loader(tmp_path / "ready")
    assert batch["pixel_values"].shape[-2:] == (12, 24)
    assert np.array_equal(batch["depth"][batch["step"].argsort(), 0, 0].numpy(), metres(store)[:, 1::2, 1::2])
    with refused(RlPrepError, "no camera 'back'"):
        everything(store, resize={"back": 8})


@pytest.mark.parametrize("moved", [{"crop": 8}, {"shift": 3}])
def test_depth_shares_the_crop_and_shift_of_its_camera(moved, store):
    (batch,) = Loader(EpisodeDataset(store, Transitions(), dtype="uint8", **moved), 6)
    for colour, depth in (("observations", "depth"), ("next_observations", "next_depth")):
        assert torch.equal((batch[depth] * 1000).round() // 20, batch[colour][:, :1].float())


RECIPES = [Windows(2), Critic(), Pairs(length=1, size=8), Transitions(stack=2), Goals(), Chunks(history=2)]


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: type(recipe).__name__)
def test_every_recipe_and_both_kinds_of_shard(recipe, store, tmp_path):
    dataset = build(store, tmp_path / "set", recipe)
    run("shard", dataset, "-o", tmp_path / "compact", "--compact", "--codec", "jpeg")
    run("shard", dataset, "-o", tmp_path / "ready")
    whole, compact = (
        {key: part for key, part in everything(own).items() if "depth" in key}
        for own in (dataset, tmp_path / "compact")
    )
    assert_same(compact, whole)
    for batch in (whole, *Loader(tmp_path / "ready")):
        assert batch["depth"].any() and np.isin(batch["depth"], metres(store)).all()
    for folder in (dataset, tmp_path / "compact", tmp_path / "ready"):
        run("verify", folder), run("inspect", folder)
        run("preview", folder, "-o", tmp_path / "sheet.png"), run("preview", folder, "-o", tmp_path / "film.gif")


def test_it_is_edited_and_mixed_like_any_camera(store, tmp_path):
    part = edit(store, tmp_path / "part", cut="0:0:2", region="front_depth=4:,:8")
    assert np.array_equal(metres(part), metres(store)[2:, 4:, :8])
    without = fetch([{"front": GREY[::-1], "action": np.ones(6), "reward": np.zeros(6)}], tmp_path / "without")
    batch = everything(mix := merge([store, without], tmp_path / "mix", pad=True), Windows(0))
    assert batch["depth_valid"].tolist() == batch["depth"].flatten(1).any(1).tolist() == [True] * 7 + [False] * 7
    assert inspect(mix)["cameras"]["front_depth"]["depth"]
