"""The executor and its kernel, against NumPy and torch."""

import gc
import json
import os
import shutil
import subprocess
import sys

import msgspec
import numpy as np
import pytest
import torch
from episodes import ROOT, everything
from hypothesis import given
from hypothesis import strategies as st

from rl_prep import EpisodeDataset, RlPrepError, Windows, shard
from rl_prep.batches import kernel
from rl_prep.batches.executor import Executor
from rl_prep.core import compiled
from rl_prep.core.options import DTYPES, NORMALIZATIONS
from rl_prep.core.plans import Crop, Plan, Read
from rl_prep.core.streams import InMemory, addresses_in
from rl_prep.disk import folder as folders
from rl_prep.disk.manifest import read_manifest, seal
from rl_prep.loading.batcher import TorchNormalizer
from rl_prep.sets.dataset import open_dataset


class Frames(InMemory):
    is_camera = True


def filled(read, normalizer):
    executor = Executor({})
    array = executor.fill(executor.prepare(Plan({"frames": read})), normalizer)["frames"]
    return torch.from_numpy(array).view(normalizer.dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", NORMALIZATIONS)
def test_every_level_has_the_bits_that_torch_gives(mode, dtype):
    frames, normalizer = np.resize(np.arange(256, dtype=np.uint8), (1, 3, 7, 101)), TorchNormalizer.of(mode, dtype)
    got, expected = (
        filled(Read(Frames("camera", frames), np.array([0])), normalizer),
        normalizer.apply(torch.tensor(frames)),
    )
    assert torch.equal(got.view(torch.uint8), expected.view(torch.uint8))


@given(
    size=st.tuples(st.integers(1, 9), st.integers(1, 9) | st.just(7)),
    corners=st.lists(st.tuples(st.integers(-12, 12), st.integers(-12, 12)), min_size=2, max_size=2),
    dtype=st.sampled_from(["uint8", "float32"]),
)
def test_a_crop_repeats_the_edge(size, corners, dtype):
    frames, rows = np.arange(4 * 2 * 5 * 7).astype(np.uint8).reshape(4, 2, 5, 7), np.array([[-1, 3, 0], [2, 2, 1]])
    got = filled(
        Read(Frames("camera", frames), rows, crop=Crop(np.array(corners), size)), TorchNormalizer.of("none", dtype)
    )
    padded = np.pad(np.concatenate([frames, 0 * frames[:1]]), [(0, 0), (0, 0), (30, 30), (30, 30)], "edge")
    for sample, (top, left) in enumerate(corners):
        assert (
            got[sample].tolist() == padded[rows[sample], :, 30 + top :, 30 + left :][..., : size[0], : size[1]].tolist()
        )


def test_a_batch_over_many_files_is_one_call_that_releases_the_gil(store, tmp_path, monkeypatch):
    compact, calls, real = shard(store, tmp_path / "compact", compact=True, shard_size=1), [], kernel.gather_frames
    monkeypatch.setattr(kernel, "gather_frames", lambda *arguments: calls.append(len(arguments[0])) or real(*arguments))
    everything(compact, Windows(context=2), dtype="float32")
    assert len(list(compact.rglob("*.pt"))) == 33 and calls == [99]
    assert real.targetoptions["nogil"] and compiled.copy_rows.targetoptions["nogil"]


@pytest.mark.parametrize("claim", [{"offset": 10**6}, {"offset": -8}, {"count": 10**6}, {"count": 2}])
def test_an_address_outside_its_file_never_reaches_the_kernel(claim, store, tmp_path):
    compact = shard(store, tmp_path / "compact", compact=True)
    manifest = read_manifest(compact)
    files = manifest.store.cameras[0].files
    files[0] = msgspec.structs.replace(files[0], **claim)
    (compact / "manifest.json").write_bytes(seal(manifest))
    with pytest.raises(RlPrepError, match="rows that it should hold"):
        everything(compact)


def test_addresses_keep_their_files_mapped(store, monkeypatch):
    monkeypatch.setattr("rl_prep.disk.folder.MOST_MAPS", 1)
    camera, rows = open_dataset(store).set.cameras["image"], np.arange(33)
    assert np.array_equal(filled(Read(camera, rows), TorchNormalizer.of("none", "uint8")), camera.take(rows))


def test_it_works_where_nothing_can_be_cached(store, tmp_path):
    """Root may write anywhere, so files stand where the cache folders would go."""
    shutil.copytree(ROOT / "rl_prep", tmp_path / "rl_prep", ignore=shutil.ignore_patterns("__pycache__"))
    for folder in ("batches", "core"):
        (tmp_path / "rl_prep" / folder / "__pycache__").touch()
    (tmp_path / "home").touch()
    script = (
        "import sys, rl_prep; assert rl_prep.__file__.startswith(sys.argv[2]); "
        "print(rl_prep.EpisodeDataset(sys.argv[1])[0]['pixel_values'][:, 0, 0, 0].tolist())"
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "NUMBA_"))}
    output = subprocess.check_output(
        [sys.executable, "-c", script, store, tmp_path], cwd=tmp_path, env=environment | {"HOME": f"{tmp_path}/home"}
    )
    assert json.loads(output) == pytest.approx([-1] * 9 + [30 / 127.5 - 1])
    assert not list(tmp_path.rglob("*.nbi"))


def test_maps_beyond_the_limit_cost_only_their_own_files(store, tmp_path, monkeypatch):
    shards = shard(store, tmp_path / "shards", compact=True, shard_size=1)
    expected, mapped, real = everything(store)["pixel_values"], [], folders.map_file
    data = EpisodeDataset(shards, dtype="uint8")
    files = data._batcher.samples.set.cameras["image"].files
    gc.collect()
    monkeypatch.setattr(folders, "MOST_MAPS", len(folders._kept) + files - 2)
    data[:]
    monkeypatch.setattr(folders, "map_file", lambda path: mapped.append(path) or real(path))
    assert torch.equal(data[:]["pixel_values"], expected)
    assert files > 4 and 2 <= len({path for path in mapped if path.suffix == ".pt"}) <= 4


@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float32"])
@pytest.mark.parametrize(("size", "offset"), [((37, 41), 0), ((37, 41), 3), ((3, 5), 1), ((64, 64), 0)])
def test_a_batch_that_is_written_past_the_caches_has_the_same_bytes(size, offset, dtype):
    frames, normalizer = (
        np.random.default_rng(0).integers(0, 256, (7, 3, *size), np.uint8),
        TorchNormalizer.of("imagenet", dtype),
    )
    rows = np.arange(compiled.STREAMED // frames[0].size + 1) % 7
    memory = np.zeros(offset + len(rows) * frames[0].size + 64, normalizer.carrier)
    out, addresses = memory[offset:-64].reshape(-1, 3, *size), addresses_in(frames).values.take(rows)
    if dtype == "uint8":
        compiled.copy_rows(addresses, out.reshape(len(out), -1))
    else:
        kernel.gather_frames(addresses, *size, np.empty((0, 2), np.int64), *normalizer.line(3), out)
    assert torch.equal(torch.from_numpy(out).view(normalizer.dtype), normalizer.apply(torch.from_numpy(frames))[rows])
    assert not memory[:offset].any() and not memory[-64:].any()
