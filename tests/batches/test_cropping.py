"""--fit, --crop, --shift and --draw-per."""

from itertools import islice, product

import numpy as np
import pytest
import torch
from episodes import as_lists, assert_same, everything, run
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from rl_prep import EpisodeDataset, Goals, Loader, RlPrepError, Transitions, Windows, build, fetch, shard

HEIGHT, WIDTH = 9, 12


@pytest.fixture(scope="module")
def ruled(tmp_path_factory):
    """Frames whose channels hold each pixel's line, its column, and the frame's own number."""
    folder = tmp_path_factory.mktemp("ruled")
    for episode in range(2):
        steps, lines, columns = np.indices((20, HEIGHT, WIDTH), np.uint8)
        frames = np.stack([lines, columns, 1 + 20 * episode + steps], -1)
        np.savez(folder / f"episode_{episode}.npz", image=frames, actions=np.zeros(19, int))
    return build(fetch(folder, folder / "store"), folder / "set", Transitions(), val=0.5)


def corner(frames, whole, size, shift):
    """Where a slow loop finds a sample's frames [..., C, h, w] in the whole ones with their edges repeated."""
    padded = np.pad(whole, [(0, 0)] * (whole.ndim - 2) + [(shift, shift)] * 2, "edge")
    places = product(range(padded.shape[-2] - size[0] + 1), range(padded.shape[-1] - size[1] + 1))
    found = [(y, x) for y, x in places if np.array_equal(padded[..., y : y + size[0], x : x + size[1]], frames)]
    assert found
    return found[0][0] - shift, found[0][1] - shift


@given(
    crop=st.none() | st.tuples(st.integers(4, HEIGHT), st.integers(4, WIDTH)),
    shift=st.integers(0, 3),
    dtype=st.sampled_from(["uint8", "float32", "float16"]),
    seed=st.integers(0, 99),
)
def test_a_windows_frames_share_one_place(crop, shift, dtype, seed, ruled):
    whole = everything(ruled, Windows(context=2))["pixel_values"].numpy()
    batch = everything(ruled, Windows(context=2), crop=crop, shift=shift, dtype=dtype, normalize="none", seed=seed)
    corners = {
        corner(*pair, crop or (HEIGHT, WIDTH), shift) for pair in zip(batch["pixel_values"].numpy(), whole, strict=True)
    }
    assert (len(corners) > 1) == bool(shift or crop not in (None, (HEIGHT, WIDTH)))


@pytest.mark.parametrize("draw_per", ["sample", "key"])
def test_draws_cover_every_place_and_keys_share_them_or_not(draw_per, ruled):
    loader = Loader(EpisodeDataset(ruled, Goals(), crop=(7, 9), draw_per=draw_per, dtype="uint8"), 19, infinite=True)
    batches = list(islice(loader, 30))
    own, *others = (
        torch.cat([batch[key][:, :2, 0, 0] for batch in batches])
        for key in ("observations", "next_observations", "goals")
    )
    assert set(map(tuple, own.tolist())) == set(product(range(3), range(4)))
    for other in others:
        assert (own == other).all(1).float().mean() == pytest.approx(1 if draw_per == "sample" else 1 / 12, abs=0.05)


def test_validation_gets_the_middle_and_no_shift(ruled):
    batch, whole = everything(ruled, split="val", crop=(5, 5), shift=2), everything(ruled, split="val")
    assert torch.equal(batch["observations"], whole["observations"][..., 2:7, 3:8])


def test_compact_shards_remember_and_ready_made_ones_freeze(ruled, tmp_path):
    pixels = {"crop": 6, "shift": 1, "draw_per": "key"}
    compact, ready = (
        shard(ruled, tmp_path / str(kind), compact=kind, batch_size=19, **pixels) for kind in (True, False)
    )
    epochs = list(islice(Loader(ruled, 19, infinite=True, **pixels), 3))
    assert not torch.equal(*(batch["observations"][batch["index"].argsort()] for batch in epochs[:2]))
    assert_same(next(iter(Loader(ready, crop=6))), epochs[0])
    first, resumed = Loader(compact), Loader(compact, infinite=True)
    assert as_lists(first) == as_lists(epochs[:1])
    resumed.load_state_dict(first.state_dict())
    assert as_lists(islice(resumed, 2)) == as_lists(epochs[1:])
    assert_same(everything(compact, crop=False, shift=0), everything(ruled))
    assert next(iter(Loader(compact, device="meta")))["observations"].shape == (19, 3, 6, 6)
    assert "crop=[6, 6]" in run("inspect", compact).output


@pytest.mark.parametrize("size", [(60, 60), (30, 80)])
def test_fit_is_pillows(size, doom, tmp_path):
    frame = Image.fromarray(everything(doom, Windows(context=0))["pixel_values"][0, 0].permute(1, 2, 0).numpy())
    covering = ImageOps.cover(frame, size[::-1], Image.Resampling.BILINEAR)
    top, left = (covering.height - size[0]) // 2, (covering.width - size[1]) // 2
    fitting = np.asarray(ImageOps.contain(frame, size[::-1], Image.Resampling.BILINEAR))
    spare = np.subtract(size, fitting.shape[:2])
    expected = {
        "crop": np.asarray(covering)[top : top + size[0], left : left + size[1]],
        "pad": np.pad(fitting, [*zip(spare // 2, spare - spare // 2, strict=True), (0, 0)]),
    }
    for fit, pixels in expected.items():
        got = EpisodeDataset(doom, Windows(context=0), resize=size, fit=fit, dtype="uint8")[0]["pixel_values"][0]
        assert np.abs(got.permute(1, 2, 0).numpy().astype(int) - pixels).max() <= 1
        compact = shard(doom, tmp_path / fit, compact=True, resize=size, fit=fit, context=0, dtype="uint8")
        assert torch.equal(EpisodeDataset(compact)[0]["pixel_values"][0], got)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crop": (10, 4)}, "larger than the frames of 'image', which are 9x12"),
        ({"crop": 8, "resize": 6}, "which are 6x6"),
        ({"crop": "wide"}, "`crop` is height by width"),
        ({"shift": 9}, "out of sight"),
        ({"crop": True}, "height by width"),
        ({"resize": True}, "height by width"),
        ({"fit": "pad"}, "Give `resize` too"),
        ({"draw_per": "frame"}, "one of sample, key"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(options, message, ruled, tmp_path):
    for attempt in (lambda: shard(ruled, tmp_path / "out", compact=True, **options), lambda: Loader(ruled, **options)):
        with pytest.raises(RlPrepError, match=message):
            attempt()
    assert not list(tmp_path.iterdir())
