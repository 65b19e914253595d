"""RLDS: what the features and the flags mean."""

import json
import struct
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import oracle
import pytest
from episodes import encode, everything, frame, make_episodes, read_off, refused
from writers_rlds import encoded, example, field, image, record, rlds_episode, save_rlds, sequence, tensor

from rl_prep import EpisodeDataset, RlPrepError, Transitions, Windows, fetch
from rl_prep.disk.folder import Folder
from rl_prep.sets.store import open_store
from rl_prep.sources.formats import rlds

IMAGE = "steps/observation/image"


def episodes_with(extra, lengths=(2, 2)):
    return [rlds_episode(episode) | extra for episode in make_episodes(lengths)]


def fetched(tmp_path, episodes, features=None, **options):
    return fetch(save_rlds(tmp_path / "source", {"train": episodes}, features), tmp_path / "store", **options)


def stored(store):
    return open_store(Folder(store)).set


def column(store, name):
    found = stored(store)
    return found.columns[name].take(np.arange(found.episodes.stops[-1]))


def texts(store, name):
    words = EpisodeDataset(store).texts[name]
    return [words[code] for code in column(store, name)]


def test_pictures_keep_their_bytes_and_the_instruction_is_the_task(tmp_path):
    jpegs = [encode(frame(0, step), "JPEG") for step in range(3)]
    store = fetched(tmp_path, episodes_with({IMAGE: jpegs}))
    assert next(store.rglob("*.images")).read_bytes().startswith(b"".join(jpegs * 2))
    assert texts(store, "task_index") == ["stack the cups"] * 3 + ["öffne die Tür"] * 3


@pytest.mark.parametrize("key", ["steps/observation/natural_language_instruction", "episode_metadata/instruction"])
def test_the_instruction_is_found_in_other_places(key, tmp_path):
    episodes = episodes_with({key: ["push"] * (3 if key.startswith("steps") else 1)})
    store = fetched(tmp_path, episodes, {key: tensor("string"), "steps/language_instruction": None})
    assert texts(store, "task_index") == ["push"] * 6


def test_a_set_that_tfds_wrote(tmp_path, said):
    """tfds_tiny is from a GeneratorBasedBuilder of tensorflow-datasets 4.9.10, with two shards a split and no shuffle.

    It was given the made-up values below. The state is a float64 Tensor in zlib, the skill a ClassLabel, the reward a
    Scalar, the score an optional Tensor, the depth a uint16 Image, and the instruction int32 bytes padded with zeros.
    """
    for split, lengths in {"train": {0: 2, 1: 1, 2: 3}, "val": {3: 1, 4: 2}}.items():
        store = fetch(
            Path(__file__).with_name("tfds_tiny"), tmp_path / split, split=split, column="action=gripper,world_vector"
        )
        rows = [(episode, step) for episode, length in lengths.items() for step in range(length)]
        batch = everything(store, Windows(context=0, actions="from"))
        assert batch["pixel_values"][:, 0, :, 7, 7].tolist() == [[40 * e, 40 * step, 200] for e, step in rows]
        assert batch["actions"][:, 0].tolist() == [[step % 2, e, -step / 4] for e, step in rows]
        assert batch["rewards"].ravel().tolist() == [step == lengths[e] - 1 for e, step in rows]
        assert stored(store).episodes.terminal.tolist() == [e != 1 for e in lengths]
        assert column(store, "observation.state").tolist() == [[e, step / 3] for e, step in rows]
        assert column(store, "skill").tolist() == [step % 2 for _, step in rows]
        assert texts(store, "task_index") == [("push", "öffne")[e % 2] for e, _ in rows]
        assert texts(store, "episode_metadata.name") == [f"run {e}" for e, _ in rows]
        scores = [np.nan if e == 1 else e + 0.5 for e, _ in rows]
        np.testing.assert_array_equal(column(store, "episode_metadata.score"), scores)
    assert "'observation.depth' is read as millimetres" in said() and batch["depth"].dtype.is_floating_point


@pytest.mark.parametrize("codes", [[0, 1, 0], [104, 300, 0], [104, 255, 0]])
def test_integers_that_spell_no_text_are_no_task(codes, tmp_path):
    episodes = episodes_with({"steps/instruction": np.int32([codes] * 3)})
    store = fetched(tmp_path, episodes, {"steps/language_instruction": None})
    assert "task_index" not in stored(store).columns and column(store, "instruction").tolist() == [codes] * 6


def test_texts_that_look_like_numbers_stay_text(tmp_path):
    episodes = episodes_with({"episode_metadata/hash": ["12e4"]})
    episodes[1] |= {"steps/language_instruction": ["007"] * 3, "episode_metadata/hash": ["f3a0"]}
    store = fetched(tmp_path, episodes)
    assert texts(store, "task_index") == ["stack the cups"] * 3 + ["007"] * 3
    assert texts(store, "episode_metadata.hash") == ["12e4"] * 3 + ["f3a0"] * 3


def test_the_task_may_have_more_texts_than_other_columns_but_no_more_characters(tmp_path, said, monkeypatch):
    tasks = [f"task {number}" for number in range(10_001)]
    episode = {"steps/language_instruction": tasks, "steps/state": np.zeros(len(tasks), np.float32)}
    assert texts(fetched(tmp_path, [episode]), "task_index") == tasks
    assert "Leaving out language_instruction: it has more than 10,000" in said()
    monkeypatch.setattr("rl_prep.ingest.texts._MOST_CHARACTERS", 50_000)
    assert "task_index" not in stored(fetched(tmp_path, [episode], overwrite=True)).columns


def test_a_camera_does_not_read_the_whole_record_again(tmp_path, monkeypatch):
    reads, read = [], rlds.read_record
    monkeypatch.setattr(rlds, "read_record", lambda *given: reads.append(given[1]) or read(*given))
    wrist = [encode(frame(5, step)) for step in range(3)]
    store = fetched(tmp_path, episodes_with({"steps/observation/image_2": wrist}))
    assert len(reads) == 4  # the first record for its cameras and as a sample, and each for its steps
    batch = everything(store, Windows(context=0, obs="observation.image_2"))
    assert read_off(batch["pixel_values"][:, 0]) == [[5, 0], [5, 1], [5, 2]] * 2


@pytest.mark.parametrize("in_two_parts", [True, False])
def test_of_two_lists_with_one_key_the_last_counts(in_two_parts, tmp_path):
    (episode,) = episodes_with({}, [1])
    source = save_rlds(tmp_path / "source", {"train": [episode]})
    parts = [example(episode), example({IMAGE: [encode(frame(5, step)) for step in range(2)]})]
    payload = b"".join(parts) if in_two_parts else field(1, b"".join(part[3:] for part in parts))  # 3: tag and length
    next(source.glob("*.tfrecord*")).write_bytes(record(payload))
    batch = everything(fetch(source, tmp_path / "store"), Windows(context=0))
    assert read_off(batch["pixel_values"][:, 0]) == [[5, 0], [5, 1]]


def test_metadata_are_columns_for_where_and_ids_are_places(tmp_path):
    episodes = episodes_with({"episode_metadata/file_path": ["/logs/first.png"]}, [1, 1, 1, 1])
    store = fetched(tmp_path, [each | {"reward": np.float32([9]).reshape(())} for each in episodes])
    assert everything(store, Transitions(), where="first(episode_id) == 1")["episode"].tolist() == [2, 3]
    assert texts(store, "episode_metadata.file_path") == ["/logs/first.png"] * 8
    assert column(store, "episode_metadata.reward").tolist() == [9] * 8


def with_dict_action(**widths):
    """Each part's values are its width, plus a tenth for each place."""
    parts = {
        f"steps/action/{name}": np.tile(np.float32(size + np.arange(size) / 10), (3, 1))
        for name, size in widths.items()
    }
    (episode,) = episodes_with(parts, [2])
    del episode["steps/action"]
    return [episode]


@pytest.mark.parametrize(
    ("widths", "action"),
    [
        ({"actions": 2, "rel_actions_gripper": 3, "rel_actions_world": 4}, [4, 4.1, 4.2, 4.3]),
        (
            {"future/axis_angle_residual": 20, "future/target_close": 10, "future/xyz_residual": 30},
            [30, 30.1, 30.2, 20, 20.1, 20.2, 10],
        ),
        ({"open_gripper": 1, "rotation_delta": 2, "terminate_episode": 4, "world_vector": 3}, [3, 3.1, 3.2, 2, 2.1, 1]),
    ],
)
def test_a_known_dict_action_is_the_usual_one(widths, action, tmp_path):
    store = fetched(tmp_path, with_dict_action(**widths))
    assert everything(store, Transitions())["actions"][0].tolist() == pytest.approx(action)
    assert column(store, f"action.{next(iter(widths)).replace('/', '.')}").shape[1] == next(iter(widths.values()))


def test_any_other_dict_action_is_a_question(tmp_path):
    episodes = with_dict_action(grip=1, move=2)
    with refused(RlPrepError, match=r"(?s)action\.move: 2 values.*--column action=action\.grip,action\.move"):
        fetched(tmp_path, episodes)
    store = fetched(tmp_path, episodes, column="action=move,grip")
    assert everything(store, Transitions())["actions"][0].tolist() == pytest.approx([2, 2.1, 1])


@pytest.mark.parametrize(
    ("flags", "rewards", "has_last_action"),
    [
        pytest.param([0, 0, 0], [0, 0, 0], True, id="Bridge sets no flag"),
        pytest.param([0, 1, 1], [0, 1, 0], False, id="UR5 flags two rows"),
        pytest.param([0, 0, 1], [0, 0, 1], True, id="the last row is rewarded"),
        pytest.param([1, 0, 0], [1, 0, 2], True, id="a flag inside"),
    ],
)
def test_the_record_ends_the_episode_and_no_reward_is_lost(flags, rewards, has_last_action, tmp_path):
    steps = dict.fromkeys(["steps/is_last", "steps/is_terminal"], np.array(flags, bool))
    steps |= {
        "steps/reward": np.float32(rewards),
        "steps/action": np.array([1, 2, 3]),
        "steps/is_first": np.ones(3, bool),
    }
    store = fetched(tmp_path, episodes_with(steps))
    batch = everything(store, Windows(context=0, actions="from"))
    assert batch["episode"].tolist() == [0, 0, 0, 1, 1, 1]
    assert batch["actions"].ravel().tolist() == [1, 2, 3 * has_last_action] * 2
    assert batch["rewards"].ravel().tolist() == rewards * 2
    assert stored(store).episodes.terminal.tolist() == [bool(flags[-1])] * 2


@pytest.mark.parametrize("encoding", ["none", "bytes", "zlib"])
def test_tensors_of_every_type_keep_their_values(encoding, tmp_path):
    numbers = np.arange(12).reshape(3, 2, 2)
    arrays = {"bool": numbers % 3 == 0, "uint8": numbers * 23, "int16": -300 * numbers, "int64": numbers - 2**62}
    arrays |= {"float16": numbers / 8, "float64": numbers / (4 if encoding == "none" else 7)}
    arrays = {name: values.astype(name) for name, values in arrays.items()}
    arrays["uint64"] = numbers.astype(np.uint64) + np.uint64(2**63)
    lists = {f"steps/{name}": rows if encoding == "none" else encoded(rows, encoding) for name, rows in arrays.items()}
    features = {f"steps/{name}": tensor(name, 2, 2, encoding=encoding) for name in arrays}
    features["steps/int16"] = tensor("int16", -1, 2, encoding=encoding)
    store = fetched(tmp_path, episodes_with(lists), features)
    for name, values in arrays.items():
        assert column(store, name).tolist() == values.tolist() * 2, name


@pytest.mark.parametrize("encoding", ["none", "zlib", "strings"])
def test_frames_may_be_tensors(encoding, tmp_path, monkeypatch):
    monkeypatch.setattr("rl_prep.sources.files.tfds.example._PIECE_BYTES", 1001)
    episodes = make_episodes([1, 7])
    spell = {
        "none": np.asarray,
        "zlib": lambda rows: encoded(rows, "zlib"),
        "strings": lambda rows: [*map(encode, rows)],
    }
    declared = tensor("string") if encoding == "strings" else tensor("uint8", 16, 32, 3, encoding=encoding)
    records = [rlds_episode(episode) | {IMAGE: spell[encoding](episode.frames)} for episode in episodes]
    batch = everything(fetched(tmp_path, records, {IMAGE: declared}), Windows(context=0))
    assert np.array_equal(batch["pixel_values"][:, 0].permute(0, 2, 3, 1), np.concatenate([e.frames for e in episodes]))


def test_labels_nested_sequences_optional_values_and_unpacked_numbers(tmp_path, said):
    lists = {
        "steps/skill": np.array([2, 0, 1]),
        "steps/joints/ragged_flat_values": np.arange(6, dtype=np.float32),
        "steps/joints/ragged_row_lengths_0": np.array([2, 2, 2]),
        "steps/contacts/ragged_flat_values": np.arange(6),
        "steps/contacts/ragged_row_lengths_0": np.array([1, 0, 5]),
        "steps/speed": field(2, b"".join(struct.pack("<Bf", 13, value) for value in (0.5, 1, 2))),
        "steps/sound": np.arange(5),
        "steps/stray": np.arange(3),
        "episode_metadata/goal": [encode(frame(0, 0))],
        "episode_metadata/start": np.float32([1, 2]),
    }
    features = dict.fromkeys(key for key in lists if "ragged" in key or "stray" in key) | {
        "steps/skill": {"classLabel": {"numClasses": "3"}},
        "steps/joints": sequence(tensor("float32"), 2),
        "steps/contacts": sequence(tensor("int32")),
        "steps/speed": tensor("float32"),
        "steps/sound": {"audio": {}},
        "episode_metadata/start": sequence(tensor("float32")),
        "episode_metadata/score": {"tensor": {"dtype": "int32", "optional": True}},
    }
    episodes = episodes_with(lists)
    episodes[1]["episode_metadata/score"] = np.array(7)
    store = fetched(tmp_path, episodes, features)
    assert column(store, "skill").tolist() == [2, 0, 1] * 2
    assert column(store, "joints").tolist() == [[0, 1], [2, 3], [4, 5]] * 2
    assert column(store, "speed").tolist() == [0.5, 1, 2] * 2
    assert column(store, "episode_metadata.start").tolist() == [[1, 2]] * 6
    np.testing.assert_array_equal(column(store, "episode_metadata.score"), [np.nan] * 3 + [7] * 3)
    for left in (
        "contacts: it is absent, or not of one shape",
        "sound: a feature",
        "steps/stray: not in",
        "episode_metadata.goal: not one",
    ):
        assert f"Leaving out {left}" in said()


def test_the_features_of_early_versions_are_read(tmp_path):
    def node(kind, content):
        return {"type": f"tensorflow_datasets.core.features.{kind}", "content": content}

    episodes = make_episodes([2, 3])
    source = save_rlds(tmp_path / "source", {"train": [rlds_episode(episode) for episode in episodes]})
    kinds = {"action": "int64", "reward": "float32", "is_last": "bool", "is_terminal": "bool"}
    steps = {name: node("Tensor", {"shape": [], "dtype": dtype}) for name, dtype in kinds.items()}
    steps["observation"] = node("FeaturesDict", {"image": node("Image", {"shape": [None, None, 3], "dtype": "uint8"})})
    content = json.dumps({"feature": node("FeaturesDict", steps), "length": None})
    dataset = {"pythonClassName": "dataset_feature.Dataset", "jsonFeature": {"json": content}}
    (source / "features.json").write_text(json.dumps(node("FeaturesDict", {"features": {"steps": dataset}})))
    oracle.check(everything(fetch(source, tmp_path / "store"), Transitions()), oracle.transitions(episodes, None))


def test_float_and_empty_pictures_are_no_cameras(tmp_path, said):
    depth = encode(np.ones((4, 4), np.float32).view(np.uint8).reshape(4, 4, 4))
    lists = {"steps/observation/depth": [depth] * 3, "steps/observation/wrist": [b""] * 3}
    store = fetched(tmp_path, episodes_with(lists), {"steps/observation/depth": image("float32", 1)})
    assert list(stored(store).cameras) == ["observation.image"]
    assert "observation.depth: pictures of float32 are not read" in said()
    assert "observation.wrist: empty" in said()


@pytest.mark.parametrize(("episode", "step"), [(0, 0), (1, 0), (1, 2)])
def test_a_picture_that_is_empty_only_somewhere_is_named(episode, step, tmp_path):
    episodes = [each | {"steps/observation/wrist": list(each[IMAGE])} for each in episodes_with({})]
    episodes[episode]["steps/observation/wrist"][step] = b""
    with pytest.raises(RlPrepError, match=rf"episode {episode}\b.*step {step}"):
        fetched(tmp_path, episodes)
    assert len(EpisodeDataset(fetched(tmp_path, episodes, camera=["image"], overwrite=True))) == 6


def test_an_episode_without_steps_is_left_out(tmp_path, said):
    episodes = episodes_with({}, [1, 1])
    episodes.append({key: values[:0] if key.startswith("steps") else values for key, values in episodes[0].items()})
    store = fetched(tmp_path, episodes[:1] + episodes[::-1])
    assert read_off(everything(store, Windows(context=0))["pixel_values"][::2, 0]) == [[0, 0], [1, 0], [0, 0]]
    assert "record 2 (episode 1) has no steps" in said()


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ({"steps/observation/state": np.zeros((6, 2), np.float32)}, "state has 12 values, where 3 steps need 6"),
        ({IMAGE: [encode(frame(0, 0))] * 2}, "image has 2 values, where 3 steps need 3"),
        ({"steps/reward": np.arange(3)}, "reward holds integers, not floats"),
        ({"steps/force": [zlib.compress(bytes(1 << 20))] * 3}, "force has a value that is not of 4 bytes"),
    ],
)
def test_a_list_that_does_not_fit_its_feature_is_named(lists, message, tmp_path):
    first, second = episodes_with({"steps/force": encoded(np.zeros(3, np.float32), "zlib")})
    with pytest.raises(RlPrepError, match=rf"record 2 \(episode 1\): .*{message}"):
        fetched(tmp_path, [first, second | lists], {"steps/force": tensor("float32", encoding="zlib")})


def test_a_huge_shape_is_refused(tmp_path):
    episodes = episodes_with({"steps/map": encoded(np.zeros(3), "zlib")})
    with pytest.raises(RlPrepError, match="256 MiB a row"):
        fetched(tmp_path, episodes, {"steps/map": tensor("uint8", 10**5, 10**5, encoding="zlib")})


def test_a_long_episode_is_not_held_decoded(tmp_path, monkeypatch):
    monkeypatch.setattr("rl_prep.sources.files.views.BATCH_BYTES", 1 << 18)
    episode = {IMAGE: [zlib.compress(bytes(128 * 128 * 3))] * 400, "steps/reward": np.zeros(400, np.float32)}
    features = {IMAGE: tensor("uint8", 128, 128, 3, encoding="zlib")}
    fetched(tmp_path / "imports", episodes_with({}))
    monkeypatch.setattr("rl_prep.ingest.checks.evidence_of", lambda *_: None)
    tracemalloc.start()
    try:
        store = fetched(tmp_path, [episode], features)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(EpisodeDataset(store)) == 400
    assert peak < 400 * 128 * 128 * 3 / 2


def test_droid_keeps_the_last_action_of_failures_and_successes(tmp_path):
    episodes = episodes_with(
        {"steps/action": np.array([1, 2, 3]), "steps/action_dict/cartesian_position": np.ones((3, 6))}
    )
    for episode, reward in zip(episodes, (0, 1), strict=True):
        episode["steps/reward"] = np.float32([0, 0, reward])
    assert (
        everything(fetched(tmp_path, episodes), Windows(0, actions="from"))["actions"].ravel().tolist() == [1, 2, 3] * 2
    )


def test_the_last_rows_terminal_flag_is_data(tmp_path):
    store = fetched(tmp_path, episodes_with({}, (2, 2, 2)))
    assert everything(store, Windows(0), where="max(is_terminal) == 1")["episode"].unique().tolist() == [0, 2]


def test_invalid_episodes_are_left_out_and_counted(tmp_path, said):
    episodes = [own | {"invalid": np.array(at == 1)} for at, own in enumerate(episodes_with({}, (2, 2, 2)))]
    assert stored(fetched(tmp_path, episodes)).episodes.ids.tolist() == [0, 2]
    assert "Leaving out 1 episode marked" in said()


def test_a_last_state_that_all_episodes_share_is_none(tmp_path):
    episodes = episodes_with({}, (3, 4, 5, 6))
    for episode in episodes:
        del episode[IMAGE]
        episode["steps/observation/state"][-1] = [0.123, 4.567]
    batch = everything(fetched(tmp_path, episodes), Transitions())
    assert batch["episode"].bincount().tolist() == [3, 3, 5, 5] and batch["terminals"].sum() == 2
    assert not (batch["next_observations"] % 1).any()


def test_a_policys_weights_are_not_repeated_on_every_row(tmp_path, said):
    store = fetched(tmp_path, episodes_with({"policy/fc0/weight": np.ones((64, 64), np.float32)}, (20, 20)))
    assert sum(path.stat().st_size for path in store.rglob("*.npy")) < 20_000 and "policy.fc0.weight" in said()
