"""--scale, `Scaling` and `dataset.statistics`."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from episodes import assert_same, everything, run
from hypothesis import given
from hypothesis import strategies as st

from rl_prep import (
    Critic,
    EpisodeDataset,
    Goals,
    Loader,
    RlPrepError,
    Scaling,
    Transitions,
    Windows,
    build,
    fetch,
    shard,
)
from rl_prep.sets import statistics
from rl_prep.sets.dataset import open_dataset

LENGTHS = (9, 1, 2, 14, 5, 30)
COLUMNS = {"state": "observations", "action": "actions", "reward": "rewards"}
METHODS = st.sampled_from(["standard", "minmax", "quantile"])
BOTH = {"state": "standard", "action": "minmax"}


def make_store(folder, episodes):
    for number, arrays in enumerate(episodes):
        np.savez(folder / f"episode_{number}.npz", **arrays)
    return fetch(folder, folder / "store")


def one_column(folder, values):
    return make_store(folder, [{"observations": values, "actions": np.zeros(len(values) - 1, int)}])


@pytest.fixture(scope="module")
def episodes():
    """Each has a mean of its own, and the state's last dimension is constant."""
    rng = np.random.default_rng(0)
    return [
        {
            "observations": (rng.normal(number, 2, (steps + 1, 3)) * [1, 10, 0] + 7).astype(np.float32),
            "actions": rng.uniform(5, 6 + number, (steps, 2)).astype(np.float32),
            "rewards": rng.normal(3, 1, steps).astype(np.float32),
        }
        for number, steps in enumerate(LENGTHS)
    ]


@pytest.fixture(scope="module")
def robot(episodes, tmp_path_factory):
    return make_store(tmp_path_factory.mktemp("robot"), episodes)


@pytest.fixture(scope="module")
def plain(robot):
    return build(robot, robot.parent / "plain", Transitions(), val=0.34)


@pytest.fixture(scope="module")
def scaled(robot):
    return build(robot, robot.parent / "scaled", Transitions(scale=BOTH), val=0.34)


def training(episodes, folder, column):
    return np.concatenate([episodes[at][column] for at in everything(folder)["episode"].unique()]).astype(float)


def slowly(values, train, method):
    result, train = np.array(values, float).reshape(-1, train[0].size), train.reshape(len(train), -1)
    for dimension, own in enumerate(train.T):
        low, high = np.quantile(own, [0, 1] if method == "minmax" else [0.01, 0.99])
        center, spread = (own.mean(), own.std()) if method == "standard" else ((low + high) / 2, (high - low) / 2)
        result[:, dimension] = (result[:, dimension] - center) / (spread or 1)
    return result.reshape(values.shape)


@given(
    scale=st.dictionaries(st.sampled_from(list(COLUMNS)), METHODS, min_size=1),
    recipe=st.sampled_from([Transitions(), Windows(context=2, pad_action=-9), Critic(labels="progress")]),
    split=st.sampled_from(["train", "val"]),
)
def test_batches_equal_a_slow_loop(scale, recipe, split, episodes, plain):
    raw = everything(plain, recipe, split=split)
    expected = {key: values.numpy().copy() for key, values in raw.items()}
    for role, method in scale.items():
        for key in {COLUMNS[role], f"next_{COLUMNS[role]}"} & raw.keys():
            padding = np.isin(expected[key], (0, -9))
            values = slowly(expected[key], training(episodes, plain, COLUMNS[role]), method)
            expected[key] = np.where(padding, expected[key], values)
    batch = everything(plain, replace(recipe, scale=scale), split=split)
    assert list(batch) == list(raw)
    for key, values in batch.items():
        assert values.dtype == raw[key].dtype
        np.testing.assert_allclose(values, expected[key], atol=1e-5, err_msg=key)


@pytest.mark.parametrize("folder", ["plain", "scaled"])
def test_statistics_are_numpys(folder, episodes, request):
    folder = request.getfixturevalue(folder)
    found = EpisodeDataset(folder, split="val").statistics
    for role, column in COLUMNS.items():
        train = training(episodes, folder, column)
        expected = {name: getattr(train, name)(0) for name in ("mean", "std", "min", "max")}
        expected |= {f"q{at:02d}": np.quantile(train, at / 100, axis=0) for at in (1, 10, 50, 90, 99)}
        assert found[role] is found[column] and found[column].keys() == expected.keys()
        for name, values in expected.items():
            np.testing.assert_allclose(found[column][name], values, rtol=1e-12)


def test_a_rare_value_is_a_quantile(tmp_path):
    data = EpisodeDataset(one_column(tmp_path, np.repeat([0.0, 100.0], [900, 100])), Windows(0, scale="state=quantile"))
    assert data.statistics["state"]["q99"] == 100
    assert data[:]["observations"].unique().tolist() == [-1, 1]


def test_many_values_are_sampled_for_quantiles_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(statistics, "MOST_EXACT_VALUES", 1000)
    monkeypatch.setattr("rl_prep.core.episode_set._CHUNK_VALUES", 700)
    store, recipe = one_column(tmp_path, np.arange(10_001.0)), Windows(scale="state=quantile")
    folder = build(store, tmp_path / "set", recipe)
    spec = json.loads((folder / "manifest.json").read_text())["selection"]["scaled"]["observations"]
    assert (spec["rows"], spec["sampled_rows"]) == (10_001, 1000)
    found = EpisodeDataset(folder).statistics["state"]
    assert [found["mean"], found["max"]] == pytest.approx([5000, 10_000])
    assert found["q50"] == pytest.approx(5000, abs=400)
    assert EpisodeDataset(store, recipe).scaling == Scaling.load(folder)
    monkeypatch.undo()
    assert EpisodeDataset(folder).statistics["state"]["q50"] == found["q50"]


def test_flat_values_and_those_missing_from_a_kept_column_are_named(tmp_path, said):
    values = np.array([[1, 5, np.nan], [np.inf, 5.00001, np.nan], [3, 5, np.nan]])
    store = make_store(tmp_path, [{"observations": [0.0, 1, 2], "force": values, "actions": [0, 0]}])
    folder = build(store, tmp_path / "set", Windows(0, keep="force", scale="force=minmax"))
    entry = json.loads((folder / "scaling.json").read_text())["force"]
    assert (entry["center"], entry["spread"]) == (pytest.approx([2, 5.000005, 0]), [1, 1, 1])
    assert "dimension 1, 2" in said() and "4 NaN or infinite values" in said()


def test_values_that_would_overflow_are_refused(tmp_path):
    with pytest.raises(RlPrepError, match="too large"):
        EpisodeDataset(one_column(tmp_path, np.array([-1e300, 1e300, 0])), Windows(scale="state=standard"))


def test_a_kept_filler_stays_zero(robot):
    batch = everything(robot, Windows(0, keep=["action"], scale="action=standard"))
    assert (batch["action"] == 0).all(-1).sum() == len(LENGTHS)


def test_a_column_outside_the_batch_is_named(robot, tmp_path, said):
    build(robot, tmp_path / "set", Critic(labels="progress", scale="reward=standard"))
    assert "changes nothing for 'rewards'" in said()


def test_goals_are_scaled_after_success_is_judged(plain):
    raw, data = everything(plain, Goals(tolerance=9)), EpisodeDataset(plain, Goals(tolerance=9, scale=BOTH))
    assert torch.equal(data[:]["rewards"], raw["rewards"]) and len(raw["rewards"].unique()) == 2
    for key in ("observations", "next_observations", "goals"):
        np.testing.assert_array_equal(data[:][key], data.scaling.apply("state", raw[key].numpy()))


@pytest.mark.parametrize("compact", [False, True])
def test_shards_hold_the_scaling(compact, scaled, tmp_path):
    shards = shard(scaled, tmp_path / "shards", compact=compact, batch_size=100, workers=1)
    assert (shards / "scaling.json").read_bytes() == (scaled / "scaling.json").read_bytes()
    assert_same(next(iter(Loader(shards, split="val", shuffle=False, device="cpu"))), everything(scaled, split="val"))
    assert json.loads(run("inspect", shards, "--json").stdout)["scaling"]["actions"]["method"] == "minmax"
    run("verify", shards)
    run("preview", shards, "-o", tmp_path / "sheet.png")


def test_the_command_equals_python(robot, scaled, tmp_path):
    flags = ["--val", "0.34", "--scale", "state=standard", "--scale", "action=minmax"]
    assert "scaled: actions, minmax" in run("build-transitions", robot, "-o", tmp_path / "set", *flags).stdout
    assert Scaling.load(tmp_path / "set") == Scaling.load(scaled / "scaling.json")
    assert "only centred: dimension 2" in run("inspect", tmp_path / "set").stdout


def test_scaling_is_applied_undone_and_saved(plain, scaled, tmp_path):
    raw, data = everything(plain)["actions"], EpisodeDataset(scaled)
    scaling = Scaling.load(data.scaling.save(tmp_path / "checkpoint").parent)
    assert scaling == pickle.loads(pickle.dumps(data)).scaling == Scaling.load(scaling.save(tmp_path / "own.json"))
    for name in ("action", "actions"):
        torch.testing.assert_close(scaling.apply(name, raw), data[:]["actions"])
        np.testing.assert_allclose(scaling.undo(name, data[:]["actions"].numpy()), raw, rtol=1e-6)
    assert scaling.undo("action", raw.half().to("meta")).dtype == torch.float32
    assert scaling.undo("action", raw.clone().requires_grad_()).requires_grad
    assert "state" in scaling and "reward" not in scaling and EpisodeDataset(plain).scaling is None
    (tmp_path / "bad.json").write_text('{"a": {"method": "minmax", "center": 0, "spread": 0}}')
    for call, message in [
        (lambda: scaling.apply("reward", raw), "not scaled"),
        (lambda: scaling.apply("action", raw[:, :1]), "must end with"),
        (lambda: scaling.save(plain), "another folder"),
        (lambda: Scaling.load(plain), "built with `scale`"),
        (lambda: Scaling.load(tmp_path / "bad.json"), "damaged"),
    ]:
        with pytest.raises(RlPrepError, match=message):
            call()


def test_narrowing_a_dataset_keeps_its_scaling(plain, scaled):
    dataset = open_dataset(plain)
    narrowed = replace(dataset, set=dataset.set.where(dataset.set.episodes.ids < 3))
    assert narrowed.with_recipe(Transitions(scale=BOTH)).measures.scaling == Scaling.load(scaled)


def test_recipes_stay_hashable():
    for kind in (Windows, Critic, Transitions, Goals):
        same = kind(scale=["action=minmax", "state=standard"])
        assert {kind(scale=BOTH), pickle.loads(pickle.dumps(same))} == {same} != {kind()} == {kind(scale={})}


def test_a_state_from_other_scaling_is_refused(plain, scaled):
    with pytest.raises(RlPrepError, match="other data"):
        Loader(plain, device="cpu").load_state_dict(Loader(scaled, device="cpu").state_dict())


@pytest.mark.parametrize(
    ("folder", "recipe", "scales", "message"),
    [
        ("robot", "windows", ["action"], "NAME=METHOD"),
        ("robot", "windows", ["action=zscore"], "no method 'zscore'"),
        ("robot", "windows", ["speed=minmax"], "no column 'speed'"),
        ("robot", "windows", ["action=minmax", "action=standard"], "Choose one"),
        ("robot", "windows", ["action=minmax", "actions=standard"], "Choose one"),
        ("robot", "goals", ["reward=standard"], "compute their own"),
        ("crafter", "windows", ["image=standard"], "is a camera"),
        ("crafter", "windows", ["action=standard"], "integer actions"),
    ],
)
def test_bad_input_writes_nothing(folder, recipe, scales, message, request, tmp_path):
    flags = [f"--scale={scale}" for scale in scales]
    result = run(f"build-{recipe}", request.getfixturevalue(folder), "-o", tmp_path / "set", *flags, code=1)
    assert message in " ".join(result.output.split()) and not (tmp_path / "set").exists()


def test_text_is_not_scaled(tmp_path):
    (tmp_path / "steps.csv").write_text("episode,step,state,action,task\n0,0,1.5,0,lift\n0,1,2.5,1,drop\n")
    store = fetch(tmp_path / "steps.csv", tmp_path / "store", alignment="into")
    assert "task" not in EpisodeDataset(store).statistics
    with pytest.raises(RlPrepError, match="holds text"):
        EpisodeDataset(store, Windows(scale={"task": "minmax"}))
