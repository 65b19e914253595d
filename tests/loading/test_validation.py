"""On several ranks, each validation sample counts once. test_frameworks.py has the real processes."""

import pytest
import torch
from episodes import as_lists, assert_same

from rl_prep import Chunks, EpisodeDataset, Loader, RlPrepError, Windows, build, shard


@pytest.fixture(scope="module")
def held_out(store, tmp_path_factory):
    return build(store, tmp_path_factory.mktemp("held-out") / "set", Windows(context=1), val=0.6)


def dealt(data, batch_size, world_size, **options):
    loaders = [Loader(data, batch_size, rank=rank, world_size=world_size, **options) for rank in range(world_size)]
    ranks = [list(loader) for loader in loaders]
    assert list(map(len, ranks)) == list(map(len, loaders))
    return ranks


def check_each_once(ranks, data, batch_size):
    batches = [batch for own in ranks for batch in own]
    assert sorted(index for batch in batches for index in batch["index"].tolist()) == list(range(len(data)))
    assert batch_size == 1 or len(set(map(len, ranks))) == 1
    for batch in batches:
        assert 1 <= len(batch["index"]) <= batch_size and not batch.pop("repeat").any()
        assert_same(batch, data[batch["index"]])


@pytest.mark.parametrize("world_size", [2, 3, 4, 7])
def test_each_sample_comes_once_and_the_ranks_take_as_many_steps(world_size, held_out):
    data = EpisodeDataset(held_out, split="val", resize=2)
    for batch_size in (1, 2, 3, 4, 5, 32):
        check_each_once(dealt(data, batch_size, world_size, workers=0), data, batch_size)


@pytest.mark.parametrize("batch_size", [1, 2, 5, 32])
def test_ready_made_batches_are_cut_anew(batch_size, held_out, tmp_path):
    folder = shard(held_out, tmp_path / "ready", batch_size=batch_size, resize=2, shard_size="1kB")
    for world_size in (2, 4):
        ranks = dealt(folder, None, world_size, split="val")
        check_each_once(ranks, EpisodeDataset(held_out, split="val", resize=2), batch_size)


def test_a_whole_store_in_order_is_evaluated_too(store):
    data = EpisodeDataset(store, Chunks(obs="state"))
    check_each_once(dealt(data, 4, 4, shuffle=False), data, 4)
    in_step = dealt(data, 1, 4, shuffle=False)
    assert len(set(map(len, in_step))) == 1 and in_step[-1][-1]["repeat"].all()


@pytest.mark.parametrize("ready_made", [False, True])
def test_validation_resumes(ready_made, held_out, tmp_path):
    folder = shard(held_out, tmp_path / "shards", compact=not ready_made, batch_size=2, resize=2)
    for rank in range(3):
        unbroken, resumed = (Loader(folder, split="val", rank=rank, world_size=3) for _ in range(2))
        batches = iter(unbroken)
        next(batches)
        resumed.load_state_dict(unbroken.state_dict())
        assert as_lists(resumed) == as_lists(batches) != []


def test_fewer_samples_than_ranks_are_refused(held_out):
    with pytest.raises(RlPrepError, match=r"99 ranks cannot share \d+ validation samples.*world_size=1"):
        next(iter(Loader(held_out, split="val", rank=0, world_size=99)))


def test_the_ranks_share_the_rest_in_order(store):
    ranks = dealt(EpisodeDataset(store, resize=2), 32, 4, shuffle=False)
    assert torch.cat([batch["index"] for (batch,) in ranks]).tolist() == list(range(33))
