"""What videos and numbered pictures do alike with the tables beside them."""

import numpy as np
import pytest
from episodes import encode, everything, frame, read_off
from writers_pictures import save
from writers_video import save_rows, save_video

from rl_prep import EpisodeDataset, RlPrepError, Transitions, fetch
from rl_prep.disk.manifest import read_manifest


def film_video(path, episode, frames):
    save_video(path.with_suffix(".mp4"), np.stack([frame(episode, step) for step in range(frames)]))


def film_pictures(path, episode, frames):
    for step in range(frames):
        save(path / f"{step}.png", encode(frame(episode, step)))


both = pytest.mark.parametrize("film", [film_video, film_pictures])


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


def get(source, **options):
    return fetch(source, source.parent / "store", overwrite=True, **options)


def column(store, name):
    return next(column for column in read_manifest(store).store.columns if column.name == name)


def values(store, name):
    return np.load(store / column(store, name).files[0].file).tolist()


@both
@pytest.mark.parametrize("suffix", ["jsonl", "json"])
def test_keys_become_multi_hot_with_one_order_for_all_episodes_and_splits(film, suffix, source):
    held = {"train/run_0": [[], ["w", "a"], ["w"]], "train/run_1": [["space"], []], "test/run_2": [["e"], []]}
    for episode, (name, keys) in enumerate(held.items()):
        film(source / name, episode, len(keys) + 1)
        rows = [{"keys": own, "dx": 0.5} for own in keys]
        save_rows(source / f"{name}.{suffix}", rows if suffix == "jsonl" else {"steps": rows})
    store = get(source, column="action=keys,dx", episodes="0")
    assert column(store, "keys+dx").dimensions == ("a", "e", "space", "w", "dx")
    actions = everything(store, Transitions())["actions"].tolist()
    assert actions == [[0, 0, 0, 0, 0.5], [1, 0, 0, 1, 0.5], [0, 0, 0, 1, 0.5]]


@both
def test_a_documents_text_is_the_task_and_texts_for_each_step_are_kept(film, source):
    for episode, task in enumerate(["push", "lift"]):
        film(source / f"run_{episode}", episode, 3)
        document = {"instruction": task, "level": 7 + episode, "reward": 9.0, "action": [[1], [2]], "say": ["a", "b"]}
        save_rows(source / f"run_{episode}.json", document)
    store = get(source)
    assert EpisodeDataset(store).texts["task_index"] == ("lift", "push")
    assert values(store, "task_index") == [1, 1, 1, 0, 0, 0] and values(store, "level") == [7, 7, 7, 8, 8, 8]
    assert [entry.names for entry in read_manifest(store).left_out] == [["reward"]]
    for episode in range(2):
        save_rows(source / f"run_{episode}.json", {"instruction": ["reach", "pull"], "action": [[1], [2]]})
    store = get(source)
    assert [column(store, "instruction").texts[code] for code in values(store, "instruction")[:2]] == ["reach", "pull"]


@both
def test_a_long_document_is_read_in_blocks(film, source, monkeypatch):
    monkeypatch.setattr("rl_prep.sources.readers.footage.reader._BLOCK_ROWS", 2)
    film(source / "run_0", 0, 5)
    save_rows(source / "run_0.json", {"action": [[1], [2], [3], [4]], "state": [5, 6, 7, 8, 9], "t": [0, 1, 2, 3]})
    batch = everything(get(source), Transitions(obs="state"))
    assert batch["actions"].flatten().tolist() == [1, 2, 3, 4]
    assert batch["next_observations"].flatten().tolist() == [6, 7, 8, 9]


def check_arrays(store):
    batch = everything(store, Transitions())
    assert batch["actions"].tolist() == [3, 4, 13, 14] and batch["rewards"].tolist() == [0, 0.5, 1, 0.5]
    assert read_off(batch["next_observations"]) == [[0, 1], [0, 2], [1, 1], [1, 2]]


def test_an_npz_file_beside_each_video(source):
    for episode in range(2):
        film_video(source / f"run_{episode}", episode, 3)
        np.savez(source / f"run_{episode}.npz", actions=np.array([3, 4]) + 10 * episode, rewards=[episode, 0.5])
    check_arrays(get(source))


def test_npy_files_beside_pictures(source):
    for episode in range(2):
        film_pictures(source / f"run_{episode}", episode, 3)
        np.save(source / f"run_{episode}/actions.npy", np.array([3, 4]) + 10 * episode)
        np.save(source / f"run_{episode}/rewards.npy", [episode, 0.5])
        np.save(source / f"run_{episode}/calibration.npy", np.eye(3))
    check_arrays(get(source))
    np.save(source / "run_1/actions.npy", [1])
    with pytest.raises(RlPrepError, match=r"run_1 has 3 pictures, but run_1/actions\.npy has 1 step"):
        get(source)


@pytest.mark.parametrize("in_a_document", [False, True])
def test_a_nested_field_of_mixed_types_leaves_its_neighbours_alone(in_a_document, source):
    mice = [{"dx": 1.5, "dy": 2, "wheel": {"up": 1}}, {"dx": "far", "dy": 3, "wheel": {"up": 0}}]
    rows = [{"action": 1, "mouse": mouse} for mouse in mice]
    film_pictures(source / "run", 0, 2)
    save_rows(source / ("run.json" if in_a_document else "run.jsonl"), {"steps": rows} if in_a_document else rows)
    store = get(source)
    assert values(store, "mouse.dy") == [2, 3] and values(store, "mouse.wheel.up") == [1, 0]
    assert [column(store, "mouse.dx").texts[code] for code in values(store, "mouse.dx")] == ["1.5", "far"]
