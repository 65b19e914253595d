"""Folders of numbered pictures, tables of paths, and Donkey Car tubs."""

import json
import shutil

import numpy as np
import oracle
import pytest
from episodes import encode, everything, frame, make_episodes, read_off
from writers import step_rows
from writers_pictures import TUB_PLACES, save, save_rows, write_pictures, write_tub

from rl_prep import RlPrepError, Transitions, Windows, fetch

EPISODES = make_episodes((3, 1, 11))
STATES = [[episode.id, step] for episode in EPISODES for step in range(episode.steps + 1)]


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


def fetched(source, **options):
    return fetch(source, source.parent / "store", overwrite=True, **options)


def shown(store, **options):
    """Each row's [episode, step] by its pixels, and by the store."""
    batch = everything(store, Windows(context=0, **options))
    return read_off(batch["pixel_values"][:, 0]), np.stack([batch["episode"], batch["step"]], 1).tolist()


def manifest(store):
    return json.loads((store / "manifest.json").read_text())


def cameras(store):
    return [camera["name"] for camera in manifest(store)["store"]["cameras"]]


@pytest.mark.parametrize(
    ("picture", "table"),
    [
        ("episode_{e}/{t}.png", "episode_{e}/steps.csv"),
        ("data/run{e}/rgb/frame_{t:04}.png", "data/run{e}.jsonl"),
        ("frames/{e:03}/img{t}.png", "labels/actions_{e}.parquet"),
        ("traj{e}/images0/im_{t}.png", "traj{e}/data.json"),
        ("images/episode_{e}/{t}.png", "steps.parquet"),
        ("ep{e}_step{t}.png", "steps.json"),
        ("frames/{e}_{t}.png", "steps.jsonl"),
    ],
)
def test_pictures_meet_their_rows(picture, table, source):
    store = fetched(write_pictures(source, EPISODES, picture, table))
    oracle.check(everything(store, Transitions()), oracle.transitions(EPISODES, None))
    assert manifest(store)["store"]["alignment"] == "from"


@pytest.mark.parametrize(
    ("picture", "names"),
    [
        ("episode_{e}/{c}/{t}.png", ["gopro", "zed"]),
        ("{c}/episode_{e}/{t}.png", ["gopro", "zed"]),
        ("videos/{c}/{e}/{t}.png", ["cam0", "cam1"]),
        ("{e}/{c}_{t}.png", ["cam0", "cam1"]),
        ("{e}/frame_{t}_{c}.png", ["left", "right"]),
    ],
)
def test_cameras_are_told_from_episodes(picture, names, source):
    store = fetched(write_pictures(source, EPISODES, picture, None, names))
    assert cameras(store) == names
    assert shown(store, obs=names[0]) == (STATES, STATES)


def test_tasks_are_no_cameras_and_splits_are_kept_apart(source):
    for folder, episode in (("train/lift", 0), ("train/push", 1), ("val/lift", 2)):
        for step in range(3):
            save(source / f"{folder}/episode_0/{step}.png", encode(frame(episode, step)))
    assert shown(fetched(source)) == ([[episode, step] for episode in (0, 1) for step in range(3)],) * 2
    assert shown(fetched(source, split="val"))[0] == [[2, 0], [2, 1], [2, 2]]


@pytest.mark.parametrize("without", [(), ("episode_id",), ("episode_id", "step")])
def test_one_flat_folder_is_cut_by_its_table(without, source):
    episodes = make_episodes((3, 2, 11))
    rows = step_rows(episodes)
    for number, row in enumerate(rows, 1):
        save(source / f"frames/{number}.png", row.pop("frame"))
    save_rows(source / "log.csv", [{name: row[name] for name in row if name not in without} for row in rows])
    oracle.check(everything(fetched(source, alignment="from"), Transitions()), oracle.transitions(episodes, "last"))


def test_shuffled_rows_and_a_file_for_each_step(source):
    write_pictures(source, EPISODES, table=None)
    rows = step_rows(EPISODES, frames=False)
    save_rows(source / "steps.csv", rows[::2] + rows[1::2])
    oracle.check(everything(fetched(source), Transitions()), oracle.transitions(EPISODES, None))
    (source / "steps.csv").unlink()
    for row in rows:
        save(source / f"episode_{row.pop('episode_id')}/{row.pop('step')}.json", json.dumps(row))
    oracle.check(everything(fetched(source), Transitions()), oracle.transitions(EPISODES, None))
    (source / "episode_2/4.json").unlink()
    with pytest.raises(RlPrepError, match="episode 2 has a gap after its first 4 rows"):
        fetched(source)


@pytest.mark.parametrize(
    ("gone", "message"),
    [
        (["episode_2/a/5.png", "episode_2/b/5.png"], "episode 2 has a gap in its steps, where step 6 follows step 4"),
        (["episode_2/*/1[01].png"], r"episode_2 has 10 pictures, but episode_2/steps.csv has 11 steps"),
        (["episode_2/b/11.png"], r"episode_2 has 12 pictures of the camera 'a', but 11 of 'b'"),
        (["episode_2/a/0.png", "episode_2/b/11.png"], "with different numbers"),
        (["episode_2/steps.csv"], "episode_2 has 12 pictures, but 0 rows"),
        (["episode_2/*/*.png"], "episode_2/steps.csv.*0 pictures"),
    ],
)
def test_a_mismatch_is_named(gone, message, source):
    write_pictures(source, EPISODES, "episode_{e}/{c}/{t}.png", cameras="ab")
    for path in [path for pattern in gone for path in source.glob(pattern)]:
        path.unlink()
    with pytest.raises(RlPrepError, match=message):
        fetched(source)
    assert manifest(fetched(source, episodes="0-1"))["store"]["rows"] == 6


def test_tables_lie_side_by_side_and_a_document_describes_the_episode(source):
    write_pictures(source, EPISODES[:1], table=None)
    save(source / "episode_0/actions.csv", "action\n5\n6\n7\n")
    save(source / "episode_0/states.csv", "state\n0.5\n1.5\n2.5\n3.5\n")
    save(source / "episode_0/about.json", '{"level": 9}')
    batch = everything(fetched(source), Transitions(obs="state", keep="level"))
    assert batch["actions"].tolist() == [5, 6, 7] and batch["level"].tolist() == [9, 9, 9]
    assert batch["next_observations"].flatten().tolist() == [1.5, 2.5, 3.5]


def test_time_stamps_are_sorted_as_numbers(source):
    for step, time in enumerate(["1700000000.25", "1700000000.5", "1700000001.0"]):
        save(source / f"{time}.png", encode(frame(0, step)))
    assert shown(fetched(source))[0] == [[0, 0], [0, 1], [0, 2]]


def test_bytes_are_kept_and_damage_is_named(source):
    for step in range(3):
        save(source / f"run/{step}.jpg", encode(frame(0, step), "JPEG"))
        save(source / f"run/depth_{step}.png", encode(np.full((4, 4), 900, np.uint16)))
    store = fetched(source)
    assert cameras(store) == ["depth", "image"]
    assert any(file.read_bytes().startswith((source / "run/0.jpg").read_bytes()) for file in store.rglob("*.images"))
    save(source / "run/1.jpg", b"no picture")
    with pytest.raises(RlPrepError, match=r"run/1\.jpg: cannot decode"):
        fetched(source)


@pytest.mark.parametrize("strays", ["assets/{}.png", "figure{}.png", "img/{}.png", "images/episode_{}.png"])
def test_stray_pictures_leave_a_table_as_it_is(strays, source):
    save_rows(source / "steps.csv", step_rows(EPISODES, frames=False))
    alone = manifest(fetched(source, alignment="from"))["store"]
    for number in range(3):
        save(source / strays.format(number), encode(frame(0, number)))
    assert manifest(fetched(source, alignment="from"))["store"] == alone


def test_a_link_out_of_the_data_set_is_refused(source):
    write_pictures(source, EPISODES[:1])
    shutil.move(source / "episode_0/2.png", source.parent / "secret.png")
    (source / "episode_0/2.png").symlink_to(source.parent / "secret.png")
    with pytest.raises(RlPrepError, match="leads outside"):
        fetched(source)


def test_the_hub_gives_only_the_chosen_episodes_and_camera(source, hub):
    hub.publish("lab/set", write_pictures(source, EPISODES, "episode_{e}/{c}/{t}.png", cameras="ab"))
    store = fetch("lab/set", source.parent / "store", episodes="1-2", max_episodes=1, camera=["a"])
    assert shown(store)[0] == [[1, 0], [1, 1]]
    assert sorted(hub.downloads) == [
        "episode_0/a/0.png",  # which shows whether the camera is depth
        "episode_0/steps.csv",
        "episode_1/a/0.png",
        "episode_1/a/1.png",
        "episode_1/steps.csv",
    ]


@pytest.mark.parametrize(
    "prefix",
    [
        " IMG/",
        "C:\\Users\\me\\IMG\\",
        " /home/me/IMG/",
        "\\\\nas\\IMG\\",
        "~/run/IMG/",
        "source/IMG/",
        "../source/IMG/",
    ],
)
def test_paths_of_another_machine_are_found_by_their_tail(prefix, source):
    for step in range(2):
        save(source / f"IMG/{step}.png", encode(frame(0, step)))
    save(source / "log.csv", f"action,center\n0,{prefix}1.png\n1,{prefix}0.png\n")
    assert shown(fetched(source, alignment="from"))[0] == [[0, 1], [0, 0]]


def test_a_tub_is_cut_at_deleted_records_sessions_and_pauses(source, hub):
    store, kept = fetched(write_tub(source)), [list(place) for place in TUB_PLACES if place != (9, 9)]
    assert shown(store) == (kept, kept)
    actions = everything(store, Transitions())["actions"].tolist()
    assert actions == [[0, 0.5], [0, 0.5], [0.25, 0.5], [0.375, 0.5], [0.5, 0.5]]
    hub.publish("lab/tub", source)
    fetch("lab/tub", source.parent / "first", max_episodes=1)
    assert sum(name.endswith(".jpg") for name in hub.downloads) == 2


def test_a_tub_is_read_without_a_line_that_was_cut_off(source, said):
    catalog = write_tub(source) / "tub/catalog_1.catalog"
    catalog.write_text(catalog.read_text()[:-20])
    assert shown(fetched(source))[0] == [list(place) for place in TUB_PLACES[:-1] if place != (9, 9)]
    assert "catalog_1.catalog" in said() and "cut" in said()


def test_what_a_pilot_drove_is_not_taken_for_the_users_actions(source):
    catalog = write_tub(source) / "tub/catalog_1.catalog"
    catalog.write_text(catalog.read_text().replace('"user/mode": "user"', '"user/mode": "local"', 2))
    assert shown(fetched(source))[0] == [[0, 0], [0, 1], [1, 0], [2, 0], [2, 1], [3, 0], [3, 1]]
