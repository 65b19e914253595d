"""What videos and numbered pictures do alike with the tables beside them."""

import numpy as np
import pytest
from episodes import encode, everything, frame, read_off, refused
from walks import make_walks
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
    monkeypatch.setattr("rl_prep.sources.files.views.BATCH_BYTES", 32)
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
    store = get(source, alignment="from")
    assert values(store, "mouse.dy") == [2, 3] and values(store, "mouse.wheel.up") == [1, 0]
    assert [column(store, "mouse.dx").texts[code] for code in values(store, "mouse.dx")] == ["1.5", "far"]


def shown_with(store):
    """The step that each transition's frame shows, and its action."""
    batch = everything(store, Transitions())
    return [
        (step, action)
        for (_, step), action in zip(read_off(batch["observations"]), batch["actions"].tolist(), strict=True)
    ]


@both
def test_the_data_beside_footage_may_show_into(film, source):
    (walk,) = make_walks(lengths=[90])
    film(source / "run", 0, 90)
    save_rows(
        source / "run.csv",
        [
            {"state": own.tolist(), "action": act.tolist()}
            for own, act in zip(walk.states[1:], walk.actions, strict=True)
        ],
    )
    assert shown_with(get(source))[0] == (0, walk.actions[1].tolist())


@both
def test_a_lost_row_shifts_no_other(film, source):
    film(source / "run", 0, 8)
    save_rows(source / "run.csv", [{"time": step / 30, "action": step} for step in range(8) if step != 3])
    with refused(RlPrepError, match=r"(?s)has a gap after its first 3 rows.*--set gaps=end"):
        get(source, alignment="from")
    assert shown_with(get(source, alignment="from", set="gaps=end")) == [(step, step) for step in (0, 1, 4, 5, 6)]


def test_rows_go_with_the_pictures_of_their_numbers(source):
    film_pictures(source / "run", 0, 5)
    save_rows(source / "run.csv", [{"frame_id": step, "action": step} for step in range(1, 5)])
    batch = everything(get(source), Transitions())
    assert [step for _, step in read_off(batch["next_observations"])] == batch["actions"].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("film", "line", "names"),
    [(film_pictures, "run/{0}.png {1}", "image,action"), (film_video, "{0},{1}", "step,action")],
)
def test_a_text_file_that_could_be_the_actions_is_a_question(film, line, names, source):
    film(source / "run", 0, 4)
    save(source / "run.txt", "".join(line.format(step, step + 5) + "\n" for step in range(4)))
    with refused(RlPrepError, match=r"(?s)run\.txt could be the actions.*--names \w+,action.*--ignore"):
        get(source)
    assert shown_with(get(source, names=names, alignment="from")) == [(0, 5), (1, 6), (2, 7)]


@both
def test_whole_numbers_written_as_text_are_integer_actions(film, source):
    film(source / "run", 0, 3)
    save_rows(source / "run.json", {"action": ["1", "2"]})
    assert shown_with(store := get(source)) == [(0, 1), (1, 2)] and EpisodeDataset(store).num_actions == 3
