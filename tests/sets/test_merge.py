"""merge, and sampling by share."""

import json
import shutil
from itertools import islice

import numpy as np
import oracle
import pytest
import torch
import writers
from episodes import as_lists, assert_same, everything, frame, make_episodes, run
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_prep import (
    Chunks,
    Critic,
    EpisodeDataset,
    Goals,
    Loader,
    RlPrepError,
    Transitions,
    Windows,
    build,
    derive,
    fetch,
    merge,
    shard,
)

TASKS = ["wipe", "open", "lift", "push"]


def write_with_tasks(path, episodes, into):
    """As tables with all their states, `into` with a null first action, or `from` with next columns."""
    table = writers.pq.read_table(
        (writers.write_null_first_table if into else writers.write_next_table)(path, episodes)
    )
    tasks = [TASKS[episode % 4] for episode in table["episode_id"].to_pylist()]
    writers.pq.write_table(table.append_column("task", [tasks]), path / "steps.parquet")
    return path


def write_arrays(path, episodes):
    path.mkdir()
    for episode in episodes:
        tasks = np.array([TASKS[episode.id % 4]] * (episode.steps + 1))
        np.savez(
            path / f"episode_{episode.id}.npz",
            image=episode.frames,
            state=episode.states,
            task=tasks,
            **writers.gym_arrays(episode),
        )
    return path


@settings(max_examples=3)
@given(
    lengths=st.lists(st.integers(1, 5), min_size=5, max_size=7), cuts=st.sets(st.integers(1, 4), min_size=2, max_size=2)
)
def test_three_stores_give_what_one_store_of_them_all_gives(lengths, cuts, tmp_path_factory):
    folder, episodes, (first, second) = tmp_path_factory.mktemp("merge"), make_episodes(lengths), sorted(cuts)
    sources = [
        write_with_tasks(folder / "a", episodes[:first], into=True),
        write_arrays(folder / "b", episodes[first:second]),
        write_with_tasks(folder / "c", episodes[second:], into=False),
    ]
    merged = merge([fetch(source, f"{source}-store") for source in sources], folder / "merged")
    whole = fetch(write_arrays(folder / "all", episodes), folder / "whole")
    for path in (merged, shard(merged, folder / "compact", compact=True)):
        for recipe in (
            Transitions(n_step=2),
            Windows(context=2),
            Windows(context=1, stride=2, join_steps=True, actions="from", extra=["returns", "action_valid"]),
            Chunks(horizon=3, history=2, start=-1),
            Critic(labels="ramp", oversample=False),
            Goals(mix="future=0.5,random=0.5"),
        ):
            ours, theirs = (
                {key: value for key, value in everything(store, recipe).items() if "episode" not in key}
                for store in (path, whole)
            )
            assert_same(ours, theirs)
        data = EpisodeDataset(path, Transitions(keep=["task", "source", "source_episode"]))
        batch = data[:]
        assert [data.texts["task"][code] for code in batch["task"]] == [
            TASKS[own % 4] for own in batch["source_episode"]
        ]
        assert [data.texts["source"][code][0] for code in batch["source"]] == [
            "abc"[(own >= first) + (own >= second)] for own in batch["source_episode"].tolist()
        ]


def test_ids_move_and_video_merges_with_frames_of_another_size(store, tmp_path, said):
    video = fetch(writers.write_lerobot(tmp_path / "source", make_episodes((3, 4))), tmp_path / "video")
    run("merge", store, video, "-o", merged := tmp_path / "merged", "--rename", "observation.state=state")
    assert f"Leaving out terminations, truncations: missing from {video}" in said()
    assert sorted(file.name for file in merged.iterdir()) == ["manifest.json", "origins.npy"]
    with pytest.raises(RlPrepError, match=r"different sizes.*resize="):
        everything(merged)
    expected = oracle.transitions(make_episodes(), None) + oracle.transitions(make_episodes((3, 4)), "last")
    batch = everything(merged, Transitions(), resize=(16, 32))
    oracle.check(batch, expected)
    assert batch["episode"].unique().tolist() == list(range(8))
    ready = shard(
        build(merged, tmp_path / "set", Transitions()),
        tmp_path / "ready",
        resize=(16, 32),
        shuffle=False,
        batch_size=99,
        dtype="uint8",
    )
    assert_same(next(iter(Loader(ready))), batch)
    assert json.loads(run("inspect", merged, "--json").stdout)["episodes"] == 8
    run("preview", merged, "-o", tmp_path / "sheet.png")


def small(folder, name, episodes=1, steps=3, fps=None, **arrays):
    (source := folder / f"{name}-source").mkdir(parents=True)
    for episode in range(episodes):
        own = {"image": [frame(episode, step) for step in range(steps + 1)], "actions": [len(name)] * steps}
        np.savez(source / f"episode_{episode}.npz", **(own | arrays))
    return fetch(source, folder / name, fps=fps, alignment="from")


def test_derived_and_merged_stores_merge_and_many_files_read_alike(tmp_path):
    def bands(batch):
        return batch["pixel_values"][:, 0, 0, 0, 4::8]

    stores = [
        derive(small(tmp_path, "s" * (size + 1)), tmp_path / f"d{size}", name="z", function=bands) for size in range(11)
    ]
    merged = merge([merge(stores[:10], tmp_path / "ten"), stores[10]], tmp_path / "merged")
    again = derive(merged, tmp_path / "again", name="y", function=bands)
    batch = EpisodeDataset(again, Windows(context=1, obs=["image", "z", "y"], keep="source", actions="from"))[:]
    for name in "zy":
        assert torch.equal(batch[f"observations.{name}"], batch["pixel_values"][:, :, 0, 0, 4::8])
    assert batch["actions"][::4, -1].tolist() == (batch["source"][::4, -1] + 1).tolist() == list(range(1, 12))
    assert "match the manifest" in run("verify", again).output
    shutil.move(tmp_path / "s", tmp_path / "moved")
    assert "is not there" in run("verify", again, code=1).output


def test_bad_merges(tmp_path):
    first, second = small(tmp_path, "a"), small(tmp_path / "other", "a", steps=4)
    merged = merge([first, second], tmp_path / "merged")
    assert EpisodeDataset(merged).texts["source"] == (
        f"{tmp_path.name}/a",
        "other/a",
    )
    for stores, options, message in [
        ([first, first], {}, "in the merge twice"),
        ([merged, second], {}, "in the merge twice"),
        ([first], {}, "at least two"),
        (
            [first, small(tmp_path, "v", actions=np.zeros((3, 2)))],
            {},
            "a has integers of shape scalar, .*v has floats of shape 2",
        ),
        ([first, second], {"drop": "picture"}, "No store has 'picture'"),
        ([first, second], {"rename": {"picture": "image"}}, "No store has 'picture'"),
        ([first, second], {"rename": {"actions": "image"}}, "two streams named 'image'"),
    ]:
        with pytest.raises(RlPrepError, match=message):
            merge(stores, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
    fetch(tmp_path / "a-source", first, alignment="from", trim_end=1, overwrite=True)
    with pytest.raises(RlPrepError, match="has changed since"):
        EpisodeDataset(merged)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Sources of 4 and of 400 samples."""
    folder = tmp_path_factory.mktemp("uneven")
    merged = merge([small(folder, "few"), small(folder, "many", episodes=50, steps=7)], folder / "merged")
    return EpisodeDataset(merged, Windows(context=0, obs="source_episode", keep="source"))


@pytest.mark.parametrize(
    ("shares", "share"), [({"few": 0.75, "many": 0.25}, 0.75), ({0: 1, "many": 3}, 0.25), (None, 0.5)]
)
def test_shares_hold_between_sources_of_any_size(shares, share, uneven):
    batches = list(islice(Loader(uneven, 404, sample_by="source", shares=shares, infinite=True), 100))
    counts = torch.cat([batch["index"] for batch in batches]).bincount()
    assert counts[:4] / 40_400 == pytest.approx([share / 4] * 4, abs=0.01) and len(counts) == 404 and counts.all()


def test_sampling_by_share_resumes_on_other_ranks(uneven):
    def loader(size, shares=(1, 2), **ranks):
        return Loader(uneven, size, sample_by="source", shares=dict(enumerate(shares)), drop_last=True, **ranks)

    unbroken, halves = loader(8), [loader(4, rank=rank, world_size=2) for rank in range(2)]
    batches = iter(unbroken)
    next(batches)
    for half in halves:
        half.load_state_dict(state := unbroken.state_dict())
    assert [one["index"] + two["index"] for one, two in zip(*map(as_lists, halves), strict=True)] == [
        batch["index"].tolist() for batch in batches
    ]
    with pytest.raises(RlPrepError, match="sample_by"):
        loader(8, (1, 3)).load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_by": "source", "shares": {"some": 1}}, "No sample has 'some'.*'few', 'many'"),
        ({"sample_by": "source", "shares": {"few": -1}}, "at least 0"),
        ({"sample_by": "source", "shares": {"few": 0}}, "all zero"),
        ({"sample_by": "colour"}, "no column 'colour'"),
        ({"shares": {"few": 1}}, "needs a column"),
    ],
)
def test_bad_shares(options, message, uneven):
    with pytest.raises(RlPrepError, match=message):
        Loader(uneven, **options)


def test_a_column_that_changes_within_an_episode_cannot_be_sampled_by(store):
    with pytest.raises(RlPrepError, match="changes within episode 0"):
        Loader(store, sample_by="actions")
