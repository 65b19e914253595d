"""Every array of every file and group is used or named, and the formats of arrays are read as their writers mean."""

import json

import h5py
import numpy as np
import oracle
import pytest
import writers
from episodes import everything, make_episodes, refused

from rl_prep import RlPrepError, Transitions, Windows, fetch
from rl_prep.disk.manifest import read_manifest
from rl_prep.sources.files.npz import open_npz

EPISODE = {"obs": np.arange(8.0).reshape(4, 2), "action": np.array([1, 2, 3])}


def opened(path, **options):
    """The store's description, and the arrays that it leaves out."""
    manifest = read_manifest(fetch(path, path.with_name(f"{path.name}-store"), **options))
    return manifest.store, {name for entry in manifest.left_out if entry.kind == "array" for name in entry.names}


@pytest.mark.parametrize("suffix", ["npz", "h5"])
def test_odd_arrays_are_named_whichever_file_has_them(suffix, tmp_path):
    writers.save_arrays(tmp_path / f"episode_0.{suffix}", EPISODE | {"seed": 3, "nothing": np.zeros(0), "fps": 25})
    writers.save_arrays(tmp_path / f"episode_1.{suffix}", EPISODE | {"limits": np.full(7, 0.5)})
    source, left = opened(tmp_path)
    assert left == {"seed", "nothing", "limits"}
    assert source.fps == 25


@pytest.mark.parametrize("having", [0, 1])
def test_a_column_of_one_file_counts_in_any_order(having, tmp_path, said):
    def write(folder, extra):
        for number in (0, 1):
            writers.save_arrays(
                tmp_path / folder / f"episode_{number}.npz", EPISODE | (extra if number == having else {})
            )
        return tmp_path / folder

    store = fetch(write("flag", {"terminated": [False, False, True], "speed": np.ones(4)}), tmp_path / "store")
    assert everything(store, Transitions())["terminals"].nonzero().flatten().tolist() == [3 * having + 2]
    assert "'terminated' is missing from" in said() and "speed" in said()
    for name, array in (("reward", np.ones(3)), ("image", np.zeros((4, 8, 8, 3), np.uint8))):
        with refused(RlPrepError, match=rf"episode_{1 - having}\.npz.* no '{name}'.*--column"):
            fetch(write(name, {name: array}), tmp_path / "other")


def test_arrays_outside_the_groups_and_in_later_groups_are_named(tmp_path):
    source = writers.write_minari(tmp_path, make_episodes())
    with h5py.File(source / "data/main_data.hdf5", "a") as file:
        file.update({"stats/mean": [1.0], "episode_4/seed": 1, "elsewhere": h5py.ExternalLink("gone.h5", "/")})
        file.create_group("episode_2/infos")
    assert opened(source)[1] == {"stats/mean", "seed", "elsewhere"}


def test_a_first_episode_without_steps_does_not_hide_the_actions(tmp_path):
    writers.save_arrays(tmp_path / "source/episode_0.npz", {"obs": np.zeros((1, 2)), "action": np.zeros(0, int)})
    writers.save_arrays(tmp_path / "source/episode_1.npz", EPISODE)
    assert everything(fetch(tmp_path / "source", tmp_path / "store"), Transitions())["actions"].tolist() == [1, 2, 3]


def test_numbered_files_with_end_flags_keep_their_numbers(tmp_path):
    for number in (1, 2, 3):
        arrays = {"observations": np.full((3, 2), float(number)), "actions": [0, 1, 2], "dones": [0, 0, 1]}
        writers.save_arrays(tmp_path / f"source/episode_{number}.npz", arrays)
    batch = everything(fetch(tmp_path / "source", tmp_path / "one", episodes=1, alignment="from"), Transitions())
    assert set(batch["episode"].tolist()) == set(batch["observations"].flatten().tolist()) == {1}
    writers.save_arrays(tmp_path / "source/episode_3.npz", arrays | {"dones": [1, 0, 1]})
    batch = everything(fetch(tmp_path / "source", tmp_path / "all", alignment="from"), Windows(context=0))
    assert batch["episode"].tolist() == [0, 0, 0, 1, 1, 1, 2, 3, 3]


def test_some_episodes_download_only_their_files(tmp_path, hub):
    hub.publish("lab/set", writers.write_npz(tmp_path / "source", make_episodes()))
    fetch("lab/set", tmp_path / "store", episodes=3)
    assert sorted(hub.downloads) == ["episode_0.npz", "episode_3.npz"]


@pytest.fixture
def low_dim(tmp_path):
    arrays = {"mask/train": [b"demo_0", b"demo_2"], "mask/valid": [b"demo_1"]}
    for demo in range(3):
        steps = 10.0 * demo + np.arange(4)
        own = {"actions": np.ones((3, 7)), "states": np.zeros((3, 32))}
        for prefix, rows in (("obs", steps[:-1]), ("next_obs", steps[1:])):
            own |= {f"{prefix}/robot": np.stack([-rows, rows], 1), f"{prefix}/object": rows + 100}
        arrays |= {f"data/demo_{demo}/{name}": array for name, array in own.items()}
    with h5py.File(writers.save_hdf5(tmp_path / "low_dim.hdf5", arrays), "a") as file:
        file["data"].attrs["env_args"] = json.dumps({"env_kwargs": {"control_freq": 20}})
    return tmp_path / "low_dim.hdf5"


@pytest.mark.parametrize(("split", "demos"), [(None, [0, 1, 2]), ("train", [0, 2]), ("valid", [1])])
def test_robomimic_observes_obs_and_splits_by_mask(low_dim, split, demos, tmp_path, said):
    batch = everything(fetch(low_dim, tmp_path / "store", split=split), Transitions())
    steps = [10 * demo + step for demo in demos for step in range(3)]
    assert batch["episode"].tolist() == [step // 10 for step in steps]
    assert batch["observations"].tolist() == [[step + 100, -step, step] for step in steps]
    assert batch["next_observations"].tolist() == [[step + 101, -step - 1, step + 1] for step in steps]
    assert ("--split chooses one of: train, valid" in said()) == (split is None)


def test_robomimic_states_its_rate_and_its_splits(low_dim):
    source, left = opened(low_dim)
    assert (source.fps, left) == (20, set())
    with refused(RlPrepError, match="--split one of: train, valid"):
        opened(low_dim, split="test")


def test_a_minari_episode_without_its_last_state_is_named(tmp_path, said):
    source = writers.write_minari(tmp_path / "source", make_episodes())
    with h5py.File(source / "data/main_data.hdf5", "a") as file:
        for name in ("episode_3/observations/observation", "episode_3/observations/pixels"):
            file[name] = file.pop(name)[:-1]
    fetch(source, tmp_path / "store")
    assert "as many observations as actions in 1 episode (3)" in said()


def test_aloha_and_maniskill_go_by_their_names(tmp_path, said):
    episodes = make_episodes()
    store = fetch(writers.write_aloha(tmp_path / "aloha", episodes), tmp_path / "store", colors="rgb")
    oracle.check(everything(store, Windows(context=1)), oracle.windows(episodes, "last", 1), without=["rewards"])
    assert "Format: ALOHA" in said() and "compress_len" in said()
    fetch(writers.write_maniskill(tmp_path / "mani", episodes), tmp_path / "other")
    assert "Format: ManiSkill" in said()


@pytest.mark.parametrize(("terminals", "inner"), [([0, 1, 1, 0, 1, 1], True), ([0, 0, 1, 0, 0, 1], False)])
def test_terminals_in_runs_count_inside_their_episodes(terminals, inner, tmp_path):
    arrays = {
        "observations": np.ones((6, 2)),
        "actions": np.ones(6),
        "rewards": np.ones(6),
        "timeouts": [0, 0, 0, 1, 0, 0],
    }
    source, _ = opened(writers.save_hdf5(tmp_path / "maze.h5", arrays | {"terminals": terminals}))
    assert ("terminal" in source.roles) == inner


def test_npz_arrays_of_any_order_are_read_and_records_are_not(tmp_path):
    arrays = {"big": np.arange(6, dtype=">i2").reshape(3, 2), "text": np.array(["é", "bc"]), "turned": np.eye(2, 3).T}
    np.savez(tmp_path / "a.npz", **arrays, records=np.zeros(2, [("shape", "f4")]))
    with open_npz(tmp_path / "a.npz", "a.npz") as (found, unread, _):
        read = {name: array[:].tolist() for name, array in found.items()}
    assert read == {name: array.tolist() for name, array in arrays.items()}
    assert list(unread) == ["records"]


def test_hdf5_is_read_without_a_lock(tmp_path):
    fcntl = pytest.importorskip("fcntl")
    source = writers.write_d4rl(tmp_path / "source", make_episodes())
    with open(source, "rb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert len(everything(fetch(source, tmp_path / "store"), Transitions())["actions"]) == 27
