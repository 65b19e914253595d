"""What goes out comes back."""

import json
import re

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from episodes import assert_same, encode, everything, frame, make_episodes, read_off, run
from every_format import FORMATS, UNSTATED
from writers import save_table, write_lerobot

from rl_prep import Chunks, Critic, EpisodeDataset, Transitions, Windows, build, derive, edit, export, fetch, merge
from rl_prep.disk.manifest import read_manifest
from rl_prep.sets.dataset import open_dataset

STEPS = Chunks(horizon=3, history=2, keep_with_action=["reward"])


def there_and_back(store, folder, **options):
    return fetch(export(store, folder / "out", **options), folder / "back")


def stated_error(out):
    return max(map(int, re.findall(r"at most (\d+)", " ".join(read_manifest(out).changes))), default=0)


def texts(store, name):
    chosen = open_dataset(store).set
    column = getattr(chosen, name, None) or chosen.columns[name]
    return [column.texts[code] for code in column.take(chosen.episodes.rows().numbers()).ravel()]


def table(out):
    return pq.read_table(sorted((out / "data").rglob("*.parquet"))).to_pydict()


def load(out, tmp_path):
    return datasets.load_dataset(str(out), cache_dir=tmp_path / "cache")


@pytest.fixture(scope="module", params=FORMATS)
def fetched(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("format")
    source = FORMATS[request.param][0](folder / "source", make_episodes((6, 2, 3, 11)))
    return fetch(source, folder / "store", fps=30, **UNSTATED.get(request.param, {}))


def test_every_format_through_lerobot(fetched, tmp_path):
    back = there_and_back(fetched, tmp_path, format="lerobot")
    ours, theirs = everything(fetched, STEPS), everything(back, STEPS)
    errors = ours.pop("pixel_values").int() - theirs.pop("pixel_values").int()
    assert errors.abs().max() == stated_error(tmp_path / "out") < 12
    assert_same(ours, {name: theirs[name] for name in ours})
    before, after = (open_dataset(path).set for path in (fetched, back))
    assert after.episodes.terminal.tolist() == before.episodes.terminal.tolist() and after.fps == 30


def test_every_format_through_parquet(fetched, tmp_path):
    back = there_and_back(fetched, tmp_path, format="parquet")
    for recipe in (STEPS, Transitions()):
        assert_same(everything(fetched, recipe), everything(back, recipe))


@pytest.mark.parametrize("format", ["lerobot", "parquet"])
def test_an_edited_merge_with_a_derived_reward_and_tasks(format, tmp_path):
    days = [
        fetch(write_lerobot(tmp_path / f"source-{day}", make_episodes(lengths)), tmp_path / day)
        for day, lengths in (("a", (6, 9)), ("b", (3, 4, 12)))
    ]
    tasks = {"episode": [1], "task": ["wave; `now`"]}
    cut = edit(merge(days, tmp_path / "all"), tmp_path / "cut", fps=15, delta="none", tasks=tasks)
    scored = derive(cut, tmp_path / "scored", name="score", function=lambda batch: batch["step"] * 0.5, role="reward")
    store = derive(scored, tmp_path / "z", name="z", function=lambda batch: batch["step"][:, None, None] + torch.eye(2))
    back = there_and_back(store, tmp_path, format=format, codec="png")
    recipe = Chunks(horizon=2, obs=["front", "z"], keep_with_action=["reward"])
    ours, theirs = everything(store, recipe), everything(back, recipe)
    assert_same(ours, {name: theirs[name] for name in ours})
    assert ours["reward"].any() and "extra.next.reward" in table(tmp_path / "out")
    assert set(texts(back, "task")) == {"push", "pull", "wave; `now`"}


def test_the_worked_example(worked, tmp_path, said):
    rows = table(export(worked, tmp_path / "lerobot", format="lerobot", fps=10))
    assert rows["observation.state"] == rows["observation.environment_state"] == [10, 11, 12, 20, 21]
    assert (rows["action"], rows["next.reward"]) == ([1, 2, 3, 4, 5], [0, 5, 1, 0, 0])
    assert (rows["next.done"], rows["next.truncated"]) == ([0, 0, 1, 0, 1], [0, 0, 0, 0, 1])
    assert rows["timestamp"] == pytest.approx([0, 0.1, 0.2, 0, 0.1]) and "2 last states" in said()
    rows = table(export(worked, tmp_path / "parquet", format="parquet"))
    assert rows["state"] == [10, 11, 12, 13, 20, 21, 22] and rows["action"] == [1, 2, 3, None, 4, 5, None]


def test_actions_that_led_into_a_frame_move_to_the_one_before(tmp_path, said):
    rows = {
        "episode": [7] * 3,
        "state": [10.0, 11, 12],
        "action": [1, 2, 3],
        "reward": [4.0, 5, 6],
        "health": [9, 8, 7],
    }
    store = fetch(save_table(tmp_path / "a.parquet", rows), tmp_path / "store", alignment="into")
    rows = table(out := export(store, tmp_path / "out", format="lerobot", fps=10))
    assert [rows[name] for name in ("observation.state", "action", "next.reward", "health", "episode_index")] == [
        [10, 11],
        [2, 3],
        [5, 6],
        [9, 8],
        [0, 0],
    ]
    assert "led into the first row of 1 episode" in said() and "1 last state" in said()
    assert pq.read_table(out / "meta/episodes")["store_episode"].to_pylist() == [7]


def test_terminals_inside_an_episode(tmp_path):
    arrays = {"observations": np.arange(16.0).reshape(8, 2), "actions": np.zeros((8, 2)), "rewards": np.zeros(8)}
    arrays |= {"terminals": np.isin(range(8), (1, 2, 6, 7)), "timeouts": np.isin(range(8), (3, 7))}
    np.savez(tmp_path / "maze.npz", **arrays)
    store = fetch(tmp_path / "maze.npz", tmp_path / "store", fps=10)
    for format in ("lerobot", "parquet"):
        back = there_and_back(store, tmp_path / format, format=format)
        assert_same(everything(store, Transitions()), everything(back, Transitions()))


def test_validation_is_a_data_set_of_its_own(store, tmp_path):
    dataset = build(store, tmp_path / "set", Windows(), val_episodes="0,3", exclude="2")
    out = export(dataset, tmp_path / "out", format="lerobot", fps=10, codec="png")
    for subdir, ids in ((None, [1, 4, 5]), ("val", [0, 3])):
        shown = read_off(
            everything(fetch(out, tmp_path / f"{subdir}", subdir=subdir), Windows(0))["pixel_values"][:, 0]
        )
        assert sorted({episode for episode, _ in shown}) == ids
    assert json.loads((out / "meta/stats.json").read_text())["action"]["count"] == [1 + 4 + 11]
    assert {name: len(split) for name, split in load(out, tmp_path).items()} == {"train": 16, "val": 9}


def test_a_critic_set_opens_in_datasets_with_pictures_splits_and_labels(store, tmp_path):
    critic = build(store, tmp_path / "set", Critic(size=40), val_episodes="0,3")
    run("export", critic, "-o", out := tmp_path / "out", "--format", "parquet")
    loaded = load(out, tmp_path)
    assert list(loaded) == ["train", "val"]
    for split, rows in loaded.items():
        drawn = [row for row in rows for _ in range(row["times_drawn"])]
        batch = everything(critic, split=split)
        assert [row["labels"] for row in drawn] == batch["labels"].tolist() and batch["labels"].any()
        pictures = np.stack([np.asarray(next(iter(row.values()))) for row in drawn])
        assert np.array_equal(pictures.transpose(0, 3, 1, 2), batch["pixel_values"])
    back = fetch(out, tmp_path / "back", split="val")
    assert open_dataset(back).set.episodes.ids.tolist() == [0, 3]


def test_a_row_without_a_label_has_null(worked, tmp_path):
    critic = build(worked, tmp_path / "set", Critic(target=["value", "success"], labels="value", rows=["step > 0"]))
    labels = table(export(critic, tmp_path / "out", format="parquet"))["labels"]
    assert labels == [None, [1, 0], [3, 0], [6, 1], None, [2, 0], [1, 0]]


def test_pictures_keep_their_bytes_unless_others_would_see_them_differently(tmp_path):
    turned = {"format": "JPEG", "exif": b"Exif\0\0II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x03\0\0\0\0\0\0\0"}
    for name, settings, is_kept in (("plain", {"format": "JPEG"}, True), ("turned", turned, False)):
        pictures = [encode(frame(0, step), **settings) for step in range(3)]
        source = save_table(tmp_path / f"{name}.parquet", {"image": pictures, "action": [1, 2, None]})
        out = export(store := fetch(source, tmp_path / name), tmp_path / f"{name}-out", format="parquet")
        assert ([cell["bytes"] for cell in table(out)["image"]] == pictures) == is_kept
        seen = np.stack([np.asarray(picture) for picture in load(out, tmp_path)["train"]["image"]])
        assert np.array_equal(seen.transpose(0, 3, 1, 2), everything(store, Windows(0))["pixel_values"][:, 0])


def test_jpeg_states_its_error(crafter, tmp_path):
    back = there_and_back(crafter, tmp_path, format="parquet", codec="jpeg", episodes="7")
    ours, theirs = (everything(path, Windows(0), episodes="7")["pixel_values"].int() for path in (crafter, back))
    assert (ours - theirs).abs().max() == stated_error(tmp_path / "out") > 0


@pytest.mark.parametrize(("channels", "shown"), [(1, [[0] * 3]), (6, [[0, 1, 2], [3, 4, 5]]), (2, [[0] * 3, [1] * 3])])
def test_grey_and_stacked_frames_become_rgb_cameras(channels, shown, tmp_path, said):
    frames = np.random.default_rng(0).integers(256, size=(4, channels, 16, 16), dtype=np.uint8)
    store = fetch(
        [{"image": frames, "action": np.zeros((3, 2))}], tmp_path / "store", fps=5, column={"frames": "image"}
    )
    batch = everything(there_and_back(store, tmp_path, format="lerobot", codec="png"), Windows(0))
    cameras = [batch[key][:, 0] for key in batch if key.startswith("pixel_values")]
    assert [camera.tolist() for camera in cameras] == [frames[:3, own].tolist() for own in shown]
    assert "becomes RGB" in said()


@pytest.mark.parametrize("format", ["lerobot", "parquet"])
def test_depth_stays_exact(format, tmp_path):
    depth = np.random.default_rng(0).integers(0, 5000, (4, 16, 32)).astype(np.uint16)
    episode = {"front": np.stack([frame(0, 0)] * 4), "front_depth": depth, "action": np.zeros((3, 2))}
    back = there_and_back(store := fetch([episode], tmp_path / "store", fps=5), tmp_path, format=format)
    assert torch.equal(everything(back, Chunks())["depth"], everything(store, Chunks())["depth"])


def with_columns(source, **columns):
    (file,) = (source / "data").rglob("*.parquet")
    rows = pq.read_table(file).to_pydict()
    save_table(file, rows | {"timestamp": np.float32(rows["frame_index"]) / 30} | columns)
    info = json.loads((source / "meta/info.json").read_text())
    (source / "meta/info.json").write_text(json.dumps(info | {"robot_type": "so101"}))
    return source


def said_at(step, content, style="subtask"):
    return {"role": "assistant", "content": content, "style": style, "timestamp": float(np.float32(step) / 30)}


@pytest.mark.parametrize("kind", ["language", "index"])
def test_subtasks_and_the_robot_come_in_and_go_out(kind, tmp_path):
    source = write_lerobot(tmp_path / "source", make_episodes((5, 2)))
    if kind == "language":
        first = [said_at(3, "lift"), said_at(1, "reach"), said_at(4, "1. lift", "plan")]
        with_columns(source, language_persistent=[first] * 5 + [[]] * 2)
    else:
        with_columns(source, subtask_index=[0, 2, 2, 1, 1, 0, 0])
        save_table(source / "meta/subtasks.parquet", {"subtask": ["", "lift", "reach"], "subtask_index": [0, 1, 2]})
    store = fetch(source, tmp_path / "store")
    assert texts(store, "subtask") == ["", "reach", "reach", "lift", "lift", "", ""]
    cut = edit(store, tmp_path / "cut", spans={"episode": [0], "start": [2], "stop": [5]})
    run("shard", cut, "-o", tmp_path / "compact", "--compact")
    back = there_and_back(tmp_path / "compact", tmp_path, format="lerobot")
    rows = table(tmp_path / "out")
    assert texts(back, "subtask") == rows["subtask"] == ["reach", "lift", "lift"]
    unused = {"camera": None, "tool_calls": None}
    assert rows["language_persistent"] == [[said_at(0, "reach") | unused, said_at(1, "lift") | unused]] * 3
    assert read_manifest(back).source.robot_type == "so101"


def test_a_merge_has_the_robot_that_all_its_parts_have(tmp_path):
    sources = [write_lerobot(tmp_path / f"source-{steps}", make_episodes((steps,))) for steps in (3, 4, 5)]
    one, two, other = (fetch(own, f"{own}-store") for own in (*map(with_columns, sources[:2]), sources[2]))
    assert read_manifest(merge([one, two], tmp_path / "same")).source.robot_type == "so101"
    assert read_manifest(merge([one, other], tmp_path / "mixed")).source.robot_type is None


def test_a_resized_export_has_the_loaders_pixels(doom, tmp_path):
    back = there_and_back(doom, tmp_path, format="parquet", resize="30x30", fit="crop", episodes=10)
    ours = EpisodeDataset(doom, Windows(0), resize=30, fit="crop", episodes=10, dtype="uint8")[:]
    assert torch.equal(ours["pixel_values"], everything(back, Windows(0))["pixel_values"])
