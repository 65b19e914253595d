"""The augmentations on critic sets with context, on transitions, and on latents and tokens."""

import pytest
import torch
from episodes import read_off

from rl_prep import Chunks, Critic, EpisodeDataset, RlPrepError, Transitions, Windows, drop_context, noise_negatives
from rl_prep.loading.batcher import TorchNormalizer


def seeded():
    return torch.Generator().manual_seed(0)


def test_negatives_of_a_critic_set_are_whole_samples(store):
    batch = EpisodeDataset(store, Critic(context=2), normalize="none")[:]
    plain = noise_negatives(batch, seeded(), strength=0)["negatives"]
    samples = read_off(batch["pixel_values"])
    assert all(window in samples for window in read_off(plain)) and read_off(plain) != samples
    assert 20 < (noise_negatives(batch, seeded())["negatives"] - plain).abs().max() <= 25.5


@pytest.mark.parametrize(("obs", "suffix"), [("image", ""), (["image", "state"], ".image")])
def test_negatives_of_transitions_come_in_pairs(obs, suffix, store):
    batch = EpisodeDataset(store, Transitions(obs=obs), normalize="none")[:]
    plain, noisy = noise_negatives(batch, seeded(), strength=0), noise_negatives(batch, seeded())
    added = [f"negatives{suffix}", f"next_negatives{suffix}"]
    assert list(plain) == [*batch, *added]
    states, following = (read_off(plain[name]) for name in added)
    assert following == [[episode, step + 1] for episode, step in states]
    assert states != read_off(batch[f"observations{suffix}"])
    assert all(0 < (noisy[name] - plain[name]).abs().max() <= 25.5 for name in added)


def test_negatives_need_normalized_frames(store):
    with pytest.raises(RlPrepError, match="with a camera"):
        noise_negatives(EpisodeDataset(store, Transitions(obs="state"))[:])
    with pytest.raises(RlPrepError, match="uint8"):
        noise_negatives(EpisodeDataset(store, Transitions(), dtype="uint8")[:])


@pytest.mark.parametrize("shape", [(), (5,), (4, 2, 2)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int64, torch.uint8, torch.uint16])
def test_latents_and_tokens_lose_their_context_as_frames_do(shape, dtype):
    frames = drop_context({"pixel_values": torch.ones(50, 3, 1, 1, 1)}, seeded(), p=0.5)["pixel_values"]
    batch = {"observations": torch.ones(50, 3, *shape).to(dtype), "valid": torch.ones(50, 3, dtype=bool)}
    dropped = drop_context(batch, seeded(), p=0.5)["observations"]
    assert dropped.dtype == dtype and dropped.shape == batch["observations"].shape
    assert torch.equal(dropped.float().reshape(50, 3, -1).mean(2), frames.flatten(1))
    assert batch["observations"].float().all()


@pytest.mark.parametrize("recipe", [Windows, Critic])
def test_keys_choose_what_loses_its_context(recipe, store):
    batch = EpisodeDataset(store, recipe(context=2, obs=["image", "state"]))[:]

    def changed(**options):
        return [name for name, new in drop_context(batch, p=1, **options).items() if not torch.equal(new, batch[name])]

    assert changed() == ["pixel_values"]
    assert changed(keys="observations") == ["observations"]
    assert changed(keys=["observations", "pixel_values"]) == ["pixel_values", "observations"]
    with pytest.raises(RlPrepError, match=r"cannot find.*some of: pixel_values"):
        changed(keys=["observations", "latents"])
    with pytest.raises(RlPrepError, match=r"'step'.*no axis of context"):
        changed(keys="step")


@pytest.mark.parametrize("recipe", [Transitions(), Transitions(obs="state"), Critic(obs="state"), Critic()])
def test_single_steps_have_no_context_to_drop(recipe, store):
    with pytest.raises(RlPrepError, match="windows"):
        drop_context(EpisodeDataset(store, recipe)[:])


def test_an_axis_of_three_colours_or_components_is_not_taken_for_context(store):
    windows = EpisodeDataset(store, Windows(context=2))[:]
    single = EpisodeDataset(store, Chunks(keys="lerobot", obs=["image", "state"]))[:]
    for batch, key in [
        (single, "image"),
        (single, "action"),
        ({"observations": single["image"]}, None),
        (windows | {"target": windows["pixel_values"][:, -1]}, "target"),
        (EpisodeDataset(store, Critic(context=1, keep="state"))[:], "state"),
    ]:
        with pytest.raises(RlPrepError, match="no axis of context"):
            drop_context(batch, p=1, keys=key)


def test_a_history_under_lerobots_keys_is_context(store):
    batch = EpisodeDataset(store, Chunks(keys="lerobot", history=3, obs=["image", "state"]))[:]
    dropped = drop_context(batch, p=1, keys=["image", "state"])
    for key in ("image", "state"):
        assert not dropped[key][:, :2].any() and torch.equal(dropped[key][:, 2], batch[key][:, 2])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("mode", ["symmetric", "unit", "imagenet", "none"])
@pytest.mark.parametrize("levels", [range(200, 256), range(100, 140), range(3), (0, 255)])
def test_the_normalization_is_told_also_from_bright_grey_and_dark_frames(levels, mode, dtype):
    pixels = torch.tensor(levels, dtype=torch.uint8)[torch.randint(len(levels), (4, 2, 3, 4, 4), generator=seeded())]
    batch = drop_context({"pixel_values": TorchNormalizer.of(mode, dtype).apply(pixels)}, seeded(), p=0.5)
    told, read = (noise_negatives(batch, seeded(), normalize=given)["negatives"] for given in (mode, None))
    assert torch.equal(told, read)


def test_frames_that_were_changed_need_their_normalization_named():
    with pytest.raises(RlPrepError, match="normalize="):
        noise_negatives({"pixel_values": torch.rand(2, 3, 4, 4, generator=seeded())})
