import io
import json
import re
import shutil

import numpy as np
import pytest
import torch
from episodes import as_lists, contents, everything, run
from PIL import Image

from rl_prep import Loader, RlPrepError, Windows, fetch, shard

SINGLE = Windows(context=0)


def pixels(path, **options):
    return everything(path, SINGLE, **options)["pixel_values"][:, 0].numpy()


def assert_as_good_as_pillows_jpeg(found, exact, quality=95):
    def through_pillow(frame):
        image = Image.fromarray(frame.transpose(1, 2, 0).squeeze())
        image.save(file := io.BytesIO(), "JPEG", quality=quality, subsampling=0)
        return np.atleast_3d(Image.open(file)).transpose(2, 0, 1)

    ours, pillows = (
        np.abs(np.int16(frames) - exact).mean((1, 2, 3)) for frames in (found, [*map(through_pillow, exact)])
    )
    assert ours == pytest.approx(pillows, rel=0.35)  # our cosine transform is the fast one


def noise(folder, **channels):
    rng = np.random.default_rng(0)
    frames = {name: rng.integers(0, 256, (6, 16, 24, count), np.uint8) for name, count in channels.items()}
    np.savez(folder / "episode.npz", **frames, action=np.arange(5), state=np.zeros((6, 2)))
    return fetch(folder / "episode.npz", folder / "store")


@pytest.mark.parametrize("quality", [None, 60])
def test_the_frames_are_the_resized_ones_through_jpeg(doom, tmp_path, quality):
    out = shard(doom, tmp_path / "out", compact=True, codec="jpeg", quality=quality, resize=(60, 80))
    assert_as_good_as_pillows_jpeg(pixels(out), pixels(doom, resize=(60, 80)), quality or 95)
    assert json.loads((out / "manifest.json").read_text())["format_version"] == 2
    run("verify", out)


def test_only_the_pixels_differ_from_raw_shards_and_padding_stays_black(store, tmp_path):
    raw, jpeg = (shard(store, tmp_path / codec, compact=True, codec=codec, dtype="uint8") for codec in ("raw", "jpeg"))
    for exact, lossy in zip(Loader(raw, 5, seed=2), Loader(jpeg, 5, seed=2), strict=True):
        frames = lossy.pop("pixel_values")
        torch.testing.assert_close(frames, exact.pop("pixel_values"), rtol=0, atol=2)
        assert not frames[~lossy["valid"]].any() and as_lists([lossy]) == as_lists([exact])


def test_the_saving_and_the_error_that_are_printed_are_true(doom, tmp_path, said):
    out = shard(doom, tmp_path / "out", compact=True, codec="jpeg", resize=(60, 80))
    exact = pixels(doom, resize=(60, 80))
    errors, size = np.abs(pixels(out).astype(int) - exact), sum(path.stat().st_size for path in out.rglob("*.images"))
    saving, mean, largest = re.search(r"\(([\d.]+) times.* is ([\d.]+) levels.*at most (\d+)", said()).groups()
    assert float(saving) == pytest.approx(exact.size / size, abs=0.05)
    assert float(mean) == pytest.approx(errors.mean(), rel=0.1) and errors.max() / 2 < int(largest) <= errors.max()


def test_the_refusal_of_raw_shards_gives_the_size_as_jpeg(doom, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=1_500_000))
    with pytest.raises(RlPrepError, match=r"needs 2\.1 MB.*With codec='jpeg', which is lossy") as refusal:
        shard(doom, tmp_path / "out", compact=True, resize=(60, 80))
    out = shard(doom, tmp_path / "out", compact=True, codec="jpeg", resize=(60, 80))
    foretold = float(re.search(r"about ([\d.]+) kB", str(refusal.value))[1]) * 1000
    assert foretold == pytest.approx(sum(map(len, contents(out).values())), rel=0.1)
    with pytest.raises(RlPrepError, match=r"would not fit.*lower `quality`"):
        shard(doom, tmp_path / "large", compact=True, codec="jpeg")


def test_files_stay_within_the_shard_size_where_jpeg_saves_little(tmp_path):
    store = noise(tmp_path, image=3)
    out = shard(store, tmp_path / "out", compact=True, codec="jpeg", shard_size="4kB", workers=1)
    sizes = [path.stat().st_size for path in out.rglob("*.images")]
    assert len(sizes) == 3 and max(sizes) <= 4000
    assert_as_good_as_pillows_jpeg(pixels(out), pixels(store))


def test_grey_frames_stay_grey_and_four_channels_stay_raw(tmp_path, said):
    store = noise(tmp_path, grey_image=1, stacked_image=4)
    out = shard(store, tmp_path / "out", compact=True, codec="jpeg")
    before, after = everything(store, SINGLE), everything(out, SINGLE)
    grey, stacked = (key for key in before if key.startswith("pixel_values"))
    assert_as_good_as_pillows_jpeg(after[grey][:, 0].numpy(), before[grey][:, 0].numpy())
    assert torch.equal(after[stacked], before[stacked]) and "these stay raw: stacked_image" in said()


def test_options_that_cannot_apply_are_refused(store, tmp_path):
    for source, options, message in [
        (store, {"codec": "jpeg"}, "needs compact=True"),
        (store, {"compact": True, "quality": 90}, "needs codec='jpeg'"),
        (store, {"compact": True, "codec": "jpeg", "quality": 101}, "100"),
        (noise(tmp_path, image=4), {"compact": True, "codec": "jpeg"}, "grey or RGB"),
    ]:
        with pytest.raises(RlPrepError, match=message):
            shard(source, tmp_path / "out", **options)
