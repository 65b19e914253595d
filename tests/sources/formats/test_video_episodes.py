"""Videos with tables beside them, and videos alone."""

import numpy as np
import oracle
import pytest
from episodes import everything, frame, make_episodes, read_off, refused
from writers import write_into_table
from writers_video import document_of, rows_of, save_rows, save_video, write_video_documents, write_video_tables

from rl_prep import EpisodeDataset, RlPrepError, Transitions, Windows, fetch
from rl_prep.disk.manifest import read_manifest

EPISODES = make_episodes((3, 1, 2))


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


def get(source, **options):
    return fetch(source, source.parent / "store", overwrite=True, **options)


def check(store, episodes=EPISODES, lacks=None):
    oracle.check(everything(store, Transitions()), oracle.transitions(episodes, lacks))


def shown(store, **options):
    return read_off(everything(store, Windows(context=0, **options))["pixel_values"][:, 0])


def every_frame(episodes=EPISODES):
    return [[episode.id, step] for episode in episodes for step in range(episode.steps + 1)]


def columns(store):
    return {column.name: column for column in read_manifest(store).store.columns}


def values(store, name):
    return np.load(store / columns(store)[name].files[0].file).tolist()


def left_out(store):
    return {name: entry.reason for entry in read_manifest(store).left_out for name in entry.names}


def save_videos(source, name="videos/episode_{:03d}.mp4", episodes=EPISODES):
    for episode in episodes:
        save_video(source / name.format(episode.id), episode.frames)


@pytest.mark.parametrize(
    ("table", "video"),
    [
        ("run_{}.jsonl", "run_{}.mp4"),
        ("actions/{}.json", "videos/{}.mkv"),
        ("data/chunk-000/episode_{:06d}.parquet", "videos/chunk-000/front/episode_{:06d}.mp4"),
        ("log{}.csv", "screen_{:02d}.mp4"),
        ("take {}/steps.csv", "take {}/screen.mp4"),
    ],
)
def test_a_video_is_copied_and_its_extra_frame_is_the_last_state(table, video, source):
    store = get(write_video_tables(source, EPISODES, table, video))
    check(store)
    assert [file.read_bytes() for file in sorted(store.glob("frames/0/*.m*"))] == [
        (source / video.format(id)).read_bytes() for id in range(3)
    ]
    assert columns(store)["state"].filler and not left_out(store)
    assert EpisodeDataset(store).fps == pytest.approx(30, 0.02)


@pytest.mark.parametrize(
    ("tables", "videos", "cameras"),
    [
        (["a.csv", "a_2.csv"], ["a_left.mp4", "a_2_left.mp4"], ["left", "left"]),
        (["x_actions.csv", "y_actions.csv"], ["x_video.mp4", "y_video.mp4"], ["video", "video"]),
        (["a/0.csv", "b/0.csv"], ["videos/a/top/0.mp4", "videos/b/top/0.mp4"], ["top", "top"]),
        (["n/5.json", "n/0.json"], ["videos/5/0.mp4", "videos/0/0.mp4"], ["video", "video"]),
        (["a.csv", "b.csv"], ["part1/a.mp4", "part2/b.mp4"], ["video", "video"]),
    ],
)
def test_names_pair(tables, videos, cameras, source):
    for episode, table, video in zip(EPISODES, tables, videos, strict=False):
        save_rows(source / table, rows_of(episode, "episode_id", "step"))
        save_video(source / video, episode.frames)
    batch = everything(store := get(source), Transitions())
    pairs = zip(read_off(batch["observations"]), batch["actions"].tolist(), strict=True)
    assert sorted(pairs) == [([e.id, step], action) for e in EPISODES[:2] for step, action in enumerate(e.actions)]
    assert [camera.name for camera in read_manifest(store).store.cameras] == cameras[:1]


def test_a_video_never_goes_to_another_folders_table(source):
    for folder, episode in zip("ab", EPISODES[::2], strict=True):
        save_rows(source / f"{folder}/{episode.id}.csv", rows_of(episode, "episode_id", "step"))
    save_video(source / "a/2.mp4", EPISODES[2].frames)
    assert not read_manifest(get(source, alignment="from")).store.cameras


@pytest.mark.parametrize("video", ["videos/CAMERA/run_{}.mp4", "run_{}_CAMERA.mp4", "run_{}/CAMERA.mp4"])
def test_several_cameras(video, source):
    write_video_tables(source, EPISODES, video=video.replace("CAMERA", "cam0"))
    for episode in EPISODES:
        save_video(source / video.replace("CAMERA", "cam1").format(episode.id), episode.frames[::-1].copy())
    store = get(source)
    assert shown(store, obs="cam0") == every_frame()
    assert shown(store, obs="cam1")[:4] == every_frame()[3::-1]
    (source / video.replace("CAMERA", "cam1").format(1)).unlink()
    with pytest.raises(RlPrepError, match=r"Episode 1 has .*, but no frames of 'cam1'"):
        get(source)


def test_one_shuffled_table_with_numbered_videos_of_which_only_some_have_the_last_state(source, said):
    rows = [row for episode in make_episodes((3, 1, 2, 2)) for row in rows_of(episode)]
    save_rows(source / "data_0.parquet", rows[1::2] + rows[::2])
    save_videos(source)
    save_video(source / "videos/episode_000.mp4", EPISODES[0].frames[:-1])
    store = get(source)
    assert shown(store) == [place for place in every_frame() if place != [0, 3]]
    assert values(store, "action") == [*EPISODES[0].actions, *EPISODES[1].actions, 0, *EPISODES[2].actions, 0]
    assert "Leaving out episode 3: there is no video" in said()


@pytest.mark.parametrize("path", ["v/{}.mp4", "../v/{}.mp4", "C:\\recorded\\v\\{}.mp4"])
def test_a_path_in_each_row(path, source):
    rows = [row | {"video_path": path.format("xay"[e.id])} for e in EPISODES for row in rows_of(e, "episode_id")]
    save_rows(source / "tables/steps.csv", rows)
    for episode in EPISODES:
        save_video(source / f"v/{'xay'[episode.id]}.mp4", episode.frames)
    check(get(source))


def test_a_path_may_not_lead_outside(source):
    write_video_documents(source, EPISODES[:1])
    save_video(source.parent / "outside.mp4", EPISODES[1].frames)
    save_rows(source / "annotation/train/1.json", {"video_path": "../../../outside.mp4", "action": [1]})
    with pytest.raises(RlPrepError, match="leads outside"):
        get(source)


@pytest.mark.parametrize("without", [(), ("episode_id",), ("episode_id", "step")])
def test_episodes_that_follow_each_other_in_one_video(without, source):
    save_rows(source / "run.csv", [row for episode in EPISODES for row in rows_of(episode, *without)])
    save_video(source / "run.mp4", np.concatenate([episode.frames[:-1] for episode in EPISODES]))
    check(get(source, alignment="from"), lacks="last")


@pytest.mark.parametrize("write", [write_video_tables, write_video_documents])
@pytest.mark.parametrize("frames", [2, 5])
def test_any_other_mismatch_names_the_file_and_both_counts(write, frames, source):
    video = save_video(min(write(source, EPISODES).rglob("*.mp4")), np.stack([frame(0, 0)] * frames))
    with pytest.raises(RlPrepError, match=rf"{video.name} has {frames} frames, but \S*0\.\w+ has 3 steps"):
        get(source)
    check(get(source, episodes="1-2"), EPISODES[1:])


def test_a_row_without_an_action_is_the_last_state_already(source):
    save_rows(source / "a.jsonl", [{"action": 1, "done": False}, {"action": 2, "done": True}, {"action": None}])
    save_video(source / "a.mp4", EPISODES[0].frames[:3])
    assert everything(get(source), Transitions())["terminals"].tolist() == [False, True]
    save_video(source / "a.mp4", EPISODES[0].frames)
    with pytest.raises(RlPrepError, match=r"a\.mp4 has 4 frames, but a\.jsonl has 3 steps"):
        get(source)


def test_files_without_a_partner_are_named(source):
    write_video_tables(source, EPISODES)
    (source / "run_1.csv").unlink()
    (source / "run_2.mp4").unlink()
    store = get(source)
    assert left_out(store) == {"run_1.mp4": "no table has its steps", "run_2.csv": "it has no video"}
    check(store, EPISODES[:1])


def test_a_table_with_its_own_frames_keeps_them(source):
    write_into_table(source, EPISODES)
    save_videos(source)
    with refused(RlPrepError, match=r"(?s)Most of .* would be left out.*--ignore '\*\.mp4'"):
        get(source, alignment="into")
    store = get(source, alignment="into", ignore="*.mp4")
    check(store, lacks="first")
    assert "videos/episode_000.mp4" in left_out(store)


def test_documents_keep_their_last_state_their_task_and_their_split(source, caplog):
    write_video_documents(source, EPISODES[:1], "val")
    store = get(write_video_documents(source, EPISODES))
    check(store)
    assert values(store, "state") == every_frame() and not columns(store)["state"].filler
    assert EpisodeDataset(store).texts["task_index"] == ("do 0", "do 1")
    assert values(store, "task_index") == [id % 2 for id, _ in every_frame()]
    assert left_out(store)["videos/val/0/rgb.mp4"] == "in another split than 'train'"
    check(get(source, split="val"), EPISODES[:1])


def test_a_document_with_states_alone_and_lists_at_another_rate(source):
    save_videos(source, "videos/7/{}.mp4", [EPISODES[0]])
    document = {"videos": [{"video_path": "videos/7/0.mp4"}], "states": EPISODES[0].states.tolist(), "raw": [0.5] * 12}
    store = get(save_rows(source / "annotation/7.json", document).parents[1])
    assert values(store, "states") == shown(store) and left_out(store) == {
        "raw": "not one entry for each step in annotation/7.json"
    }
    assert everything(store)["episode"].unique().tolist() == [7]


def test_arrays_beside_videos(source):
    save_videos(source, "{}.mp4")
    for episode in EPISODES:
        np.save(source / f"{episode.id}_actions.npy", document_of(episode)["action"])
    batch = everything(get(source), Transitions())
    assert batch["actions"].tolist() == [action for episode in EPISODES for action in episode.actions]
    assert read_off(batch["next_observations"]) == [place for place in every_frame() if place[1]]


def test_videos_alone(source):
    save_videos(source, "walk/clip_{}.mp4")
    assert shown(get(source)) == every_frame()
    assert shown(get(source / "walk/clip_2.mp4")) == every_frame(EPISODES[2:])
    save_rows(source / "metadata.csv", [{"file_name": f"walk/clip_{id}.mp4", "text": f"t{id}"} for id in range(3)])
    store = get(source)
    assert shown(store) == every_frame() and values(store, "task_index") == [id for id, _ in every_frame()]


@pytest.mark.parametrize(
    ("videos", "episodes", "cameras"),
    [
        (["walk/0.mp4", "run/0.mp4"], 2, ["video"]),
        (["front/0.mp4", "wrist/0.mp4"], 1, ["front", "wrist"]),
        (["e_0_front.mp4", "e_0_wrist.mp4"], 1, ["front", "wrist"]),
    ],
)
def test_only_words_for_cameras_join_videos_alone(videos, episodes, cameras, source):
    for video in videos:
        save_video(source / video, EPISODES[0].frames)
    store = read_manifest(get(source)).store
    assert (store.episodes, [camera.name for camera in store.cameras]) == (episodes, cameras)


def gameplay(keys=(), buttons=(), dx=0.0):
    mouse, held = {"dx": dx, "buttons": list(buttons), "newButtons": []}, [{"type": key} for key in keys]
    return {"mouse": mouse, "keyboard": {"keys": list(keys), "chars": ""}, "inventory": held}


def test_keys_become_multi_hot_with_one_order_for_all_files_and_splits(source, said):
    lines = {
        "train/a": [gameplay()] * 20 + [gameplay(["w", "a"], [1], 2.5)],
        "train/b": [gameplay(["space"], [0, 1])],
        "test/c": [gameplay(["e"])],
    }
    for name, rows in lines.items():
        save_rows(source / f"{name}.jsonl", rows)
        save_video(source / f"{name}.mp4", np.stack([frame(0, 0)] * len(rows)))
    parts = "keyboard.keys,mouse.buttons,mouse.newButtons,mouse.dx"
    store, action = get(source, column=f"action={parts}"), "keyboard.keys+mouse.buttons+mouse.dx"
    assert values(store, action) == [[0] * 7] * 20 + [[1, 0, 0, 1, 0, 1, 2.5], [0, 0, 1, 0, 1, 1, 0]]
    assert columns(store)[action].dimensions == ("a", "e", "space", "w", "0", "1", "mouse.dx")
    assert "in this order: a, e, space, w" in said() and "inventory" in left_out(store)


def test_keys_as_pandas_prints_them_and_buttons_that_are_multi_hot_already(source):
    rows = [{"keys": keys, "buttons": [0, 0, 1]} for keys in ([], ["W", "A"], ["W"])]
    save_video(save_rows(source / "a.csv", rows).with_suffix(".mp4"), EPISODES[2].frames)
    store = get(source)
    assert values(store, "keys") == [[0, 0], [1, 1], [0, 1]] and values(store, "buttons") == [[0, 0, 1]] * 3


def test_the_hub_gives_only_the_videos_that_are_needed(source, hub):
    write_video_tables(source, EPISODES, video="front/run_{}.mp4")
    save_videos(source, "wrist/run_{}.mp4")
    hub.publish("lab/set", source)
    check(fetch("lab/set", source.parent / "store", episodes="2", camera="wrist"), EPISODES[2:])
    assert hub.downloads == ["run_0.csv", "run_2.csv", "wrist/run_2.mp4"]


@pytest.mark.parametrize("video", ["agent.mp4", "videos/rl-video-episode-0.mp4"])
def test_a_sample_video_does_not_cost_a_table_its_episodes(video, source):
    save_rows(source / "steps.csv", [row for episode in EPISODES for row in rows_of(episode)])
    save_video(source / video, EPISODES[0].frames)
    store = get(source, alignment="from")
    assert read_manifest(store).store.episodes == 3 and video in left_out(store)


def test_numbers_saved_as_text_are_no_keys(source):
    rows = [{"action": ["0.5", str(step)], "buttons": [1.0] * step} for step in range(2)]
    save_video(save_rows(source / "a.jsonl", rows).with_suffix(".mp4"), EPISODES[1].frames)
    with pytest.raises(RlPrepError, match="'action' does not hold numbers"):
        get(source)
    assert values(get(source, column="action=buttons", alignment="from"), "buttons") == [0, 1]
