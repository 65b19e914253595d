"""Writers that are known by their columns or attributes are read by their own conventions, with no option."""

import json

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from episodes import encode, everything, frame, refused
from PIL import Image
from walks import end_to_end, make_walks, transitions_of, true_transitions
from writers import save_arrays, save_hdf5
from writers_video import save_rows

from rl_prep import Chunks, EpisodeDataset, RlPrepError, Transitions, Windows, build, fetch, shard
from rl_prep.disk.manifest import read_manifest


def steps_of(store, *keys):
    batch = everything(store, Transitions())
    return list(zip(*(batch[key].flatten().tolist() for key in keys), strict=True))


def test_d3rlpy_1_ends_its_episodes_apart_from_its_tasks(tmp_path):
    arrays = {"observations": [0.0, 1, 2, 10, 11], "actions": [1, 2, 3, 4, 5], "rewards": np.ones(5)}
    source = save_hdf5(tmp_path / "a.h5", arrays | {"terminals": [0, 0, 0, 0, 1], "episode_terminals": [0, 0, 1, 0, 1]})
    found = steps_of(fetch(source, tmp_path / "store"), "episode", "observations", "actions", "terminals")
    assert found == [(0, 0, 1, False), (0, 1, 2, False), (1, 10, 4, False), (1, 11, 5, True)]


def test_d3rlpy_2_numbers_its_arrays(tmp_path):
    arrays = {"num_episodes": 3}
    for number, (rows, terminated) in enumerate([(3, True), (3, False), (2, True)]):
        own = {"observations": 10.0 * number + np.arange(rows), "actions": np.arange(rows), "rewards": np.ones(rows)}
        arrays |= {f"{name}_{number}": values for name, values in (own | {"terminated": terminated}).items()}
    found = steps_of(
        fetch(save_hdf5(tmp_path / "a.h5", arrays), tmp_path / "store"), "observations", "actions", "terminals"
    )
    assert found == [(0, 0, 0), (1, 1, 0), (2, 2, 1), (10, 0, 0), (11, 1, 0), (20, 0, 0), (21, 1, 1)]


def test_rllib_episodes_share_lines_and_go_on_across_files(tmp_path):
    def batch(ids, obs, dones):
        following = [[value + 1] for value in obs]
        return {
            "eps_id": ids,
            "obs": [[value] for value in obs],
            "new_obs": following,
            "actions": [1] * len(ids),
            "rewards": [1.0] * len(ids),
            "dones": dones,
        }

    save_rows(
        tmp_path / "source/output-0.jsonl",
        [batch([7, 7], [0.0, 1], [False] * 2), batch([7, 9], [2.0, 20], [True, False])],
    )
    save_rows(tmp_path / "source/output-1.jsonl", [batch([9], [21.0], [True])])
    found = steps_of(fetch(tmp_path / "source", tmp_path / "store"), "episode", "observations", "next_observations")
    assert found == [(7, 0, 1), (7, 1, 2), (7, 2, 3), (9, 20, 21), (9, 21, 22)]


def gradient(step):
    """Dark at the top, and with red and blue apart."""
    return (np.arange(0, 160, 10)[:, None, None] + np.broadcast_to([90, step, 0], (16, 32, 3))).astype(np.uint8)


def write_libero(path, task, width):
    arrays = {"obs/agentview_rgb": np.stack(list(map(gradient, range(3)))), "obs/ee_pos": [[1.0], [2], [3]]}
    arrays |= {"actions": [[5.0], [6], [7]], "rewards": [0, 0, 1], "dones": [0, 0, 1], "states": np.zeros((3, width))}
    with h5py.File(save_hdf5(path, {f"data/demo_0/{name}": own for name, own in arrays.items()}), "a") as file:
        file["data"].attrs["problem_info"] = json.dumps({"language_instruction": task})
        file["data"].attrs["macros_image_convention"] = "opengl"
    return path


def test_a_libero_suite(tmp_path, said):
    for task, width in (("open the drawer", 5), ("stack the bowls", 7)):
        write_libero(tmp_path / f"suite/{task}_demo.hdf5", task, width)
    store = fetch(tmp_path / "suite", tmp_path / "store")
    batch = everything(store, Transitions(obs="observations", keep="task_index"))
    assert batch["observations"].flatten().tolist() == [1, 2] * 2 and batch["actions"].flatten().tolist() == [6, 7] * 2
    assert batch["terminals"].tolist() == [False, True] * 2 and batch["task_index"].tolist() == [0, 0, 1, 1]
    assert EpisodeDataset(store).texts["task_index"] == ("open the drawer", "stack the bowls")
    assert "upside down" in said() and "Leaving out states" in said()
    for flip, rows in ((False, slice(None)), (True, slice(None, None, -1))):
        pixels = everything(fetch(tmp_path / "suite", tmp_path / str(flip), flip=flip), Windows(0))["pixel_values"]
        assert np.array_equal(pixels[1, 0].permute(1, 2, 0), gradient(1)[rows])


def write_aloha(path, **more):
    pictures = [np.frombuffer(encode(gradient(step)), np.uint8) for step in range(3)]
    arrays = {"observations/images/top": np.stack([np.pad(own, (0, 999 - len(own))) for own in pictures])}
    arrays |= {
        "observations/qpos": np.full((3, 14), 0.5),
        "observations/qvel": np.zeros((3, 14)),
        "action": np.ones((3, 14)),
    }
    return save_hdf5(path / "episode_0.hdf5", arrays | more)


def test_mobile_aloha_drives_its_base_too(tmp_path):
    store = fetch(write_aloha(tmp_path, base_action=np.full((3, 2), 2.0)), tmp_path / "store", colors="rgb")
    batch = everything(store, Chunks(horizon=1))
    assert batch["actions"][0, 0].tolist() == [1] * 14 + [2, 2]
    assert batch["observations"].unique().tolist() == [0.5]


def test_alohas_colors_are_asked_with_a_picture_of_both(tmp_path):
    with refused(RlPrepError, match=r"(?s)colors\.png.*--colors rgb.*--colors bgr"):
        fetch(source := write_aloha(tmp_path / "source"), tmp_path / "store")
    both = np.asarray(Image.open(next(tmp_path.rglob("colors.png"))))
    assert np.array_equal(both, np.hstack([gradient(0), gradient(0)[..., ::-1]]))
    store = fetch(source, tmp_path / "store", colors="bgr", flip=True)
    assert read_manifest(store).format_version == 3 and not list(tmp_path.rglob("colors.png"))
    for folder in (
        data := build(store, tmp_path / "set", Windows(0), val=0),
        shard(data, tmp_path / "compact", compact=True),
    ):
        assert np.array_equal(everything(folder)["pixel_values"][1, 0].permute(1, 2, 0), gradient(1)[::-1, :, ::-1])


@pytest.mark.parametrize(
    "space", [{"type": "MultiBinary", "n": [2, 3]}, {"type": "MultiDiscrete", "nvec": [[2] * 3] * 2}]
)
def test_minaris_tables_have_the_shapes_of_its_hdf5(space, tmp_path):
    (data := tmp_path / "source/data/0").mkdir(parents=True)
    spaces = {"observation_space": json.dumps(space), "action_space": json.dumps(space), "data_format": "parquet"}
    data.with_name("metadata.json").write_text(json.dumps(spaces))
    flat = pa.FixedSizeListArray.from_arrays(np.tile([0, 1, 1, 0, 0, 1], 3), 6)
    flags = {"terminations": [False] * 3, "truncations": [False] * 3}
    pq.write_table(
        pa.table({"observations": flat, "actions": flat, "rewards": [0.0] * 3, **flags}), data / "part-0.parquet"
    )
    batch = everything(fetch(tmp_path / "source", tmp_path / "store"), Transitions())
    assert batch["observations"].tolist() == batch["actions"].tolist() == [[[0, 1, 1], [0, 0, 1]]] * 2


@pytest.mark.parametrize(("file", "name"), [("observation.memmap", "TensorDict"), ("ep_start_end_ids.npy", "CALVIN")])
def test_layouts_that_are_not_read_are_refused_by_name(file, name, tmp_path):
    save_arrays(tmp_path / "source/episode_0000010.npz", {"rgb_static": frame(0, 0), "actions": np.zeros(7)})
    (tmp_path / "source/meta.json").write_text('{"shape": [5]}')
    (tmp_path / "source" / file).write_bytes(b"\0" * 8)
    with pytest.raises(RlPrepError, match=rf"(?s){name}.*rl_prep\.fetch\(episodes\(\)"):
        fetch(tmp_path / "source", tmp_path / "store")


def test_a_packed_observation_is_a_question(tmp_path):
    rows = [{"eps_id": 1, "obs": "BCJNGGhAmAAAAAAAAAC1", "actions": 1, "rewards": 0.0}] * 2
    with refused(RlPrepError, match=r"(?s)'obs' .* is text, perhaps a packed pickle.*--column state=obs"):
        fetch(save_rows(tmp_path / "a.jsonl", rows), tmp_path / "store")


WALKS = make_walks(3, [30, 22, 28, 17])
STEPS = end_to_end([walk.steps() | {"next": walk.states[1:]} for walk in WALKS])
STEPS |= {"alive": 1.0 - STEPS["terminated"], "done": STEPS["terminated"] | STEPS["truncated"]}
BUFFERS = {
    "Tianshou": "obs=obs act=action rew=reward terminated=terminated truncated=truncated done=done obs_next=next",
    "Spinning Up": "obs=obs obs2=next act=action rew=reward done=terminated",
    "TD3": "state=obs action=action next_state=next reward=reward not_done=alive",
    "jaxrl": "observations=obs actions=action rewards=reward masks=alive dones_float=done next_observations=next",
}


@pytest.mark.parametrize("writer", BUFFERS)
def test_replay_buffers_keep_their_ends_and_last_states(writer, tmp_path):
    arrays = {name: STEPS[own] for name, own in (pair.split("=") for pair in BUFFERS[writer].split())}
    assert transitions_of(fetch(save_hdf5(tmp_path / "a.h5", arrays), tmp_path / "store")) == true_transitions(WALKS)


def test_step_types_of_dm_env_start_the_episodes(tmp_path):
    episodes = [
        {
            "observation": walk.states,
            "action": np.insert(walk.actions, 0, 0, 0),
            "reward": np.insert(walk.rewards, 0, 0),
            "discount": np.append(np.ones(len(walk)), not walk.terminal),
            "step_type": np.array([0, *[1] * (len(walk) - 1), 2]),
        }
        for walk in WALKS
    ]
    store = fetch(save_hdf5(tmp_path / "a.h5", end_to_end(episodes)), tmp_path / "store")
    assert transitions_of(store) == true_transitions(WALKS)


@pytest.mark.parametrize("group", ["{}", "trajectory{}", "data/run {}"])
def test_groups_of_any_name_are_episodes(group, tmp_path):
    arrays = {
        f"{group.format(at)}/{name}": own
        for at, walk in enumerate(WALKS)
        for name, own in (walk.steps() | {"obs": walk.states}).items()
    }
    assert transitions_of(fetch(save_hdf5(tmp_path / "a.h5", arrays), tmp_path / "store")) == true_transitions(WALKS)


def as_objects(walk):
    return [{name: own[step].tolist() for name, own in walk.steps().items()} for step in range(len(walk))]


def test_rows_with_a_list_of_steps_are_episodes(tmp_path):
    source = save_rows(tmp_path / "a.jsonl", [{"steps": as_objects(walk)} for walk in WALKS])
    assert transitions_of(fetch(source, tmp_path / "store")) == true_transitions(WALKS, lacks="last")


def test_episodes_that_are_nested_too_deeply_give_no_store_of_the_rest(tmp_path):
    source = save_rows(tmp_path / "a.json", [{"seed": 1, "episodes": [{"steps": as_objects(walk)} for walk in WALKS]}])
    with pytest.raises(RlPrepError, match="episodes would be left out"):
        fetch(source, tmp_path / "store")


def test_two_robots_and_a_column_of_kinds_cut_no_episodes(tmp_path):
    arrays = {
        "obs": np.zeros((6, 1)),
        "step_type": [0, 0, 3, 0, 1, 0],
        "robot0/action": [1] * 6,
        "robot1/action": [2] * 6,
    }
    store = fetch(save_hdf5(tmp_path / "a.h5", arrays), tmp_path / "store")
    assert everything(store, Windows(context=0))["step"].tolist() == list(range(6))
