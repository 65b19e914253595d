"""Format version 1 opens, whole, in every release.

The folders in format_v1/ were written by release 0.1, and expected.pt holds what it read from them and a loader
state. Never write them again: a release that changes the format adds a folder beside this one.
"""

from itertools import islice

import pytest
import torch
from episodes import ROOT, everything, run

from rl_prep import Loader, shard

FOLDER = ROOT / "tests/format_v1"
EXPECTED = torch.load(FOLDER / "expected.pt", weights_only=True)


def assert_holds(batch, expected):
    """A later release may add keys, and a later video decoder may round differently."""
    for name, tensor in expected.items():
        torch.testing.assert_close(batch[name], tensor, rtol=0, atol=2 if "video" in name else 1e-6)


@pytest.mark.parametrize("name", EXPECTED["folders"])
def test_folders_give_the_same_batches(name):
    run("verify", FOLDER / name)
    run("inspect", FOLDER / name)
    for split, batches in EXPECTED["folders"][name].items():
        options = {} if name == "shards" else {"batch_size": 4, "dtype": "uint8"}
        for batch, expected in zip(Loader(FOLDER / name, split=split, seed=5, **options), batches, strict=True):
            bands = {"video": batch["pixel_values"][:, -1, 0, 32, 16::32]} if name == "video-store" else {}
            if name == "video-store":  # its rewards are all on last rows, so release 0.1 wrongly gave only zeros
                assert not expected["rewards"].any() and "rewards" not in batch
                expected = {key: tensor for key, tensor in expected.items() if key != "rewards"}
            assert_holds(batch | bands, expected)


def test_a_saved_state_resumes():
    loader = Loader(FOLDER / "goals", 2, seed=5, infinite=True, dtype="uint8")
    loader.load_state_dict(EXPECTED["state"])
    for batch, expected in zip(islice(loader, 6), EXPECTED["after_state"], strict=True):
        assert_holds(batch, expected)


def test_large_shuffles_stay_the_same():
    from rl_prep.core.draws import Permutation

    assert Permutation(10**7, 5)[torch.arange(8).numpy()].tolist() == EXPECTED["shuffle"]


def test_an_old_dataset_can_still_be_sharded(tmp_path):
    assert_holds(everything(shard(FOLDER / "critic", tmp_path / "out", compact=True)), everything(FOLDER / "critic"))
