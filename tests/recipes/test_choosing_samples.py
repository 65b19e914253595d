"""--rows, and a dataset's `table`, `select` and `episode`."""

import operator
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from episodes import as_lists, assert_resumes_on_other_ranks, assert_same, everything, read_off, refused, run
from hypothesis import given
from hypothesis import strategies as st
from varied import EPISODES, dataset_of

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
    derive,
    fetch,
    shard,
)

# Each with whether a sample's step is the one that follows its row.
RECIPES = st.sampled_from(
    [
        (Windows(2), False),
        (Windows(2, 2, actions="from", pad_end=True), True),
        (Windows(1, hop=2), False),
        (Critic(oversample=False, context=1), False),
        (Transitions(2), True),
        (Goals(mix={"final": 1}), True),
        (Chunks(3, history=2), True),
    ]
)
OPERATORS = {">": operator.gt, "==": operator.eq, "<=": operator.le, "!=": operator.ne}


def some(batch, index):
    return {name: torch.arange(len(index)) if name == "index" else values[index] for name, values in batch.items()}


def own_values(episodes, batch, follows):
    """None where the sample's row has no step."""
    by_id = {episode.id: episode for episode in episodes}
    for id, step in zip(batch["episode"].tolist(), batch["step"].tolist(), strict=True):
        at, episode = step - (not follows), by_id[id]
        reward, action = (episode.rewards[at], episode.actions[at]) if 0 <= at < episode.steps else (None, None)
        yield {"reward": reward, "action": action, "state[1]": step, "step": step, "episode": id}


@given(EPISODES, RECIPES, st.booleans(), st.data())
def test_rows_match_the_loop(episodes, case, into, data):
    names = st.sampled_from(["reward", "action", "step", "episode", *["state[1]"] * (not into)])
    tests = data.draw(
        st.lists(st.tuples(names, st.sampled_from(list(OPERATORS)), st.integers(0, 2)), min_size=1, max_size=2)
    )
    (recipe, follows), texts = case, [" ".join(map(str, test)) for test in tests]
    whole = dataset_of(episodes, None, recipe, into)[:]
    passing = [
        at
        for at, own in enumerate(own_values(episodes, whole, follows))
        if all(own[name] is not None and OPERATORS[sign](own[name], value) for name, sign, value in tests)
    ]
    if passing:
        assert_same(dataset_of(episodes, None, replace(recipe, rows=texts), into)[:], some(whole, passing))
        assert_same(dataset_of(episodes, None, recipe, into, rows=texts)[:], some(whole, passing))
    else:
        with pytest.raises(RlPrepError, match="No sample of the train split is left"):
            dataset_of(episodes, None, replace(recipe, rows=texts), into)


@given(EPISODES, RECIPES, st.booleans())
def test_the_table_matches_the_loop(episodes, case, into):
    data = dataset_of(episodes, None, case[0], into)
    table, expected = data.table("episode", "step", "reward", "action"), list(own_values(episodes, data[:], case[1]))
    assert {name: values.tolist() for name, values in table.items()} == {
        name: [own[name] or 0 for own in expected] for name in table
    }


@given(EPISODES, RECIPES, st.data())
def test_select_matches_indexing(episodes, case, data):
    whole = dataset_of(episodes, None, case[0])
    first = data.draw(st.lists(st.integers(-len(whole), len(whole) - 1), min_size=1, max_size=8))
    mask = np.arange(len(first)) % 2 == 0
    assert_same(whole.select(first)[:], some(whole[:], first))
    twice = pickle.loads(pickle.dumps(whole.select(torch.tensor(first)).select(mask)))
    assert_same(twice[:], some(whole[:], first[::2]))
    assert_same(next(iter(Loader(twice, 8, shuffle=False))), twice[:])
    assert twice.table("step")["step"].tolist() == twice[:]["step"].tolist()


def test_the_table_decodes_no_frame_and_is_not_scaled(crafter, monkeypatch):
    data = EpisodeDataset(crafter, Transitions(keep=["player_pos"], scale={"reward": "standard"}))
    monkeypatch.setattr("rl_prep.recipes.numbering._CHUNK", 100)
    rewards = everything(crafter, Transitions())["rewards"]
    monkeypatch.setattr("rl_prep.disk.camera.Camera.read", None)
    monkeypatch.setattr("rl_prep.disk.camera.Camera.locate", None)
    table = data.table("index", "reward", "player_pos")
    assert np.allclose(table["reward"], rewards) and table["player_pos"].shape == (len(data), 2)
    assert table["index"].tolist() == list(range(len(data)))
    with pytest.raises(RlPrepError, match="is a camera"):
        data.table("image")


def test_a_critic_tests_its_rows_before_it_evens_them(worked):
    batch = everything(worked, Critic(rows="episode == 0"))
    assert (
        batch["step"].tolist() == [0, 1, 2, 3]
        and EpisodeDataset(worked, Critic(rows="step > 0")).prior["positive"] == 0.4
    )


def test_rows_are_kept_by_datasets_and_both_kinds_of_shard(crafter, tmp_path):
    flags = "--rows", "ainventory_wood > 0", "--rows", "semantic[2080] != 99", "--horizon", 4, "--val", 0.3
    run("build-chunks", crafter, "-o", dataset := tmp_path / "set", *flags)
    expected = everything(dataset)
    assert (
        0 < len(expected["step"]) < 1000
        and (EpisodeDataset(dataset).table("ainventory_wood")["ainventory_wood"] > 0).all()
    )
    assert_same(everything(shard(dataset, tmp_path / "compact", compact=True)), expected)
    assert_same(
        next(iter(Loader(shard(dataset, tmp_path / "ready", dtype="uint8", shuffle=False, batch_size=1000)))), expected
    )
    assert_same(everything(build(crafter, tmp_path / "py", Chunks(4), rows="ainventory_wood > 0", val=0.3)), expected)
    assert f"train: {len(expected['step'])} samples" in run("inspect", dataset, "--no-frames").output
    run("preview", dataset, "-o", tmp_path / "sheet.png")


@pytest.mark.parametrize("order", [{"order": "blocks", "pool": "40kB"}, {"sample_by": "episode"}, {"order": "streams"}])
def test_the_orders_serve_only_the_chosen_samples(order, doom):
    data = EpisodeDataset(doom, Windows(2), resize=8, dtype="uint8")
    chosen = data.select(np.flatnonzero(data.table("step")["step"] % 3 == 1)[5:])
    batches, expected = list(Loader(chosen, 4, **order)), chosen[:]
    assert sum(len(batch["index"]) for batch in batches) == len(chosen)
    for batch in batches:
        assert torch.equal(batch["pixel_values"], expected["pixel_values"][batch["index"]])
    with pytest.raises(RlPrepError, match="Sort the indices"):
        Loader(data.select([5, 1]), **order)


def test_a_selection_resumes_and_no_other_takes_its_state(crafter):
    data = EpisodeDataset(crafter, Transitions(), resize=4)
    assert_resumes_on_other_ranks(data.select(range(500, 0, -20)))
    with pytest.raises(RlPrepError, match="other data"):
        Loader(data.select([1, 2])).load_state_dict(Loader(data.select([1, 3])).state_dict())
    with pytest.raises(RlPrepError, match="other data"):
        Loader(crafter, rows="step > 1").load_state_dict(Loader(crafter, rows="step > 2").state_dict())


@pytest.mark.parametrize("recipe", [Critic(size=40, redraw=True), Pairs(2, size=40)])
def test_a_selection_of_redrawn_samples_keeps_their_rows(recipe, crafter):
    (data := EpisodeDataset(crafter, recipe, resize=4)).set_epoch(2)
    chosen = pickle.loads(pickle.dumps(data.select(mask := data.table("labels")["labels"] == 0)))
    loader = Loader(chosen, 40, shuffle=False, seed=7)
    assert as_lists(loader) == as_lists(loader) == as_lists([some(data[:], np.flatnonzero(mask))])


def test_lerobots_sample_index_counts_the_selection(worked):
    batch = EpisodeDataset(worked, Chunks(2, keys="lerobot")).select([4, 1])[:]
    assert batch["sample_index"].tolist() == [0, 1] and batch["index"].tolist() == [5, 1]


@pytest.mark.parametrize(
    ("recipe", "shape"),
    [
        (Windows(2, pad=False, hop=4, rows="step > 2"), (12, 3)),
        (Critic(size=4, redraw=True), (12,)),
        (Pairs(2), (12, 2)),
        (Chunks(5, pad=False), (11, 1)),
    ],
)
def test_an_episode_comes_whole_and_in_order(recipe, shape, store, tmp_path):
    compact = shard(
        build(store, tmp_path / "set", recipe, exclude=1), tmp_path / "compact", compact=True, dtype="uint8"
    )
    batch = EpisodeDataset(compact, shift=3).select([0]).episode(5)
    frames = batch["pixel_values"]
    assert frames.shape[:-3] == shape and batch["step"].tolist() == list(range(shape[0]))
    assert read_off(frames[:, -1] if len(shape) > 1 else frames) == [[5, step] for step in range(shape[0])]
    assert torch.equal(frames, EpisodeDataset(compact).episode(5)["pixel_values"])
    with pytest.raises(RlPrepError, match="no sample of episode 1"):
        EpisodeDataset(compact).episode(1)


def test_weights_come_from_a_column(worked, tmp_path):
    data = EpisodeDataset(worked, Windows(0))
    by_name, by_values = (
        Loader(data, 50, weights=weights, infinite=True) for weights in ("value", [0, 1, 3, 6, 2, 2, 1])
    )
    assert_same(next(iter(by_name)), next(iter(by_values)))
    by_name.update_weights("success")
    assert next(iter(by_name))["index"].unique().tolist() == [3]
    store = derive(worked, tmp_path / "advantage", advantage="value")
    with pytest.raises(RlPrepError, match="'advantage' is -1 at episode 1, step 1"):
        Loader(store, weights="advantage")
    assert len(Loader(store, 1, weights="advantage", rows="advantage > 0")) == 3


def test_rows_compare_texts_and_odd_names(tmp_path):
    episodes = [
        {"state": [0.0, 1], "action": [1], "task": task, "grip force": np.float32([0.1, np.nan])}
        for task in ("a = b", "c")
    ]
    store = fetch(episodes, tmp_path / "store")
    assert everything(store, Transitions(rows='task == "a = b"'))["episode"].tolist() == [0]
    assert everything(store, Windows(0, rows="grip force == 0.1"))["step"].tolist() == [0, 0]
    assert everything(store, Windows(0, rows="'grip force' != 5"))["step"].tolist() == [0, 0]
    with pytest.raises(RlPrepError, match="one number a sample"):
        Loader(store, weights="task")


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ("reward > 99", "No sample of the train split is left of 33: --rows 'reward > 99' holds for 0"),
        ("return > 0", "Give it to --where"),
        ("max(reward) > 0", "Give it to --where"),
        ("state > 0", r"Name one, as in state\[0\]"),
        ("absent > 0", "Give --rows one of"),
        ("reward", "Cannot read --rows"),
        ("reward > 0 and step > 1", "its own --rows"),
    ],
)
def test_a_bad_test_writes_nothing(test, message, store, tmp_path):
    with refused(RlPrepError, message):
        build(store, tmp_path / "set", Windows(rows=test))
    assert not (tmp_path / "set").exists()


def test_bad_selections(worked):
    data = EpisodeDataset(worked)
    for indices, error in (([], RlPrepError), ([True], RlPrepError), ([7], IndexError), ([0.5], TypeError)):
        with pytest.raises(error):
            data.select(indices)


def test_reprs_say_what_comes_out(store, tmp_path):
    data = EpisodeDataset(store, Windows(2), resize=8)
    assert repr(data).endswith("store: Windows(context=2), train split, 33 samples, observing image 3x8x8>")
    assert repr(Loader(data, 10, order="streams")).startswith("<Loader: 4 batches of 10, streams, rank 0 of 1, epoch 0")
    assert "over ready-made shards with 33 samples" in repr(Loader(shard(store, tmp_path / "ready")))
