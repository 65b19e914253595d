"""A flipped bit leaves a file's size as it was, so only its hash shows it."""

import shutil

import pytest
from episodes import everything

from rl_prep import EpisodeDataset, Loader, RlPrepError, Windows, build, derive, shard
from rl_prep.disk import folder


def flip(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.fixture
def copied(store, tmp_path):
    return shutil.copytree(store, tmp_path / "store")


def test_each_small_file_is_checked_on_opening(copied, tmp_path):
    dataset = build(copied, tmp_path / "set", Windows(keep="state", scale={"state": "standard"}), val=0.4)
    files = [*copied.rglob("*.npy"), *dataset.rglob("*.npy"), dataset / "scaling.json"]
    assert len(files) > 7
    for file in files:
        flip(file)
        for opened in (EpisodeDataset, Loader):
            with pytest.raises(RlPrepError, match=f"damaged: .*{file.name} has changed"):
                opened(dataset)
        flip(file)


WRITERS = {
    "compact": lambda store, out: shard(store, out, compact=True),
    "ready-made": lambda store, out: shard(store, out, context=1),
    "derive": lambda store, out: derive(store, out, name="n", function=lambda batch: batch["step"]),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize("kind", ["frames/0/*.u8", "columns/*.npy"])
def test_a_large_file_is_checked_before_it_is_copied(write, kind, copied, tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "_HASHED_BYTES", 0, raising=False)
    for file in copied.glob(kind):
        flip(file)
    everything(copied)  # reading alone hashes nothing large
    with pytest.raises(RlPrepError, match=f"damaged: {kind[:6]}.* has changed"):
        write(copied, tmp_path / "out")
    assert not (tmp_path / "out/manifest.json").exists()
