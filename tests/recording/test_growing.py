"""Loaders, datasets and derived stores on a store that grows."""

import json
import pickle
import shutil
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest
import torch
from episodes import ROOT, as_lists, assert_same, contents, everything, on_ranks, read_off, run
from hypothesis import given, settings
from hypothesis import strategies as st
from recordings import arrays, numbered, record

import rl_prep
from rl_prep import (
    Chunks,
    Critic,
    EpisodeDataset,
    Goals,
    Loader,
    Pairs,
    RlPrepError,
    Transitions,
    Windows,
    Writer,
    build,
    derive,
    fetch,
    merge,
    shard,
)

SCALED = Transitions(obs="state", scale={"state": "standard"})
RECIPES = [Windows(2, pad_end=True), Critic(size=20), Critic(redraw=True), Pairs(2), Transitions(2), Goals(), Chunks(3)]


def rows_of(ids):
    return sum(numbered(id).steps + 1 for id in ids)


def episodes_in(batches):
    return sorted({id for batch in batches for id in batch["episode"].flatten().tolist()})


def val_ids(path):
    return rl_prep.inspect(path, frames=False)["val_episodes"]


@pytest.mark.parametrize("recipe", RECIPES, ids=repr)
@pytest.mark.parametrize("is_built", [False, True])
def test_a_refreshed_loader_equals_one_that_is_opened_then(recipe, is_built, tmp_path):
    store = record(tmp_path / "store", range(3))
    data = EpisodeDataset(build(store, tmp_path / "set", recipe)) if is_built else EpisodeDataset(store, recipe)
    batches, size = iter(loader := Loader(data, 4, infinite=True)), len(data)
    next(batches), record(store, range(3, 8))
    assert episodes_in([next(batches)])[-1] < 3 and loader.refresh() == 5 and loader.refresh() == 0
    (fresh := Loader(EpisodeDataset(store, recipe), 4)).set_epoch(1)
    assert loader.epoch == 1 and len(loader) == len(fresh) and len(data) == size
    assert as_lists(islice(batches, len(fresh))) == as_lists(fresh)


@pytest.mark.parametrize(
    "options", [{"order": "blocks"}, {"order": "streams"}, {"sample_by": "episode"}, {"rows": "step > 1"}]
)
def test_the_other_orders_and_the_cache_go_along(options, tmp_path):
    store = record(tmp_path / "store", range(3))
    loader = Loader(store, 4, resize=(8, 16), dtype="uint8", **options)
    list(loader), record(store, range(3, 8)), loader.refresh()
    (fresh := Loader(store, 4, resize=(8, 16), dtype="uint8", cache=0, **options)).set_epoch(1)
    assert as_lists(loader) == as_lists(fresh)


def test_frames_are_not_decoded_again_after_a_refresh(tmp_path, monkeypatch):
    store, read, decoded = record(tmp_path / "store", range(3)), rl_prep.disk.camera.Camera.read, []
    monkeypatch.setattr("rl_prep.disk.camera.Camera.read", lambda *own: (decoded.extend(own[1]), read(*own)))
    loader = Loader(store, 4, resize=8)
    list(loader), record(store, [3]), loader.refresh(), list(loader)
    assert sorted(decoded) == list(range(rows_of(range(4))))


@settings(max_examples=15)
@given(st.integers(1, 50), st.sampled_from([Windows(1), Goals(mix={"random": 1})]))
def test_recent_keeps_the_newest_whole_episodes(tmp_path_factory, rows, recipe):
    store = record(tmp_path_factory.mktemp("recent") / "store", range(4))
    loader = Loader(EpisodeDataset(store, recipe), 8, recent=rows)
    for count in (4, 9):
        record(store, range(4, count)), loader.refresh()
        first = next((first for first in reversed(range(count)) if rows_of(range(first, count)) >= rows), 0)
        batches = list(loader)
        assert episodes_in(batches) == list(range(first, count))
        assert all(batch.get("goal_episode", batch["episode"]).min() >= first for batch in batches)


@pytest.mark.parametrize("recipe", RECIPES, ids=repr)
def test_recent_serves_every_recipe(recipe, tmp_path):
    dataset = build(store := record(tmp_path / "store", range(4)), tmp_path / "set", recipe)
    loader = Loader(dataset, 4, recent=rows_of([6, 7]), infinite=True)
    record(store, range(4, 8)), loader.refresh()
    assert episodes_in(islice(loader, 20)) == [6, 7]


@pytest.mark.parametrize("recent", [None, 14])
def test_weights_stay_with_their_samples_and_new_ones_start_at_the_largest(recent, tmp_path):
    data = EpisodeDataset(store := record(tmp_path / "store", range(4)), Windows(1, pad_end=True))
    loader = Loader(data, weights=np.arange(1.0, len(data) + 1), recent=recent)
    loader.update_weights([99], [len(loader.dataset) - 2])
    before = dict(zip(map(str, as_lists(loader.dataset)), loader.state_dict()["weights"].tolist(), strict=True))
    before = {key.partition("'index'")[0]: weight for key, weight in before.items()}
    record(store, [4]), loader.refresh()
    expected = [before.get(str(sample).partition("'index'")[0], 99) for sample in as_lists(loader.dataset)]
    assert loader.state_dict()["weights"].tolist() == expected and len(set(expected)) > 5
    by_column = Loader(data, weights="step")
    record(store, [5]), by_column.refresh()
    assert by_column.state_dict()["weights"].tolist() == by_column.dataset.table("step")["step"].tolist()


@pytest.mark.parametrize("options", [{}, {"recent": 20}, {"weights": "step"}, {"order": "streams"}])
@pytest.mark.parametrize("form", ["store", "dataset", "rebuilt", "fetched"])
def test_a_state_resumes_on_its_episodes_however_the_store_has_grown(form, options, tmp_path):
    store, dataset = tmp_path / "store", tmp_path / "set"
    fetch((arrays(numbered(id)) for id in range(4)), store) if form == "fetched" else record(store, range(4))

    def make(**ranks):
        if form == "rebuilt" or (form == "dataset" and not dataset.exists()):
            build(store, dataset, SCALED, val=0.25, where="length > 3")
        data = EpisodeDataset(dataset) if dataset.exists() else EpisodeDataset(store, SCALED)
        return Loader(data, infinite=True, drop_last=True, **options, **ranks)

    batches = iter(loader := make(batch_size=4))
    runs = [(loader.state_dict(), as_lists(islice(batches, 3)))]
    record(store, range(4, 9)), loader.refresh(), next(batches)
    runs.append((pickle.loads(pickle.dumps(loader.state_dict())), as_lists(islice(batches, 12))))
    record(store, range(9, 15)), loader.refresh()
    for state, expected in runs:
        assert on_ranks(make, 2, 4, state, len(expected))[0] == expected
    (resumed := make(batch_size=4)).load_state_dict(runs[1][0])
    list(islice(resumed, 12))
    assert resumed.refresh() == 6 and as_lists(islice(resumed, 5)) == as_lists(islice(batches, 5))


def test_the_scaling_stays_as_it_was_opened(tmp_path, said):
    loader = Loader(EpisodeDataset(store := record(tmp_path / "store", range(3)), SCALED))
    before = loader.dataset[:]
    record(store, range(3, 9)), loader.refresh()
    assert_same(loader.dataset[: len(before["index"])], before)
    (later := Loader(EpisodeDataset(store, SCALED))).load_state_dict(loader.state_dict())
    assert later.dataset.scaling.to_json() == loader.dataset.scaling.to_json() and "from loader.dataset" in said()


def test_pickles_keep_their_episodes(tmp_path):
    loader = Loader(EpisodeDataset(store := record(tmp_path / "store", range(3)), SCALED), recent=12)
    record(store, range(3, 5)), loader.refresh()
    pickled, expected = pickle.dumps(loader), as_lists(loader)
    record(store, [5])
    assert as_lists(copy := pickle.loads(pickled)) == expected and copy.refresh() == 1


def test_what_cannot_be_refreshed_or_resumed(tmp_path):
    store = record(tmp_path / "store", range(3))
    for data in (
        shard(store, tmp_path / "a"),
        shard(store, tmp_path / "b", compact=True),
        EpisodeDataset(store).select([0]),
    ):
        with pytest.raises(RlPrepError, match="fixed samples"):
            Loader(data).refresh()
    loader, state = Loader(store), Loader(store).state_dict()
    with pytest.raises(RlPrepError, match="recent=None"):
        Loader(store, recent=5).load_state_dict(state)
    shutil.rmtree(store)
    with Writer(store) as writer:
        for id in range(5, 10):
            writer.add(arrays(numbered(id)))
    with pytest.raises(RlPrepError, match="was replaced"):
        loader.refresh()
    with pytest.raises(RlPrepError, match="other data"):
        Loader(store).load_state_dict(state)


RANKS = """
import json, os, sys, torch
from itertools import islice
from recordings import arrays, numbered
from rl_prep import *

def main(rank, store):
    writer = None if rank else Writer(store)
    late = Loader(store, 4, infinite=True) if rank else None  # before the process group, and before more episodes
    torch.distributed.init_process_group("gloo", f"file://{store}-meeting", rank=rank, world_size=2)
    grow = lambda: rank or writer.add(arrays(numbered(len(writer))))
    grow()
    batches, seen = iter(loader := late if rank else Loader(store, 4, infinite=True)), []
    for _ in range(4):
        next(batches)
        seen.append([len(loader.dataset), loader.state_dict()])
        grow()
        rank or loader.refresh()
        grow()
        torch.distributed.barrier()
        rank and loader.refresh()
    os.write(1, json.dumps(seen).encode() + b"\\n")

torch.multiprocessing.start_processes(main, (sys.argv[1],), nprocs=2, start_method="fork")
"""


def test_all_ranks_see_the_same_episodes(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}/tests:{ROOT}/tests/recording")
    command = [sys.executable, "-c", RANKS, record(tmp_path / "store", range(3))]
    first, second = map(json.loads, subprocess.check_output(command, timeout=120).splitlines())
    assert first == second and [size for size, _ in first[1:]] == [rows_of(range(count)) for count in (5, 7, 9)]


def test_ranks_without_a_process_group_do_not_race_a_writer(tmp_path):
    store = record(tmp_path / "store", range(3))
    first, second = (Loader(store, rank=rank, world_size=2) for rank in range(2))
    record(store, [3])
    (store / ".rl-prep-unfinished").mkdir(), (store / ".rl-prep-unfinished/recording").touch()
    for use in (second.refresh, lambda: next(iter(second))):
        with pytest.raises(RlPrepError, match="could see different episodes"):
            use()
    first.refresh(), second.load_state_dict(first.state_dict())
    assert episodes_in([*first, *second]) == [0, 1, 2, 3]


@settings(max_examples=10)
@given(st.sampled_from([0.1, 0.25, 0.3, 0.5, 0.7]), st.integers(0, 99), st.sampled_from([0, 1, 4]))
def test_no_episode_changes_its_side(tmp_path_factory, share, seed, fetched):
    folder, before, count = tmp_path_factory.mktemp("split"), [], 0
    if fetched:
        fetch((arrays(numbered(id), False) for id in range(fetched)), folder / "store")
    for later in (*[fetched] * (fetched > 1), fetched + 2, fetched + 3, 20, 60):
        record(folder / "store", range(max(count, fetched), later), False)
        held = val_ids(build(folder / "store", folder / "set", Windows(), val=share, seed=seed))
        assert [id for id in held if id < count] == before and 0 < len(held) < later
        before, count = held, later
    assert abs(len(held) - 60 * share) <= 2
    compact = shard(build(folder / "store", folder / "all", Windows()), folder / "compact", compact=True)
    assert val_ids(build(compact, folder / "again", Windows(), val=share, seed=seed)) == held


def test_a_refreshed_dataset_keeps_its_choice_and_its_split(tmp_path):
    store = record(tmp_path / "store", range(16))
    first = build(store, tmp_path / "first", Windows(), where="terminal == true", val=0.5, seed=1)
    dataset = build(first, tmp_path / "set", Transitions(), where="length > 3")
    named = build(store, tmp_path / "named", Windows(), val_episodes=[1])
    loaders = [Loader(folder, split=split) for folder in (dataset, named) for split in ("train", "val")]
    record(store, range(16, 40))
    assert [loader.refresh() for loader in loaders] == [24] * 4
    kept = [id for id in range(0, 40, 2) if numbered(id).steps > 2]
    held = [id for id in val_ids(build(store, tmp_path / "all", Windows(), val=0.5, seed=1)) if id in kept]
    expected = [[id for id in kept if id not in held], held, [0, *range(2, 40)], [1]]
    assert list(map(episodes_in, loaders)) == expected


def test_a_dataset_stays_valid_and_the_same_command_extends_it(tmp_path):
    store, dataset = record(tmp_path / "store", range(6)), tmp_path / "set"
    command = "build-critic", store, "--val", 0.3, "--where", "length > 3", "--scale", "state=minmax", "--keep", "state"
    run(*command, "-o", dataset)
    before = everything(dataset)
    record(store, range(6, 12))
    assert_same(everything(dataset), before)
    run("verify", dataset)
    assert "with other options" in run(*command, "--size", 10, "-o", dataset, code=1).output
    assert "by the store's 6 new episodes" in run(*command, "-o", dataset).output
    run(*command, "-o", tmp_path / "new")
    assert contents(dataset) == contents(tmp_path / "new")


@pytest.mark.parametrize("name", ["format_v1/critic", "format_v2/scored", "format_v2/merged"])
def test_what_earlier_releases_made_stays_valid(name, tmp_path):
    folder = shutil.copytree(ROOT / "tests" / name.split("/")[0], tmp_path / "old") / name.split("/")[1]
    before, store = everything(folder), folder
    while parents := rl_prep.disk.manifest.parents_of(rl_prep.disk.manifest.read_manifest(store)):
        store = (store / parents[0].path).resolve()
    summary = rl_prep.inspect(store)
    own = {name: np.zeros((3, *one["shape"]), one["dtype"]) for name, one in summary["columns"].items()}
    own |= {name: own[name][1:] for name in summary["roles"].values()}
    own |= {name: "text" for name, one in summary["columns"].items() if "texts" in one}
    own |= {
        name: np.zeros((3, *one["sizes"][0], one["channels"]), np.uint8) for name, one in summary["cameras"].items()
    }
    state = Loader(store).state_dict()
    with Writer(store) as writer:
        writer.add(own, terminal=False)
    assert_same(everything(folder), before)
    (loader := Loader(store)).load_state_dict(state)
    assert rl_prep.verify(folder) and loader.refresh() == 1


CALLS = []


def light(batch):
    sys.modules[__name__.rpartition(".")[2]].__dict__["CALLS"].extend(batch["index"].tolist())
    return {"light": batch["pixel_values"].mean((1, 2, 3, 4)), "place": batch["episode"] * 100 + batch["step"]}


def test_derive_computes_only_the_new_rows(tmp_path):
    store, out = record(tmp_path / "store", range(10)), tmp_path / "out"
    derive(store, out, function=light, batch_size=4)
    dataset = build(out, tmp_path / "set", Windows(1, keep=["place", "light"]))
    before, loader, files = everything(dataset), Loader(dataset, dtype="uint8", shuffle=False), contents(out)
    state = loader.state_dict()
    for first, stop in ((10, 13), (13, 14)):
        record(store, range(first, stop)), CALLS.clear()
        assert loader.refresh() == 0
        derive(store, out, function=light, batch_size=4)
        assert [*range(4), 0, *range(rows_of(range(first)), rows_of(range(stop)))] == CALLS  # and the checks
        assert loader.refresh() == stop - first
    assert all(contents(out)[name] == data for name, data in files.items() if name != "manifest.json")
    assert_same(everything(dataset), before)
    whole = everything(derive(store, tmp_path / "whole", function=light), Windows(1, keep=["place", "light"]))
    assert_same(loader.dataset[:], whole)
    assert_same(everything(build(out, dataset, Windows(1, keep=["place", "light"]))), whole)
    (resumed := Loader(dataset, dtype="uint8", shuffle=False)).load_state_dict(state)
    assert_same(resumed.dataset[:], before)
    files = contents(out)
    assert contents(derive(store, out, function=light, batch_size=4)) == files and rl_prep.verify(dataset)


def test_another_function_does_not_extend_a_derived_store(tmp_path):
    store = record(tmp_path / "store", range(20))
    derive(store, tmp_path / "out", name="x", function=lambda batch: batch["step"], batch_size=4)
    record(store, [20])
    with pytest.raises(RlPrepError, match="they differ at episode 15"):
        derive(store, tmp_path / "out", name="x", function=lambda b: b["step"] + (b["episode"] == 15), batch_size=4)


def test_a_chain_of_commands_extends_to_what_a_fresh_one_gives(tmp_path):
    def chain(folder, count):
        kinds = {"episode": list(range(count)), "kind": ["z" if id < 6 else "a" for id in range(count)]}
        chosen = build(tmp_path / "store", folder / "chosen", Windows(), where="length > 3", val=0.3)
        made = derive(chosen, folder / "kinds", name="kind", table=kinds)
        made = derive(made, folder / "values", name="v", function=lambda batch: batch["step"] ** 2, role="reward")
        made = derive(made, folder / "advantages", advantage="v", with_rewards=True)
        return build(made, folder / "set", Transitions(keep=["advantage", "kind"]))

    record(tmp_path / "store", range(6))
    loader = Loader(chain(tmp_path / "grown", 6), dtype="uint8")
    for first, stop in ((6, 10), (10, 11), (11, 15)):  # episode 10 is too short
        record(tmp_path / "store", range(first, stop))
        grown, fresh = chain(tmp_path / "grown", stop), chain(tmp_path / f"fresh-{stop}", stop)
        for split in ("train", "val"):
            one, other = everything(grown, split=split), everything(fresh, split=split)
            assert torch.equal(one.pop("kind"), 1 - other.pop("kind"))  # the first text keeps its number
            assert_same(one, other)
        loader.refresh()
        assert_same(loader.dataset[:], everything(grown))
    assert EpisodeDataset(grown).texts["kind"] == ("z", "a")


def test_a_merge_that_grows_in_place_is_taken_in_too(tmp_path):
    days = [
        fetch((arrays(numbered(id)) for id in range(4 * day, 4 * day + 4)), tmp_path / f"day{day}") for day in range(3)
    ]
    dataset = build(merge(days[:2], tmp_path / "all"), tmp_path / "set", Windows(0), val=0.25)
    loader, held = Loader(dataset, dtype="uint8"), val_ids(dataset)
    merge([tmp_path / "all", days[2]], tmp_path / "all")
    assert loader.refresh() == 4 and val_ids(build(tmp_path / "all", dataset, Windows(0), val=0.25))[:2] == held
    assert_same(loader.dataset[:], everything(dataset))
    assert read_off(loader.dataset[-1]["pixel_values"][0])[0] >= 10


def test_an_interrupted_overwrite_of_an_extended_store_keeps_no_file_of_other_rows(tmp_path):
    def place(batch):
        if (tmp_path / "stop").exists() and batch["episode"].max() > 12:
            raise ValueError("stop")
        return batch["episode"] * 100 + batch["step"]

    store, options = tmp_path / "store", {"name": "place", "function": place, "batch_size": 2}
    for ids in (range(1), range(1, 16)):
        derive(record(store, ids), tmp_path / "out", **options)
    (tmp_path / "stop").touch()
    with pytest.raises(RlPrepError, match="Finished work is kept"):
        derive(store, tmp_path / "out", overwrite=True, **options)
    (tmp_path / "stop").unlink()
    table = EpisodeDataset(derive(store, tmp_path / "out", **options)).table("episode", "step", "place")
    assert np.array_equal(table["place"], table["episode"] * 100 + table["step"])


def test_a_critics_weights_go_with_its_rows(tmp_path):
    data = EpisodeDataset(store := record(tmp_path / "store", range(4)), Critic(oversample=False))
    loader = Loader(data, weights=np.arange(1.0, len(data) + 1), recent=rows_of([3, 4]))
    record(store, [4]), loader.refresh()
    kept = list(range(rows_of(range(3)) + 1, len(data) + 1))
    assert loader.state_dict()["weights"].tolist() == kept + [len(data)] * rows_of([4])


def test_a_grown_store_and_its_compact_shards_are_the_same_data(tmp_path):
    store = record(fetch((arrays(numbered(id)) for id in range(2)), tmp_path / "store"), [2])
    loaders = [Loader(folder, 4) for folder in (store, shard(store, tmp_path / "compact", compact=True))]
    for one, other in (loaders, loaders[::-1]):
        next(batches := iter(one))
        other.load_state_dict(one.state_dict())
        assert as_lists(batches) == as_lists(other)


def test_a_share_outlasts_its_task_among_the_recent_episodes(tmp_path):
    def add(task):
        writer.add({"state": np.arange(5.0), "action": np.ones(4), "task": task})

    with rl_prep.Writer(store := tmp_path / "store") as writer:
        add("a"), add("b")
        loader = Loader(store, sample_by="task", shares={"a": 1, "b": 1}, recent=10)
        add("b"), loader.refresh()
    assert episodes_in(list(loader)) == [1, 2]
    with pytest.raises(RlPrepError, match="No sample has 'c'"):
        Loader(store, sample_by="task", shares={"c": 1, "b": 1}, recent=10)
