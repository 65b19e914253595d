"""Each command in the manual's table of known methods runs, and gives the shapes that its method reads."""

import re
import shlex

import numpy as np
import pytest
from episodes import ROOT, run

from rl_prep import EpisodeDataset, fetch

STEPS, JOINTS = 24, 14
VECTOR, GOAL = (JOINTS,), (3,)

# For each method: the store that suits it, and the shapes in one sample.
METHODS = {
    "GameNGen": ("doom", {"pixel_values": (65, 3, 256, 320), "input_ids": (65,)}),
    "DINO-WM": ("robot", {"pixel_values": (4, 3, 224, 224), "actions": (4, 5, JOINTS), "action_valid": (4, 5)}),
    "Dreamer": ("robot", {"pixel_values": (64, 3, 64, 64), "is_first": (64,), "is_last": (64,), "is_terminal": (64,)}),
    "Decision Transformer": ("states", {"observations": (20, JOINTS), "returns": (20,), "timesteps": (20,)}),
    "ACT": ("robot", {"pixel_values": (1, 3, 12, 16), "observations": (1, JOINTS), "actions": (100, JOINTS)}),
    "Diffusion Policy": ("robot", {"pixel_values": (2, 3, 76, 76), "actions": (16, JOINTS)}),
    "pi0": ("robot", {"pixel_values": (1, 3, 224, 224), "observations": (1, JOINTS), "actions": (50, JOINTS)}),
    "DrQ": ("robot", {"observations": (9, 84, 84), "next_observations": (9, 84, 84), "discounts": ()}),
    "IQL": ("states", {"observations": VECTOR, "next_observations": VECTOR, "rewards": (), "discounts": ()}),
    "HER": ("reaching", {"observations": VECTOR, "goals": GOAL}),
    "HIQL": ("states", {"goals": VECTOR, "actor_goals": VECTOR, "low_goals": VECTOR, "subgoals": VECTOR}),
}


def documented():
    """Each method's build command and `shard` flags."""
    section = (ROOT / "docs/recipes.md").read_text().partition("## Commands for known methods")[2]
    rows = re.findall(r"^\| ([^,.|]+)[^|]*\| `(build-[^`]+)` \| (?:`([^`]+)` )?\|", section, re.MULTILINE)
    return {method: (shlex.split(command), shlex.split(flags)) for method, command, flags in rows}


def small_store(folder, **extra_shapes):
    random = np.random.default_rng(0)
    (folder / "source").mkdir()
    for episode in range(2):
        arrays = {
            "actions": random.random((STEPS, JOINTS)),
            "rewards": random.random(STEPS),
            "terminations": np.arange(STEPS) == STEPS - 1,
        }
        for name, shape in {"observations": VECTOR, **extra_shapes}.items():
            values = random.random((STEPS + 1, *shape))
            arrays[name] = (255 * values).astype(np.uint8) if name == "image" else values
        np.savez(folder / "source" / f"episode_{episode}.npz", **arrays)
    return fetch(folder / "source", folder / "store")


@pytest.fixture(scope="module")
def states(tmp_path_factory):
    return small_store(tmp_path_factory.mktemp("states"))


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    return small_store(tmp_path_factory.mktemp("robot"), image=(12, 16, 3))


@pytest.fixture(scope="module")
def reaching(tmp_path_factory):
    return small_store(tmp_path_factory.mktemp("reaching"), achieved_goal=GOAL, desired_goal=GOAL)


def test_the_table_has_these_methods():
    assert list(documented()) == list(METHODS)


@pytest.mark.parametrize("method", METHODS)
def test_the_command_gives_the_methods_sample(method, request, tmp_path):
    (command, *flags), shard_flags = documented()[method]
    store, shapes = METHODS[method]
    run(command, request.getfixturevalue(store), "-o", tmp_path / "dataset", *flags)
    run("shard", tmp_path / "dataset", "-o", tmp_path / "shards", "--compact", *shard_flags)
    sample = EpisodeDataset(tmp_path / "shards")[0]
    assert {key: tuple(sample[key].shape) for key in shapes} == shapes
    assert all(values.isfinite().all() for values in sample.values())


LENGTHS = (5, 40, 90, 150)


@pytest.fixture(scope="module")
def deaths(tmp_path_factory):
    """Each episode ends in a termination, and only that step has a reward."""
    episodes = [
        {"state": np.arange(steps + 1.0), "action": np.ones(steps), "reward": np.arange(steps) == steps - 1}
        | {"achieved_goal": np.zeros(steps + 1), "desired_goal": np.ones(steps + 1), "terminated": True}
        for steps in LENGTHS
    ]
    return fetch(episodes, tmp_path_factory.mktemp("deaths") / "store")


def every_sample(method, store, tmp_path):
    (command, *flags), _ = documented()[method]
    run(command, store, "-o", tmp_path / "dataset", *flags)
    return EpisodeDataset(tmp_path / "dataset")[:]


def test_dreamer_sees_deaths_and_rewards_in_their_natural_share(deaths, tmp_path):
    batch, share = every_sample("Dreamer", deaths, tmp_path), len(LENGTHS) / (sum(LENGTHS) + len(LENGTHS))
    for key in ("is_terminal", "rewards", "is_first"):
        assert batch[key][batch["valid"]].double().mean() == pytest.approx(share)


def test_decision_transformer_has_a_sequence_from_each_step(deaths, tmp_path):
    batch = every_sample("Decision Transformer", deaths, tmp_path)
    acts = batch["action_valid"]
    assert batch["timesteps"][acts[:, 0], 0].tolist() == [step for steps in LENGTHS for step in range(steps)]
    assert batch["rewards"][acts].sum() == sum(min(steps, 20) for steps in LENGTHS)


@pytest.mark.parametrize(("method", "ends"), [("IQL", 1), ("HER", 1), ("HIQL", 1), ("DrQ", 3)])
def test_each_step_is_one_transition(method, ends, deaths, tmp_path):
    """An n-step sum reaches the end from each of the last n steps."""
    batch = every_sample(method, deaths, tmp_path)
    assert len(batch["terminals"]) == sum(LENGTHS) and batch["terminals"].sum() == ends * len(LENGTHS)
    if "goals" not in batch:
        assert batch["rewards"].count_nonzero() == ends * len(LENGTHS)


def test_gamengen_has_each_row_as_its_target_once(deaths, tmp_path):
    batch = every_sample("GameNGen", deaths, tmp_path)
    assert batch["rewards"][:, -1].mean() == pytest.approx(len(LENGTHS) / (sum(LENGTHS) + len(LENGTHS)))
