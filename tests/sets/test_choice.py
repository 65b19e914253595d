"""--episodes, --exclude and --where."""

import json
import pickle
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from episodes import as_lists, assert_same, everything, make_episodes, read_off, run
from hypothesis import given
from hypothesis import strategies as st
from writers import save_table, step_rows, write_into_table

from rl_prep import (
    Chunks,
    Critic,
    EpisodeDataset,
    Goals,
    Loader,
    RlPrepError,
    Transitions,
    Windows,
    build,
    fetch,
    shard,
)
from rl_prep.disk import images

EPISODES = make_episodes()


def kept(path, **choice):
    return everything(path, Windows(context=0), **choice)["episode"].unique().tolist()


FACTS = {
    "length": lambda episode: episode.steps + 1,
    "return": lambda episode: sum(episode.rewards),
    "terminal": lambda episode: episode.terminal,
    "min(action)": lambda episode: min(episode.actions),  # the filler, which is 0, does not count
    "max(rewards)": lambda episode: max(episode.rewards),
    "sum(actions)": lambda episode: sum(episode.actions),
    "mean( actions )": lambda episode: np.mean(episode.actions),
    "first(actions)": lambda episode: episode.actions[0],
    "last(actions)": lambda episode: episode.actions[-1],
    "last(state[1])": lambda episode: episode.steps,
    "mean(state)": lambda episode: episode.states.astype(float).mean(),
}
OPERATORS = {
    "==": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
}


@pytest.mark.parametrize("fact", FACTS)
@given(operator=st.sampled_from(list(OPERATORS)), like=st.sampled_from(EPISODES))
def test_a_test_keeps_what_a_slow_loop_keeps(fact, operator, like, store):
    value = FACTS[fact](like)
    expected = [episode.id for episode in EPISODES if OPERATORS[operator](FACTS[fact](episode), value)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rl_prep.core.facts._CHUNK_VALUES", 4)
        if expected:
            assert kept(store, where=f"{fact} {operator} {value}") == expected
        else:
            with pytest.raises(RlPrepError, match="No episode is left"):
                kept(store, where=f"{fact}{operator}{value}")


def test_text_and_a_floats_own_precision(tmp_path):
    rows = [
        row | {"task": ["pick the cube", "a > b"][row["episode_id"] % 2]} for row in step_rows(EPISODES, frames=False)
    ]
    table = {name: [row[name] for row in rows] for name in rows[0]} | {"gain": np.full(len(rows), 0.1, np.float32)}
    store = fetch(save_table(tmp_path / "t.parquet", table), tmp_path / "store", alignment="into")
    assert kept(store, where=['first(task) == "pick the cube"', "max(gain) == 0.1"]) == [0, 2, 4]
    assert (
        kept(store, where="first(task) == 'a > b'") == kept(store, where='last(task) != "pick the cube"') == [1, 3, 5]
    )
    with pytest.raises(RlPrepError, match="has no text 'pick'"):
        kept(store, where='first(task) == "pick"')


def test_the_command_says_what_each_test_removed(store, tmp_path):
    choice = ["--episodes", "0-4", "--exclude", "2", "--where", "length > 2", "--where", "terminal == true"]
    output = run("build-windows", store, "-o", tmp_path / "set", *choice).output
    assert (
        "Keeping 2 of 6 episodes: --episodes removed 1, --exclude removed 1, --where 'length > 2' removed 1" in output
    )
    assert kept(tmp_path / "set") == [0, 4]
    assert "--overwrite" in run("build-windows", store, "-o", tmp_path / "set", code=1).output


@pytest.mark.parametrize(
    "recipe",
    [
        Windows(context=2),
        Critic(size=12),
        Transitions(scale={"state": "minmax"}),
        Goals(mix="random=1"),
        Chunks(horizon=3),
    ],
    ids=lambda recipe: recipe.name,
)
def test_a_choice_equals_a_store_of_only_those_episodes(recipe, tmp_path, monkeypatch):
    source, decoded, decode = write_into_table(tmp_path, EPISODES), Counter(), images.decode
    chosen = build(
        fetch(source, tmp_path / "all", alignment="into"), tmp_path / "chosen", recipe, exclude=[1, 3], val=0.3, seed=2
    )
    alone = build(
        fetch(source, tmp_path / "some", episodes="0,2,4,5", alignment="into"),
        tmp_path / "alone",
        recipe,
        val=0.3,
        seed=2,
    )
    monkeypatch.setattr(images, "decode", lambda data, *how: decoded.update([bytes(data)]) or decode(data, *how))
    compact = shard(chosen, tmp_path / "compact", compact=True, workers=1)
    assert len(decoded) == sum(decoded.values()) == 23 == sum(len(torch.load(file)) for file in compact.rglob("*.pt"))
    for folder in (chosen, compact, shard(compact, tmp_path / "again", compact=True)):
        for split in ("train", "val"):
            assert_same(everything(folder, split=split), everything(alone, split=split))
        ours, theirs = (json.loads(run("inspect", path, "--json").stdout) for path in (folder, alone))
        assert all(ours[key] == theirs[key] for key in ("episodes", "rows", "columns", "lengths"))
    assert Loader(compact).state_dict() == Loader(chosen).state_dict()


def test_loading_narrows_the_split_and_keeps_labels_and_scaling(store, tmp_path):
    dataset = build(store, tmp_path / "set", Critic(obs="state", scale={"state": "standard"}, size=30), val=0.3)
    whole = everything(dataset)
    gone = int(whole["episode"][0])
    data = pickle.loads(pickle.dumps(EpisodeDataset(dataset, exclude=gone)))
    for key in ("observations", "labels", "step"):
        assert torch.equal(data[:][key], whole[key][whole["episode"] != gone])
    assert as_lists(Loader(dataset, exclude=[gone])) == as_lists(Loader(data))
    with pytest.raises(RlPrepError, match="other data"):
        Loader(data).load_state_dict(Loader(dataset).state_dict())
    with pytest.raises(RlPrepError, match="No episode is left"):
        EpisodeDataset(dataset, split="val", episodes=gone)


def test_an_excluded_episode_is_never_a_goal(store):
    batches = islice(
        Loader(EpisodeDataset(store, Goals(mix="random=1"), exclude="3-5", dtype="uint8"), infinite=True), 30
    )
    assert {place[0] for batch in batches for place in read_off(batch["goals"])} == {0, 1, 2}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--where", "return"], "Cannot read --where 'return'"),
        (["--where", "max(speed) > 1"], "no column 'speed'"),
        (["--where", "median(state) > 1"], "names no fact"),
        (["--where", "first(state) > 1"], "as in first(state[0])"),
        (["--where", "length > 1 and return > 0"], "own --where"),
        (["--where", "length > __import__('os').mkdir('ran')"], "does not end in a number"),
        (["--where", "length > 99"], "No episode is left of 6: --where 'length > 99' removed 6"),
        (["--exclude", "1,77"], "no episode 77. Give --exclude"),
        (["--episodes", "two"], "--episodes cannot be"),
    ],
)
def test_bad_choices(flags, message, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in run("build-transitions", store, "-o", "set", *flags, code=1).output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_sums_allow_for_their_rounding(dtype, tmp_path):
    for id, rewards in enumerate([[0.1], [0.1, 0.2], [0.1] * 30, [0.102], [0.7, -0.6], [1000, 1]]):
        np.savez(tmp_path / f"episode_{id}.npz", state=np.zeros(len(rewards) + 1), rewards=np.array(rewards, dtype))
    store = fetch(tmp_path, tmp_path / "store")
    for test, expected in {
        "return == 0.1": [0, 4],
        "return <= 0.3": [0, 1, 3, 4],
        "return > 0.1": [1, 2, 3, 5],
        "sum(rewards) == 3": [2],
        "mean(rewards) == 0.1": [0, 2],
        "return > 1000.9": [5],
    }.items():
        assert kept(store, where=test) == expected, test
