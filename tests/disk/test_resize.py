import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_prep.disk.pixels import fit


def check(height, width, channels, size, levels=range(256)):
    frame = np.random.default_rng(0).choice(np.uint8(levels), (height, width, channels))
    fit(frame, found := np.empty((channels, *size), np.uint8))
    pixels = torch.from_numpy(frame)[None].permute(0, 3, 1, 2)
    assert np.array_equal(found, torch.nn.functional.interpolate(pixels, size, mode="bilinear", antialias=True)[0])


@pytest.mark.parametrize(
    ("old", "new"),
    [((240, 320), (64, 64)), ((480, 640), (224, 224)), ((64, 64), (224, 224)), ((1080, 1920), (2, 1)), ((96, 96),) * 2],
)
@pytest.mark.parametrize("levels", [range(256), [255]])
def test_usual_sizes_give_the_bytes_of_torch(old, new, levels):
    check(*old, 3, new, levels)


@settings(max_examples=300)
@given(*[st.integers(1, 130)] * 2, st.sampled_from([1, 2, 3, 4, 9]), st.tuples(*[st.integers(2, 130)] * 2))
def test_any_size_gives_the_bytes_of_torch(height, width, channels, size):
    check(height, width, channels, size)
