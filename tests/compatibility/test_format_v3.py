"""Format version 3 opens, whole, in every release.

The folders in format_v3/ were written by release 0.3, and expected.pt holds what it read from them, and a loader
state. Never write them again. `monday` is flipped and BGR, `tuesday` has its joints in another order, and `grown` got
`wednesday` in place, after `before-growth` was built on it.
"""

from itertools import islice

import pytest
import torch
from episodes import ROOT, assert_same, everything, read_off, run

from rl_prep import Loader, Windows, build, fetch
from rl_prep.exporting.items import Items

FOLDER = ROOT / "tests/format_v3"
EXPECTED = torch.load(FOLDER / "expected.pt", weights_only=True)


def assert_hold(batches, expected):
    """A later release may add keys."""
    for batch, own in zip(batches, expected, strict=True):
        torch.testing.assert_close({name: batch[name] for name in own}, own, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", sorted(EXPECTED["folders"]))
def test_folders_give_the_same_batches(name):
    run("verify", FOLDER / name)
    run("inspect", FOLDER / name)
    options = {} if name == "ready" else {"dtype": "uint8", "batch_size": 16}
    for split, batches in EXPECTED["folders"][name].items():
        assert_hold(Loader(FOLDER / name, seed=5, split=split, **options), batches)


def test_a_state_with_shares_resumes():
    shares = {"monday": 2, "tuesday": 1, "wednesday": 1}
    loader = Loader(FOLDER / "compact", sample_by="source", shares=shares, infinite=True, dtype="uint8")
    loader.load_state_dict(EXPECTED["state"])
    assert_hold(islice(loader, 3), EXPECTED["after_state"])


@pytest.mark.parametrize("name", ["grown", "compact"])
def test_the_episodes_keep_their_origins(name, tmp_path):
    made = build(FOLDER / name, tmp_path / "set", Windows(0, keep=["source", "source_episode"]), val=0.4, seed=1)
    batch = everything(made, split="val")
    origins = torch.cat([batch["episode"][:, None], batch["source"], batch["source_episode"]], 1)
    assert origins.unique(dim=0).tolist() == [[1, 0, 1], [4, 1, 1], [7, 2, 1]]


def test_a_linked_store_and_a_folder_as_it_lies_at_an_address(buckets):
    """`sharing/pushed` is what `push` made of a dataset on `sharing/linked`, whose videos are in `sharing/source`."""
    buckets.publish(FOLDER / "sharing/pushed", "x")
    for path in (FOLDER / "sharing/linked", FOLDER / "sharing/pushed", "s3://lab/x"):
        run("verify", path)
        batch = everything(path, Windows(0))
        assert read_off(batch["pixel_values"][:, 0]) == [[0, 0], [0, 1], [0, 2], [1, 0], [1, 1]]


MIXES = torch.load(FOLDER / "mixes/expected.pt", weights_only=True)


@pytest.mark.parametrize("name", sorted(MIXES))
def test_edits_padded_mixes_and_depth(name):
    run("verify", path := FOLDER / "mixes" / name)
    run("inspect", path)
    assert_hold(Loader(path, 32, seed=5, dtype="uint8"), MIXES[name])


CRITICS = torch.load(FOLDER / "critics/expected.pt", weights_only=True)


@pytest.mark.parametrize("name", sorted(CRITICS["folders"]))
def test_critic_sets_and_pairs_give_the_same_two_epochs(name):
    run("verify", path := FOLDER / "critics" / name)
    run("inspect", path)
    for split, batches in CRITICS["folders"][name].items():
        assert_hold(islice(Loader(path, 16, seed=5, split=split, dtype="uint8", infinite=True), 2), batches)


def test_a_state_of_streams_resumes():
    loader = Loader(FOLDER / "critics/hops", 2, order="streams", infinite=True, dtype="uint8")
    loader.load_state_dict(CRITICS["state"])
    assert_hold(islice(loader, 4), CRITICS["after_state"])


RECORDINGS = torch.load(FOLDER / "recordings/expected.pt", weights_only=True)


@pytest.mark.parametrize("name", sorted(RECORDINGS["folders"]))
def test_recorded_stores_and_what_was_made_on_their_earlier_states(name):
    run("verify", path := FOLDER / "recordings" / name)
    run("inspect", path)
    recipe = None if name in ("before", "chosen") else Windows(1, keep=["task"])
    assert_hold([everything(path, recipe)], RECORDINGS["folders"][name])


def test_a_refreshed_state_resumes_and_the_split_holds(tmp_path):
    loader = Loader(FOLDER / "recordings/chosen", 4, infinite=True, recent=15)
    loader.load_state_dict(RECORDINGS["state"])
    assert_hold(islice(loader, 4), RECORDINGS["after_state"])
    dataset = build(FOLDER / "recordings/recorded", tmp_path / "set", Windows(), val=0.3)
    assert everything(dataset, split="val")["episode"].unique().tolist() == RECORDINGS["val"]


def test_a_linked_export_gives_the_same_samples_and_another_is_fetched(tmp_path):
    """`exports/linked` points to `exports/store`, whose second episode it holds out."""
    run("verify", linked := FOLDER / "exports/linked")
    offsets = {"observation.images.image": [-1, 0], "action": [0, 1]}
    for root, expected in torch.load(FOLDER / "exports/expected.pt", weights_only=True).items():
        assert_hold(Items(linked / root, offsets=offsets).take(range(len(expected))), expected)
    assert_same(
        *(
            everything(path, Windows(1))
            for path in (fetch(FOLDER / "exports/table", tmp_path), FOLDER / "exports/store")
        )
    )
