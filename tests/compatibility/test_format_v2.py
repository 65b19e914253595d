"""Format version 2 opens, whole, in every release.

The folders in format_v2/ were written by release 0.2, and expected*.pt hold what it read from
them, and a loader state. Never write them again.
"""

from itertools import islice

import pytest
import torch
from episodes import ROOT, run

from rl_prep import Loader, Scaling

FOLDER = ROOT / "tests/format_v2"
EXPECTED = torch.load(FOLDER / "expected.pt", weights_only=True)
LOSSY = torch.load(FOLDER / "expected-lossy.pt", weights_only=True)
FOLDERS = EXPECTED["folders"] | LOSSY


def assert_holds(batch, expected, levels=0):
    """A later release may add keys, and a later video decoder may round differently."""
    for name, value in expected.items():
        if isinstance(value, list):
            assert batch[name] == value
        else:
            torch.testing.assert_close(batch[name], value, rtol=0, atol=levels * (value.dtype == torch.uint8) + 1e-6)


@pytest.mark.parametrize("name", FOLDERS)
def test_folders_give_the_same_batches(name):
    run("verify", FOLDER / name)
    run("inspect", FOLDER / name)
    options, batches = FOLDERS[name]
    for batch, expected in zip(Loader(FOLDER / name, seed=5, **options), batches, strict=True):
        assert_holds(batch, expected, levels=2 * (name in ("turned-video", *LOSSY)))


def test_a_state_with_shares_resumes():
    loader = Loader(FOLDER / "compact", sample_by="source", shares={"from": 3, "into": 1}, infinite=True)
    loader.load_state_dict(EXPECTED["state"])
    for batch, expected in zip(islice(loader, 3), EXPECTED["after_state"], strict=True):
        assert_holds(batch, expected)


def test_the_scaling_still_undoes():
    torch.testing.assert_close(Scaling.load(FOLDER / "chunks").undo("state", torch.ones(2)), EXPECTED["undone"])
