"""A folder that points to a store opens while that has the same rows, and only then."""

import shutil

import msgspec
import pytest
from days import day_store, record
from episodes import ROOT, assert_same, everything, run

from rl_prep import EpisodeDataset, RlPrepError, Windows, build, derive, fetch, inspect, merge, shard
from rl_prep.disk.manifest import MANIFEST, read_manifest, seal


def labelled(path, out):
    return derive(path, out, name="label", function=lambda batch: batch["step"].float())


def test_a_store_may_be_fetched_again_with_a_rate(tmp_path):
    store = day_store(tmp_path, 0)
    derived = labelled(store, tmp_path / "derived")
    made = [derived, build(derived, tmp_path / "set", Windows()), build(store, tmp_path / "plain", Windows())]
    made.append(merge([store, day_store(tmp_path, 1, fps=10)], tmp_path / "merged"))
    before = [everything(path) for path in made]
    fetch(tmp_path / "source-0", store, fps=10, overwrite=True)
    for path, batch in zip(made, before, strict=True):
        assert_same(everything(path), batch)
        assert inspect(path)["fps"] == 10 and "match the manifest" in run("verify", path).output
    assert EpisodeDataset(shard(derived, tmp_path / "compact", compact=True)).fps == 10
    fetch(record(tmp_path, 0, 2, rewards=[1.0, 2.0]), store, fps=10, overwrite=True)
    for path in made:
        with pytest.raises(RlPrepError, match="has changed since"):
            EpisodeDataset(path)


def test_compact_shards_of_other_episodes_are_another_store(tmp_path):
    store = day_store(tmp_path, 0)
    first, second = (build(store, tmp_path / f"only-{id}", Windows(), episodes=id) for id in range(2))
    derived = labelled(shard(first, tmp_path / "compact", compact=True), tmp_path / "derived")
    shard(second, tmp_path / "compact", compact=True, overwrite=True)
    with pytest.raises(RlPrepError, match="has changed since"):
        EpisodeDataset(derived)


@pytest.mark.parametrize("change", [{"fps": 10.0}, {"fingerprint": "other rows"}], ids=["the rate", "the rows"])
@pytest.mark.parametrize("kind", ["merged", "derived"])
def test_what_release_2_made_knows_its_parents_rows_too(kind, change, tmp_path):
    for name in ("from", "into", "merged"):
        shutil.copytree(ROOT / "tests/format_v2" / name, tmp_path / name)
    parent, child = tmp_path / "from", tmp_path / kind
    if kind == "derived":
        manifest = read_manifest(labelled(parent, child))
        manifest.parents[0].contents = ""
        (child / MANIFEST).write_bytes(seal(manifest))
    before, manifest = everything(child), read_manifest(parent)
    manifest.store = msgspec.structs.replace(manifest.store, **change)
    (parent / MANIFEST).write_bytes(seal(manifest))
    if "fps" in change:
        assert_same(everything(child), before)
    else:
        with pytest.raises(RlPrepError, match="has changed since"):
            EpisodeDataset(child)
