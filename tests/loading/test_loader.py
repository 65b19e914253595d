import gc
import io
import subprocess
import sys
import threading
from collections import Counter
from itertools import chain, islice

import numpy as np
import pytest
import torch
from episodes import as_lists, assert_same, contents, read_off
from torch.utils.data import default_collate

from rl_prep import EpisodeDataset, Goals, Loader, RlPrepError, Transitions, Windows, build, drop_context, fetch, shard
from rl_prep.loading.batcher import TorchNormalizer
from rl_prep.loading.device import Mover


@pytest.fixture(scope="module")
def goals(store):
    """27 samples."""
    return EpisodeDataset(store, Goals(obs="state"))


def reloaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def order(loader):
    return [index for batch in loader for index in batch["index"].tolist()]


def noisy(batch, generator):
    return batch | {"noise": torch.rand(1, generator=generator)}


def loader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("rl-prep-loader")]


def test_indexing(store):
    data = EpisodeDataset(store, Windows(context=2))
    assert_same(data[[5, 1, -1]], default_collate([data[5], data[np.int64(1)], data[torch.tensor(32)]]))
    assert_same(data[2:9:3], data[[2, 5, 8]])
    assert data[4:4]["pixel_values"].shape == (0, 3, 3, 16, 32)
    assert (batch := data[:2])["input_ids"] is batch["actions"]
    for index, error in ((33, IndexError), ([0, -34], IndexError), (1.0, TypeError), ([True], TypeError)):
        with pytest.raises(error):
            data[index]


def test_epochs_and_seeds_give_other_orders(goals):
    loader = Loader(goals, 5)
    first, second = order(loader), order(loader)
    assert sorted(first) == sorted(second) == order(Loader(goals, 5, shuffle=False)) == list(range(27))
    assert len({tuple(first), tuple(second), tuple(order(Loader(goals, 5, seed=1)))}) == 3
    loader.set_epoch(1)
    assert order(loader) == second and loader.epoch == 2
    assert order(islice(Loader(goals, 5, infinite=True), 12)) == first + second
    loader.set_epoch(0)
    next(iter(loader))
    assert order(loader) == second


def test_the_result_does_not_depend_on_the_threads(store):
    results = [as_lists(Loader(store, 4, workers=workers, transform=noisy, resize=2)) for workers in (0, 1, 5)]
    assert results[0] == results[1] == results[2]
    assert len({batch["noise"][0] for batch in results[0]}) == 9


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"drop_last": True},
        {"weights": np.arange(27)},
        {"sample_by": "episode"},
        {"rank": 1, "world_size": 2},
        {"infinite": True},
        "ready-made",
    ],
)
def test_resuming_at_every_batch_and_again(options, goals, store, tmp_path):
    if options == "ready-made":
        goals, options = (
            shard(
                build(store, tmp_path / "set", Goals(obs="state")), tmp_path / "shards", batch_size=5, shard_size="3kB"
            ),
            {},
        )

    def run(state, count):
        """The batches, and the state before each and after the last."""
        loader = Loader(goals, 5, seed=3, transform=noisy, **options)
        if state:
            loader.load_state_dict(reloaded(state))
        batches, states = [], [loader.state_dict()]
        for batch in islice(chain.from_iterable([loader] * 4), count):
            batches.append(batch)
            states.append(loader.state_dict())
        return as_lists(batches), states

    def plain(states):
        return [
            state | {"weights": None if state["weights"] is None else state["weights"].tolist()} for state in states
        ]

    total = 2 * len(Loader(goals, 5, **options)) + 2
    unbroken, states = run(None, total)
    for first in range(total):
        batches, later = run(states[first], total - first)
        assert batches == unbroken[first:] and plain(later) == plain(states[first:])  # so each of these resumes too


@pytest.mark.parametrize("stop", [2, 6])
def test_the_usual_training_loop_resumes(stop, goals):
    loader = Loader(goals, 5)
    unbroken = order(loader) + order(loader)
    loader.set_epoch(0)
    seen, resumed = order(islice(loader, stop)), Loader(goals, 5)
    resumed.load_state_dict(loader.state_dict())
    for epoch in range(2):
        resumed.set_epoch(epoch)
        seen += order(resumed)
    assert seen == unbroken


def merged(loaders, count=None):
    """Global batches, without the marked repeats."""
    batches = []
    for parts in zip(*(islice(loader, count) for loader in loaders), strict=True):
        whole = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        fresh = ~whole.pop("repeat", torch.zeros(len(whole["index"]), dtype=bool))
        batches.append({name: tensor[fresh] for name, tensor in whole.items()})
    return as_lists(batches)


@pytest.mark.parametrize(("before", "after"), [(1, 2), (3, 2), (6, 1)])
@pytest.mark.parametrize("weights", [None, range(27)])
def test_resuming_on_another_number_of_ranks(before, after, weights, goals):
    def ranks(count):
        return [Loader(goals, 6 // count, rank=rank, world_size=count, weights=weights) for rank in range(count)]

    first, second = ranks(before), ranks(after)
    head = merged(first, 2)
    for loader in second:
        loader.load_state_dict(first[0].state_dict())
    assert head + merged(second) == merged(ranks(1))


def test_more_ranks_than_samples_fill_with_marked_repeats(goals):
    batches = [batch for rank in range(4) for batch in Loader(goals, 20, rank=rank, world_size=4)]
    assert [len(batch["index"]) for batch in batches] == [20] * 4
    assert sorted(torch.cat([batch["index"][~batch["repeat"]] for batch in batches]).tolist()) == list(range(27))


def test_weights_and_their_updates(goals):
    loader = Loader(goals, 9, weights=[0, 1, 3] + [0] * 24, infinite=True)
    batches = iter(loader)
    counts = Counter(order(islice(batches, 300)))
    assert counts.keys() == {1, 2} and counts[2] / 2700 == pytest.approx(0.75, abs=0.03)
    loader.update_weights(torch.eye(27)[26])
    assert order([next(batches)]) == [26] * 9
    loader.update_weights([0, 5.0], index=torch.tensor([26, 4]))
    resumed = Loader(goals, 9, infinite=True)
    resumed.load_state_dict(reloaded(loader.state_dict()))
    assert order([next(batches)]) == order(islice(resumed, 1)) == [4] * 9


def test_weights_above_two_to_the_24(tmp_path):
    size = 2**24 + 1
    np.savez(tmp_path / "long.npz", state=np.zeros(size, bool))
    weights = np.ones(size, np.float32)
    weights[-1], weights[-2] = 2**24, 0
    data = EpisodeDataset(fetch(tmp_path / "long.npz", tmp_path / "store"), Windows(context=0))
    index = next(iter(Loader(data, 20_000, weights=weights, workers=0)))["index"]
    assert (index == size - 1).float().mean() == pytest.approx(0.5, abs=0.02)
    others = index[index < size - 1]
    assert np.histogram(others, 4, (0, size))[0] / len(others) == pytest.approx([0.25] * 4, abs=0.02)
    assert (others % 2).float().mean() == pytest.approx(0.5, abs=0.02)


def test_sampling_by_episode(goals):
    batches = list(islice(Loader(goals, 27, sample_by="episode", infinite=True), 300))
    assert torch.cat([batch["episode"] for batch in batches]).bincount() / 8100 == pytest.approx([1 / 6] * 6, abs=0.02)
    assert set(order(batches)) == set(range(27))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [-1] + [1] * 26}, "not negative"),
        ({"weights": [float("nan")] * 27}, "finite"),
        ({"weights": [0] * 27}, "all zero"),
        ({"weights": [1] * 26}, "length 27"),
        ({"weights": [1] * 27, "shuffle": False}, "only one"),
        ({"batch_size": 14, "drop_last": True, "rank": 0, "world_size": 2}, "no batch"),
        ({"batch_size": 0}, "at least 1"),
        ({"rank": 2, "world_size": 2}, "below world_size"),
        ({"resize": 8}, "to the EpisodeDataset"),
        ({"device": "cuda:99"}, "no GPU"),
    ],
)
def test_bad_options(options, message, goals):
    with pytest.raises(RlPrepError, match=message):
        Loader(goals, **options)


def test_a_state_from_other_data_or_settings_is_refused(goals, store):
    state = Loader(goals, 5).state_dict()
    for loader, message in [
        (Loader(EpisodeDataset(store, Transitions(obs="state")), 5), "other data"),
        (Loader(goals, 6), "global_batch=5"),
        (Loader(goals, 5, seed=1), "seed=0"),
        (Loader(goals, 5, weights=[1] * 27), "without weights"),
    ]:
        with pytest.raises(RlPrepError, match=message):
            loader.load_state_dict(state)


def test_threads_stop_when_dropped_and_errors_reach_the_caller(store):
    batches = iter(Loader(store, 2, infinite=True))
    next(batches)
    assert loader_threads()
    del batches
    gc.collect()
    assert not loader_threads()
    with pytest.raises(ZeroDivisionError):
        list(Loader(EpisodeDataset(store, Goals(reward_fn=lambda *_: 1 / 0))))
    assert not loader_threads()


def test_exiting_in_the_middle_of_an_epoch_is_silent(store):
    script = "import sys, rl_prep; sys.kept = iter(rl_prep.Loader(sys.argv[1], infinite=True)); next(sys.kept)"
    result = subprocess.run([sys.executable, "-c", script, store], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("compact", [True, False])
def test_a_batch_belongs_to_the_caller(compact, store, tmp_path):
    folder = shard(store, tmp_path / "shards", compact=compact, batch_size=2, resize=160, dtype="uint8")
    before, loader, kept = contents(folder), Loader(folder, shuffle=False), []
    for _ in range(2):
        for batch in loader:
            kept.append((batch["pixel_values"][0, -1].numpy(), [batch["episode"][0].item(), batch["step"][0].item()]))
            batch["pixel_values"][1:] = 7
            batch["step"] += 1
    assert all(read_off(view) == place for view, place in kept)
    assert contents(folder) == before


def test_200_shards_with_50_descriptors(tmp_path):
    np.savez(tmp_path / "episode.npz", image=np.random.default_rng(0).integers(0, 256, (1000, 96, 96, 3), np.uint8))
    store = fetch(tmp_path / "episode.npz", tmp_path / "store")
    paths = [
        shard(store, tmp_path / "compact", compact=True, shard_size="140kB", context=3, batch_size=16),
        shard(store, tmp_path / "ready", context=0, batch_size=5, dtype="uint8", shard_size=1),
    ]
    assert [len(list(path.rglob("*.pt"))) for path in paths] == [200, 200]
    script = """
import resource, sys, psutil, torch, rl_prep
resource.setrlimit(resource.RLIMIT_NOFILE, (50, 50))
for path in sys.argv[1:]:
    loader, kept, memory = rl_prep.Loader(path, dtype="uint8", workers=2), [], []
    for epoch in range(3):
        for batch in loader:
            if len(kept) < 3:
                kept.append((batch["pixel_values"], batch["pixel_values"].clone()))
        memory.append(psutil.Process().memory_info().rss)
    assert all(torch.equal(*pair) for pair in kept)
    assert memory[2] - memory[0] < 20e6, memory  # an epoch's batches take 27 MB or more
"""
    result = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("normalize", ["symmetric", "unit", "imagenet", "none"])
def test_the_path_for_other_devices_gives_the_cpus_batches(normalize, dtype, doom, monkeypatch):
    """The CPU plays the other device, since "meta" has no values to compare."""
    data, normalized, real = (
        EpisodeDataset(doom, Windows(context=1), resize=32, normalize=normalize, dtype=dtype),
        [],
        TorchNormalizer.apply,
    )
    monkeypatch.setattr(Mover, "is_cpu", False)
    monkeypatch.setattr(
        TorchNormalizer, "apply", lambda own, frames: normalized.append(frames.dtype) or real(own, frames)
    )
    batch = next(iter(Loader(data, 3, shuffle=False, workers=0)))
    assert normalized == [torch.uint8] and batch["pixel_values"].dtype == getattr(torch, dtype)
    assert_same(batch, data[:3])


def test_every_tensor_reaches_the_device_before_the_transform(store):
    def transform(batch, generator):
        assert {tensor.device.type for tensor in batch.values()} == {"meta"}
        return drop_context(batch, generator)

    batch = next(iter(Loader(store, 4, device="meta", dtype=torch.bfloat16, transform=transform)))
    assert batch["pixel_values"].dtype == torch.bfloat16 and batch["input_ids"] is batch["actions"]


@pytest.mark.parametrize(
    ("device", "local_rank", "gpus", "chosen", "expected"),
    [
        ("cuda", "3", 4, 0, 3),
        ("cuda", "3", 1, 0, 0),  # each rank sees only its own GPU
        ("cuda", "3", 8, 6, 6),  # after torch.cuda.set_device
        ("cuda", "", 4, 0, 0),
        ("cuda:0", "3", 4, 0, 0),
    ],
)
def test_each_rank_takes_its_own_gpu(device, local_rank, gpus, chosen, expected, goals, monkeypatch):
    """torch only pretends to have GPUs, so the run ends where the loader opens its stream on one."""

    def stream(device):
        raise InterruptedError(device)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: chosen)
    monkeypatch.setattr(torch.cuda, "Stream", stream)
    loader = Loader(goals, device=device)
    monkeypatch.setenv("LOCAL_RANK", local_rank)
    with pytest.raises(InterruptedError, match=f"cuda:{expected}"):
        next(iter(loader))
