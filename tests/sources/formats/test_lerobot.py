import json

import h5py
import numpy as np
import oracle
import pyarrow.parquet as pq
import pytest
from episodes import everything, frame, make_episodes, read_off
from writers import CODECS, save_table, write_lerobot, write_video

from rl_prep import EpisodeDataset, RlPrepError, Transitions, Windows, fetch, shard
from rl_prep.disk.manifest import read_manifest

FRONT = "observation.images.front"


def edit_info(source, change):
    info = json.loads((source / "meta/info.json").read_text())
    change(info)
    (source / "meta/info.json").write_text(json.dumps(info))


@pytest.mark.parametrize("codec", CODECS)
def test_fifty_episodes_in_one_video_land_on_the_right_rows(codec, tmp_path):
    source = write_lerobot(tmp_path / "source", make_episodes([7] * 50), codec=codec, each=50)
    for name, ids in (("all", range(50)), ("some", [3, 17, 18, 49])):
        store = fetch(source, tmp_path / name, episodes=ids)
        expected = [[id, step] for id in ids for step in range(7)]
        data = EpisodeDataset(store, Windows(context=0), dtype="uint8")
        assert read_off(data[:]["pixel_values"][:, 0]) == expected
        assert [read_off(data[row]["pixel_values"][0]) for row in range(0, len(data), 3)] == expected[::3]
        compact = shard(store, tmp_path / f"{name}-compact", compact=True, context=0, shard_size="1.5MB")
        assert read_off(everything(compact)["pixel_values"][:, 0]) == expected
    assert next(store.rglob("*.mp4")).read_bytes() == next(source.rglob("*.mp4")).read_bytes()


@pytest.mark.parametrize("codec", ["h264", "full-range", "av1"])
def test_colours_survive(codec, tmp_path):
    source = write_lerobot(tmp_path / "source", make_episodes([3]), codec=codec)
    colours = np.array([[250, 5, 5], [3, 3, 3], [20, 200, 240]], np.uint8)
    write_video(next(source.rglob("*.mp4")), [np.tile(colour, (16, 32, 1)) for colour in colours], codec)
    pixels = everything(fetch(source, tmp_path / "store"), Windows(context=0))["pixel_values"][:, 0, :, 30, 30]
    assert np.abs(pixels.numpy().astype(int) - colours).max() <= 4


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_wrong_length_or_a_short_video_names_the_episode(version, tmp_path):
    episodes = make_episodes()
    source = write_lerobot(
        tmp_path / "long",
        episodes,
        version,
        edit=lambda record: record | {"length": record["length"] + (record["episode_index"] == 3)},
    )
    with pytest.raises(RlPrepError, match="Episode 3 is stated to have 4 rows"):
        fetch(source, tmp_path / "store")
    source = write_lerobot(tmp_path / "short", episodes, version)
    write_video(sorted(source.rglob("*.mp4"))[-1], [frame(0, 0)] * 10)
    with pytest.raises(RlPrepError, match="too short for episode 5"):
        fetch(source, tmp_path / "store")
    assert not (tmp_path / "store").exists()


def test_a_wrong_video_file_number_is_noticed(tmp_path):
    source = write_lerobot(
        tmp_path / "source", make_episodes([5] * 6), edit=lambda record: record | {f"videos/{FRONT}/file_index": 0}
    )
    for options in ({}, {"episodes": [4]}):
        with pytest.raises(RlPrepError, match=r"episode [04]"):
            fetch(source, tmp_path / "store", **options)


def test_rows_are_found_despite_a_wrong_table_file_number(tmp_path, hub, said):
    source = write_lerobot(
        tmp_path / "source", make_episodes(), each=2, edit=lambda record: record | {"data/file_index": 0}
    )
    hub.publish("lab/arm", source)
    some = fetch("lab/arm", tmp_path / "some", episodes=[3])
    windows = everything(some, Windows(context=1, actions="from"))
    oracle.check(windows, oracle.windows(make_episodes()[3:4], "last", 1, actions="from"))
    assert "wrong file for episode 3. Found the rows in data/chunk-000/file-001.parquet" in said()
    assert "data/chunk-000/file-002.parquet" not in hub.downloads
    oracle.check(
        everything(fetch(source, tmp_path / "store"), Windows(context=1)), oracle.windows(make_episodes(), "last", 1)
    )


def test_places_are_derived_where_the_episode_table_has_none(tmp_path):
    episodes = make_episodes()
    source = write_lerobot(
        tmp_path / "source", episodes, edit=lambda record: {name: record[name] for name in ("episode_index", "length")}
    )
    oracle.check(
        everything(fetch(source, tmp_path / "store", episodes="3-5"), Windows(context=1)),
        oracle.windows(episodes[3:], "last", 1),
    )
    write_video(sorted(source.rglob("*.mp4"))[0], [frame(0, 0)] * 13)
    with pytest.raises(RlPrepError, match="has 13"):
        fetch(source, tmp_path / "other")


def test_cameras_without_files_or_with_8_bit_depth_are_left_out_unless_asked_for(tmp_path, said):
    source = write_lerobot(tmp_path / "source", make_episodes(), cameras=("front", "depth"))
    edit_info(
        source,
        lambda info: info["features"].update(
            {
                "ghost": {"dtype": "video"},
                "observation.images.depth": {"dtype": "video", "info": {"video.is_depth_map": True}},
            }
        ),
    )
    assert "pixel_values" in everything(fetch(source, tmp_path / "store"))
    assert "ghost: it has no video files" in said()
    for camera, problem in (("ghost", "has no video files"), ("depth", "holds depth")):
        with pytest.raises(RlPrepError, match=problem):
            fetch(source, tmp_path / "other", camera=camera)


def test_several_cameras_states_and_task_texts(tmp_path):
    store = fetch(write_lerobot(tmp_path / "source", make_episodes(), cameras=("front", "wrist")), tmp_path / "store")
    assert {f"pixel_values.{FRONT}", "pixel_values.observation.images.wrist"} < everything(store).keys()
    data = EpisodeDataset(
        store, Windows(context=0, obs=["wrist", "observation.state"], keep="task_index"), dtype="uint8"
    )
    batch = data[:]
    assert read_off(batch["pixel_values"]) == batch["observations"].tolist()
    assert [data.texts["task_index"][task] for task in batch["task_index"][[0, 6], 0]] == ["push", "pull"]


def test_actions_in_parts_can_be_joined(tmp_path, said):
    source = write_lerobot(tmp_path / "source", make_episodes([3]), codec=None)
    table = next((source / "data").rglob("*.parquet"))
    rows = pq.read_table(table).drop_columns(["action", "frame_index"]).to_pylist()
    save_table(table, [row | {"action.arm": [0.5, step], "action.grip": 1.0} for step, row in enumerate(rows)])
    store = fetch(source, tmp_path / "store")
    assert "--column action=action.arm,action.grip" in said()
    assert "actions" not in everything(store)
    with pytest.raises(RlPrepError, match="no actions"):
        everything(store, Transitions())
    store = fetch(source, tmp_path / "joined", column="action=action.arm,action.grip")
    assert everything(store, Transitions())["actions"].tolist() == [[0.5, step, 1] for step in range(3)]


@pytest.mark.parametrize(("version", "stem"), [("v2.1", "episode_000005"), ("v3.0", "file-001")])
def test_only_the_needed_files_are_downloaded(version, stem, tmp_path, hub):
    hub.publish("lab/arm", write_lerobot(tmp_path / "source", make_episodes(), version, cameras=("front", "wrist")))
    fetch("lab/arm", tmp_path / "store", episodes=[5], camera="wrist")
    table, video = (name for name in hub.downloads if not name.startswith("meta/"))
    assert table.endswith(f"{stem}.parquet") and video.endswith(f"{stem}.mp4") and "wrist" in video


def test_the_version_tag_is_read_as_lerobot_does(tmp_path, hub):
    hub.publish("lab/arm", write_lerobot(tmp_path / "main", make_episodes([2]), codec=None))
    hub.publish("lab/arm", write_lerobot(tmp_path / "tag", make_episodes([5]), codec=None), "v3.0")
    assert len(EpisodeDataset(fetch("lab/arm", tmp_path / "a"))) == 5
    assert len(EpisodeDataset(fetch("lab/arm", tmp_path / "b", revision="main"))) == 2


@pytest.mark.parametrize(
    "template", ["../outside/{episode_index}.mp4", "/etc/{episode_index}.mp4", "https://127.0.0.1/{episode_index}.mp4"]
)
def test_a_template_may_not_lead_outside(template, tmp_path):
    source = write_lerobot(tmp_path / "source", make_episodes([2]), "v2.1")
    edit_info(source, lambda info: info.update(video_path=template))
    with pytest.raises(RlPrepError, match="leads outside"):
        fetch(source, tmp_path / "store")


def test_a_playlist_is_no_video(tmp_path):
    source = write_lerobot(tmp_path / "source", make_episodes([2]), "v2.1")
    video = next(source.rglob("*.mp4"))
    video.rename(video.with_name("other.mp4"))
    video.write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(RlPrepError, match="the video of episode 0"):
        fetch(source, tmp_path / "store")


@pytest.mark.parametrize(
    ("stated", "names"),
    [
        (["x", "y"], ["x", "y"]),
        ([["x", "y"]], ["x", "y"]),
        ({"motors": ["x", "y"]}, ["x", "y"]),
        ({"y": 1, "x": 0}, ["x", "y"]),
        ({"left": ["x"], "right": ["x"]}, ["left.x", "right.x"]),
        (["state"], None),
        (None, None),
    ],
)
def test_the_frame_rate_and_the_names_of_dimensions(stated, names, tmp_path):
    source = write_lerobot(tmp_path / "source", make_episodes([2]), codec=None)
    edit_info(source, lambda info: info["features"].update({"observation.state": {"names": stated}}))
    store = read_manifest(fetch(source, tmp_path / "store")).store
    state = next(column for column in store.columns if column.name == "observation.state")
    assert store.fps == 30 and list(state.dimensions) == (names or [])


def test_features_and_files_that_are_not_read_are_accounted_for(tmp_path):
    source = write_lerobot(tmp_path / "source", make_episodes([2, 2]), "v2.1", cameras=("front", "wrist"))
    edit_info(source, lambda info: info["features"].update({"force": {"dtype": "float32"}}))
    entries = read_manifest(fetch(source, tmp_path / "store", camera="front", episodes=[1])).left_out
    left = {name for entry in entries for name in entry.names}
    data = {path.relative_to(source).as_posix() for path in source.rglob("episode_0*")}
    read = {name for name in data if "000001" in name and "wrist" not in name}
    assert len(read) == 2 and left == {"force", "observation.images.wrist"} | data - read


def test_lance_storage_is_refused_by_name(tmp_path):
    source = write_lerobot(tmp_path / "source", make_episodes([2]), codec=None)
    edit_info(source, lambda info: info.update(storage_format="lance", data_path=None))
    with pytest.raises(RlPrepError, match="storage format 'lance'"):
        fetch(source, tmp_path / "store")


@pytest.mark.parametrize("folder", ["meta_data", "meta"])
def test_other_data_beside_an_info_file_is_not_lerobot(folder, tmp_path):
    (tmp_path / "source" / folder).mkdir(parents=True)
    (tmp_path / "source" / folder / "info.json").write_text('{"fps": 10, "video": 1}')
    with h5py.File(tmp_path / "source/episode_0.hdf5", "w") as file:
        file["observations"], file["actions"] = np.eye(3), np.arange(3)
    assert len(EpisodeDataset(fetch(tmp_path / "source", tmp_path / "store", alignment="from"))) == 3


def test_a_converted_set_may_keep_its_old_metadata(tmp_path):
    source = write_lerobot(tmp_path / "source", make_episodes([2]), codec=None)
    (source / "meta_data").mkdir()
    (source / "meta_data/info.json").write_text('{"fps": 10, "video": 1}')
    assert len(EpisodeDataset(fetch(source, tmp_path / "store"))) == 2


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_without_a_data_path_lerobots_own_is_taken(version, tmp_path):
    source = write_lerobot(tmp_path / "source", make_episodes([2, 3]), version, codec=None)
    edit_info(source, lambda info: info.pop("data_path"))
    assert len(EpisodeDataset(fetch(source, tmp_path / "store"))) == 5


@pytest.mark.parametrize("place", ["disk", "hub"])
def test_a_flag_that_only_later_files_have_is_used(place, tmp_path, hub):
    source = write_lerobot(tmp_path / "source", make_episodes([2, 2, 3, 2]), "v2.1", codec=None)
    first = min(source.rglob("episode_*.parquet"))
    pq.write_table(pq.read_table(first).drop_columns("next.done"), first)
    hub.publish("lab/set", source)
    store = fetch(source if place == "disk" else "lab/set", tmp_path / "store", max_episodes=3)
    assert everything(store, Transitions())["terminals"].tolist() == [False] * 4 + [True]
