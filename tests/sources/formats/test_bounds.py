"""Flat arrays with bounds give the right episodes in every spelling, or a refusal."""

import numpy as np
import oracle
import pytest
import writers
from episodes import everything, make_episodes, refused
from hypothesis import given
from hypothesis import strategies as st

from rl_prep import RlPrepError, Transitions, Windows, fetch
from rl_prep.sources.offsets import find_bounds

SPELLINGS = [
    "start flags",
    "end flags",
    "ends",
    "ends from zero",
    "lengths",
    "lengths and offsets",
    "offsets",
    "split points",
]
STEPS = {"state": np.array([[0.0], [1], [2], [10], [11]]), "action": np.array([[5.0], [6], [7], [8], [9]])}


def fetched(tmp_path, arrays, file="a.npz", **options):
    return fetch(writers.save_arrays(tmp_path / file, arrays), tmp_path / "store", **options)


def steps_of(store):
    batch = everything(store, Transitions())
    keys = [key for key in ("observations", "actions", "rewards", "next_observations") if key in batch]
    return list(zip(*(batch[key].flatten().tolist() for key in keys), strict=True))


@pytest.mark.parametrize("spelling", SPELLINGS)
@given(steps=st.lists(st.integers(1, 4), min_size=1, max_size=5), last=st.booleans())
def test_every_spelling_gives_the_same_bounds(spelling, steps, last):
    arrays = {"obs": np.zeros((sum(steps) + last * len(steps), 2)), "action": np.zeros(sum(steps))}
    arrays |= writers.spell_bounds(spelling, steps)
    if spelling == "offsets" and last and len(steps) > 1:
        with pytest.raises(RlPrepError, match="either the observations or the actions"):
            find_bounds("a", arrays, {})
        return
    bounds = find_bounds("a", arrays, {})
    assert bounds.steps.tolist() == steps
    assert bounds.rows.tolist() == [count + last for count in steps]


@pytest.mark.parametrize(
    ("role", "values"),
    [
        ("episode_starts", [1, 0, 0, 1, 0]),
        ("episode_starts", [0, 3]),
        ("episode_starts", [3]),
        ("episode_ends", [3, 5]),
        ("episode_lengths", [3.0, 2.0]),
    ],
)
def test_any_array_can_be_named_as_the_bounds(role, values, tmp_path):
    store = fetched(tmp_path, STEPS | {"mine": values}, column={role: "mine"}, alignment="from")
    assert steps_of(store) == [(0, 5, 1), (1, 6, 2), (10, 8, 11)]


def test_a_replay_buffer_keeps_its_steps_under_data(tmp_path):
    arrays = {f"data/{name}": array for name, array in STEPS.items()} | {"meta/episode_ends": [3, 5]}
    assert steps_of(fetched(tmp_path, arrays, "a.h5")) == [(0, 5, 1), (1, 6, 2), (10, 8, 11)]


@pytest.mark.parametrize(
    "bounds",
    [
        {"episode_ends": [2, 4]},
        {"episode_ends": [3, 6]},
        {"episode_ends": [3, 2, 5]},
        {"episode_ends": [2.5, 5]},
        {"episode_lengths": [3, 3]},
        {"episode_lengths": [6, -1]},
        {"episode_starts": [1, 4]},
        {"ep_len": [3, 2], "ep_offset": [0, 2]},
        {"indices": [3]},
        {"sizes": [3, 2]},
        {"boundaries": [0, 3]},
        {"new_episode": [1, 0, 0, 1, 0]},
    ],
)
def test_doubtful_bounds_are_refused_with_the_option(bounds, tmp_path):
    with refused(RlPrepError, match=rf"(?s)a\.npz: '({'|'.join(bounds)})'.*--column episode_"):
        fetched(tmp_path, STEPS | bounds)


def test_bounds_can_be_set_aside(tmp_path, said):
    store = fetched(tmp_path, STEPS | {"episode_ends": [2, 4]}, column={"episode_ends": None}, alignment="from")
    assert len(steps_of(store)) == 4
    assert "Leaving out episode_ends" in said()


@pytest.mark.parametrize("filler", [np.nan, 0])
def test_rewards_that_come_with_the_observation_go_to_the_action_before(filler, tmp_path):
    arrays = {"action": [[5.0], [6], [filler], [7], [filler]], "reward": [filler, 0.0, 1, filler, 2]}
    store = fetched(tmp_path, STEPS | arrays | {"ep_len": [3, 2], "ep_offset": [0, 3]}, "a.h5")
    assert steps_of(store) == [(0, 5, 0, 1), (1, 6, 1, 2), (10, 7, 2, 11)]


def test_a_value_of_each_episode_is_a_column(tmp_path):
    store = fetched(tmp_path, STEPS | {"episode_ends": [3, 5], "episode_returns": [1.5, 2.5]})
    batch = everything(store, Windows(context=0, keep=["episode_returns"]))
    assert batch["episode_returns"].flatten().tolist() == [1.5, 1.5, 1.5, 2.5, 2.5]


def test_each_file_has_its_own_bounds(tmp_path):
    episodes = make_episodes()
    writers.write_bounded(tmp_path / "source", episodes[:2], "ends", "part_1.npz", last=True)
    writers.write_bounded(tmp_path / "source", episodes[2:], "lengths", "part_2.npz", last=True)
    store = fetch(tmp_path / "source", tmp_path / "store")
    oracle.check(everything(store, Transitions()), oracle.transitions(episodes, None))
    writers.save_arrays(tmp_path / "source/part_3.npz", STEPS)
    with pytest.raises(RlPrepError, match=r"part_3\.npz"):
        fetch(tmp_path / "source", tmp_path / "other")


def test_ids_beside_bounds_name_the_episodes(tmp_path):
    arrays = {"action": [5, 6, np.nan, 7, np.nan], "reward": [np.nan, 0, 1, np.nan, 2], "episode_idx": [4, 4, 4, 9, 9]}
    store = fetched(tmp_path, STEPS | arrays | {"ep_len": [3, 2], "ep_offset": [0, 3]}, episodes=9)
    assert steps_of(store) == [(10, 7, 2, 11)]


def test_an_end_flag_that_the_bounds_pass_over_is_a_warning(tmp_path, said):
    fetched(tmp_path, STEPS | {"episode_ends": [3, 5], "dones": [1, 0, 1, 0, 1]})
    assert "An end flag is set inside 1 episode" in said()
