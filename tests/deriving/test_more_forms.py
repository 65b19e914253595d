"""Tables by episode or span, DataFrames, several streams from one function, and the task's text."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from episodes import contents, everything, make_episodes, refused, run
from hypothesis import given, settings
from hypothesis import strategies as st
from writers import write_lerobot

from rl_prep import Chunks, EpisodeDataset, RlPrepError, Windows, derive, fetch

LENGTHS = [episode.steps + 1 for episode in make_episodes()]


def column(store, name):
    values = everything(store, Windows(0, keep=[name]))[name][:, 0].tolist()
    return [texts[value] for value in values] if (texts := EpisodeDataset(store).texts.get(name)) else values


@settings(max_examples=15)
@given(st.data())
def test_spans_match_the_loop(store, tmp_path_factory, data):
    spans, expected = [], []
    for episode, length in enumerate(LENGTHS):
        cuts = [0, *sorted(data.draw(st.sets(st.integers(1, length - 1), max_size=3))), length]
        for start, stop in itertools.pairwise(cuts):
            value = data.draw(st.none() | st.integers(1, 9)) if spans else 5
            spans += [{"episode": episode, "start": start, "stop": stop, "stage": value}] if value else []
            expected += [value or -0.5] * (stop - start)
    table = pd.DataFrame(data.draw(st.permutations(spans)))
    made = derive(store, tmp_path_factory.mktemp("spans") / "out", name="stage", table=table, fill=-0.5)
    assert column(made, "stage") == expected


def test_a_row_for_each_episode(worked, tmp_path):
    (tmp_path / "t.csv").write_text("episode,verdict,comment\n1,bad,slow\n0,good,\n")
    run("derive", worked, "-o", tmp_path / "out", "--name", "verdict", "--table", tmp_path / "t.csv")
    assert column(tmp_path / "out", "verdict") == ["good"] * 4 + ["bad"] * 3
    some = derive(worked, tmp_path / "some", name="note", table={"episode": [1], "note": ["slow"]}, fill="none")
    assert column(some, "note") == ["none"] * 4 + ["slow"] * 3


def test_a_dataframe_goes_out_and_comes_back(worked, tmp_path):
    frame = pd.DataFrame(EpisodeDataset(worked).table("episode", "step", "value"))
    doubled = frame.assign(twice=2 * frame.value).sample(frac=1, random_state=0)
    assert column(derive(worked, tmp_path / "rows", name="twice", table=doubled), "twice") == [0, 2, 6, 12, 4, 4, 2]
    best = frame.groupby("episode").agg(best=("value", "max"))  # the episode is its index
    assert column(derive(worked, tmp_path / "best", name="best", table=best), "best") == [6] * 4 + [2] * 3
    before = contents(tmp_path / "best")
    assert contents(derive(worked, tmp_path / "best", name="best", table=best.copy())) == before
    with pytest.raises(RlPrepError, match="another function, model or table"):
        derive(worked, tmp_path / "best", name="best", table=best + 1)
    kinds = pd.DataFrame({"episode": [0, 1], "kind": pd.Categorical(["b", "a"])})
    assert column(derive(worked, tmp_path / "kind", name="kind", table=kinds), "kind") == ["b"] * 4 + ["a"] * 3


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (
            {"episode": [0, 0], "start": [0, 1], "stop": [2, 4], "x": [1, 2]},
            {"fill": 0},
            "step 1 twice. Spans must not",
        ),
        ({"episode": [0], "start": [2], "stop": [5], "x": [1]}, {}, "start 2 and stop 5, but .* the steps 0 to 3"),
        ({"episode": [0], "start": [2], "stop": [2], "x": [1]}, {}, "the first after the span"),
        ({"episode": [0], "start": [0], "stop": [4], "x": [1]}, {}, "no row for episode 1, step 0.*--fill"),
        ({"episode": [0, 1], "start": [0, 0], "end": [2, 2], "x": [1, 2]}, {}, "may not be whole episodes"),
        ({"episode": [0, 1], "startFrame": [0, 0], "x": [1, 2]}, {}, "may not be whole episodes"),
        ({"episode": [0, 0, 1], "x": [1, 2, 3]}, {}, "It has no step column"),
        ({"episode": [0], "x": [1]}, {"fill": "none"}, "--fill must be a finite one"),
        (5, {}, "a file, a DataFrame or a dict"),
    ],
)
def test_bad_tables_write_nothing(table, options, message, worked, tmp_path):
    with refused(RlPrepError, message):
        derive(worked, tmp_path / "out", name="x", table=table, **options)
    assert not (tmp_path / "out").exists()


def test_several_streams_come_from_one_pass(store, tmp_path):
    seen = []

    def both(batch):
        seen.extend(batch["index"].tolist())
        light = batch["pixel_values"].mean((1, 3, 4))
        return {"light": light.bfloat16(), "is_dark": light[:, 0] < -0.7}

    made = derive(store, tmp_path / "both", function=both, batch_size=2)
    assert seen == [*range(33), 0]  # and a black frame
    for name in ("light", "is_dark"):
        alone = derive(store, tmp_path / name, name=name, function=lambda batch, name=name: both(batch)[name])
        first, second = (everything(folder, Windows(2, obs=name))["observations"] for folder in (made, alone))
        assert first.dtype == second.dtype and torch.equal(first, second)
    before = contents(made)
    assert contents(derive(store, made, function=both, batch_size=2)) == before
    named = derive(store, tmp_path / "named", name="net", function=both)
    assert column(named, "net.is_dark") == column(made, "is_dark")


def test_several_streams_resume(crafter, tmp_path):
    def both(batch):
        if (tmp_path / "stop").exists() and batch["episode"].max() > 5:
            raise ValueError("stop")
        return {"a": batch["step"], "b": batch["episode"][:, None] / 2}

    (tmp_path / "stop").touch()
    with pytest.raises(RlPrepError, match="Finished work is kept"):
        derive(crafter, tmp_path / "out", function=both, batch_size=8)
    (tmp_path / "stop").unlink()
    resumed = derive(crafter, tmp_path / "out", function=both, batch_size=8)
    assert contents(resumed) == contents(derive(crafter, tmp_path / "clean", function=both, batch_size=8))


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda batch: batch["step"], {}, "Give the new stream a name"),
        (lambda batch: {"value": batch["step"]}, {}, "already has 'value'"),
        (lambda batch: {"a_b": batch["step"], "A B": batch["step"]}, {}, "already has 'a_b'"),
        (lambda batch: {}, {}, "each must be a stream's name"),
        (lambda batch: {"a": batch["step"], "b": batch["step"] / 0}, {}, "cannot hold under 'b' at episode 0, step 0"),
        (lambda batch: {f"a{batch['index'][0]}": batch["step"]}, {"batch_size": 2}, "gave 'a2' .* after 'a0'"),
        (lambda batch: {"a": batch["step"], "b": batch["step"]}, {"role": "reward"}, "A reward is one number"),
    ],
)
def test_bad_dicts(function, options, message, worked, tmp_path):
    with refused(RlPrepError, message):
        derive(worked, tmp_path / "out", function=function, **options)


def test_the_function_gets_the_tasks_text(store, tmp_path):
    robot = fetch(write_lerobot(tmp_path / "source", make_episodes()), tmp_path / "robot")
    episodes = [{"state": np.zeros(3), "action": [1, 2], "task": task} for task in ("open", "close it")]
    own = fetch(episodes, tmp_path / "own")

    def letters(batch):
        return torch.tensor([len(text) for text in batch.get("task", [""] * len(batch["index"]))])

    assert column(derive(own, tmp_path / "a", name="n", function=letters), "n") == [4] * 3 + [8] * 3
    tasks = EpisodeDataset(robot, Chunks(keys="lerobot"))[:]["task"]
    assert column(derive(robot, tmp_path / "b", name="n", function=letters), "n") == list(map(len, tasks))
    assert not any(column(derive(store, tmp_path / "c", name="n", function=letters), "n"))
