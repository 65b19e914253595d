"""What training loops do to a loader, in one process."""

import dataclasses
import json
import os
import pickle
from itertools import islice

import pytest
import torch
from episodes import as_lists, assert_same
from torch.utils.data import ConcatDataset, DataLoader, Subset

from rl_prep import (
    EpisodeDataset,
    Goals,
    InfiniteSampler,
    Loader,
    RlPrepError,
    WeightedSampler,
    Windows,
    build,
    derive,
    shard,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


@pytest.fixture
def goals(store):
    """27 samples."""
    return EpisodeDataset(store, Goals(obs="state"))


class Wrapper:
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.data[index]


def become(monkeypatch, rank, world_size):
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setenv("WORLD_SIZE", str(world_size))


def test_ranks_are_found_when_iteration_starts(goals, monkeypatch):
    loader, samplers = Loader(goals, 3), [InfiniteSampler(27), WeightedSampler(range(27))]
    become(monkeypatch, 1, 2)
    second = {"rank": 1, "world_size": 2}
    assert len(loader) == 5 and as_lists(loader) == as_lists(Loader(goals, 3, **second))
    for sampler, told in zip(
        samplers, [InfiniteSampler(27, **second), WeightedSampler(range(27), **second)], strict=True
    ):
        assert list(islice(sampler, 13)) == list(islice(told, 13))
    assert len(Loader(goals, 3, world_size=1)) == 9


def test_a_state_that_is_loaded_before_the_ranks_are_known(goals, monkeypatch):
    unbroken = Loader(goals, 3, rank=1, world_size=2)
    batches = iter(unbroken)
    next(batches), next(batches)
    early, alone = Loader(goals, 3), Loader(goals, 3)
    for loader in (early, alone):
        loader.load_state_dict(unbroken.state_dict())
    assert early.state_dict() == unbroken.state_dict()
    with pytest.raises(RlPrepError, match="global_batch=6"):
        next(iter(alone))
    become(monkeypatch, 1, 2)
    assert as_lists(early) == as_lists(batches)


def test_an_iteration_inside_another_is_an_error(goals):
    loader = Loader(goals, 3)
    with pytest.raises(RlPrepError, match="Another iteration"):
        for _ in loader:
            next(iter(loader))
    assert len(list(loader)) == 9
    assert len([loader.close() for _ in loader]) == 1


@pytest.mark.parametrize("ready_made", [False, True])
def test_a_running_loader_can_be_pickled(ready_made, store, tmp_path):
    loader = Loader(
        shard(store, tmp_path / "ready", batch_size=4, resize=2) if ready_made else store, 4, infinite=True, resize=2
    )
    batches = iter(loader)
    next(batches)
    copy = pickle.loads(pickle.dumps(loader))
    copy.load_state_dict(copy.state_dict())
    assert as_lists(islice(copy, 12)) == as_lists(islice(batches, 12))


def test_a_forked_child_goes_on_with_a_live_iterator(store, tmp_path):
    batches = iter(Loader(store, 1, resize=2))
    next(batches)
    if (child := os.fork()) == 0:
        try:
            (tmp_path / "child.json").write_text(json.dumps(as_lists(batches)))
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert json.loads((tmp_path / "child.json").read_text()) == as_lists(batches) != []


def test_a_subclasss_getitem_is_never_ignored(store):
    class Mine(EpisodeDataset):
        def __getitem__(self, index):
            return {}

    with pytest.raises(RlPrepError, match=r"Mine\.__getitem__.*transform"):
        Loader(Mine(store))


def goals_in(data, epoch):
    other = pickle.loads(pickle.dumps(data))
    other.set_epoch(epoch)
    return other[:]["goals"]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_count_passes_with_their_parent_and_follow_set_epoch(start, store):
    data = EpisodeDataset(store, Goals(), resize=8)
    loader = DataLoader(data, 27, num_workers=1, persistent_workers=True, multiprocessing_context=start)
    expected = [goals_in(data, epoch) for epoch in range(4)]
    assert_same(next(iter(loader)), data[:])
    assert torch.equal(goals_of(DataLoader(data, 27)), expected[1])
    for epoch in (3, 0, 2):
        data.set_epoch(epoch)
        assert torch.equal(next(iter(loader))["goals"], expected[epoch])
    assert not torch.equal(expected[1], expected[2]) and len(pickle.dumps(data)) < 5000


def test_a_child_that_sets_the_epoch_leaves_its_parents_alone(goals):
    before = goals[:]["goals"]
    if (child := os.fork()) == 0:
        goals.set_epoch(5)
        os._exit(0)
    os.waitpid(child, 0)
    assert torch.equal(goals[:]["goals"], before)


@pytest.mark.parametrize("workers", [0, 1])
def test_our_samplers_pass_the_epoch_on(workers, goals):
    batches = list(islice(DataLoader(goals, 6, sampler=InfiniteSampler(goals, shuffle=False), num_workers=workers), 9))
    assert torch.equal(
        torch.cat([batch["goals"] for batch in batches]), torch.cat([goals_in(goals, 0), goals_in(goals, 1)])
    )


def goals_of(loader):
    return torch.cat([batch["goals"] for batch in loader])


@pytest.mark.parametrize("persistent", [False, True])
def test_each_pass_of_a_plain_dataloader_draws_afresh(persistent, goals):
    expected, before = [goals_in(goals, epoch) for epoch in range(5)], goals[:]["goals"]
    two = DataLoader(goals, 5, num_workers=2, persistent_workers=persistent, multiprocessing_context="fork")
    for epoch, loader in enumerate([DataLoader(goals, 5), two, two, DataLoader(goals, 5), two]):
        assert torch.equal(goals_of(loader), expected[epoch]), epoch
    assert len({str(drawn.tolist()) for drawn in expected}) == 5 and torch.equal(goals[:]["goals"], before)


@pytest.mark.parametrize("wrap", [lambda data: Subset(data, range(12)), lambda data: ConcatDataset([data]), Wrapper])
def test_goals_and_crops_are_fresh_behind_a_wrapper_too(wrap, goals, doom):
    for data, key in ((goals, "goals"), (EpisodeDataset(doom, Windows(context=0), resize=8, crop=4), "pixel_values")):
        loader = DataLoader(wrap(data), 12)
        assert len({str(next(iter(loader))[key].tolist()) for _ in range(3)}) == 3


def test_a_pass_that_is_longer_than_the_dataset_draws_afresh(goals):
    class Twice(Wrapper):
        def __getitem__(self, index):
            return {"goals": self.data[index]["goals"], "again": self.data[index]["goals"]}

    for data in (goals, Twice(goals)):
        batches = list(DataLoader(data, 27, sampler=list(range(27)) * 3))
        assert len({str(batch["goals"].tolist()) for batch in batches}) == 3
    assert all(torch.equal(batch["goals"], batch["again"]) for batch in batches)


def test_a_named_epoch_and_validation_keep_their_draws(goals, store, tmp_path):
    goals.set_epoch(0)
    for data in (goals, EpisodeDataset(build(store, tmp_path / "set", Goals(obs="state"), val=0.5), split="val")):
        assert all(torch.equal(goals_of(DataLoader(data, 5)), data[:]["goals"]) for _ in range(2))


@pytest.mark.parametrize("looks", [1, 3])
@pytest.mark.parametrize("names_epochs", [False, True])
@pytest.mark.parametrize("stop", [0, 2, 5, 6])
def test_a_look_at_a_batch_after_resuming_loses_nothing(stop, names_epochs, looks, goals):
    unbroken, stopped, loader = (Loader(goals, 5) for _ in range(3))
    expected = (as_lists(unbroken) + as_lists(unbroken))[stop:]
    list(islice(stopped, stop))
    loader.load_state_dict(stopped.state_dict())
    assert as_lists(next(iter(loader)) for _ in range(looks)) == expected[:1] * looks
    seen = []
    for epoch in range(0 if names_epochs else loader.epoch, 2):
        if names_epochs:
            loader.set_epoch(epoch)
        seen += as_lists(loader)
    assert seen == expected


def test_a_run_that_takes_one_batch_from_each_iteration_moves_on(goals):
    loader = Loader(goals, 5)
    loader.load_state_dict(loader.state_dict())
    assert len({str(next(iter(loader))["index"]) for _ in range(20)}) == 12


def test_a_sampler_that_workers_draw_ahead_from_asks_what_was_used(goals):
    sampler = WeightedSampler([1] * 27)
    batches = iter(DataLoader(goals, 3, sampler=sampler, num_workers=1))
    next(batches)
    with pytest.raises(RlPrepError, match="consumed=N"):
        sampler.state_dict()
    assert sampler.state_dict(consumed=3)["position"] == 3
    list(batches)
    assert sampler.state_dict()["position"] == 27


def test_a_value_that_shares_leaves_out_is_named(store, tmp_path, said):
    data = EpisodeDataset(derive(store, tmp_path / "odd", name="odd", function=lambda batch: batch["episode"] % 2))
    assert (next(iter(Loader(data, sample_by="odd", shares={1: 1})))["episode"] % 2).all()
    assert "does not name 0" in said()


def test_next_works_on_the_infinite_sampler():
    sampler = InfiniteSampler(5, seed=2)
    drawn = [next(sampler) for _ in range(7)]
    assert [*drawn, next(pickle.loads(pickle.dumps(sampler)))] == list(islice(InfiniteSampler(5, seed=2), 8))


def test_the_advice_for_a_reward_function_keeps_the_saved_options(store, tmp_path):
    def reward_fn(achieved, goal, batch):
        return batch["step"], batch["step"] < 0

    with pytest.raises(RlPrepError, match=r"dataclasses\.replace\(dataset\.recipe"):
        build(store, tmp_path / "set", Goals(reward_fn=reward_fn))
    dataset = EpisodeDataset(build(store, tmp_path / "set", Goals("final=1", gamma=0.5, obs="state")))
    batch = EpisodeDataset(tmp_path / "set", dataclasses.replace(dataset.recipe, reward_fn=reward_fn))[:]
    assert all(torch.equal(batch[key], dataset[:][key]) for key in ("goals", "discounts"))
    assert batch["rewards"].tolist() == batch["step"].tolist()
