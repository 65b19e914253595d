"""Preference pairs, drawn and from a table."""

import pickle
from collections import Counter
from dataclasses import replace

import numpy as np
import oracle
import pandas as pd
import pytest
import torch
from episodes import assert_resumes_on_other_ranks, assert_same, everything, read_off, refused, run
from hypothesis import given
from hypothesis import strategies as st
from varied import EPISODES, LACKS, batch_of

from rl_prep import EpisodeDataset, Loader, Pairs, RlPrepError, build, fetch, shard

HEADER = "episode_a,start_a,episode_b,start_b,label\n"


def named(batch):
    return list(map(tuple, torch.stack([batch["episode"], batch["step"]], 2).flatten(1).tolist()))


@given(EPISODES, LACKS, st.integers(1, 4), st.sampled_from([0, 0.5, 1, 2.5]), st.sampled_from(["into", "from"]))
def test_pairs_match_the_loop(episodes, lacks, length, margin, actions):
    allowed = oracle.pairs(episodes, lacks, length, margin, actions)
    try:
        batch = batch_of(episodes, lacks, Pairs(length, margin=margin, size=40, actions=actions))
    except RlPrepError as error:
        assert not allowed or (lacks and "Over half" in str(error))
        return
    oracle.check(batch, [allowed[pair] for pair in named(batch)])
    assert batch["input_ids"] is batch["actions"] and batch["pixel_values"].shape[:3] == (40, 2, length)


def test_every_pair_and_both_orders_are_equally_likely(worked):
    """The windows' sums are 0, 5 and 6 in the first episode, and 0 and 0 in the second."""
    batch = everything(worked, Pairs(2, margin=1, size=24_000))
    drawn = Counter(named(batch))
    assert len(drawn) == 12 and all(abs(times - 2000) < 150 for times in drawn.values())
    sums = batch["rewards"].sum(2)
    assert torch.equal(batch["labels"], (sums[:, 1] > sums[:, 0]).float()) and (sums.diff().abs() > 1).all()


def test_sums_that_differ_only_by_rounding_are_equal(tmp_path):
    episodes = [{"state": [0.0, 1], "action": [1], "gain": np.float32(gain)} for gain in ([0.1, 0.2], [0.3, 0.0])]
    with refused(RlPrepError, "No two windows"):
        everything(fetch(episodes, tmp_path / "store"), Pairs(2, by="gain"))


def test_training_pairs_are_fresh_and_validation_pairs_fixed(crafter, tmp_path):
    dataset = build(crafter, tmp_path / "set", Pairs(4, size=50), val=0.3)
    train, val = Loader(dataset, 50, shuffle=False, resize=4), Loader(dataset, 50, split="val", resize=4)
    (first,), (second,), (held,), (again,) = train, train, val, Loader(dataset, 50, split="val", resize=4, seed=9)
    assert len(set(named(first)) & set(named(second))) < 3
    assert sorted(named(held)) == sorted(named(again)) == sorted(named(next(iter(val))))
    assert not set(first["episode"].flatten().tolist()) & set(held["episode"].flatten().tolist())
    assert_resumes_on_other_ranks(dataset, resize=4)


def test_shards_reports_and_tables_have_the_same_pairs(crafter, tmp_path):
    flags = "--length", 3, "--by", "ainventory_wood", "--size", 20, "--exclude", 0, "--keep", "player_pos"
    run("build-pairs", crafter, "-o", dataset := tmp_path / "set", *flags, "--val", 0.3, "--rows", "step > 20")
    expected = everything(dataset)
    assert expected["player_pos"].shape == (20, 2, 3, 2) and (expected["step"] > 20).all()
    assert_same(everything(shard(dataset, tmp_path / "compact", compact=True)), expected)
    ready = shard(dataset, tmp_path / "ready", dtype="uint8", shuffle=False)
    assert_same(next(iter(Loader(ready))), expected)
    table = EpisodeDataset(dataset).table("episode", "step", "labels")
    assert all(np.array_equal(values, expected[name]) for name, values in table.items())
    for folder in (dataset, ready):
        assert "length=3" in run("inspect", folder, "--no-frames").output
        for file in ("sheet.png", "episode.gif"):
            run("preview", folder, "-o", tmp_path / file)


def test_a_table_gives_the_pairs(store, tmp_path):
    (table := tmp_path / "t.csv").write_text(HEADER + "0,1,5,7,1\n5,0,0,4,0.5\n3,0,4,2,0\n")
    run(
        "build-pairs",
        store,
        "-o",
        dataset := tmp_path / "set",
        "--length",
        3,
        "--table",
        table,
        "--val-episodes",
        "3,4",
    )
    frame = pd.read_csv(table)
    table.unlink()
    batch = everything(dataset)
    assert read_off(batch["pixel_values"][0]) == [[[0, 1], [0, 2], [0, 3]], [[5, 7], [5, 8], [5, 9]]]
    assert batch["labels"].tolist() == [1, 0.5] and batch["step"].tolist() == [[3, 9], [2, 6]]
    assert everything(dataset, split="val")["episode"].tolist() == [[3, 4]]
    assert_same(everything(shard(dataset, tmp_path / "compact", compact=True)), batch)
    assert_same(everything(dataset, Pairs(3, table=frame)), batch)
    by_last_step = frame.assign(step_a=frame.start_a + 2, step_b=frame.start_b + 2).drop(columns=["start_a", "start_b"])
    data = EpisodeDataset(dataset, Pairs(3, table=by_last_step), dtype="uint8")
    assert_same(pickle.loads(pickle.dumps(data))[:], batch)
    assert everything(dataset, replace(EpisodeDataset(dataset).recipe, keep=["state"]))["labels"].tolist() == [
        1,
        0.5,
    ]
    assert len(EpisodeDataset(dataset, Pairs(3))) > 2  # drawn, although the folder has a table
    assert next(iter(Loader(dataset, weights=[0, 1])))["labels"].tolist() == [0.5, 0.5]


def test_pairs_of_episodes_that_are_left_out_are_counted(store, tmp_path, said):
    (table := tmp_path / "t.csv").write_text(HEADER + "0,1,5,7,1\n3,0,5,0,0\n")
    assert len(EpisodeDataset(build(store, tmp_path / "set", Pairs(3, table=table), exclude=3))) == 1
    assert "(3), so 1 of its 2 pairs are not used" in said()


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (HEADER + "0,5,5,0,1", [], "the steps 5 to 7 leaves episode 0, which has the steps 0 to 6"),
        (HEADER + "0,0,5,-1,1", [], "leaves episode 5"),
        (
            HEADER + "0,0,0,1,1\n0,0,5,0,1",
            ["--val-episodes", 5],
            "cross the split, first that of the episodes 0 and 5 in row 2",
        ),
        (HEADER + "0,0,5,0,2", [], "label is 2"),
        (HEADER + "0,0,5,0,1\n0,0,5,0,", [], "In row 2 of the table, label is empty"),
        (HEADER + "0,0.5,5,0,1", [], "a whole number"),
        (HEADER + "0,0,5,0,left", [], "In row 1 of the table, label is empty or no number"),
        ("episode_a,b\n1,2", [], "no column episode_b. It needs episode_a"),
        ("a,b\n1,2", [], "episode_a"),
        (HEADER + "0,0,5,0,1", ["--margin", 1], "makes no use of --margin"),
        (None, ["--margin", 100], "No two windows of the train split differ by more than 100"),
        (None, ["--length", 13], "Lower --length"),
        (None, ["--by", "state"], "one number a row"),
    ],
)
def test_bad_input_writes_nothing(text, flags, message, store, tmp_path):
    if text:
        (tmp_path / "t.csv").write_text(text + "\n")
        flags = [*flags, "--table", tmp_path / "t.csv"]
    assert message in run("build-pairs", store, "-o", tmp_path / "set", "--length", 3, *flags, code=1).output
    assert not (tmp_path / "set").exists()
