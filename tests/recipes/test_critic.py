"""Critic sets with context, and the labels that need no events."""

import json
from itertools import chain, groupby

import numpy as np
import oracle
import pytest
import torch
from episodes import PAD, ROOT, Episode, assert_same, everything, frame, read_off, run
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from varied import EPISODES, LACKS, batch_of
from writers import save_hdf5, save_table, write_crafter, write_npz

from rl_prep import Critic, Loader, RlPrepError, build, fetch, shard

A = Episode(0, [0.0, 5.0, 1.0], True)
LABELS = st.sampled_from(["binary", "ramp", "discounted", "progress", "return"])


def table(folder, **columns):
    columns = {"state": [float(row) for row in range(len(columns["episode"]))], **columns}
    return fetch(save_table(folder / "t.parquet", columns), folder / "store", alignment="from")


def labels(store, **options):
    return everything(store, Critic(oversample=False, **options))["labels"].tolist()


@settings(max_examples=60)
@given(EPISODES, LACKS, LABELS, st.integers(0, 3), st.integers(1, 3), st.data())
def test_critic_sets_match_the_loop(episodes, lacks, kind, context, stride, data):
    options = {"labels": kind, "gamma": data.draw(st.sampled_from([0.5, 1, 0])), "context": context, "stride": stride}
    batch = batch_of(episodes, lacks, Critic(oversample=False, **options))
    oracle.check(batch, oracle.critic(episodes, lacks, **options))
    assert ("valid" in batch) == bool(context)


@pytest.mark.parametrize("write", [write_npz, write_crafter])
def test_the_worked_examples(write, tmp_path):
    store = fetch(write(tmp_path / "source", [A]), tmp_path / "store")
    assert labels(store, labels="progress") == pytest.approx([0, 1 / 3, 2 / 3, 1])
    assert everything(store, Critic(labels="return", gamma=0.5))["labels"].tolist() == [2.75, 5.5, 1, 0]
    batch = everything(store, Critic(oversample=False, context=1, stride=2, keep="reward"))
    assert read_off(batch["pixel_values"]) == [[PAD, [0, 0]], [PAD, [0, 1]], [[0, 0], [0, 2]], [[0, 1], [0, 3]]]
    assert batch["valid"].tolist() == [[False, True]] * 2 + [[True, True]] * 2
    assert batch["labels"].tolist() == [0, 0, 1, 1] and batch["reward"].shape == (4,)


def test_observing_a_column_with_a_filler_changes_no_label(tmp_path):
    store = fetch(write_crafter(tmp_path / "source", [A]), tmp_path / "store")
    assert labels(store, labels="progress", obs="ainventory_health") == pytest.approx([1 / 3, 2 / 3, 1])
    assert labels(store, labels="return", gamma=0.5, obs="ainventory_health") == [5.5, 1, 0]


def test_another_columns_value_arrives_with_its_own_row(tmp_path):
    store = table(tmp_path, episode=[0, 0, 0, 1], coins=[8, 2, 4, 1], risk=[0, np.inf, 0, 0])
    assert labels(store, labels="return", target="coins", gamma=0.5) == [4, 4, 0, 0]
    assert labels(store, labels="progress") == [0, 0.5, 1, 1]
    with pytest.raises(RlPrepError, match="infinite at episode 0, step 1"):
        labels(store, labels="return", target="risk")
    with pytest.raises(RlPrepError, match="use labels='progress'"):
        labels(store, labels="return")


def test_a_return_stops_at_a_terminal_step_inside_an_episode(tmp_path):
    arrays = {"observations": np.ones((5, 1)), "actions": np.ones((5, 1)), "rewards": 2.0 ** np.arange(5)}
    flags = {"terminals": np.array([0, 1, 1, 0, 0], bool), "timeouts": np.arange(5) == 4}
    store = fetch(save_hdf5(tmp_path / "maze.hdf5", arrays | flags), tmp_path / "store")
    assert labels(store, labels="return", gamma=1) == [3, 2, 4, 24, 16]


def test_progress_is_oversampled_by_bands(store):
    found = everything(store, Critic(labels="progress", size=91))["labels"].double().round(decimals=6)
    assert [len(found), int((found <= 0.3).sum()), int((found >= 0.7).sum())] == [90, 30, 30]


def test_the_command_counts_time_outs_and_asks_for_context(store, crafter, tmp_path):
    output = run("build-critic", store, "-o", tmp_path / "a", "--labels", "return").output
    assert "3 episodes timed out" in output and "share" not in output
    wood = ("build-critic", crafter, "--target", "ainventory_wood", "--when", "increase", "--size", 100)
    assert "--context 1" in run(*wood, "-o", tmp_path / "b").output
    assert "--context" not in run(*wood, "-o", tmp_path / "c", "--context", 1).output


@pytest.mark.parametrize(
    ("options", "version"),
    [({}, 1), ({"context": 1}, 2), ({"stride": 2}, 2), ({"labels": "progress"}, 2), ({"labels": "return"}, 2)],
)
def test_only_new_options_need_the_new_format(options, version, store, tmp_path):
    manifest = json.loads((build(store, tmp_path / "set", Critic(size=30, **options)) / "manifest.json").read_text())
    assert manifest["format_version"] == version
    assert ("context" in manifest["selection"]["options"]) == ("context" in options)


def test_a_column_named_valid_can_be_kept_only_without_context(tmp_path):
    store = table(tmp_path, episode=[0, 0], valid=[3, 4])
    assert everything(store, Critic(when="last", keep="valid"))["valid"].tolist() == [3, 4]
    with pytest.raises(RlPrepError, match="cannot be kept"):
        everything(store, Critic(when="last", keep="valid", context=1))


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("kind", ["binary", "progress", "return"])
def test_shards_take_a_context_and_keep_the_rows_and_labels(kind, compact, store, tmp_path):
    plain = build(store, tmp_path / "plain", Critic(labels=kind, size=18, stride=2), val=0.3, seed=4)
    built = build(store, tmp_path / "built", Critic(labels=kind, size=18, stride=2, context=2), val=0.3, seed=4)
    options = {"compact": compact, "dtype": "uint8", "batch_size": 1}
    folders = shard(plain, tmp_path / "a", context=2, **options), shard(built, tmp_path / "b", **options)
    for split in ("train", "val"):
        single, expected = everything(plain, split=split), everything(built, split=split)
        assert_same(
            {name: expected[name] for name in single} | {"pixel_values": expected["pixel_values"][:, -1]}, single
        )
        for folder in folders:
            batches = sorted(Loader(folder, split=split), key=lambda batch: int(batch["index"]))
            assert_same({name: torch.cat([batch[name] for batch in batches]) for name in expected}, expected)


def test_a_critic_set_of_the_first_format_takes_a_context(tmp_path):
    old = ROOT / "tests" / "format_v1" / "critic"
    before, after = everything(old), everything(shard(old, tmp_path / "shards", compact=True, context=1))
    assert all(torch.equal(before[name], after[name]) for name in ("episode", "step", "labels"))
    frames = [name for name in before if name.startswith("pixel_values")]
    assert frames and all(torch.equal(before[name], after[name][:, -1]) for name in frames)


def strips(path):
    """The grey levels along each line of pixels, without the paper, and without strokes such as outlines."""
    with Image.open(path) as sheet:
        pixels = np.asarray(sheet.convert("RGB"))
    for line in pixels:
        runs = np.split(line, np.flatnonzero((line[1:] != line[:-1]).any(1)) + 1)
        yield [int(run[0, 0]) for run in runs if len(run) > 20 and run[0].min() == run[0].max() < 240]


@pytest.mark.parametrize("kind", ["binary", "return"])
def test_a_preview_shows_the_context_before_the_frame(kind, tmp_path):
    episode = Episode(13, [0.0, 1.0], True)
    store = fetch(write_npz(tmp_path / "source", [episode]), tmp_path / "store")
    dataset = build(store, tmp_path / "set", Critic(labels=kind, oversample=False, context=4))
    ready = shard(dataset, tmp_path / "ready", batch_size=1)
    id = int(everything(dataset)["episode"][0])
    bands = [[int(level) for level, _ in groupby(frame(13, step)[0, :, 0])] for step in range(3)]
    for path in (dataset, ready):
        run("preview", path, "-o", tmp_path / "sheet.png")
        lines = list(strips(tmp_path / "sheet.png"))
        for step in range(3):
            assert [0] * (4 - step) + list(chain(*bands[: step + 1])) in lines
    run("preview", ready, "-o", tmp_path / "episode.gif", "--episode", id)
    assert bands[0] in list(strips(tmp_path / "episode.gif"))
