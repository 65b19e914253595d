from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from episodes import as_lists, refused

from rl_prep import (
    Chunks,
    EpisodeDataset,
    Goals,
    Loader,
    RlPrepError,
    Transitions,
    Windows,
    build,
    color_jitter,
    drop_camera,
    fetch,
    shard,
)

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


@pytest.fixture(scope="module")
def still(tmp_path_factory):
    """Two cameras and depth, which all show one picture throughout."""
    picture = np.random.default_rng(0).integers(60, 180, (1, 8, 8, 3), np.uint8).repeat(41, 0)
    episode = {"front": picture, "wrist": picture, "front_depth": np.full((41, 8, 8), 2.0), "action": np.arange(40.0)}
    return fetch([episode], tmp_path_factory.mktemp("still") / "store")


def batches(store, recipe, transform, normalize=None, **options):
    dataset = EpisodeDataset(store, recipe, normalize=normalize)
    return (next(iter(Loader(dataset, 64, transform=own, **options))) for own in (None, transform))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("normalize", ["symmetric", "imagenet"])
def test_jitter_is_the_same_through_a_sample_and_spares_padding_and_depth(normalize, device, still):
    plain, batch = batches(still, Windows(2), color_jitter, normalize=normalize, device=device)
    front, valid = batch["pixel_values.front"], batch["valid"]
    torch.testing.assert_close(front[valid], front[:, -1:].expand_as(front)[valid])
    assert len(front[:, -1].unique(dim=0)) == 41 and not torch.allclose(front, batch["pixel_values.wrist"])
    assert torch.equal(front[~valid], plain["pixel_values.front"][~valid]) and torch.equal(
        batch["depth"], plain["depth"]
    )


def test_jitter_is_the_same_in_a_stack_and_in_the_next_one(still):
    plain, batch = batches(still, Transitions(obs="front", stack=2), color_jitter)
    late = batch["step"] > 0
    torch.testing.assert_close(batch["observations"][late], batch["next_observations"][late].roll(3, 1))
    assert not torch.allclose(batch["observations"], plain["observations"])


def test_each_part_of_the_jitter_does_what_it_says(still):
    def changed(**own):
        jitter = partial(color_jitter, **{"brightness": 0, "contrast": 0, "saturation": 0, "hue": 0} | own)
        return [
            batch["pixel_values"][:, 0] for batch in batches(still, Windows(0, obs="front"), jitter, normalize="unit")
        ]

    torch.testing.assert_close(*changed())
    plain, frames = changed(brightness=0.3)
    low, high = (frames / plain).flatten(1).aminmax(dim=1)
    assert (high - low).max() < 1e-4 and 0.7 <= low.min() < 0.8 and 1.2 < high.max() <= 1.3
    torch.testing.assert_close(*(own.mean((1, 2, 3)) for own in changed(contrast=0.3)))
    for own in ({"saturation": 0.3}, {"hue": 0.02}):
        pair, luma = changed(**own), torch.tensor([0.299, 0.587, 0.114])
        torch.testing.assert_close(*(frames.movedim(1, -1) @ luma for frames in pair))
        assert not torch.allclose(*pair, atol=0.01)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("recipe", "key"), [(Windows(1), "pixel_values.{}"), (Chunks(keys="lerobot"), "{}")])
def test_a_dropped_camera_is_black_and_not_valid(recipe, key, device, still):
    plain, batch = batches(still, recipe, partial(drop_camera, p=0.5), device=device)
    for name in ("front", "wrist"):
        frames, valid = batch[key.format(name)], batch[f"camera_valid.{name}"]
        assert 10 < valid.sum() < 31 and torch.equal(frames[valid], plain[key.format(name)][valid])
        assert frames[~valid].unique().tolist() == [-1 if "pixel" in key else 0]
    assert not torch.equal(batch["camera_valid.front"], batch["camera_valid.wrist"])


def test_a_camera_that_was_missing_stays_so():
    batch = {"pixel_values": torch.ones(2, 1, 3, 4, 4), "camera_valid": torch.tensor([True, False])}
    assert drop_camera(batch, p=0, normalize="unit")["camera_valid"].tolist() == [True, False]
    assert drop_camera(batch, p=1, normalize="unit")["camera_valid"].tolist() == [False, False]
    with refused(RlPrepError, "needs frames"):
        color_jitter({"observations": torch.ones(2, 3)})


def test_both_resume_exactly(still):
    def both(batch, generator):
        return drop_camera(color_jitter(batch, generator), generator, p=0.5)

    first, second = (Loader(EpisodeDataset(still, Windows(1)), 8, transform=both, infinite=True) for _ in range(2))
    running = iter(first)
    next(islice(running, 3, None))
    second.load_state_dict(first.state_dict())
    assert as_lists(islice(second, 5)) == as_lists(islice(running, 5))


def test_three_stacked_grey_frames_are_not_taken_for_colours(tmp_path):
    frames = np.random.default_rng(0).integers(60, 180, (41, 8, 8, 1), np.uint8)
    store = fetch([{"image": frames, "action": np.arange(40.0)}], tmp_path / "store")
    ready = shard(build(store, tmp_path / "set", Transitions(stack=3)), tmp_path / "ready")
    for data in (tmp_path / "set", ready):
        batch = next(iter(Loader(data, transform=color_jitter)))
        torch.testing.assert_close(batch["observations"][:, 1:], batch["next_observations"][:, :2])


def test_a_goal_goes_with_its_own_camera(still):
    recipe = Goals(obs=["front", "wrist"], goal_obs="wrist")
    plain, batch = batches(still, recipe, color_jitter)
    torch.testing.assert_close(batch["goals"], batch["observations.wrist"])
    _, batch = batches(still, recipe, partial(drop_camera, p=0.5))
    assert {key for key in batch if "valid" in key} == {"camera_valid.front", "camera_valid.wrist"}
    assert torch.equal(batch["goals"].flatten(1).amax(1) > -1, batch["camera_valid.wrist"])
    with pytest.raises(RlPrepError, match="cannot tell which camera 'goals' shows"):
        color_jitter(plain)


def test_jitter_takes_frames_that_a_transform_has_cropped(still):
    cropped = EpisodeDataset(still, Windows(1, obs="front"))[:4]["pixel_values"][..., 2:-2, 2:-2]
    made = [color_jitter({"pixel_values": own}, torch.Generator().manual_seed(0)) for own in (cropped, cropped.clone())]
    assert torch.equal(made[0]["pixel_values"], made[1]["pixel_values"])
