"""Shuffles, the samplers for plain DataLoaders, and the augmentations."""

from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from rl_prep import (
    Critic,
    EpisodeDataset,
    InfiniteSampler,
    Loader,
    RlPrepError,
    WeightedSampler,
    drop_context,
    noise_negatives,
)
from rl_prep.core.draws import Draws, Permutation
from rl_prep.loading.makers import FromSamples
from rl_prep.loading.order import Weights


@pytest.mark.parametrize("size", [1, 2, 4096, 4097, 8191, 8192, 100_003])
def test_a_permutation_has_every_number_once(size):
    assert np.array_equal(np.sort(Permutation(size, 5)[np.arange(size)]), np.arange(size))


def test_large_shuffles_are_even_and_break_up_neighbours():
    size = 1_000_003
    shuffled = Permutation(size, 1)[np.arange(size)]
    for pair in ((np.arange(size), shuffled), (shuffled[:-1], shuffled[1:])):
        counts = np.histogram2d(*pair, 30)[0]
        assert 700 < ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 1000  # chi-square, 841 degrees of freedom


def test_the_infinite_sampler_follows_the_loaders_order(store):
    data = EpisodeDataset(store, resize=2)
    plain = [
        batch["index"].tolist() for batch in islice(DataLoader(data, 11, sampler=InfiniteSampler(data, seed=4)), 7)
    ]
    assert plain == [batch["index"].tolist() for batch in islice(Loader(data, 11, seed=4, infinite=True), 7)]


@pytest.mark.parametrize(
    "make",
    [lambda **ranks: InfiniteSampler(7, **ranks), lambda **ranks: WeightedSampler(range(7), infinite=True, **ranks)],
)
def test_samplers_share_one_stream_and_resume(make):
    stream = list(islice(make(), 30))
    assert [list(islice(make(rank=rank, world_size=3), 10)) for rank in range(3)] == [
        stream[rank::3] for rank in range(3)
    ]
    for used in range(9):
        sampler, resumed = make(rank=0, world_size=2), make()
        list(islice(sampler, used + 4))  # as a DataLoader draws ahead
        resumed.load_state_dict(sampler.state_dict(consumed=used))
        assert list(islice(resumed, 30 - 2 * used)) == stream[2 * used :]


def test_a_weighted_epoch_is_even_across_ranks_and_follows_updates():
    samplers = [WeightedSampler([1, 0, 1], 2001, rank=rank, world_size=2) for rank in range(2)]
    epochs = [list(sampler) for sampler in samplers for _ in range(2)]
    assert [len(epoch) for epoch in epochs] == [len(samplers[0])] * 4 == [1000] * 4
    assert len(set(map(tuple, epochs))) == 4 and set(epochs[0]) == {0, 2}
    samplers[0].set_epoch(1)
    draws = iter(samplers[0])
    assert list(islice(draws, 5)) == epochs[1][:5]
    samplers[0].update_weights([0, 1, 0])
    assert list(draws) == [1] * 995


def test_drop_context_spares_the_target_and_the_original():
    batch = {"pixel_values": torch.ones(2000, 3, 1, 2, 2), "valid": torch.ones(2000, 3, dtype=bool)}
    frames = drop_context(batch, torch.Generator().manual_seed(0), p=0.25)["pixel_values"]
    context = frames[:, :2].flatten(1).mean(1)
    assert set(context.tolist()) == {0, 1} and context.mean() == pytest.approx(0.75, abs=0.03)
    assert frames[:, 2].all() and batch["pixel_values"].all()


@pytest.mark.parametrize(
    ("normalize", "low", "high"), [("symmetric", -1, 1), ("unit", 0, 1), ("none", 0, 255), ("imagenet", -2.118, 2.64)]
)
def test_noise_covers_the_normalized_range(normalize, low, high, crafter):
    data = EpisodeDataset(crafter, Critic(), normalize=normalize, resize=16)

    def on_zeros(batch, generator):
        return noise_negatives({"pixel_values": torch.zeros_like(batch["pixel_values"])}, generator, strength=1)

    noise = next(iter(Loader(data, 500, transform=on_zeros)))["negatives"]
    assert [noise.min(), noise.max()] == pytest.approx([low, high], abs=0.02 * (high - low))
    batch = data[:50]
    told, guessed = (
        noise_negatives(batch, torch.Generator().manual_seed(0), normalize=mode)["negatives"]
        for mode in (normalize, None)
    )
    assert torch.equal(told, guessed) and "negatives" not in batch


def test_negatives_are_mixed_from_frames_of_the_batch():
    frames = torch.tensor([-1.0, 1.0]).repeat(200).reshape(400, 1, 1, 1).expand(400, 3, 8, 8)
    negatives = noise_negatives({"pixel_values": frames}, torch.Generator().manual_seed(0))["negatives"]
    assert 0.8 <= negatives.abs().min() < 0.82
    assert (negatives.sign() == frames).float().mean() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("augment", [drop_context, noise_negatives])
def test_augmentations_refuse_bytes(augment):
    with pytest.raises(RlPrepError, match="uint8"):
        augment({"pixel_values": torch.zeros(1, 2, 3, 4, 4, dtype=torch.uint8)})


@pytest.mark.parametrize("size", [1, 2, 3, 1000, 4097])
def test_weighted_draws_are_those_of_a_running_sum_whatever_the_updates(size):
    rng = np.random.default_rng(size)
    values = rng.random(size) + 0.1
    weights, draws = Weights(values), Draws(5, 0, np.arange(5000))
    for scale in (1, 0, 1e-3, 1e250, 1e-250):
        index = rng.integers(size, size=size // 3)
        values[index] = new = rng.random(len(index)) * scale
        weights.update(new, index)
        sums = np.cumsum(values)
        assert np.array_equal(weights.draw(draws), sums.searchsorted(draws.uniform("weighted") * sums[-1], "right"))
        assert np.array_equal(weights.values, values)


def test_updating_the_weights_after_each_batch_wastes_no_batches(store, monkeypatch):
    made, real = [], FromSamples._make
    monkeypatch.setattr(FromSamples, "_make", lambda maker, *group: made.append(group[-1]) or real(maker, *group))
    data = EpisodeDataset(store, resize=2)
    loader = Loader(data, 4, weights=np.ones(len(data)), infinite=True, workers=4)
    for batch in islice(loader, 50):
        loader.update_weights(batch["index"] + 1.0, batch["index"])
    assert sum(made) <= 55  # before the first update, up to six are under way
