"""`Writer`: what it stores, what it refuses, and what survives."""

import errno
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from episodes import ROOT, assert_same, contents, encode, everything, make_episodes, read_off, refused, run
from hypothesis import given, settings
from hypothesis import strategies as st
from recordings import arrays, numbered, record
from writers import write_crafter, write_lerobot, write_npz

import rl_prep
from rl_prep import Chunks, Critic, EpisodeDataset, Goals, RlPrepError, Transitions, Windows, Writer, fetch

RECIPES = [Windows(2, keep=["terminations"]), Transitions(2), Chunks(3), Goals(), Critic(oversample=False)]


@settings(max_examples=12)
@given(st.integers(1, 6), st.integers(0, 3), st.sampled_from([1, 5000, 1 << 30]))
def test_a_recorded_store_equals_a_fetched_one(tmp_path_factory, count, fetched, segment_bytes):
    folder, total = tmp_path_factory.mktemp("same"), fetched + count
    whole = fetch((arrays(numbered(id)) for id in range(total)), folder / "whole")
    if fetched:
        fetch((arrays(numbered(id)) for id in range(fetched)), folder / "grown")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rl_prep.recording.writer.SEGMENT_BYTES", segment_bytes)
        record(folder / "grown", range(fetched, total - 1))
        grown = record(folder / "grown", [total - 1])
    for recipe in RECIPES[: 5 if total > 1 else 4]:
        assert_same(everything(grown, recipe), everything(whole, recipe))
    assert EpisodeDataset(grown).num_actions == EpisodeDataset(whole).num_actions
    assert rl_prep.verify(grown) >= 7


def test_odd_shapes_and_types_are_read_as_fetch_reads_them(tmp_path):
    episode = {"obs": np.arange(12, dtype=">f4").reshape(6, 2), "act": np.arange(5)[:, None], "rew": np.ones((5, 1))}
    episode |= {"terminated": np.float32(np.arange(5) == 4)[:, None], "seed": 7, "extra": {"force": np.ones((5, 1))}}
    with Writer(tmp_path / "recorded") as writer:
        writer.add(episode)
    recipe = Transitions(keep=["seed", "force"])
    assert_same(everything(tmp_path / "recorded", recipe), everything(fetch([episode], tmp_path / "fetched"), recipe))


def test_every_command_takes_a_recorded_store(tmp_path):
    store, expected = record(tmp_path / "store", range(6)), everything(tmp_path / "store")
    assert "episodes: 6, with 28 rows" in run("inspect", store).output
    run("preview", store, "-o", tmp_path / "sheet.png")
    assert_same(everything(rl_prep.shard(store, tmp_path / "compact", compact=True)), expected)
    ready = rl_prep.shard(store, tmp_path / "ready", dtype="uint8", shuffle=False)
    assert_same(next(iter(rl_prep.Loader(ready))), expected)
    with Writer(tmp_path / "other") as writer:
        writer.add(arrays(numbered(0)) | {"state": numbered(0).states + 0.5})
    assert len(EpisodeDataset(rl_prep.merge([store, tmp_path / "other"], tmp_path / "all"))) == 31
    with pytest.raises(RlPrepError, match="in the merge twice"):
        rl_prep.merge([store, shutil.copytree(store, tmp_path / "copy")], tmp_path / "twice")


def test_it_appends_in_the_stores_own_alignment(tmp_path):
    episodes = make_episodes()
    whole = fetch(write_crafter(tmp_path / "all", episodes), tmp_path / "whole")
    grown = fetch(write_crafter(tmp_path / "some", episodes[:4]), tmp_path / "grown")
    with Writer(grown) as writer:
        for episode in episodes[4:]:
            recorded = np.load(sorted((tmp_path / "all").rglob("*.npz"))[episode.id])
            own = {name: recorded[name][name != "image" :] for name in writer.names}
            writer.add(own, terminal=episode.terminal)
    assert_same(everything(grown, Transitions()), everything(whole, Transitions()))


def test_it_appends_to_video(tmp_path):
    store = fetch(write_lerobot(tmp_path / "source", make_episodes()), tmp_path / "store")
    summary, episode = rl_prep.inspect(store), numbered(6)
    with Writer(store) as writer:
        own = {
            name: np.zeros((episode.steps + 1, *one["shape"]), one["dtype"]) for name, one in summary["columns"].items()
        }
        own |= {name: own[name][1:] for name in summary["roles"].values()} | {"task_index": "a new task"}
        writer.add(own | dict.fromkeys(summary["cameras"], episode.frames.repeat(4, 1).repeat(4, 2)))
    data = EpisodeDataset(store, Windows(0, keep=["task_index"]), dtype="uint8")
    batch = data[:]
    assert read_off(batch["pixel_values"][:, 0]) == torch.stack([batch["episode"], batch["step"]], 1).tolist()
    assert batch["episode"][-1] == 6 and data.texts["task_index"][batch["task_index"][-1]] == "a new task"


def test_lists_tensors_image_files_and_texts(tmp_path):
    def episode(task, reward):
        pictures = [encode(frame) for frame in numbered(0).frames]
        return {
            "obs": {"image": pictures, "speed": [0.0, 1, 2]},
            "action": torch.ones(2, 3),
            "reward": reward,
            "task": task,
        }

    with Writer(tmp_path / "store", fps=10) as writer:
        writer.add(episode("öffnen", [0, 1]), terminal=True)
        writer.add(episode("a\nb", [0.5, 0.1]))
    with Writer(tmp_path / "store") as writer:
        for task in ("a\nb", "c", "öffnen"):
            writer.add(episode(task, np.array([2, 2])))
        assert len(writer) == 5 and "5 episodes" in repr(writer)
    data = EpisodeDataset(tmp_path / "store", Transitions(keep=["task", "speed"]), dtype="uint8")
    batch = data[:]
    assert [data.texts["task"][code] for code in batch["task"][::2]] == ["öffnen", "a\nb", "a\nb", "c", "öffnen"]
    assert batch["rewards"][:4].tolist() == pytest.approx([0, 1, 0.5, 0.1]) and data.fps == 10
    assert batch["terminals"].nonzero().tolist() == [[1]] and read_off(batch["next_observations"][1]) == [0, 2]


GOOD = arrays(numbered(1))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"speed": np.zeros(5)}, {}, "has 'speed', which the store lacks"),
        ({"state": None}, {}, "lacks 'state'"),
        ({"state": np.zeros((5, 3), np.float32)}, {}, "has the shape 3, but in the store 2"),
        ({"state": np.zeros((5, 2))}, {}, "is float64, but the store has float32"),
        ({"state": ["a"] * 5}, {}, "is text, but the store has float32"),
        ({"actions": [0.5] * 4}, {}, "is float64, but the store has int64"),
        ({"state": GOOD["state"][:4]}, {}, "'state' has 4 rows, but an episode of 4 steps needs 5"),
        ({"state": GOOD["state"][:4], "image": GOOD["image"][:4]}, {}, "so it needs 5 observations"),
        ({"image": GOOD["image"][:4]}, {}, "'image' has 4 rows"),
        ({"image": GOOD["image"][:, :8]}, {}, "has the shape 3x8x32, but in the store 3x16x32"),
        ({"image": GOOD["image"] / 255}, {}, "not uint8"),
        ({"rewards": np.array([0, np.nan, 0, 0])}, {}, "NaN or infinite at step 1"),
        ({"rewards": np.zeros((4, 2))}, {}, "one number for each step"),
        ({"rewards": np.zeros(5)}, {}, "'rewards' has 5 rows"),
        ({"terminations": np.array([0, 1, 0, 0], bool)}, {}, "Add one episode at a time"),
        ({}, {"terminal": True}, "goes against"),
        ({"terminations": None, "truncations": None, "done": True}, {}, "Add terminal=True or terminal=False"),
        ({name: values[: len(values) - 4] for name, values in GOOD.items()}, {}, "has no step"),
    ],
)
def test_a_bad_episode_leaves_the_store_as_it_was(change, options, message, tmp_path):
    before = contents(store := record(tmp_path / "store", [0]))
    with Writer(store) as writer, refused(RlPrepError, message):
        writer.add({name: values for name, values in (GOOD | change).items() if values is not None}, **options)
    assert contents(store) == before


def test_a_refused_first_episode_leaves_nothing(tmp_path):
    with Writer(tmp_path / "store") as writer:
        for bad in (GOOD | {"state": GOOD["state"][:4]}, [GOOD], {}):
            with pytest.raises(RlPrepError):
                writer.add(bad)
        with pytest.raises(RlPrepError, match="has no episode yet"):
            EpisodeDataset(tmp_path / "store")
    assert not (tmp_path / "store").exists()


def test_only_one_writer_and_no_command_replaces_recordings(tmp_path):
    source = write_npz(tmp_path / "source", make_episodes())
    store = fetch(source, tmp_path / "store")
    writer = Writer(store)
    with pytest.raises(RlPrepError, match="Another writer"):
        Writer(store)
    writer.add(arrays(numbered(6)))
    del writer
    before = contents(record(store, [7]))
    assert "Nothing to do" in run("fetch", source, "-o", store).output
    assert "recorded episodes" in run("fetch", source, "-o", store, "--overwrite", code=1).output
    assert contents(store) == before


def test_what_a_writer_cannot_open(store, tmp_path):
    (tmp_path / "own").mkdir(), (tmp_path / "own/notes.txt").write_text("mine")
    dataset, copy = rl_prep.build(store, tmp_path / "set", Windows()), shutil.copytree(store, tmp_path / "copy")
    for path, options, message in (
        (tmp_path / "own", {}, "rl-prep did not write"),
        (tmp_path / "own/notes.txt/store", {}, "Not a directory"),
        (dataset, {}, "cannot take episodes"),
        (copy, {"fps": 5}, "Leave out `fps`"),
    ):
        with pytest.raises(RlPrepError, match=message):
            Writer(path, **options)
    (copy / "recorded").mkdir(), (copy / "recorded/journal").touch()
    with pytest.raises(RlPrepError, match="is in the way"):
        Writer(copy)
    (writer := Writer(tmp_path / "new")).close()
    with pytest.raises(RlPrepError, match="closed"):
        writer.add(GOOD)


@pytest.mark.parametrize("before", [0, 2])
@pytest.mark.parametrize("room", [0, 1000, 4700, 4800])
def test_a_full_disk_loses_only_the_episode_under_way(before, room, tmp_path, monkeypatch):
    """The room ends in the frames, in the columns, or in the journal's entry."""
    clean = contents(record(tmp_path / "clean", range(before + 2)))
    episode, write = arrays(numbered(before)), os.pwrite
    room = [room if room < 4000 else sum(own.nbytes for own in episode.values()) + room - 4720]

    def filling(file, data, offset):
        if not room[0]:
            raise OSError(errno.ENOSPC, "No space left on device")
        room[0] -= (done := write(file, data[: room[0]], offset))
        return done

    with Writer(record(tmp_path / "store", range(before))) as writer:
        with monkeypatch.context() as patch, pytest.raises(RlPrepError, match="The disk is full"):
            patch.setattr(os, "pwrite", filling)
            writer.add(episode)
        assert not before or rl_prep.inspect(tmp_path / "store")["episodes"] == before
        assert [writer.add(arrays(numbered(id))) for id in (before, before + 1)] == [before, before + 1]
    assert contents(tmp_path / "store") == clean


def test_damage_is_found(tmp_path):
    store = record(tmp_path / "store", range(4))
    for name, place in (("journal", 10), ("00000/000.rows", 5), ("00000/005.rows", 5), ("00000/001.rows", None)):
        file = shutil.copytree(store, tmp_path / name.replace("/", "-")) / "recorded" / name
        data = bytearray(file.read_bytes())
        data[place or 0] ^= 1
        file.write_bytes(data if place else data[:-1])
        for use in (rl_prep.verify, EpisodeDataset, Writer):
            with pytest.raises(RlPrepError, match="damaged"):
                use(tmp_path / name.replace("/", "-"))


# One parent forks each writer, so that rl-prep is imported only once.
WRITERS = """
import os, sys
from recordings import arrays, numbered
import rl_prep.recording.writer as module
module.SEGMENT_BYTES = 40_000
for _ in sys.stdin:
    if not (child := os.fork()):
        print("pid", os.getpid(), flush=True)
        writer = module.Writer(sys.argv[1])
        while True:
            episode = arrays(numbered(len(writer) % 100)) | {"task": f"task {len(writer) // 3}"}
            os.write(1, b"added %d\\n" % writer.add(episode))
    os.wait()
    print("dead", flush=True)
"""


def whole_episodes(store):
    """Checks the newest ones, which are those that a kill could have cut."""
    data = EpisodeDataset(store, Transitions(obs=["image", "state"], keep=["task"]), dtype="uint8")
    count = int(data[-1]["episode"]) + 1
    assert len(data) == sum(numbered(id % 100).steps for id in range(count))
    for id in range(max(count - 3, 0), count):
        batch, episode = data.episode(id), numbered(id % 100)
        assert np.array_equal(batch["next_observations.state"], episode.states[1:])
        assert np.array_equal(batch["next_observations.image"].permute(0, 2, 3, 1), episode.frames[1:])
        assert batch["actions"].tolist() == episode.actions and batch["terminals"][-1] == episode.terminal
        assert data.texts["task"][batch["task"][0]] == f"task {id // 3}"
    return count


def test_a_writer_that_is_killed_while_another_process_reads(tmp_path):
    store, chance, acknowledged = tmp_path / "store", random.Random(0), 0
    environment = os.environ | {"PYTHONPATH": f"{ROOT}/tests:{ROOT}/tests/recording"}
    command = [sys.executable, "-c", WRITERS, store]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as parent:
        for turn in range(30):
            print(file=parent.stdin, flush=True)
            writer, seen = int(parent.stdout.readline().split()[1]), 0
            try:
                if turn % 3 == 2:  # else it may be killed while it opens the store, or makes it
                    acknowledged = int(parent.stdout.readline().split()[1]) + 1
                    seen = whole_episodes(store)
                    assert seen >= acknowledged
                time.sleep(chance.random() * 0.002 * min(turn + 1, 10))
            finally:
                os.kill(writer, signal.SIGKILL)
            for line in iter(parent.stdout.readline, "dead\n"):
                acknowledged = int(line.split()[1]) + 1
            if acknowledged:
                assert whole_episodes(store) >= max(acknowledged, seen)
    assert acknowledged >= 10 and rl_prep.verify(store)


def test_whole_numbers_among_float_actions_are_not_counted(tmp_path):
    with Writer(tmp_path / "store") as writer:
        writer.add({"state": np.zeros((3, 2)), "action": np.ones((2, 2))})
        writer.add({"state": np.ones((3, 2)), "action": [[0, 1], [1, 0]]})
    assert EpisodeDataset(tmp_path / "store").num_actions is None
