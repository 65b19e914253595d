import json
import shutil

import numpy as np
import pytest
import torch
from episodes import assert_same, contents, everything, frame, make_episodes, read_off, refused, run
from writers import write_lerobot

from rl_prep import Chunks, Critic, Goals, Loader, Pairs, RlPrepError, Transitions, Windows, build, edit, fetch, inspect

A = {"state": [10.0, 11, 12, 13], "action": [1.0, 2, 3], "reward": [0.0, 5, 1], "terminated": True}


@pytest.fixture
def make(tmp_path):
    return lambda *episodes, **options: fetch(episodes, tmp_path / "store", **options)


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    """Six episodes of 12 rows, each of which rests for its first two steps and its last three."""
    places = np.clip(np.arange(12.0) - 2, 0, 6)
    episodes = (
        {
            "front": np.stack([frame(id, step) for step in range(12)]),
            "state": np.c_[places + id, -places, 2 * places],
            "grip": places / 10,
            "latent": np.tile(100.0 * id + np.arange(12)[:, None], 200),
            "action": np.c_[np.arange(11.0), np.full(11, id), np.ones(11)],
            "reward": np.arange(11.0) % 4 == 0,
            "terminated": id % 2 == 0,
            "task": f"task {id % 2}",
        }
        for id in range(6)
    )
    return fetch(episodes, tmp_path_factory.mktemp("arm") / "store", fps=30)


def steps(store, *keys):
    batch = everything(store, Transitions(obs="state"))
    return [batch[key].flatten().tolist() for key in keys]


def test_trimming_keeps_the_return_and_the_end(make, tmp_path, said):
    moving = {"state": [0.0, 0, 0, 0, 1, 2, 3, 3, 3], "action": np.arange(8), "reward": [1.0, 0, 0, 2, 0, 0, 4, 8]}
    resting = {"state": [2.0, 2, 2], "action": [0, 0], "reward": [0.0, 0]}
    store = edit(make(moving | {"terminated": True}, resting | {"terminated": False}), tmp_path / "out", trim_idle=True)
    assert steps(store, "observations", "next_observations", "actions", "rewards", "terminals") == [
        [0, 1, 2],
        [1, 2, 3],
        [3, 4, 5],
        [3, 0, 12],
        [0, 0, 1],
    ]
    batch = everything(store, Windows(0, keep="source_step"))
    assert batch["step"].tolist() == [0, 1, 2, 3] and batch["source_step"].flatten().tolist() == [3, 4, 5, 6]
    assert "Cut 5 idle rows of 9: 3 at the starts, and 2 at the ends." in said() and "never moves: 1." in said()


@pytest.mark.parametrize(("delta", "action"), [("0", 6), ("none", 3)])
def test_a_third_of_the_rate(delta, action, make, tmp_path):
    run("edit", make(A, fps=30), "-o", store := tmp_path / "out", "--fps", 10, "--delta", delta)
    keys = "observations", "next_observations", "rewards", "actions", "terminals"
    assert steps(store, *keys) == [[10], [13], [6], [action], [1]]
    assert inspect(store)["fps"] == 10


@pytest.mark.parametrize(
    "table",
    [
        "episode,start,stop\n0.00e+00,2.00e+00,4.00e+00\n0.00e+00,0.00e+00,2.00e+00\n",
        "episode,start,stop\n0,2,4\n0,0,2\n",
        "\ufeffepisode_index;start;stop\r\n0;0;2\r\n0;2;4",
    ],
)
def test_spans_are_episodes_whose_cut_ends_are_time_outs(table, make, tmp_path):
    (spans := tmp_path / "spans.csv").write_text(table, "utf-8")
    run("edit", make(A, A), "-o", store := tmp_path / "out", "--spans", spans)
    assert steps(store, "observations", "actions", "terminals", "episode") == [[10, 12], [1, 3], [0, 1], [0, 2]]


def test_the_pieces_of_an_episode_stay_on_one_side_of_the_split(arm, tmp_path):
    store = edit(arm, tmp_path / "cut", cut=[(id, 5, 6) for id in range(6)])
    dataset = build(store, tmp_path / "set", Windows(0), val=0.34)
    train, val = (
        {id for id, _ in read_off(everything(dataset, split=own)["pixel_values"][:, 0])} for own in ("train", "val")
    )
    assert val and not train & val
    assert val == set(everything(build(arm, tmp_path / "whole", Windows(0), val=0.34), split="val")["episode"].tolist())


def test_selected_parts_get_their_roles(arm, tmp_path):
    flags = "--select", "action=action[1:3]", "--select", "state=state[0],grip", "--drop", "latent"
    run("edit", arm, "-o", store := tmp_path / "out", *flags, "--rename", "front=top")
    old, new = (everything(own, Transitions(obs="state", keep="grip")) for own in (arm, store))
    assert torch.equal(new["actions"], old["actions"][:, 1:])
    assert torch.equal(new["observations"], torch.stack([old["observations"][:, 0], old["grip"]], 1))
    report = inspect(store)
    assert list(report["cameras"]) == ["top"] and "latent" not in report["columns"]


def test_a_selected_reward_that_the_frames_show_goes_to_the_action_before(make, tmp_path):
    store = edit(make(A | {"success": [0.0, 0, 0, 1]}), tmp_path / "out", select={"reward": "success"})
    assert everything(store, Transitions())["rewards"].tolist() == [0, 0, 1]


def test_a_column_that_is_called_state_is_selected_before_the_main_state(make, tmp_path):
    store = make(A | {"observations": [1.0, 2, 3, 4]}, column={"state": "observations"})
    assert everything(edit(store, tmp_path / "out", select={"x": "state"}), Windows(0, keep="x"))["x"][0] == 10


def test_selected_integer_actions_are_counted(make, tmp_path):
    store = edit(make(A | {"action": [[0, 4, 9]] * 3}), tmp_path / "out", select={"action": "action[0:2]"})
    assert Loader(store).dataset.num_actions == 5


def test_the_names_of_modality_json_select(tmp_path):
    source = write_lerobot(tmp_path / "source", make_episodes())
    parts = {"state": {"who": {"start": 0, "end": 1}, "when": {"start": 1, "end": 2}}}
    (source / "meta/modality.json").write_text(json.dumps(parts))
    old = fetch(source, tmp_path / "store")
    new = edit(old, tmp_path / "out", select={"state": ["when", "state.who"]})
    old, new = (
        everything(own, Windows(0, obs=name))["observations"]
        for own, name in ((old, "observation.state"), (new, "state"))
    )
    assert torch.equal(new, old.flip(-1))


def test_a_broken_modality_json_costs_only_its_names(tmp_path, said):
    source = write_lerobot(tmp_path / "source", make_episodes())
    (source / "meta/modality.json").write_text('{"state": {"who": {"start": 0,}}}')
    assert inspect(fetch(source, tmp_path / "store"))["episodes"] == 6 and "Cannot read meta/modality.json" in said()


def test_tasks_and_regions(arm, tmp_path):
    (tasks := tmp_path / "tasks.csv").write_text('episode,task\n1,007\n2,"wipe, then dry"\n')
    run("edit", arm, "-o", store := tmp_path / "out", "--tasks", tasks, "--region", "front=2:10,16:")
    table = inspect(store)["episode_table"]
    assert [line["task"] for line in table[:4]] == ["task 0", "007", "wipe, then dry", "task 1"]
    whole = everything(arm, Windows(0))["pixel_values"]
    assert torch.equal(everything(store, Windows(0))["pixel_values"], whole[..., 2:10, 16:])
    again = edit(store, tmp_path / "again", region={"front": (0, 4, 8, 16)})
    assert torch.equal(everything(again, Windows(0), resize=(2, 2))["pixel_values"], whole[..., :2, -2:])


RECIPES = [Windows(2), Critic(), Pairs(length=2, size=20), Transitions(), Goals(), Chunks(horizon=3)]


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: type(recipe).__name__)
def test_every_recipe_and_both_kinds_of_shard(recipe, arm, tmp_path):
    store = edit(arm, tmp_path / "edited", trim_idle=True, fps=15, delta="0")
    assert not [file for file in store.rglob("*") if file.stat().st_size > 5000]
    dataset = build(store, tmp_path / "set", recipe)
    run("shard", dataset, "-o", tmp_path / "compact", "--compact", "--dtype", "uint8")
    run("shard", dataset, "-o", tmp_path / "ready", "--dtype", "uint8")
    assert_same(everything(tmp_path / "compact"), everything(dataset))
    for batch in Loader(tmp_path / "ready"):
        frames = batch.get("pixel_values", batch.get("observations"))
        assert {step for _, step in read_off(frames.reshape(-1, 3, 16, 32))} <= {-1, 2, 4, 6, 8}
    for folder in (dataset, tmp_path / "compact", tmp_path / "ready"):
        run("verify", folder), run("inspect", folder), run("preview", folder, "-o", tmp_path / "sheet.png")


def test_a_large_column_follows_the_rows(arm, tmp_path):
    batch = everything(edit(arm, tmp_path / "out", trim_idle=True, fps=15, delta="none"), Windows(1, obs="latent"))
    assert batch["observations"][4:8, :, 7].tolist() == [[0, 102], [102, 104], [104, 106], [106, 108]]


def test_it_runs_again_moves_with_its_parent_and_notices_another(make, tmp_path):
    before = contents(edit(make(A, fps=30), tmp_path / "out", cut="0:0:1"))
    assert contents(edit(tmp_path / "store", tmp_path / "out", cut="0:0:1")) == before
    with refused(RlPrepError, "--overwrite"):
        edit(tmp_path / "store", tmp_path / "out", cut="0:0:2")
    for name in ("store", "out"):
        shutil.copytree(tmp_path / name, tmp_path / "moved" / name)
    make(A, A, overwrite=True)
    assert steps(tmp_path / "moved/out", "observations") == [[11, 12]]
    with refused(RlPrepError, "has changed"):
        everything(tmp_path / "out")


def spans(*rows):
    return {"spans": dict(zip(("episode", "start", "stop"), map(list, zip(*rows, strict=True)), strict=True))}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (spans((0, 3, 13)), "span 3 to 13 of episode 0, which has the rows 0 to 12"),
        (spans((0, 3, 3)), "a larger stop"),
        (spans((0, 0, 5), (0, 4, 8)), "overlap"),
        (spans((9, 0, 5)), "episode 9"),
        (spans((0, 0.5, 5)), "start"),
        ({"spans": {"episode": [0], "from": [1]}}, "no column 'start'"),
        ({"cut": "0:1"}, "--cut"),
        ({"fps": 60, "delta": "none"}, "above the store's 30"),
        ({"fps": 10}, "--delta none"),
        ({"fps": 10, "delta": "0-3"}, "has 3 dimensions"),
        ({"delta": "0"}, "Give --fps too"),
        ({"select": "action=action[1:4]"}, r"within \[0:3\]"),
        ({"select": "state=nothing"}, "cannot find the column 'nothing'"),
        ({"region": "front=0:17,0:8"}, "outside the frames"),
        ({"region": "back=0:8,0:8"}, "no camera 'back'"),
        ({"rename": {"grip": "state"}}, "two streams"),
        ({"tasks": {"episode": [1, 1], "task": ["a", "b"]}}, "two tasks"),
        ({}, "Nothing would be edited"),
    ],
)
def test_bad_options(options, message, arm, tmp_path):
    with refused(RlPrepError, message):
        edit(arm, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_store_without_a_rate_or_a_state(make, tmp_path):
    store = make({"image": np.stack([frame(0, step) for step in range(4)]), "action": [0, 1, 0]})
    with refused(RlPrepError, "Fetch it again with --fps"):
        edit(store, tmp_path / "out", fps=5)
    with refused(RlPrepError, "main state"):
        edit(store, tmp_path / "out", trim_idle=True)
