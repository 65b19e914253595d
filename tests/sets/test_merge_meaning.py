"""What a merge matches, what it asks about, and how it grows."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest
from days import day_store, record, side, sides
from episodes import assert_same, contents, everything, frame, run
from writers import save_table
from writers_video import save_rows, save_video

from rl_prep import (
    EpisodeDataset,
    Loader,
    RlPrepError,
    Transitions,
    Windows,
    build,
    derive,
    fetch,
    inspect,
    merge,
    shard,
)
from rl_prep.disk import folder as folders

STEP = Windows(context=0, actions="from")


def table_store(folder, name, action, **columns):
    rows = {"state": [[len(name), step + ord(name[0])] for step in range(3)], "episode": [0] * 3, **columns}
    source = save_table(folder / f"{name}.parquet", rows)
    return fetch(source, folder / name, alignment="from", column={"action": action})


def named_actions(path):
    """Each row's action, as a dict."""
    summary = inspect(path, frames=False)
    names = summary["columns"][summary["roles"]["action"]]["dimensions"]
    return [dict(zip(names, row, strict=True)) for row in everything(path, STEP)["actions"][:, 0].tolist()]


def pasted(output):
    """Run the command that an error ends with."""
    return run(*shlex.split(re.findall(r"rl-prep ([^`\n]*)", output)[-1]))


def test_joints_go_by_name(tmp_path):
    joints = {"hip": [1.0, 2, 3], "knee": [10.0, 20, 30], "toe": [7.0, 8, 9]}
    orders = {"a": "hip,knee,toe", "b": "knee,toe,hip", "c": "toe,knee,hip"}
    a, b, c = (table_store(tmp_path, name, order, **joints) for name, order in orders.items())
    merged = merge([c, merge([a, b], tmp_path / "ab")], tmp_path / "merged")
    for path in (merged, shard(merged, tmp_path / "compact", compact=True)):
        assert named_actions(path) == named_actions(a) * 3


def test_other_components_are_refused_until_they_are_renamed(tmp_path):
    a = table_store(tmp_path, "a", "steer,gas", steer=[0.0, 1, 0], gas=[1.0, 1, 0])
    b = table_store(tmp_path, "b", "throttle,steer", steer=[0.0, 1, 0], throttle=[1.0, 1, 0])
    with pytest.raises(RlPrepError, match=r"components differ.*a has steer, gas.*b has throttle, steer"):
        merge([a, b], tmp_path / "merged")
    with pytest.raises(RlPrepError, match="`rename` cannot be"):
        merge([a, b], tmp_path / "merged", rename=[("throttle", "gas")])
    assert named_actions(merge([a, b], tmp_path / "merged", rename={"throttle": "gas"})) == named_actions(a) * 2


def game(folder, name, action, held):
    rows = [{"keys": keys, "dx": 0.5} for keys in held]
    video = save_rows(folder / f"{name}-source" / "run.jsonl", rows).with_suffix(".mp4")
    save_video(video, pictures(ord(name) % 10))
    return fetch(video.parent, folder / name, alignment="from", column={"action": action})


@pytest.mark.parametrize(("action", "s"), [("keys", [0, 1, 0]), ("keys,dx", [0, 0, 0.5, 1])])
def test_keys_are_united(action, s, tmp_path):
    held = {"a": [["a"], ["w"], ["a", "w"]], "b": [["s"], ["w"], []], "c": [["d"], ["d", "s"], ["w"]]}
    a, b, c = (game(tmp_path, name, action, keys) for name, keys in held.items())
    both = merge([a, b], tmp_path / "both")
    assert everything(both, STEP)["actions"][3, 0].tolist() == s
    with pytest.raises(RlPrepError, match="would no longer open"):
        merge([both, c], both)
    found = [
        sorted(key for key in row if row[key] == 1) for row in named_actions(merge([both, c], both, overwrite=True))
    ]
    assert found == [keys for own in held.values() for keys in own]


def test_rates_are_not_mixed_unasked(tmp_path):
    slow, fast, unknown, near, other = (
        day_store(tmp_path, *own) for own in zip(range(5), [2] * 5, [10, 50, None, 49.9, 25], strict=True)
    )
    assert EpisodeDataset(merge([fast, near], tmp_path / "near")).fps == 50
    partly = merge([fast, unknown], tmp_path / "partly")
    assert EpisodeDataset(partly).fps is None
    output = run("merge", partly, slow, "-o", mixed := tmp_path / "mixed", code=1).output
    assert f"{partly} has 50, {slow} has 10" in output and not mixed.exists()
    pasted(output)
    assert EpisodeDataset(merge([mixed, near], mixed)).fps is None
    with pytest.raises(RlPrepError, match="has 25"):
        merge([mixed, other], mixed)


def pictures(day):
    return np.stack([frame(day, step) for step in range(3)])


def test_lone_cameras_match(tmp_path):
    stores = [day_store(tmp_path, 0, 1, image=pictures(0)), day_store(tmp_path, 1, 1, pixels=pictures(1))]
    frames = everything(merge(stores, tmp_path / "merged"), Windows(context=0))["pixel_values"][:, 0]
    assert np.array_equal(frames.permute(0, 2, 3, 1), np.concatenate([pictures(0), pictures(1)]))


@pytest.mark.parametrize(
    ("name", "value"), [("rewards", None), ("wrist_image", None), ("actions", None), ("state", np.ones((3, 5)))]
)
def test_nothing_that_batches_hold_is_dropped_unasked(name, value, tmp_path):
    cameras = {"image": pictures(0), "wrist_image": pictures(1)}
    stores = [day_store(tmp_path, 0, **cameras), day_store(tmp_path, 1, **cameras | {name: value})]
    output = run("merge", *stores, "-o", merged := tmp_path / "merged", code=1).output
    assert f"  {name}: " in output and not merged.exists()
    pasted(output)
    summary = inspect(merged, frames=False)
    assert {"state", "actions", "rewards", *cameras} - {*summary["columns"], *summary["cameras"]} == {name}
    assert inspect(merge([merged, day_store(tmp_path, 2, **cameras)], merged, drop=name), frames=False)["episodes"] == 6


@pytest.mark.parametrize("how", ["files", "one table", "compact shards", "a merge"])
def test_the_same_episode_twice_is_refused(how, tmp_path):
    source, options = record(tmp_path, 0, 20), {}
    if how == "one table":
        rows = [{"episode": id, "state": [0, id, step], "action": 1} for id in range(20) for step in range(3)]
        source, options = save_table(tmp_path / "t.parquet", rows), {"alignment": "from"}
    first = fetch(source, tmp_path / "first", episodes="0-14", **options)
    second = fetch(source, tmp_path / "second", episodes="5-19", trim_end=int(how == "one table"), **options)
    if how == "compact shards":
        first = shard(first, tmp_path / "compact", compact=True)
    elif how == "a merge":
        first = merge([day_store(tmp_path, 1), first], tmp_path / "both")
    output = run("merge", first, second, "-o", tmp_path / "merged", code=1).output
    assert f"Episodes 5-14 of {second} are also in" in output and "--episodes 15-19" in output
    pasted(output)
    merged = merge([first, f"{second}-new"], tmp_path / "merged")
    assert inspect(merged)["episodes"] == len(side(merged, "train")) == 20 + 2 * (how == "a merge")


def test_episodes_that_only_happen_to_agree_are_merged(tmp_path):
    same = {"state": np.zeros((3, 3), np.float32)}
    seen = [day_store(tmp_path, day, image=pictures(day), **same) for day in (0, 5)]
    assert inspect(merge(seen, tmp_path / "seen"))["episodes"] == 4
    shutil.copy(record(tmp_path, 1, 3) / "episode_1.npz", record(tmp_path, 2, 3))
    stores = [fetch(tmp_path / f"source-{day}", tmp_path / f"day-{day}") for day in (1, 2)]
    assert inspect(merge(stores, tmp_path / "merged"))["episodes"] == 6


def sources_of(path):
    return [(line["source"], line["source_episode"]) for line in inspect(path)["episode_table"]]


def test_each_source_keeps_its_name(tmp_path):
    a, b, c, d = (day_store(tmp_path, day, 1) for day in range(4))
    label = {"name": "label", "function": lambda batch: batch["step"].float()}
    inputs = [
        shard(derive(merge([a, b], tmp_path / "ab"), tmp_path / "derived", **label), tmp_path / "shards", compact=True),
        build(c, tmp_path / "set", Windows()),
        derive(d, tmp_path / "labelled", **label),
    ]
    assert sources_of(merge(inputs, tmp_path / "merged")) == [(f"day-{day}", 0) for day in range(4)]


def test_stores_of_one_name_are_told_apart_day_after_day(tmp_path):
    stores = [fetch(record(tmp_path, day, 1), tmp_path / f"may-{day}" / "store") for day in range(3)]
    merged = merge([merge(stores[:2], tmp_path / "two"), stores[2]], tmp_path / "deep" / "three")
    assert sources_of(merged) == [(f"may-{day}/store", 0) for day in range(3)]


@pytest.mark.parametrize("in_place", [True, False])
def test_a_day_is_added_without_opening_the_others(in_place, tmp_path, monkeypatch):
    stores = [day_store(tmp_path, day) for day in range(7)]
    merged, opened, read = merge(stores[:2], tmp_path / "all"), [], folders.read_manifest
    monkeypatch.setattr(folders, "read_manifest", lambda path: opened.append(path.name) or read(path))
    for day, store in enumerate(stores[2:], 2):
        opened.clear()
        merged = merge([merged, store], merged if in_place else tmp_path / f"all-{day}")
        assert {name for name in opened if name.startswith("day")} == {"day-0", store.name}
    for older in tmp_path.glob("all*"):
        if older != merged:
            shutil.rmtree(older)
    at_once, recipe = merge(stores, tmp_path / "at-once"), Transitions(keep=["source", "source_episode"])
    assert_same(everything(merged, recipe), everything(at_once, recipe))
    assert sources_of(merged) == [(store.name, episode) for store in stores for episode in range(2)]


def test_what_was_made_from_a_merge_stays_as_it_was_while_that_grows(tmp_path):
    a, b, c, d = (day_store(tmp_path, day, 3) for day in range(4))
    merged = merge([a, b], tmp_path / "all")
    dataset = build(merged, tmp_path / "set", Transitions(keep="source"), val=0.4)
    derived = derive(merged, tmp_path / "derived", name="label", function=lambda batch: batch["step"].float())

    def seen():
        return [(sides(path), EpisodeDataset(path).texts, Loader(path).state_dict()) for path in (dataset, derived)]

    before = seen()
    run("merge", c, merged, "-o", merged)
    files = contents(merge([merged, c, d], merged))
    assert "Nothing to do" in run("merge", merged, d, "-o", merged).output and contents(merged) == files
    assert seen() == before and [source for source, _ in sources_of(merged)[::3]] == [f"day-{day}" for day in range(4)]
    assert sides(build(dataset, tmp_path / "again", Windows())) == before[0][0]
    assert len(side(merge([derived, d], tmp_path / "other"), "train")) == 9
    run("verify", dataset)


def test_a_store_that_was_overwritten_is_not_added_again(tmp_path):
    merged = merge([day_store(tmp_path, 0), today := day_store(tmp_path, 1)], tmp_path / "all")
    files = contents(merged)
    fetch(record(tmp_path, 2, 2), today, overwrite=True)
    with pytest.raises(RlPrepError, match="day-1 has changed since"):
        merge([merged, today], merged)
    assert contents(merged) == files and json.loads(files["manifest.json"])["format_version"] == 3
