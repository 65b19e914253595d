import numpy as np
import oracle
import pytest
import torch
import writers
from episodes import as_lists, assert_same, encode, everything, frame, make_episodes, read_off
from hypothesis import given
from hypothesis import strategies as st
from varied import EPISODES, LACKS, batch_of
from writers import write_npz

from rl_prep import EpisodeDataset, Goals, Loader, RlPrepError, build, fetch, render_goal_pool, shard
from rl_prep.recipes.goal_source import KINDS


@pytest.fixture(scope="module")
def line(tmp_path_factory):
    """One episode that achieves the goals 0, 1, 2 and 3, and was recorded with the goal 2."""
    folder = tmp_path_factory.mktemp("line")
    arrays = {
        "observation": np.zeros((4, 5)),
        "achieved_goal": np.arange(4.0)[:, None],
        "desired_goal": np.full((4, 1), 2.0),
    }
    np.savez(folder / "episode.npz", **arrays, actions=np.zeros(3, int), terminations=[False, False, True])
    return fetch(folder / "episode.npz", folder / "store")


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    """125 episodes like that one, so that few epochs give many draws."""
    folder, steps = tmp_path_factory.mktemp("lines"), np.arange(500) % 4
    columns = {"episode": np.arange(500) // 4, "observation": 1.0 * steps, "action": 0 * steps}
    goals = {"achieved_goal": 1.0 * steps, "desired_goal": np.full(500, 2.0)}
    return fetch(writers.save_table(folder / "t.parquet", columns | goals), folder / "store", alignment="into")


def draws(path, recipe, epochs, **options):
    loader = Loader(EpisodeDataset(path, recipe, **options), 1000, workers=0)
    batches = [batch for _ in range(epochs) for batch in loader]
    return {name: torch.cat([batch[name] for batch in batches]).numpy() for name in batches[0]}


@pytest.mark.parametrize(
    ("kind", "convention", "goals", "rewards", "discounts"),
    [
        ("final", "her", [3, 3, 3], [-1, -1, 0], [0.5, 0.5, 0]),
        ("next", "her", [1, 2, 3], [0, 0, 0], [0.5, 0.5, 0]),
        ("current", "her", [0, 1, 2], [-1, -1, -1], [0.5, 0.5, 0]),
        ("rollout", "her", [2, 2, 2], [-1, 0, -1], [0.5, 0.5, 0]),
        ("current", "ogbench", [0, 1, 2], [0, 0, 0], [0, 0, 0]),
        ("next", "ogbench", [1, 2, 3], [-1, -1, -1], [0.5, 0.5, 0.5]),
    ],
)
def test_worked_examples(kind, convention, goals, rewards, discounts, line):
    batch = everything(line, Goals(mix={kind: 1}, convention=convention, gamma=0.5))
    assert [batch[name].flatten().tolist() for name in ("goals", "rewards", "discounts")] == [goals, rewards, discounts]
    assert batch["goal_step"].tolist() == ([-1] * 3 if kind == "rollout" else goals)
    assert batch["terminals"].tolist() == [False, False, True]
    assert {KINDS[kind] for kind in batch["goal_kind"]} == {kind}


def test_the_tolerance_is_inclusive(line):
    assert everything(line, Goals(mix="final=1", tolerance=1))["rewards"].tolist() == [-1, 0, 0]


@pytest.mark.parametrize(
    ("kind", "chances"),
    [
        ("future", [[0, 1 / 3, 1 / 3, 1 / 3], [0, 0, 0.5, 0.5], [0, 0, 0, 1]]),
        ("geometric", [[0, 0.4, 0.24, 0.36], [0, 0, 0.4, 0.6], [0, 0, 0, 1]]),
        ("random", [[0.25] * 4] * 3),
    ],
)
def test_histograms_match_their_formulas(kind, chances, lines):
    drawn = draws(lines, Goals(mix={kind: 1}, gamma=0.6), 20)
    counts = np.array([np.bincount(drawn["goal_step"][drawn["step"] == step], minlength=4) for step in range(3)])
    np.testing.assert_allclose(counts / 2500, chances, atol=0.035)
    assert ((counts > 0) == (np.array(chances) > 0)).all()


def test_default_and_partial_mixes(lines, store):
    for path, recipe, shares in [
        (lines, Goals(), {"rollout": 0.2, "future": 0.8}),
        (lines, Goals(mix="final=0.3,next=0"), {"rollout": 0.7, "final": 0.3}),
        (store, Goals(obs="state"), {"future": 0.8, "random": 0.2}),
        (lines, Goals(convention="ogbench"), {"current": 0.2, "geometric": 0.5, "random": 0.3}),
    ]:
        kinds = draws(path, recipe, 60 if path == store else 5)["goal_kind"]
        assert {KINDS[kind]: np.mean(kinds == kind) for kind in np.unique(kinds)} == pytest.approx(shares, abs=0.04)


def test_goals_are_what_they_say_and_stay_in_their_split(store, tmp_path):
    dataset = build(store, tmp_path / "set", Goals(mix="random=0.4,future=0.3,geometric=0.3"), val=0.5)
    for split in ("train", "val"):
        drawn = draws(dataset, None, 40, split=split, dtype="uint8")
        assert read_off(drawn["goals"]) == np.stack([drawn["goal_episode"], drawn["goal_step"]], 1).tolist()
        assert set(drawn["goal_episode"]) == set(drawn["episode"]) and len(set(drawn["episode"])) == 3
        reached = (drawn["goal_episode"] == drawn["episode"]) & (drawn["goal_step"] == drawn["step"] + 1)
        assert (drawn["rewards"] == reached - 1.0).all()


def test_a_dataset_draws_afresh_for_each_epoch(store):
    data = EpisodeDataset(store, Goals(obs="state"))
    first = data[:]["goals"]
    assert torch.equal(first[5], data[5]["goals"])
    data.set_epoch(1)
    assert not torch.equal(first, data[:]["goals"])


class Arm:
    def __init__(self):
        self.state, self.screen = np.zeros(2), frame(0, 0)

    def get_env_state(self):
        return self.state

    def set_env_state(self, state):
        self.state = state

    def set_to_goal(self, goal):
        self.state[:] = goal

    def render(self):
        self.screen[:] = frame(*self.state.astype(int))
        return self.screen


def test_a_rendered_pool_shows_pictures_and_judges_states(store, tmp_path):
    arm = Arm()
    pool = render_goal_pool(arm, np.array([[5.0, 3], [9, 9]]), Arm.render, tmp_path / "pool.npz")
    assert arm.state.tolist() == [0, 0]
    recipe = Goals(mix="pool=1", goal_key="state", goal_obs=["image", "state"], goal_pool=pool)
    compact = shard(build(store, tmp_path / "set", recipe), tmp_path / "compact", compact=True, resize="8x16")
    pool.unlink()
    large = {"resize": (512, 1024), "batch_size": 5, "dtype": "uint8"}  # each sample is then written on its own
    ready = shard(tmp_path / "set", tmp_path / "ready", max_samples=5, **large)
    assert_same(next(iter(Loader(ready))), next(iter(Loader(tmp_path / "set", **large))))
    drawn = draws(compact, None, 10, dtype="uint8")
    assert read_off(drawn["goals.image"]) == drawn["goals.state"].tolist()
    assert set(drawn["goals.state"][:, 0]) == {5, 9} and set(drawn["goal_step"]) == set(drawn["goal_episode"]) == {-1}
    reached = (drawn["episode"] == 5) & (drawn["step"] == 2) & (drawn["goals.state"][:, 0] == 5)
    assert reached.any() and (drawn["rewards"] == reached - 1.0).all()


def test_the_state_is_restored_when_rendering_fails(tmp_path):
    arm = Arm()
    with pytest.raises(ZeroDivisionError):
        render_goal_pool(arm, [[1, 2]], lambda env: 1 / 0, tmp_path / "pool.npz")
    assert arm.state.tolist() == [0, 0] and not list(tmp_path.iterdir())


def test_a_folder_of_images_is_resized_and_normalized_like_frames(store, tmp_path):
    (tmp_path / "goal.png").write_bytes(encode(np.full((5, 5, 3), 255, np.uint8)))
    recipe = Goals(mix="pool=1", goal_pool=tmp_path)
    with pytest.raises(RlPrepError, match=r"5x5.*resize"):
        EpisodeDataset(store, recipe)
    assert torch.equal(EpisodeDataset(store, recipe, resize=8)[:2]["goals"], torch.ones(2, 3, 8, 8))


def test_a_sampler_gives_the_same_goals_on_any_number_of_ranks(store):
    data = EpisodeDataset(
        store,
        Goals(
            obs="state", mix="pool=0.5,future=0.5", goal_sampler=lambda count, rng: {"state": rng.random((count, 2))}
        ),
    )
    whole = as_lists(Loader(data, 6, drop_last=True))
    halves = [as_lists(Loader(data, 3, drop_last=True, rank=rank, world_size=2)) for rank in range(2)]
    assert [batch["goals"] for batch in whole] == [
        first["goals"] + second["goals"] for first, second in zip(*halves, strict=True)
    ]
    pooled = [
        tuple(goal)
        for batch in whole
        for goal, step in zip(batch["goals"], batch["goal_step"], strict=True)
        if step < 0
    ]
    assert len(set(pooled)) == len(pooled) > 4


def test_a_reward_function_sees_bytes_and_replaces_the_rule(store, tmp_path):
    def reward_fn(achieved, goal, batch):
        assert achieved.dtype == batch["observations"].dtype == np.uint8
        gaps = np.array(read_off(goal))[:, 1] - np.array(read_off(achieved))[:, 1]
        return -gaps, gaps == 0

    batch = EpisodeDataset(store, Goals(mix="final=1", reward_fn=reward_fn))[:6]
    assert batch["rewards"].tolist() == [-5, -4, -3, -2, -1, 0]
    assert torch.equal(batch["goals"], EpisodeDataset(store, Goals(mix="final=1"))[:6]["goals"])
    with pytest.raises(RlPrepError, match="never saved"):
        build(store, tmp_path / "set", Goals(reward_fn=reward_fn))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mix": "future=0.8,random=0.3"}, "add up to 1.1"),
        ({"mix": {"future": -0.1}}, "between 0 and 1"),
        ({"mix": "soon=1"}, "one of rollout"),
        ({"mix": "future"}, "`mix` cannot be"),
        ({"mix": "future=0.5"}, "no desired_goal"),
        ({"goal_key": "target"}, "no column 'target'"),
        ({"mix": "pool=1"}, "needs `goal_pool`"),
        ({"goal_pool": "pool.npz"}, "unused"),
        ({"mix": "pool=1", "goal_pool": "pool.npz"}, "4x3, but it must be finite numbers of shape Nx2"),
        ({"mix": "pool=1", "goal_sampler": lambda count, rng: {"state": np.zeros((1, 2))}}, "but gave 1"),
        ({"reward_fn": lambda achieved, goal, batch: achieved}, "two arrays"),
    ],
)
def test_bad_options_fail_before_the_first_batch(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("pool.npz", state=np.zeros((4, 3)))
    store = fetch(write_npz(tmp_path / "source", make_episodes(), frames=False), "store")
    with pytest.raises(RlPrepError, match=message):
        next(iter(Loader(EpisodeDataset(store, Goals(**options)))))


def test_rollout_cannot_supply_other_columns(line):
    with pytest.raises(RlPrepError, match="cannot supply observation"):
        EpisodeDataset(line, Goals(goal_obs="observation"))


@given(EPISODES, LACKS, st.sampled_from(["her", "ogbench"]), st.sampled_from(["camera", "state"]), st.integers(0, 99))
def test_goals_match_a_slow_loop(episodes, lacks, convention, obs, seed):
    mix = "next=0.1,future=0.2,final=0.1,current=0.2,geometric=0.2,random=0.2"
    batch = batch_of(episodes, lacks, Goals(mix, convention, gamma=0.5, obs=() if obs == "camera" else obs), seed=seed)
    oracle.check(batch, oracle.goals(episodes, lacks, batch, convention, 0.5))
