"""`Record` beside the same environments, stepped by hand."""

import subprocess
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
from episodes import everything, frame, read_off
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import rl_prep
from rl_prep import Critic, EpisodeDataset, Goals, Record, RlPrepError, Transitions, Windows

MODES = list(AutoresetMode)


def cartpole():
    return gymnasium.make("CartPole-v1", max_episode_steps=14)


class Counting(gymnasium.Env):
    """It fills the same buffers again, and its frames show the episode and the step."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    render_mode, action_space = "rgb_array", spaces.Box(-1, 1, (2,))
    observation_space = spaces.Dict(
        {name: spaces.Box(0, 99, (2,)) for name in ("observation", "achieved_goal", "desired_goal")}
    )

    def __init__(self, first=0, copies=False):
        self.copies = copies
        self.state, self.picture = np.array([first - 1, 0], np.float32), frame(0, 0)

    def _observation(self):
        return dict.fromkeys(self.observation_space, self.state)

    def reset(self, *, seed=None, options=None):
        self.state = self.state.copy() if self.copies else self.state
        self.state[:] = self.state[0] + 1, 0
        return self._observation(), {"place": self.state, "name": "text"}

    def step(self, action):
        self.state[1] += 1
        episode, step = map(int, self.state)
        ended = step == 2 + episode % 3
        info = {"place": self.state, "inner": {"is_success": ended and episode % 2 == 0}} | (
            {"total": 1} if ended else {}
        )
        return self._observation(), step, ended and episode % 2 == 0, ended and episode % 2 == 1, info

    def render(self):
        self.picture[:] = frame(*map(int, self.state))
        return self.picture


def by_hand(seed, actions):
    """Each episode's transitions, where one environment takes these actions and resets after each end."""
    env, episodes = cartpole(), [[]]
    state, _ = env.reset(seed=seed)
    for action in actions:
        following, reward, terminated, truncated, _ = env.step(action)
        episodes[-1].append([*state, action, reward, *following, terminated, truncated and not terminated])
        state = following
        if terminated or truncated:
            (state, _), episodes = env.reset(), [*episodes, []]
    for step in episodes[-1][-1:]:
        step[-1] = True
    return [np.float32(episode).tolist() for episode in episodes if episode]


def recorded(store):
    batch = everything(store, Transitions())
    keys = "observations", "actions", "rewards", "next_observations", "terminals", "truncations"
    steps = np.column_stack([batch[key].numpy() for key in keys]).astype(np.float32)
    return [steps[batch["episode"] == id].tolist() for id in batch["episode"].unique()]


def drive(env, mode, steps, choose):
    """Gives the actions that each environment took."""
    taken, ended = [[] for _ in range(env.num_envs)], np.zeros(env.num_envs, bool)
    env.reset(seed=list(range(env.num_envs)))
    for _ in range(steps):
        actions = choose()
        for own, action, resets in zip(taken, actions, ended, strict=True):
            own += [] if resets and mode == AutoresetMode.NEXT_STEP else [action]
        _, _, terminated, truncated, _ = env.step(actions)
        if (ended := terminated | truncated).any() and mode == AutoresetMode.DISABLED:
            env.reset(options={"reset_mask": ended})
    env.close()
    return taken


@pytest.mark.parametrize("kind", [SyncVectorEnv, partial(SyncVectorEnv, copy=False), AsyncVectorEnv])
@pytest.mark.parametrize("mode", MODES)
def test_a_vector_environment_gives_the_transitions_stepped_by_hand(mode, kind, tmp_path):
    env, random = kind([cartpole] * 3, autoreset_mode=mode), np.random.default_rng(0)
    SyncVectorEnv([cartpole], autoreset_mode=MODES[MODES.index(mode) - 1])  # which may share its metadata
    taken = drive(Record(env, tmp_path / "store"), mode, 100, lambda: random.integers(2, size=3))
    expected = [episode for seed, actions in enumerate(taken) for episode in by_hand(seed, actions)]
    assert sorted(recorded(tmp_path / "store")) == sorted(expected)
    assert {tuple(episode[-1][-2:]) for episode in expected} == {(0, 1), (1, 0)}


@pytest.mark.parametrize("resets_itself", [False, True])
def test_a_single_environment_does_too(resets_itself, tmp_path):
    actions = np.random.default_rng(0).integers(2, size=100).tolist()
    with Record(gymnasium.wrappers.Autoreset(cartpole()) if resets_itself else cartpole(), tmp_path / "store") as env:
        env.reset(seed=3)
        for action in actions:
            if any(env.step(action)[2:4]):
                env.step(0) if resets_itself else env.reset()
    assert recorded(tmp_path / "store") == by_hand(3, actions)


@pytest.mark.parametrize("mode", [None, *MODES])
def test_dicts_frames_and_infos(mode, tmp_path):
    store, render = tmp_path / "store", mode != AutoresetMode.SAME_STEP
    if mode:
        env = SyncVectorEnv(
            [partial(Counting, 0, not render), partial(Counting, 50, not render)], autoreset_mode=mode, copy=False
        )
        drive(Record(env, store, render=render), mode, 20, lambda: np.ones((2, 2)))
    else:
        with Record(Counting(), store, render=True) as env:
            for _ in range(6):
                env.reset()
                while not any(env.step([1, 1])[2:4]):
                    pass
    assert [name for name in rl_prep.inspect(store)["columns"] if "infos" in name] == [
        "infos/place",
        "next.infos/inner/is_success",
    ]
    rows = everything(store, Windows(0, obs=["observation", *["image"] * render], keep=["place"]))
    states = rows["observations"][:, 0]
    assert states[:, 1].tolist() == rows["step"].tolist() == rows["rewards"][:, 0].tolist()
    assert rows["place"][:, 0].tolist() == states.tolist()
    assert not render or read_off(rows["pixel_values"][:, 0]) == states.tolist()
    labels = everything(store, Critic(target="is_success", oversample=False))["labels"]
    assert labels.tolist() == ((states[:, 0] % 2 == 0) & (states[:, 1] == 2 + states[:, 0] % 3)).tolist()
    assert everything(store, Goals(obs="observation"))["goals"].shape[1:] == (2,)


def test_a_last_observation_that_gymnasium_lets_be_overwritten_is_named(tmp_path, said):
    env = SyncVectorEnv([Counting], autoreset_mode=AutoresetMode.SAME_STEP)
    drive(Record(env, tmp_path / "store"), AutoresetMode.SAME_STEP, 3, lambda: np.ones((1, 2)))
    assert "the reset overwrote it" in said()


def test_a_reset_or_closing_keeps_an_unfinished_episode_as_a_time_out(tmp_path):
    with Record(Counting(), tmp_path / "store", info=False) as env:
        for steps in (1, 0, 2):
            env.reset()
            for _ in range(steps):
                env.step([0, 0])
        assert len(env.writer) == 1
    batch = everything(tmp_path / "store", Transitions())
    assert batch["truncations"].tolist() == [True, False, True] and not batch["terminals"].any()


def test_infos_that_come_and_go_stop_nothing(tmp_path, said):
    class Varying(gymnasium.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], [{"a": 0}, {"a": 0.5, "b": 1}, {}][int(self.env.state[0])]

    with Record(Varying(Counting()), tmp_path / "store") as env:
        for _ in range(3):
            env.reset(), env.step([0, 0])
    values = EpisodeDataset(tmp_path / "store", Transitions()).table("a")["a"]
    assert np.array_equal(values, [0, 0.5, np.nan], equal_nan=True)
    assert "no column for 'b'" in said() and "is NaN there" in said()


def test_a_refused_episode_does_not_take_the_others_with_it(tmp_path):
    def broken():
        return gymnasium.wrappers.TransformReward(Counting(), lambda reward: np.nan)

    env = Record(SyncVectorEnv([broken, Counting]), tmp_path / "store")
    env.reset(), env.step(np.zeros((2, 2)))
    with pytest.raises(RlPrepError, match="NaN"):
        env.step(np.zeros((2, 2)))
    assert len(env.writer) == 1
    env.step(np.zeros((2, 2))), env.close()


def test_what_cannot_be_recorded(tmp_path):
    (parted := Counting()).action_space = spaces.Dict(a=spaces.Discrete(2))
    for env, options, message in (
        (object(), {}, "use a Writer"),
        (cartpole(), {"render": True}, "render_mode"),
        (parted, {}, "must be one array"),
        (SyncVectorEnv([Counting], autoreset_mode=AutoresetMode.SAME_STEP), {"render": True}, "last frame is gone"),
    ):
        with pytest.raises(RlPrepError, match=message):
            Record(env, tmp_path / "store", **options)
    assert not (tmp_path / "store").exists()
    with Record(Counting(), tmp_path / "store") as env:
        env.reset(), env.step([0, 0]), env.step([0, 0])
        with pytest.raises(RlPrepError, match="without a reset"):
            env.step([0, 0])


def test_gymnasium_is_optional():
    code = "import sys; sys.modules['gymnasium'] = None\nfrom rl_prep import Record, Writer\nRecord(1, 'x')"
    assert (
        "Record needs Gymnasium" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )
