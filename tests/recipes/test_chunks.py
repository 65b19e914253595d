"""Chunks: the worked example, a slow loop, LeRobot's keys, and bad input."""

import json

import numpy as np
import oracle
import pytest
import torch
from episodes import Episode, everything, make_episodes, read_off, run
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from varied import EPISODES, LACKS, LONG, batch_of
from writers import save_hdf5, save_table, step_rows

from rl_prep import Chunks, EpisodeDataset, Loader, RlPrepError, build, fetch, merge, shard

TASKS = ["pick the cube", "007", "öffne die Tür"]


def vectors(folder, lengths, seed=0):
    """A store with states of four numbers and actions of three, and each episode's arrays."""
    rng = np.random.default_rng(seed)
    episodes = [(rng.normal(size=(n + 1, 4)).astype("f4"), rng.normal(size=(n, 3)).astype("f4")) for n in lengths]
    (folder / "source").mkdir()
    for id, (states, actions) in enumerate(episodes):
        np.savez(folder / "source" / f"episode_{id}.npz", state=states, actions=actions)
    return fetch(folder / "source", folder / "store", alignment="from"), episodes


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    rows = [row | {"task": TASKS[row["episode_id"] % 3]} for row in step_rows(make_episodes())]
    return fetch(save_table(folder / "t.parquet", rows), folder / "store", alignment="from")


def test_the_worked_example(tmp_path):
    np.savez(tmp_path / "episode_0.npz", state=[10.0, 11, 12, 13], actions=[1, 2, 3], rewards=[0.0, 5, 1])
    batch = everything(fetch(tmp_path / "episode_0.npz", tmp_path / "store"), Chunks(horizon=3, history=2))
    assert list(batch) == ["observations", "actions", "valid", "action_valid", "index", "episode", "step"]
    assert batch["observations"].tolist() == [[10, 10], [10, 11], [11, 12]]
    assert batch["valid"].tolist() == [[False, True], [True, True], [True, True]]
    assert batch["actions"].tolist() == [[1, 2, 3], [2, 3, 3], [3, 3, 3]]
    assert batch["action_valid"].tolist() == [[True, True, True], [True, True, False], [True, False, False]]


def slow_chunks(episodes, lacks, recipe):
    for episode in episodes:
        own = oracle.states(episode, lacks)
        acting = [step for step in own if step < episode.steps]
        for now in acting:
            seen = [now - back * recipe.stride for back in reversed(range(recipe.history))]
            acted = [now + (recipe.start + slot) * recipe.stride for slot in range(recipe.horizon)]
            valid, action_valid = [step in own for step in seen], [step in acting for step in acted]
            if recipe.pad or all(valid + action_valid):
                places = [[episode.id, max(step, own[0])] for step in seen]
                actions = [episode.actions[min(max(step, acting[0]), acting[-1])] for step in acted]
                yield places, valid, actions, action_valid, episode.id, now - own[0]


@given(
    EPISODES,
    LACKS,
    st.builds(
        Chunks,
        horizon=st.integers(1, 4),
        history=st.integers(1, 3),
        start=st.integers(-3, 2),
        stride=st.integers(1, 3),
        pad=st.booleans(),
    ),
)
def test_chunks_match_the_loop(episodes, lacks, recipe):
    episodes = [*episodes, LONG]
    batch = batch_of(episodes, lacks, recipe)
    columns = [batch[key].tolist() for key in ("observations", "valid", "actions", "action_valid", "episode", "step")]
    assert list(zip(*columns, strict=True)) == list(slow_chunks(episodes, lacks, recipe))
    assert read_off(batch["pixel_values"]) == batch["observations"].tolist()


def slow_relative(episodes, dimensions, start, horizon):
    chunks, real = [], []
    for states, actions in episodes:
        for now in range(len(actions)):
            steps = range(now + start, now + start + horizon)
            chunk = np.array([actions[min(max(step, 0), len(actions) - 1)] for step in steps])
            for dimension in dimensions:
                chunk[:, dimension] -= states[now, dimension]
            chunks.append(chunk)
            real.append([0 <= step < len(actions) for step in steps])
    return np.array(chunks), np.array(real)


@pytest.fixture(scope="module")
def unnamed(tmp_path_factory):
    return vectors(tmp_path_factory.mktemp("unnamed"), [5, 1, 2, 6, 3])


@given(st.sets(st.integers(0, 2), min_size=1), st.integers(-2, 2))
def test_relative_actions_match_the_loop(unnamed, dimensions, start):
    store, episodes = unnamed
    batch = everything(store, Chunks(horizon=3, history=2, start=start, relative=dimensions))
    np.testing.assert_array_equal(batch["actions"], slow_relative(episodes, dimensions, start, 3)[0])


def test_dimensions_are_ranges_or_numbers():
    assert Chunks(relative="0-2, 7,1") == Chunks(relative=[7, 0, 1, 2])
    assert Chunks(relative="3,0-1=7-8") == Chunks(relative=[(0, 7), (1, 8), 3])
    for bad in ("", "2-1", "a", "-1", [], [-1], [True, False], [0.5], 3, "0-1=2", "0=1=2", "0=", "0=1,0=2", [(0, -1)]):
        with pytest.raises(RlPrepError, match="relative"):
            Chunks(relative=bad)


@pytest.mark.parametrize("history", [1, 2])
def test_lerobot_keys_hold_the_same_values(tasks, history):
    ours, theirs = (everything(tasks, Chunks(4, history, keys=keys)) for keys in ("rl-prep", "lerobot"))
    expected = {key: ours[key] for key in ("index", "episode", "step")}
    expected |= {"sample_index": ours["index"], "episode_index": ours["episode"], "frame_index": ours["step"]}
    expected |= {"action": ours["actions"], "action_is_pad": ~ours["action_valid"]}
    for name, key in (("frame", "pixel_values"), ("state", "observations")):
        expected |= {name: ours[key], f"{name}_is_pad": ~ours["valid"]} if history > 1 else {name: ours[key][:, 0]}
    assert theirs.pop("task") == [TASKS[episode % 3] for episode in ours["episode"]]
    torch.testing.assert_close(theirs, expected, rtol=0, atol=0)


def test_index_is_that_of_the_lerobot_source(tmp_path):
    columns = {"episode_index": np.arange(9) // 3, "frame_index": np.arange(9) % 3, "index": 100 + np.arange(9)}
    columns |= {"observation.state": np.arange(9.0), "action": np.ones(9)}
    sources = [
        save_table(tmp_path / "a.parquet", columns),
        save_table(tmp_path / "b.parquet", columns | {"action": np.zeros(9)}),
    ]
    store, other = (fetch(path, tmp_path / path.stem, alignment="from", episodes="1-2") for path in sources)
    dataset = build(store, tmp_path / "set", Chunks(2, keys="lerobot"), val=0.5)
    for split in ("train", "val"):
        batch = everything(dataset, split=split)
        assert batch["index"].tolist() == (100 + batch["observation.state"]).tolist()
        assert batch["sample_index"].tolist() == [0, 1, 2]
    merged = merge([store, other], tmp_path / "merged")
    assert everything(merged, Chunks(2, keys="lerobot"))["index"].tolist() == list(range(12))


def test_without_such_a_column_index_counts_the_rows_of_the_store(tasks, tmp_path):
    dataset = build(tasks, tmp_path / "set", Chunks(2, keys="lerobot"), exclude=[0, 2], val=0.3)
    compact = shard(dataset, tmp_path / "compact", compact=True)
    firsts = torch.tensor([0, *(episode.steps for episode in make_episodes())]).cumsum(0)
    for folder, options in [(dataset, {}), (compact, {}), (compact, {"split": "val"}), (compact, {"exclude": [1, 3]})]:
        batch = everything(folder, **options)
        assert torch.equal(batch["index"], firsts[batch["episode"]] + batch["step"])


def test_lerobot_pixels_run_from_0_to_1_unless_told(tasks, tmp_path):
    dataset = build(tasks, tmp_path / "set", Chunks(2, keys="lerobot"))
    unit = everything(dataset)["frame"][:4] / 255
    compact, ready = (
        shard(dataset, tmp_path / "compact", compact=True),
        shard(dataset, tmp_path / "ready", shuffle=False),
    )
    for source in (dataset, compact, ready):
        torch.testing.assert_close(next(iter(Loader(source, shuffle=False)))["frame"][:4], unit)
    torch.testing.assert_close(EpisodeDataset(dataset, normalize="symmetric")[:4]["frame"], 2 * unit - 1)
    told = shard(dataset, tmp_path / "told", compact=True, normalize="symmetric")
    torch.testing.assert_close(EpisodeDataset(shard(told, tmp_path / "again", compact=True))[:4]["frame"], 2 * unit - 1)


def test_tasks_are_lists_of_strings_everywhere(tasks, tmp_path):
    built = build(tasks, tmp_path / "chunks", Chunks(horizon=3, keys="lerobot"))
    ready, compact = shard(built, tmp_path / "ready", batch_size=5), shard(built, tmp_path / "compact", compact=True)
    data = EpisodeDataset(built)
    assert (data[0]["task"], data[:0]["task"]) == (TASKS[0], [])
    ways = [
        *(Loader(path, 5) for path in (built, ready, compact)),
        torch.utils.data.DataLoader(data, 5, shuffle=True),
        torch.utils.data.DataLoader(torch.utils.data.ConcatDataset([data]), 5),
        torch.load(ready / "train" / "shard-00000.pt", weights_only=True, mmap=True),
    ]
    whole = data[:]
    for batches in map(list, ways):
        assert sum(len(batch["task"]) for batch in batches) == len(data)
        for batch in batches:
            assert batch["task"] == [TASKS[episode % 3] for episode in batch["episode_index"]]
            assert all(
                torch.equal(batch[key], whole[key][batch["sample_index"]]) for key in ("frame", "action", "state")
            )
    moved = next(iter(Loader(built, 2, shuffle=False, device="meta")))
    assert moved["action"].is_meta and moved["task"] == [TASKS[0]] * 2


@pytest.mark.parametrize("flags", [[], ["--keys", "lerobot"], ["--keys", "lerobot", "--history", 2, "--start", -1]])
def test_the_commands(tasks, tmp_path, flags):
    built, ready, compact = tmp_path / "chunks", tmp_path / "ready", tmp_path / "compact"
    run("build-chunks", tasks, "-o", built, "--val", 0.3, *flags)
    run("shard", built, "-o", ready)
    run("shard", built, "-o", compact, "--compact")
    for folder in (built, ready, compact):
        assert json.loads((folder / "manifest.json").read_text())["format_version"] == (3 if flags else 2)
        run("inspect", folder)
        for picture in (tmp_path / "sheet.png", tmp_path / "episode.gif"):
            run("preview", folder, "-o", picture)
            pixels = np.array(Image.open(picture).convert("RGB"))
            assert (pixels == 30).all(-1).sum() > 1000  # the band of a frame that stands for a leading 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": 6, "pad": False}, "long enough for a chunk"),
        ({"start": 5}, "every action would be padding"),
        ({"start": -6, "horizon": 2}, "every action would be padding"),
        ({"relative": "0-3"}, "the action 'actions' has only 3 dimensions"),
        ({"relative": "0=4"}, "the state 'state' has only 4 dimensions"),
        ({"relative": "0", "angles": "0-1"}, "`relative` lacks dimension 1"),
        ({"keys": "lerobot", "keep": ["state"]}, "already has the key 'state'"),
    ],
)
def test_bad_input_writes_nothing(tmp_path, options, message):
    with pytest.raises(RlPrepError, match=message):
        build(vectors(tmp_path, [5, 2])[0], tmp_path / "out", Chunks(**options))
    assert not (tmp_path / "out").exists()


def test_integer_actions_cannot_be_relative(store):
    with pytest.raises(RlPrepError, match="continuous actions"):
        EpisodeDataset(store, Chunks(relative="0"))


def test_robomimic_chunks_observe_the_robot_and_not_the_simulator(tmp_path):
    episode = Episode(0, [0.0] * 4, True)
    arrays = {"states": -episode.states, "obs/eef_pos": episode.states, "obs/front_image": episode.frames}
    arrays = {name: values[:-1] for name, values in arrays.items()} | {"actions": np.ones((4, 2))}
    arrays["dones"] = episode.flags(True)
    source = save_hdf5(tmp_path / "demo.hdf5", {f"data/demo_0/{name}": values for name, values in arrays.items()})
    batch = everything(fetch(source, tmp_path / "store"), Chunks())
    assert batch["observations"][:, -1].tolist() == episode.states[:-1].tolist()
    other = fetch(source, tmp_path / "other", column="state=states")
    with pytest.raises(RlPrepError, match="simulator's own"):
        everything(other, Chunks())
    assert everything(other, Chunks(obs="states"))["observations"][:, -1].tolist() == (-episode.states[:-1]).tolist()


def test_scaling_uses_the_relative_actions_of_real_slots(tmp_path):
    store, episodes = vectors(tmp_path, [6, 2, 1])
    recipe = Chunks(horizon=4, start=-1, relative="0,2", scale={"action": "standard"})
    chunks, real = slow_relative(episodes, [0, 2], -1, 4)
    expected = (chunks - chunks[real].mean(0)) / chunks[real].std(0)
    np.testing.assert_allclose(everything(build(store, tmp_path / "chunks", recipe))["actions"], expected, atol=1e-5)
