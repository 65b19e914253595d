"""One set of episodes gives the same batches in every format, and each format's traps are avoided."""

import numpy as np
import oracle
import pytest
import writers
from episodes import EXAMPLES, encode, everything, make_episodes, read_off, refused
from every_format import FORMATS, UNSTATED

from rl_prep import Critic, EpisodeDataset, Goals, RlPrepError, Transitions, Windows, fetch
from rl_prep.disk.manifest import read_manifest


@pytest.mark.parametrize("place", ["disk", "hub"])
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_gives_the_same_batches(format, place, tmp_path, hub):
    (write, lacks), episodes = FORMATS[format], make_episodes()
    source = write(tmp_path / "source", episodes)
    hub.publish("lab/set", tmp_path / "source")
    store = fetch(source if place == "disk" else "lab/set", tmp_path / "store", **UNSTATED.get(format, {}))
    for actions in ("into", "from"):
        oracle.check(
            everything(store, Windows(context=3, actions=actions)), oracle.windows(episodes, lacks, 3, actions=actions)
        )
    oracle.check(everything(store, Critic(labels="ramp", oversample=False)), oracle.critic(episodes, lacks, "ramp"))
    oracle.check(everything(store, Transitions(n_step=2)), oracle.transitions(episodes, lacks, 2))
    goals = everything(store, Goals(mix={"final": 1}))
    assert read_off(goals["goals"]) == [
        [id, episodes[id].steps - (lacks == "last")] for id in goals["episode"].tolist()
    ]
    assert EpisodeDataset(store).num_actions == 8


@pytest.mark.parametrize("format", FORMATS)
def test_a_plan_that_is_given_back_changes_nothing(format, tmp_path):
    source, options = FORMATS[format][0](tmp_path / "source", make_episodes()), UNSTATED.get(format, {})
    (tmp_path / "plan.toml").write_text(fetch(source, plan=True, **options))
    stores = (
        fetch(source, tmp_path / "guessed", **options),
        fetch(source, tmp_path / "told", mapping=tmp_path / "plan.toml"),
    )
    assert len({read_manifest(store).store.fingerprint for store in stores}) == 1


@pytest.mark.parametrize("format", FORMATS)
def test_a_subset_keeps_its_ids(format, tmp_path):
    (write, lacks), episodes = FORMATS[format], make_episodes()
    options = {"episodes": "2,4-9", "max_episodes": 2, **UNSTATED.get(format, {})}
    store = fetch(write(tmp_path / "source", episodes), tmp_path / "store", **options)
    oracle.check(everything(store, Windows(context=1)), oracle.windows([episodes[2], episodes[4]], lacks, 1))


def test_ogbench_terminals_are_timeouts_and_its_last_action_is_a_filler(tmp_path):
    episodes = make_episodes()
    store = fetch(writers.write_ogbench(tmp_path / "source", episodes), tmp_path / "store")
    for episode in episodes:
        episode.terminal = False
    batch = everything(store, Transitions())
    oracle.check(batch, oracle.transitions(episodes, None), without=["rewards"])
    assert "rewards" not in batch
    assert EpisodeDataset(store).num_actions == 8


def test_d4rl_without_timeouts_is_cut_where_the_states_jump(tmp_path):
    episodes = make_episodes()
    arrays = writers.flat_arrays(episodes, "states")
    del arrays["timeouts"]
    batch = everything(fetch(writers.save_hdf5(tmp_path / "flat.h5", arrays), tmp_path / "store"), Transitions())
    oracle.check(batch, oracle.transitions(episodes, None))


def test_next_observations_made_by_shifting_are_not_last_states(tmp_path, said):
    episodes = make_episodes()
    arrays = writers.flat_arrays(episodes)
    arrays["next_observations"] = np.roll(arrays["observations"], -1, 0)
    store = fetch(writers.save_hdf5(tmp_path / "flat.h5", arrays), tmp_path / "store")
    oracle.check(everything(store, Transitions()), oracle.transitions(episodes, "last"))
    assert "only repeats the next episode's start" in said()


def test_a_file_that_the_caller_has_open_can_be_fetched(tmp_path):
    source = writers.write_d4rl(tmp_path, make_episodes())
    with writers.h5py.File(source) as file:
        assert len(EpisodeDataset(fetch(source, tmp_path / "store"), Transitions())) == len(file["actions"])


def test_antmaze_terminals_do_not_cut_episodes(tmp_path, caplog):
    arrays = {"observations": np.arange(8.0)[:, None], "actions": np.zeros((8, 2)), "rewards": np.zeros(8)}
    arrays |= {
        "terminals": np.array([0, 1, 1, 0, 0, 0, 1, 1], bool),
        "timeouts": np.array([0, 0, 0, 1, 0, 0, 0, 1], bool),
    }
    store = fetch(writers.save_hdf5(tmp_path / "maze.hdf5", arrays), tmp_path / "store")
    batch = everything(store, Transitions())
    assert batch["episode"].tolist() == [0, 0, 0, 1, 1, 1, 1]
    assert batch["terminals"].tolist() == [False, True, True, False, False, True, True]
    assert (batch["discounts"] == 0).tolist() == batch["terminals"].tolist()
    three = everything(store, Transitions(n_step=3, gamma=0.5))
    assert three["next_observations"][:, 0].tolist() == [2, 2, 3, 7, 7, 7, 0] and not three["discounts"].any()
    assert "come in runs" in caplog.text


@pytest.mark.parametrize("timeouts", [[], [9]])
def test_an_episode_of_one_step_is_no_run_of_terminals(tmp_path, timeouts, caplog):
    arrays = {"observations": np.arange(12.0)[:, None], "actions": np.zeros((12, 2)), "rewards": np.zeros(12)}
    arrays |= {"terminals": np.isin(range(12), [2, 3, 6, 11]), "timeouts": np.isin(range(12), timeouts)}
    store = fetch(writers.save_hdf5(tmp_path / "short.hdf5", arrays), tmp_path / "store")
    starts = everything(store, Windows(context=0))["step"] == 0
    assert starts.nonzero().flatten().tolist() == [0, 3, 4, 7, *(row + 1 for row in timeouts)]
    assert "come in runs" not in caplog.text


def test_jat_keeps_four_stacked_frames_and_other_rgba_becomes_rgb(tmp_path):
    stack = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 4), np.uint8)
    for name, channels in (("image_observations", 4), ("images", 3)):
        row = {
            name: [{"bytes": encode(frame)} for frame in stack],
            "discrete_actions": [0, 1, 2],
            "rewards": [0.0, 0, 1],
        }
        store = fetch(writers.save_table(tmp_path / f"{name}.parquet", [row]), tmp_path / name)
        assert (
            everything(store, Windows(context=0))["pixel_values"][:, 0].tolist()
            == stack.transpose(0, 3, 1, 2)[:, :channels].tolist()
        )


def test_decision_transformer_rows_without_frames(tmp_path):
    episodes = make_episodes((1, 3, 4))
    rows = [
        {
            "observations": e.states[:-1].tolist(),
            "actions": [[a] for a in e.actions],
            "rewards": e.rewards,
            "dones": e.flags(True).tolist(),
        }
        for e in episodes
    ]
    batch = everything(fetch(writers.save_table(tmp_path / "dt.parquet", rows), tmp_path / "store"), Transitions())
    expected = oracle.transitions(episodes, "last")
    oracle.check(batch, [step | ({"next_observations": [0, 0]} if step["terminals"] else {}) for step in expected])


def test_crafter_fillers_are_no_events_and_no_observations(crafter):
    files = [np.load(file) for file in sorted((EXAMPLES / "crafter").iterdir())]
    for recipe, count in [
        (Critic(oversample=False), sum((file["reward"] > 0).sum() for file in files)),
        *(
            (
                Critic(target=name, when="increase", oversample=False),
                sum((np.diff(file[name][1:]) > 0).sum() for file in files),
            )
            for name in ("ainventory_wood", "ainventory_health")
        ),
    ]:
        assert everything(crafter, recipe)["labels"].sum() == count > 0
    positions = everything(crafter, Critic(obs="player_pos", oversample=False))
    assert positions["observations"].tolist() == np.concatenate([file["player_pos"][1:] for file in files]).tolist()
    assert positions["step"][0] == 1
    frames = everything(crafter, Windows(context=0))["pixel_values"][:, 0].permute(0, 2, 3, 1)
    assert np.array_equal(frames, np.concatenate([file["image"] for file in files]))


def test_one_hot_actions_can_be_kept(tmp_path):
    store = fetch(
        writers.write_dreamer(tmp_path / "source", make_episodes()), tmp_path / "store", column={"action": "action"}
    )
    assert everything(store, Transitions())["actions"].shape[1:] == (8,)


def test_a_stated_length_that_disagrees_names_the_episode(tmp_path):
    source = writers.write_minari(tmp_path / "source", make_episodes())
    with writers.h5py.File(source / "data/main_data.hdf5", "a") as file:
        file["episode_3"].attrs["total_steps"] = 9
    with pytest.raises(RlPrepError, match="episode 3 is stated to have 9 steps, but has 3"):
        fetch(source, tmp_path / "store")


def test_many_minari_sets_are_listed_and_one_is_chosen(tmp_path, hub):
    for name in ("hopper/medium-v0", "hopper/expert-v0"):
        writers.write_minari(tmp_path / "source" / name, make_episodes((2, 3) if "medium" in name else (9,)))
    hub.publish("farama/mujoco", tmp_path / "source")
    with refused(RlPrepError, match="--subdir: hopper/expert-v0, hopper/medium-v0"):
        fetch("farama/mujoco", tmp_path / "store")
    assert len(EpisodeDataset(fetch("farama/mujoco", tmp_path / "store", subdir="hopper/medium-v0"))) == 7
    assert hub.downloads == ["hopper/medium-v0/data/main_data.hdf5"]


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("meta_data/info.json", "LeRobot v1"),
        ("1.0.0/set-train.tfrecord-00000-of-00001", "RLDS"),
        ("set.py", "refs/convert/parquet"),
        ("buffer.pkl", "pickles"),
        ("notes.docx", r"notes\.docx"),
    ],
)
def test_other_layouts_are_refused_by_name(file, message, tmp_path):
    (path := tmp_path / "source" / file).parent.mkdir(parents=True)
    path.write_text("{}")
    with pytest.raises(RlPrepError, match=message):
        fetch(tmp_path / "source", tmp_path / "store")


def test_overlapping_windows_and_dreamer_chunks_are_refused_by_name(tmp_path):
    row = {
        "episode_id": 0,
        "step_id": 0,
        "images": [encode(frame) for frame in make_episodes()[0].frames],
        "actions": [0] * 7,
    }
    with pytest.raises(RlPrepError, match="ViZDoom-Deathmatch-PPO"):
        fetch(writers.save_table(tmp_path / "windows.parquet", [row]), tmp_path / "store")
    np.savez(tmp_path / "chunk.npz", stepid=np.zeros((4, 20), np.uint8), action=np.zeros(4))
    with pytest.raises(RlPrepError, match="DreamerV3"):
        fetch(tmp_path / "chunk.npz", tmp_path / "store")
