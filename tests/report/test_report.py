"""inspect, preview and verify."""

import json
import shutil

import av
import numpy as np
import pytest
from episodes import encode, everything, frame, make_episodes, read_off, run
from PIL import Image
from writers import save_table, step_rows, write_npz

from rl_prep import Critic, EpisodeDataset, Goals, RlPrepError, Transitions, Windows, build, fetch, shard
from rl_prep.disk.manifest import MANIFEST
from rl_prep.report.drawing import frame_tile, text
from rl_prep.report.shown import open_samples


def inspect(path, *options):
    run("inspect", path, *options)
    return json.loads(run("inspect", path, "--json", *options).stdout)


def test_statistics_are_exact_and_leave_out_val_fillers_and_oversampling(store, tmp_path, monkeypatch):
    monkeypatch.setattr("rl_prep.core.episode_set._CHUNK_VALUES", 7)
    dataset = build(store, tmp_path / "set", Critic(), val=0.3)
    for path in (dataset, shard(dataset, tmp_path / "compact", compact=True)):
        summary = inspect(path)
        train = [episode for episode in make_episodes() if episode.id not in summary["val_episodes"]]
        assert (summary["episodes"], len(train), summary["terminations"], summary["timeouts"]) == (6, 4, 3, 3)
        for column, field in (("actions", "actions"), ("rewards", "rewards"), ("state", "states")):
            values = np.concatenate([getattr(episode, field) for episode in train]).astype(float)
            for figure in ("min", "max", "mean", "std"):
                np.testing.assert_allclose(summary["columns"][column][figure], getattr(values, figure)(0), rtol=1e-12)
        pixels = np.concatenate([episode.frames for episode in train]).reshape(-1, 3)
        np.testing.assert_allclose(
            [summary["cameras"]["image"][key] for key in ("mean", "std")], [pixels.mean(0), pixels.std(0)]
        )
        events = sum(reward > 0 for episode in train for reward in episode.rewards)
        assert [entry["count"] for entry in summary["histograms"]["labels"]] == [
            sum(episode.steps + 1 for episode in train) - events,
            events,
        ]
        assert sum(entry["count"] for entry in summary["histograms"]["actions"]) == sum(
            episode.steps for episode in train
        )


def test_real_episodes_raise_no_false_alarm(doom, crafter):
    assert inspect(doom)["findings"] == []
    assert [finding["kind"] for finding in inspect(crafter)["findings"]] == ["constant"]


def test_each_planted_fault_is_found(tmp_path):
    episodes = make_episodes([14, 14, 14, 14, 1, 14])
    rows = {
        (row["episode_id"], row["step"]): row | {"gravity": 9.8, "speed": float(row["step"])}
        for row in step_rows(episodes)
    }
    rows[0, 3]["speed"] = float("nan")
    rows[0, 5]["frame"] = encode(np.zeros((16, 32, 3), np.uint8))
    for step in range(2, 13):
        rows[1, step]["frame"] = encode(frame(1, 2))
    rows[2, 13]["frame"] = encode(frame(3, 0))
    copy = [row | {"episode_id": 6} for (id, _), row in rows.items() if id == 5]
    store = fetch(save_table(tmp_path / "t.parquet", [*rows.values(), *copy]), tmp_path / "store", alignment="into")
    findings = {finding["kind"]: finding for finding in inspect(store)["findings"]}
    assert {kind: finding["episodes"] for kind, finding in findings.items()} == {
        "nan": [0],
        "constant": [],
        "blank": [0],
        "frozen": [1],
        "reset_frame": [2],
        "duplicate": [5, 6],
        "short": [4],
    }
    assert "episode 0, step 3" in findings["nan"]["message"] and findings["constant"]["columns"] == ["gravity"]
    assert "--trim-end 1" in findings["reset_frame"]["remedy"]
    pair = fetch(tmp_path / "t.parquet", tmp_path / "pair", episodes="5,6", alignment="into")
    assert "duplicate_across_split" in [
        finding["kind"]
        for finding in inspect(build(pair, tmp_path / "set", Windows(), val=0.5), "--no-frames")["findings"]
    ]


@pytest.mark.parametrize("frames", [True, False])
@pytest.mark.parametrize(
    "recipe", [Windows(context=2), Critic(), Transitions(), Goals()], ids=lambda recipe: recipe.name
)
def test_every_folder_can_be_inspected_previewed_and_verified(recipe, frames, tmp_path):
    store = fetch(write_npz(tmp_path / "source", make_episodes((6, 7, 8)), frames), tmp_path / "store")
    dataset = build(store, tmp_path / "set", recipe)
    for path in (
        store,
        dataset,
        shard(dataset, tmp_path / "compact", compact=True),
        shard(dataset, tmp_path / "ready", dtype="bfloat16"),
    ):
        assert inspect(path)["rows"] == 24
        assert "match the manifest" in run("verify", path).output
        run("preview", path, "-o", tmp_path / "sheet.png")
        run("preview", path, "-o", tmp_path / "episode.gif", "--episode", 1)
        with Image.open(tmp_path / "sheet.png") as sheet, Image.open(tmp_path / "episode.gif") as gif:
            assert sheet.convert("L").getextrema()[0] < 100
            assert gif.n_frames == 8 if path.name != "ready" else gif.n_frames > 1


def test_the_sheet_shows_the_models_own_pixels(doom, tmp_path):
    ready = shard(
        doom, tmp_path / "ready", resize="192x256", context=1, shuffle=False, max_samples=1, normalize="imagenet"
    )
    run("preview", ready, "-o", tmp_path / "sheet.png")
    sheet, window = (
        np.asarray(Image.open(tmp_path / "sheet.png")),
        everything(doom, Windows(context=1), resize="192x256")["pixel_values"][0],
    )
    for slot, left in enumerate((10, 270)):
        assert np.array_equal(
            sheet[35 + 2 : 35 + 190, left + 2 : left + 254], window[slot].permute(1, 2, 0)[2:-2, 2:-2]
        )


def test_an_episode_as_an_mp4_has_every_step_at_the_stores_rate(tmp_path):
    store = fetch(write_npz(tmp_path / "source", make_episodes((3, 40))), tmp_path / "store", fps=25)
    for _ in range(2):  # it knows its own file
        run(
            "preview",
            build(store, tmp_path / "set", Windows(), val_episodes=1),
            "-o",
            tmp_path / "a.mp4",
            "--episode",
            1,
        )
    with av.open(tmp_path / "a.mp4") as video:
        assert video.streams.video[0].average_rate == 25
        shown = [own.to_ndarray(format="rgb24")[4:260, 4:516].transpose(2, 0, 1) for own in video.decode(video=0)]
    assert read_off(np.stack(shown)) == [[1, step] for step in range(41)]


def test_stacked_frames_are_drawn_in_colour():
    stack = np.random.default_rng(0).integers(256, size=(9, 8, 8), dtype=np.uint8)
    assert np.array_equal(frame_tile(stack, 8), np.hstack([own.transpose(1, 2, 0) for own in np.split(stack, 3)]))
    assert np.array_equal(np.asarray(frame_tile(stack[:4], 8))[..., 1], np.hstack(stack[:4]))


@pytest.mark.parametrize("caption", ["action " + "-0.123, " * 16, "x" * 90, "episode 123456789, step 123456789"])
def test_no_caption_is_cut(caption):
    whole, narrow = (255 - np.asarray(text([caption], width=width).convert("L"), int) for width in (9999, 100))
    assert narrow.sum() == pytest.approx(whole.sum(), rel=0.02) and (narrow.shape[1] < 130 or " " not in caption)


def test_other_seeds_show_other_samples_of_ready_made_shards(store, tmp_path):
    ready = open_samples(shard(store, tmp_path / "ready", context=0, batch_size=4, shard_size="100kB"))
    shown = [int(sample["index"]) for seed in range(4) for sample in ready.some("train", 3, seed).groups[""]]
    assert len(set(shown)) == 12


def test_a_preview_replaces_no_other_picture(store, tmp_path):
    (tmp_path / "photo.png").write_bytes(photo := encode(frame(0, 0)))
    assert "--overwrite" in run("preview", store, "-o", tmp_path / "photo.png", code=1).output
    assert (tmp_path / "photo.png").read_bytes() == photo


def test_verify_names_each_missing_cut_and_changed_file(store, tmp_path):
    store = shutil.copytree(store, tmp_path / "store")
    dataset = build(store, tmp_path / "set", Windows())
    missing, cut, changed = sorted(store.glob("frames/0/*.u8"))[:3]
    changed.write_bytes(b"\1" + changed.read_bytes()[1:])
    assert len(EpisodeDataset(store)) == 33  # opening checks only sizes
    missing.unlink()
    cut.write_bytes(cut.read_bytes()[:-1])
    for path in (store, dataset):
        output = run("verify", path, code=1).output
        assert all(
            text in output
            for text in (f"{missing.name} is missing", f"{cut.name} is cut short", f"{changed.name} has changed")
        )
        with pytest.raises(RlPrepError, match="is missing"):
            EpisodeDataset(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 4', "Upgrade rl-prep"),
        ('"from"', '"into"', "damaged or edited"),
        ("{", "", "damaged"),
    ],
)
def test_a_newer_or_edited_manifest_is_refused(old, new, message, store, tmp_path):
    manifest = shutil.copytree(store, tmp_path / "store") / MANIFEST
    manifest.write_text(manifest.read_text().replace(old, new, 1))
    assert message in run("inspect", manifest.parent, code=1).output


def tiles_of(sheet):
    """The [episode, step] of the test frames on a sheet, in reading order. Each is 64 by 128 at half its size."""
    pixels = np.asarray(Image.open(sheet).convert("RGB"))[::2, ::2].astype(int)
    line = np.lib.stride_tricks.sliding_window_view(pixels[:, :, 0], (60, 124))
    found = []
    for top, left in np.argwhere((line[:, :, 0, 0] == line[:, :, -1, 0]) & np.isin(line[:, :, 0, 0], (0, 30))):
        inside = line[top, left]
        bands = np.repeat(inside[0, [0, 40, 70, 123]], [30, 32, 32, 30])
        if (
            bands.max() < 255
            and (inside == bands).all()
            and not any(abs(top - y) < 9 and abs(left - x) < 9 for y, x, _ in found)
        ):
            found.append((top, left, read_off(np.pad(inside, 2, "edge")[None])))
    return [place for _, _, place in sorted(found, key=lambda tile: (tile[0] // 40, tile[1]))]


@pytest.mark.parametrize("ready_made", [False, True])
@pytest.mark.parametrize(
    ("recipe", "keys"),
    [
        (Windows(context=4), ["pixel_values"]),
        (Critic(oversample=False), ["pixel_values"]),
        (Transitions(n_step=2), ["observations", "next_observations"]),
        (Goals(mix="final=1"), ["observations", "next_observations", "goals"]),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_every_recipes_sheet_shows_its_samples_pixels(recipe, keys, ready_made, tmp_path):
    store = fetch(write_npz(tmp_path / "source", make_episodes((2, 3))), tmp_path / "store")
    dataset = build(store, tmp_path / "set", recipe)
    batch = everything(dataset)
    samples = [np.reshape([read_off(batch[key][at]) for key in keys], (-1, 2)).tolist() for at in batch["index"]]
    folder = shard(dataset, tmp_path / "ready", normalize="imagenet") if ready_made else dataset
    run("preview", folder, "-o", tmp_path / "sheet.png", "--samples", 9)
    tiles, each = tiles_of(tmp_path / "sheet.png"), len(samples[0])
    shown = [tiles[start : start + each] for start in range(0, len(tiles), each)]
    assert sorted(shown) == sorted(samples)


def test_a_column_of_nothing_but_nan_is_not_called_constant(tmp_path):
    episode = {"state": np.arange(9.0), "action": np.arange(8.0), "force": np.full(9, np.nan)}
    assert [own["kind"] for own in inspect(fetch([episode], tmp_path / "store"))["findings"]] == ["nan"]


def test_ready_made_shards_play_a_held_out_episode_and_say_where_they_stop(store, tmp_path, monkeypatch, said):
    monkeypatch.setattr("rl_prep.report.shown._MOST_SAVED_STEPS", 1)
    played = open_samples(shard(store, tmp_path / "ready", val_episodes=1)).episode("train", 1)
    assert [(own["episode"], own["step"]) for own in played.samples] == [(1, 0)]
    assert "only the first 1 step" in said()
