"""What releases 0.1 and 0.2 stored still opens, also where the same recipe now gives other values or is refused.

earlier/ was written by running this file as a script, first with release 0.2's package on the path (commit b9c9ed4),
and then with release 0.1's (a3d0e2f). Never write it from later code.
"""

import io
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import rl_prep
from rl_prep import Critic, EpisodeDataset, Goals, RlPrepError, Transitions, Windows, build, fetch, shard

FOLDER = Path(__file__).resolve().with_name("earlier")
STORE = FOLDER / "store"


def recipes(release):
    found = {
        "windows": Windows(context=1, stride=2, actions="from", obs="state", keep="stamp"),
        "critic": Critic(when="last", target="reward_seen", oversample=False),
        "transitions": Transitions(),
        "goals": Goals(mix="future=1", goal_key="state", obs="state"),
    }
    if release == 2:
        found["chunks"] = rl_prep.Chunks(2, stride=2, relative="0", keys="lerobot", scale={"action": "minmax"})
    return found


class Pickler(pickle.Pickler):
    """A dataset holds its folder's whole path, which differs in each checkout."""

    def persistent_id(self, value):
        return value.name if isinstance(value, Path) else None


class Unpickler(pickle.Unpickler):
    def persistent_load(self, name):
        return FOLDER / name


def stored(release):
    return Unpickler(io.BytesIO((FOLDER / f"release-{release}.pickle").read_bytes())).load()


def assert_holds(batch, expected):
    torch.testing.assert_close({key: batch[key] for key in expected}, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["windows", "critic", "transitions", "goals", "chunks"])
def test_a_folder_keeps_its_samples_also_in_new_shards(name, tmp_path):
    expected = stored(2)["batches"][name]
    assert_holds(EpisodeDataset(FOLDER / name)[:], expected)
    assert_holds(EpisodeDataset(shard(FOLDER / name, tmp_path / "shards", compact=True))[:], expected)


@pytest.mark.parametrize("release", [1, 2])
def test_pickled_recipes_and_datasets_open(release, said):
    found = stored(release)
    assert found["recipes"] == recipes(release)
    for name, dataset in found["datasets"].items():
        assert dataset.recipe == recipes(release)[name]
        expected = found["batches"][name]
        if name == "windows":  # nothing is refused here, so the pickle gives the right values
            expected = EpisodeDataset(STORE, recipes(release)[name])[:]
        assert_holds(pickle.loads(pickle.dumps(dataset))[:], expected)
    assert "pickled by an earlier release" in said()


@pytest.mark.parametrize("name", ["critic", "transitions", "chunks"])
def test_the_same_recipe_is_now_refused(name, tmp_path):
    for recipe in (recipes(2)[name], EpisodeDataset(FOLDER / name).recipe):
        with pytest.raises(RlPrepError):
            build(STORE, tmp_path / "set", pickle.loads(pickle.dumps(recipe)))


def test_a_folder_that_is_built_again_is_right(tmp_path):
    old = EpisodeDataset(FOLDER / "windows")
    new = EpisodeDataset(build(FOLDER / "windows", tmp_path / "set", old.recipe))
    assert (old[10]["rewards"].tolist(), new[10]["rewards"].tolist()) == ([0, 0], [0, 1])
    assert len(old[:]["stamp"][:, 1].unique()) == 1 and len(new[:]["stamp"][:, 1].unique()) == 12


def write_store():
    """Two episodes that time out with their only reward. The state is an angle that wraps, and a position."""
    steps = np.tile(np.arange(12), 2)
    angles, moves = (3 + 0.05 * np.stack([steps, steps + 1]) + np.pi) % (2 * np.pi) - np.pi, np.cos(np.arange(24.0))
    arrays = {
        "state": np.stack([angles[0], np.cumsum(moves) - moves], 1),
        "action": np.stack([angles[1], moves], 1),
        "reward": steps // 11.0,
        "reward_seen": steps % 2,
        "stamp": 1.7e9 + 0.1 * steps,
        "episode": np.arange(24) // 12,
    }
    with tempfile.TemporaryDirectory() as work:
        np.savez(Path(work, "steps.npz"), **arrays)
        fetch(Path(work, "steps.npz"), STORE, alignment="from")


if __name__ == "__main__":
    release = 2 if hasattr(rl_prep, "Chunks") else 1
    if release == 2:
        write_store()
        for name, recipe in recipes(2).items():
            build(STORE, FOLDER / name, recipe)
    datasets = {name: EpisodeDataset(STORE, recipe) for name, recipe in recipes(release).items()}
    batches = {name: dataset[:] for name, dataset in datasets.items()}
    with open(FOLDER / f"release-{release}.pickle", "wb") as file:
        Pickler(file).dump({"recipes": recipes(release), "datasets": datasets, "batches": batches})
