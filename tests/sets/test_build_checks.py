"""What `build` refuses or names, and building with a checkpoint's scaling."""

import re

import numpy as np
import pytest
import torch
from days import day_store, record
from episodes import ROOT, assert_same, everything, run
from writers import save_table

from rl_prep import Chunks, EpisodeDataset, Loader, RlPrepError, Scaling, Windows, build, fetch, shard

BOTH = {"state": "standard", "action": "minmax"}


def test_a_dimension_that_scaling_blows_up_is_named(tmp_path):
    states = np.stack([np.linspace(0, 1, 1001), 0.001 * (-1) ** np.arange(1001)], 1)
    states[[300, 700], 1] = 0.5
    store = day_store(tmp_path, 0, 1, steps=1000, state=states)
    output = run("build-windows", store, "-o", tmp_path / "set", "--scale", "state=quantile").output
    assert "'state' has very large values: dimension 1 reaches 500." in output
    assert "very large" not in run("build-windows", store, "-o", tmp_path / "calm", "--scale", "state=minmax").output


@pytest.mark.parametrize(("name", "value"), [("state", np.nan), ("state", np.inf), ("actions", np.nan)])
@pytest.mark.parametrize("command", ["build-transitions", "shard"])
def test_nan_is_refused_with_the_episodes_to_leave_out(command, name, value, tmp_path):
    source = record(tmp_path, 0, 5, steps=4)
    for id in (1, 3):
        arrays = dict(np.load(source / f"episode_{id}.npz"))
        arrays[name][2, 1] = value
        np.savez(source / f"episode_{id}.npz", **arrays)
    store = fetch(source, tmp_path / "store")
    output = run(command, store, "-o", tmp_path / "set", "--val-episodes", 3, code=1).output
    assert f"'{name}', first at episode 1, step 2" in output and not (tmp_path / "set").exists()
    run("build-transitions", store, "-o", tmp_path / "set", *re.search(r"--exclude \S+", output)[0].split())
    batch = everything(tmp_path / "set")
    assert batch["episode"].unique().tolist() == [0, 2, 4] and all(own.isfinite().all() for own in batch.values())


def robot(folder, name, level, state="state", joints="hip,knee"):
    values = np.random.default_rng(level).normal(level, 1, (12, 4))
    rows = {"episode": np.arange(12) // 4, state: values[:, :2].tolist(), "hip": values[:, 2], "knee": values[:, 3]}
    source = save_table(folder / f"{name}.parquet", rows)
    return fetch(source, folder / name, alignment="from", column={"action": joints, "state": state})


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    return Scaling.load(build(robot(folder, "old", 0), folder / "set", Chunks(scale=BOTH))).save(folder / "model")


def test_a_checkpoints_scaling_serves_other_data(checkpoint, tmp_path):
    store, scaling = robot(tmp_path, "new", 3, state="qpos"), Scaling.load(checkpoint)
    recipe, dataset = Windows(context=0, actions="from"), tmp_path / "set"
    run("build-windows", store, "-o", dataset, "--context", 0, "--actions", "from", "--scaling", checkpoint)
    raw, longer = everything(store, recipe), shard(dataset, tmp_path / "longer", compact=True, context=1)
    for path in (dataset, shard(dataset, tmp_path / "compact", compact=True), longer):
        batch = everything(path)
        for key, role in (("observations", "state"), ("actions", "action")):
            torch.testing.assert_close(batch[key][:, -1], scaling.apply(role, raw[key][:, -1]))
            torch.testing.assert_close(Scaling.load(path).undo(role, batch[key][:, -1]), raw[key][:, -1])
    assert EpisodeDataset(dataset).statistics["state"]["mean"] == pytest.approx(raw["observations"].mean((0, 1)))
    same = build(store, tmp_path / "same", Windows(context=0, actions="from", scale=BOTH), scaling=scaling)
    assert_same(everything(same), everything(dataset))
    with pytest.raises(RlPrepError, match="other data"):
        own = Windows(context=0, actions="from", scale={"qpos": "standard", "hip+knee": "minmax"})
        Loader(build(store, tmp_path / "own", own)).load_state_dict(Loader(dataset).state_dict())


def test_a_scaling_of_release_2_serves_too(tmp_path):
    scaling = Scaling.load(ROOT / "tests/format_v2/chunks")
    store = day_store(tmp_path, 0, state=np.ones((3, 2)))
    batch = everything(build(store, tmp_path / "set", Chunks(), scaling=ROOT / "tests/format_v2/chunks"))
    torch.testing.assert_close(batch["observations"][0, 0], scaling.apply("state", torch.ones(2)))


def test_a_scaling_that_does_not_fit_is_refused(checkpoint, tmp_path):
    store = robot(tmp_path, "new", 3)
    (tmp_path / "empty.json").write_text("{}")
    for path, recipe, file, message in [
        (day_store(tmp_path, 0), Chunks(), checkpoint, "shape 2, and the column has 3"),
        (day_store(tmp_path, 1, state=np.ones((3, 2)), actions=None), Windows(), checkpoint, "no column for them"),
        (
            robot(tmp_path, "turned", 3, joints="knee,hip"),
            Chunks(),
            checkpoint,
            "for hip, knee, and the column has knee",
        ),
        (store, Chunks(relative="0"), checkpoint, "relative dimensions are none, and those of this recipe 0"),
        (store, Chunks(scale={"action": "standard"}), checkpoint, "asks for standard"),
        (store, Chunks(), tmp_path / "empty.json", "needs a file with a column"),
        (store, Chunks(), tmp_path / "missing.json", "does not exist"),
    ]:
        with pytest.raises(RlPrepError, match=message):
            build(path, tmp_path / "set", recipe, scaling=file)
    assert not (tmp_path / "set").exists()
