"""Relative actions by name and on angles, and strides over deltas."""

import json
import re
from math import pi, tau

import numpy as np
import pytest
from episodes import everything, run
from writers import save_table

from rl_prep import Chunks, RlPrepError, build, fetch, shard

STEPS = np.arange(201)
WALK = np.random.default_rng(0).normal(size=(201, 2)).cumsum(0)
CIRCLE = np.stack([np.sin(STEPS / 9), np.cos(STEPS / 9)], 1)


def store_of(folder, *episodes):
    """Each episode is its states and its actions."""
    (folder / "source").mkdir()
    for id, (states, actions) in enumerate(episodes):
        np.savez(folder / "source" / f"episode_{id}.npz", state=states, actions=actions)
    return fetch(folder / "source", folder / "store", alignment="from")


def wrapped(angles, low=-pi, turn=tau):
    return (angles - low) % turn + low


@pytest.fixture(scope="module")
def leg(tmp_path_factory):
    """From LeRobot's names. The action is knee.pos, hip.pos, grip, and the state is hip.vel, hip.pos, knee.pos."""
    folder = tmp_path_factory.mktemp("leg")
    rows = {"episode_index": [0, 0], "frame_index": [0, 1], "observation.state": [[1.0, 2, 3]] * 2}
    save_table(folder / "source/data/0.parquet", rows | {"action": [[10.0, 20, 30]] * 2})
    names = {"action": ["knee.pos", "hip.pos", "grip"], "observation.state": ["hip.vel", "hip.pos", "knee.pos"]}
    features = {name: {"dtype": "float32", "shape": [3], "names": own} for name, own in names.items()}
    info = {"codebase_version": "v2.1", "fps": 10, "features": features, "data_path": "data/{episode_index}.parquet"}
    (folder / "source/meta").mkdir()
    (folder / "source/meta/info.json").write_text(json.dumps(info))
    (folder / "source/meta/episodes.jsonl").write_text(json.dumps({"episode_index": 0, "length": 2}))
    return fetch(folder / "source", folder / "store")


def test_dimensions_are_matched_by_name(leg):
    assert everything(leg, Chunks(1, relative="0-1"))["actions"][0, 0].tolist() == [7, 18, 30]
    assert everything(leg, Chunks(1, relative="0=0,2=1"))["actions"][0, 0].tolist() == [9, 20, 28]
    assert not everything(leg, Chunks(1, relative="0=0,2=1", scale={"action": "standard"}))["actions"].any()


def test_a_name_that_the_state_lacks_is_asked_about(leg, tmp_path):
    output = run("build-chunks", leg, "-o", tmp_path / "set", "--relative", "0-2", code=1).output
    assert "2 ('grip')" in output and "0 ('hip.vel')" in output
    run("build-chunks", leg, "-o", tmp_path / "set", "--relative", re.search(r"say\s+--relative\s+(\S+)\.", output)[1])
    assert everything(tmp_path / "set")["actions"][0, 0].tolist() == [7, 18, 27]


@pytest.mark.parametrize(("low", "turn"), [(-pi, tau), (0, tau), (-180, 360), (0, 360)])
def test_an_angle_that_wraps_turns_the_short_way(low, turn, tmp_path):
    """The second dimension is a length that moves by more than half a turn in a chunk."""
    true = np.stack([low + turn * 0.02 * np.sin(STEPS / 7 + 1), turn * STEPS / 9], 1)
    states = np.stack([wrapped(true[:, 0], low, turn), true[:, 1]], 1)
    batch = everything(store_of(tmp_path, (states, states[1:])), Chunks(8, pad=False, relative="0-1"))
    expected = [true[now + 1 : now + 9] - true[now] for now in range(193)]
    np.testing.assert_allclose(batch["actions"], expected, atol=1e-4)


def test_wrapping_comes_before_scaling_and_holds_in_episodes_that_do_not_show_it(tmp_path):
    turning = wrapped(3 + 0.05 * STEPS[:20, None])
    store = store_of(tmp_path, (turning, turning[1:]), (np.full((4, 1), 3.1), np.full((3, 1), wrapped(3.2))))
    dataset = build(store, tmp_path / "set", Chunks(1, relative="0", scale={"action": "minmax"}))
    for folder in (dataset, shard(dataset, tmp_path / "shards", compact=True)):
        np.testing.assert_allclose(everything(folder)["actions"].ravel(), [-1] * 19 + [1] * 3, atol=1e-5)
        np.testing.assert_allclose(everything(folder, episodes=[1])["actions"], 1, atol=1e-5)


def test_angles_says_what_the_data_does_not_show(tmp_path):
    store = store_of(tmp_path, (np.tile([3.1, 3.1, 170], (4, 1)), np.tile([-3.1, -3.1, 171], (3, 1))))
    run("build-chunks", store, "-o", tmp_path / "set", "--relative", "0-2", "--angles", "1")
    np.testing.assert_allclose(everything(tmp_path / "set")["actions"][0, 0], [-6.2, tau - 6.2, 1], atol=1e-6)
    with pytest.raises(RlPrepError, match="is for radians, but dimension 2 reaches 170"):
        everything(store, Chunks(relative="0-2", angles="2"))


def test_what_only_leaps_is_no_angle(tmp_path):
    """A gripper that snaps, noise, a position that is put back, and the leap from one episode to the next."""
    noise = np.random.default_rng(0).uniform(-pi, pi, 201)
    first = np.stack([5.5 * (STEPS // 20 % 2), noise, 20 + STEPS % 63 / 10, np.full(201, 3.1)], 1)
    second = first * [1, 1, 1, -1]
    store = store_of(tmp_path, (first, first[1:] + 4), (second, second[1:] + 4))
    expected = np.concatenate([np.diff(states, axis=0) + 4 for states in (first, second)])
    np.testing.assert_allclose(everything(store, Chunks(1, relative="0-3"))["actions"][:, 0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("states", "actions"),
    [
        (WALK, np.diff(WALK, axis=0)),
        (WALK, 20 * np.diff(WALK, axis=0)[:, ::-1] + 10 * np.random.default_rng(1).normal(size=(200, 2))),
        (CIRCLE, np.diff(CIRCLE, axis=0)),
        (STEPS[:13, None] / 10, np.full((12, 1), 0.1)),
    ],
    ids=["exact", "other units, order and noise", "smooth", "steady"],
)
def test_a_stride_over_deltas_is_refused(states, actions, tmp_path):
    store, command = store_of(tmp_path, (states, actions)), ("build-chunks", "-o", tmp_path / "set")
    assert "--horizon 12" in run(*command, store, "--stride", 3, "--horizon", 4, code=1).output
    assert not (tmp_path / "set").exists()
    run(*command, store, "--horizon", 12)
    longer = everything(tmp_path / "set")["actions"][0].unflatten(0, (4, 3)).sum(1)
    np.testing.assert_allclose(longer.sum(0), actions[:12].sum(0), atol=1e-4)
    assert everything(store, Chunks(1, history=2, stride=3))["actions"].shape[1] == 1  # it passes over no action


@pytest.mark.parametrize(
    ("states", "actions"),
    [(WALK, WALK[1:]), (CIRCLE, CIRCLE[1:]), (CIRCLE, 100 * CIRCLE[1:] + 5), (WALK, CIRCLE[1:])],
    ids=["targets", "smooth", "other units", "unrelated"],
)
def test_a_stride_over_other_actions_is_kept(states, actions, tmp_path):
    batch = everything(store_of(tmp_path, (states, actions)), Chunks(4, stride=3))
    np.testing.assert_allclose(batch["actions"][0], actions[:12:3], rtol=1e-6)
