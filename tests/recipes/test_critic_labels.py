"""Several targets, values, outcomes and redrawn rows."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import oracle
import pytest
import torch
from episodes import assert_resumes_on_other_ranks, assert_same, everything, refused, run
from hypothesis import given
from hypothesis import strategies as st
from varied import EPISODES, LACKS, batch_of, dataset_of

from rl_prep import Critic, EpisodeDataset, Loader, RlPrepError, build, fetch, inspect, shard

WOOD = Critic(target="ainventory_wood", when="increase", context=1, size=120, redraw=True)


def places(batch):
    return list(zip(batch["episode"].tolist(), batch["step"].tolist(), strict=True))


def epoch_of(loader):
    return sorted(
        (*place, label)
        for batch in loader
        for place, label in zip(places(batch), batch["labels"].tolist(), strict=True)
    )


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    """Columns of rare events, of which `hit_never` has none."""
    random = np.random.default_rng(0)
    episodes = [
        {"state": np.arange(41.0), "action": np.ones(40, int), "hit_never": np.zeros(41)}
        | {f"hit_{name}": (random.random(41) < share) * 1.0 for name, share in (("a", 0.15), ("b", 0.04), ("c", 0.02))}
        for _ in range(8)
    ]
    return fetch(episodes, tmp_path_factory.mktemp("targets") / "store")


@given(EPISODES, LACKS, st.booleans(), st.sampled_from(["binary", "ramp", "discounted"]))
def test_negative_events_match_the_loop(episodes, lacks, into, labels):
    recipe = Critic(when="negative", labels=labels, gamma=0.5, oversample=False)
    if any(reward < 0 for episode in episodes for reward in episode.rewards):
        oracle.check(batch_of(episodes, lacks, recipe, into), oracle.critic(episodes, lacks, labels, 5, 0.5, sign=-1))
    else:
        with pytest.raises(RlPrepError, match="no positives"):
            batch_of(episodes, lacks, recipe, into)


@given(EPISODES, LACKS, st.booleans())
def test_a_rewards_value_goes_with_the_frame_that_it_arrived_with(episodes, lacks, into):
    expected = [
        {"pixel_values": [episode.id, state], "labels": episode.rewards[state - 1]}
        for episode in episodes
        for state in oracle.states(episode, lacks)
        if state
    ]
    try:
        oracle.check(batch_of(episodes, lacks, Critic(labels="value"), into), expected)
    except RlPrepError as error:
        assert lacks == "last" and "Over half" in str(error)


@given(EPISODES, LACKS, st.sampled_from(["outcome", "progress", "binary"]), st.sampled_from([0, 1, 2]))
def test_success_matches_the_loop(episodes, lacks, labels, least):
    expected = []
    for episode in episodes:
        own, succeeds = oracle.states(episode, lacks), sum(episode.rewards) >= least
        for at, state in enumerate(own):
            label = {"outcome": 1, "progress": at / (len(own) - 1) if own[1:] else 1, "binary": state == own[-1]}
            expected.append({"pixel_values": [episode.id, state], "labels": succeeds * label[labels]})
    when = {"when": "last"} if labels == "binary" else {}
    recipe = Critic(labels=labels, success=f"return >= {least}", oversample=False, **when)
    if labels != "binary" or any(sample["labels"] for sample in expected):
        oracle.check(batch_of(episodes, lacks, recipe), expected)
    else:
        with pytest.raises(RlPrepError, match="no episode passes"):
            batch_of(episodes, lacks, recipe)


@given(
    st.lists(st.sampled_from(["hit_a", "hit_b", "hit_c"]), min_size=2, unique=True),
    st.sampled_from(["binary", "ramp", "discounted", "return", "value"]),
)
def test_several_targets_are_each_one_alone(targets, names, labels):
    recipe = Critic(target=names, labels=labels, oversample=False)
    data = EpisodeDataset(targets, recipe)
    alone = [everything(targets, replace(recipe, target=name))["labels"] for name in names]
    assert data.label_names == tuple(names) and torch.equal(data[:]["labels"], torch.stack(alone, 1))


@pytest.mark.parametrize(
    ("names", "captions"),
    [
        (["achievement_collect_wood", "achievement_collect_water"], ["water 2", "wood 1"]),
        (["info.won", "info.lost"], ["lost 2", "won 1"]),
        (["log/a_won", "log/a_lost"], ["lost 2", "won 1"]),
        (["wood", "water"], ["water 2", "wood 1"]),
        (["/won", "lost"], ["lost 2", "/won 1"]),
    ],
)
def test_captions_leave_out_the_words_that_all_targets_begin_with(tmp_path, names, captions):
    episode = {names[0]: np.full(4, 1.0), names[1]: np.full(4, 2.0), "state": np.arange(4.0), "action": np.ones(3, int)}
    data = EpisodeDataset(fetch([episode], tmp_path / "store"), Critic(target=names, labels="value"))
    (card,) = data.recipe.cards({key: value.numpy() for key, value in data[0].items()})
    assert card.panels[0].caption == captions


def test_a_value_is_the_rows_own(worked):
    assert everything(worked, Critic(target="value", labels="value"))["labels"].tolist() == [0, 1, 3, 6, 2, 2, 1]
    batch = everything(worked, Critic(target=["value", "reward"], labels="value"))
    assert batch["labels"].tolist() == [[1, 0], [3, 5], [6, 1], [2, 0], [1, 0]]


def test_each_target_with_events_gets_an_equal_share(tmp_path):
    events = {"x_a": range(30), "x_b": range(30, 33), "x_c": [40], "x_none": []}
    episode = {name: np.isin(np.arange(201), rows) * 1 for name, rows in events.items()}
    store = fetch([episode | {"state": np.arange(201.0), "action": np.ones(200, int)}], tmp_path / "store")
    said = run("build-critic", store, "-o", tmp_path / "set", "--target", "x_*", "--size", 60).output
    assert "'x_none' has no event" in said
    data = EpisodeDataset(tmp_path / "set")
    labels = data[:]["labels"]
    assert data.label_names == tuple(events) and labels.dtype == torch.float32
    assert labels.sum(0).tolist() == [10, 10, 10, 0] and (labels.sum(1) == 0).sum() == 30
    assert data.prior == {"no event": 167 / 201} | {name: len(rows) / 201 for name, rows in events.items()}
    assert everything(store, Critic(target="x_[c]"))["labels"].shape[1:] == (1,)
    assert everything(store, Critic(target=["x_c"]))["labels"].shape[1:] == ()


def test_graded_labels_of_several_targets_have_even_bands(targets, tmp_path):
    dataset = build(targets, tmp_path / "set", Critic(target="hit_*", labels="ramp", size=180))
    classes = inspect(dataset)["selection"]["splits"]["train"]["classes"]
    after = {name: counts["after"] for name, counts in classes.items() if counts["after"]}
    assert after == {"low": 60} | {f"hit_{name} {band}": 20 for name in "abc" for band in ("middle", "high")}
    assert (everything(dataset)["labels"].amax(1) <= 0.3).sum() == 60


def test_several_targets_in_shards_and_previews(crafter, tmp_path):
    recipe = Critic(target="achievement_*", when="increase", context=1, size=64)
    dataset = build(crafter, tmp_path / "set", recipe, val=0.3)
    compact = shard(dataset, tmp_path / "compact", compact=True)
    ready = shard(dataset, tmp_path / "ready", dtype="uint8", shuffle=False, batch_size=64)
    assert everything(dataset)["labels"].shape == (64, 22)
    assert_same(everything(compact), everything(dataset))
    assert_same(next(iter(Loader(ready, shuffle=False))), everything(dataset))
    assert EpisodeDataset(compact).prior == EpisodeDataset(dataset).prior
    for folder in (dataset, ready):
        run("preview", folder, "-o", tmp_path / "sheet.png")
        assert "achievement_collect_wood" in run("inspect", folder, "--no-frames").output


def test_the_prior_is_that_of_the_splits_own_rows(worked, tmp_path):
    dataset = build(worked, tmp_path / "set", Critic(), val_episodes=1)
    assert EpisodeDataset(dataset).prior == {"negative": 0.5, "positive": 0.5}
    assert EpisodeDataset(dataset, split="val").prior == {"negative": 1, "positive": 0}
    assert EpisodeDataset(dataset).label_names == ("reward",)
    assert EpisodeDataset(worked, Critic(labels="return")).prior is None
    assert EpisodeDataset(worked).prior is None and EpisodeDataset(worked).label_names is None


def test_a_failure_never_reaches_one_unasked(worked, tmp_path):
    said = run("build-critic", worked, "-o", tmp_path / "set", "--labels", "progress", code=1).output
    assert "1 of 2 episodes failed" in said and "--success 'max(success) == 1'" in said
    assert not (tmp_path / "set").exists()
    recipe = Critic(labels="progress", oversample=False)
    labels = everything(worked, replace(recipe, success="max(success) == 1"))["labels"]
    assert labels.tolist() == pytest.approx([0, 1 / 3, 2 / 3, 1, 0, 0, 0])
    assert everything(worked, replace(recipe, success="length > 0"))["labels"][-1] == 1
    assert len(everything(build(worked, tmp_path / "set", recipe, where="max(success) == 1"))["labels"]) == 4
    assert len(EpisodeDataset(worked, recipe, where="max(success) == 1")) == 4
    with refused(RlPrepError, "1 of 1 episode failed"):
        build(worked, tmp_path / "other", recipe, episodes=1)


def test_a_flag_that_is_never_set_marks_no_failure_where_the_tasks_end(tmp_path, said):
    def labels(terminated):
        episode = {"state": [0.0, 1, 2], "action": [1, 1], "next.success": [False] * 2, "terminated": terminated}
        store = fetch([episode], tmp_path / "store", overwrite=True)
        return everything(store, Critic(labels="progress", oversample=False))["labels"].tolist()

    assert labels(True) == [0, 0.5, 1] and "'next.success' is never set" in said()
    with pytest.raises(RlPrepError, match="1 of 1 episode failed"):
        labels(False)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target", "nothing_*"], "matches no column"),
        (["--target", "value", "--target", "absent"], "no column 'absent'"),
        (["--labels", "outcome"], "--success 'max(success) == 1'"),
        (["--labels", "outcome", "--success", "return > 99"], "Try another --success"),
        (["--labels", "outcome", "--success", "wins"], "Cannot read --success"),
        (["--success", "return > 0"], "--success is for"),
        (["--redraw", "--no-oversample"], "nothing to draw"),
        (["--redraw", "--labels", "value"], "nothing to draw"),
        (["--target", "success", "--target", "reward", "--size", "2"], "Raise --size"),
        (["--labels", "value", "--when", "increase"], "makes no use of --when"),
    ],
)
def test_bad_options_write_nothing(flags, message, worked, tmp_path):
    assert message in run("build-critic", worked, "-o", tmp_path / "set", *flags, code=1).output
    assert not (tmp_path / "set").exists()


@given(EPISODES, LACKS, st.integers(2, 30), st.integers(1, 50))
def test_redrawn_rows_keep_their_labels_and_shares(episodes, lacks, size, epoch):
    natural = {tuple(row["pixel_values"]): row["labels"] for row in oracle.critic(episodes, lacks)}
    (data := dataset_of(episodes, lacks, Critic(size=size, redraw=True))).set_epoch(epoch)
    batch, each = data[:], min(list(natural.values()).count(0), size // 2)
    shown = list(map(tuple, oracle.read_off(batch["pixel_values"])))
    assert batch["labels"].tolist() == [natural[place] for place in shown]
    negatives = Counter(place for place in shown if not natural[place])
    assert len(shown) == 2 * each and list(negatives.values()) == [1] * each
    assert data.table("labels")["labels"].tolist() == batch["labels"].tolist()


def test_each_epoch_has_other_negatives_and_shards_hold_the_first(crafter, tmp_path):
    dataset = build(crafter, tmp_path / "set", WOOD, val=0.3)
    loader = Loader(dataset)
    epochs = [epoch_of(loader) for _ in range(5)]
    assert len({sample for epoch in epochs for sample in epoch if not sample[2]}) > 4 * 60
    assert epochs[0] == epoch_of(Loader(build(crafter, tmp_path / "fixed", replace(WOOD, redraw=False), val=0.3)))
    assert epochs[0] == epoch_of(Loader(shard(dataset, tmp_path / "ready")))
    compact = Loader(shard(dataset, tmp_path / "compact", compact=True))
    assert [epoch_of(compact) for _ in range(5)] == epochs
    held_out = Loader(dataset, split="val")
    assert epoch_of(held_out) == epoch_of(held_out)
    plain = torch.utils.data.DataLoader(EpisodeDataset(dataset), 40)
    assert [epoch_of(plain) for _ in range(2)] == epochs[:2]
    assert json.loads((dataset / "manifest.json").read_text())["format_version"] == 3


def test_redrawn_rows_resume_on_other_ranks(crafter, tmp_path):
    assert_resumes_on_other_ranks(build(crafter, tmp_path / "set", WOOD), resize=4)


@pytest.mark.parametrize(
    "options", [{"weights": "labels"}, {"sample_by": "episode"}, {"order": "blocks"}, {"order": "streams"}]
)
def test_orders_that_need_fixed_rows_refuse_redrawn_ones(options, crafter):
    with pytest.raises(RlPrepError, match="each epoch"):
        Loader(EpisodeDataset(crafter, WOOD), **options)
