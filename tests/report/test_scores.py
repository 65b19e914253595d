"""`inspect --score` beside scikit-learn and SciPy, and `preview --at`."""

import re
import shlex

import numpy as np
import pytest
from episodes import everything, read_off, refused, run
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import spearmanr
from sklearn import metrics
from sklearn.calibration import calibration_curve

import rl_prep
from rl_prep import Critic, RlPrepError, build, derive, fetch, inspect, shard
from rl_prep.report.shown import open_samples


def scored(folder, seed, digits):
    """Scores with ties, that know something of the events."""
    random, episodes = np.random.default_rng(seed), []
    for steps in random.integers(10, 30, 6):
        hits = random.random((steps + 1, 2)) < 0.25
        hits[:2] = [[True], [False]]
        scores = (0.3 * hits + 0.7 * random.random(hits.shape)).round(digits)
        episodes.append(
            {"state": np.arange(steps + 1.0), "action": np.ones(steps, int), "a": hits[:, 0], "b": hits[:, 1]}
        )
        episodes[-1] |= {"both": scores, "score": scores[:, 0], "logit": 9 * scores[:, 0] - 4}
    return fetch(episodes, folder / "store")


@settings(max_examples=8)
@given(st.integers(0, 999), st.sampled_from([1, 2, 8]))
def test_binary_figures_equal_scikit_learns(tmp_path_factory, seed, digits):
    folder = tmp_path_factory.mktemp("scores")
    dataset = build(scored(folder, seed, digits), folder / "set", Critic(target=["a", "b"], size=20), val=0.3)
    for split, targets in inspect(dataset, score="both")["score"]["splits"].items():
        rows = everything(dataset, rl_prep.Windows(0, keep=["a", "b"], keep_exact=["both"]), split=split)
        for at, (name, figures) in enumerate(targets.items()):
            true, said = rows[name][:, 0].numpy(), rows["both"][:, 0, at].numpy()
            precision, recall, _ = metrics.precision_recall_curve(true, said)
            chosen = said >= figures["threshold"]
            expected = {
                "rows": len(true),
                "average_precision": metrics.average_precision_score(true, said),
                "roc_auc": metrics.roc_auc_score(true, said),
                "f1": max(2 * precision * recall / np.maximum(precision + recall, 1e-30)),
                "precision": metrics.precision_score(true, chosen),
                "recall": metrics.recall_score(true, chosen),
            }
            assert {key: figures[key] for key in expected} == pytest.approx(expected, abs=1e-12)
            assert metrics.f1_score(true, chosen) == pytest.approx(expected["f1"])
            bins = [[own[key] for own in figures["calibration"]] for key in ("share", "mean_score")]
            np.testing.assert_allclose(bins, calibration_curve(true, said, n_bins=10))
            worst = [*sorted(said[true & ~chosen])[:3], *sorted(said[~true & chosen], reverse=True)[:3]]
            assert [own["score"] for own in figures["mistakes"]] == worst
            for own in figures["mistakes"]:
                row = (rows["episode"] == own["episode"]) & (rows["step"] == own["step"])
                assert (true[row], said[row]) == (own["label"], own["score"])


@settings(max_examples=8)
@given(st.integers(0, 999), st.sampled_from([1, 8]), st.sampled_from(["ramp", "return"]))
def test_graded_figures_equal_scipys(tmp_path_factory, seed, digits, labels):
    folder = tmp_path_factory.mktemp("scores")
    store = scored(folder, seed, digits)
    dataset = build(store, folder / "set", Critic(target="a", labels=labels, rows="step != 3"))
    figures = inspect(dataset, score="score")["score"]["splits"]["train"]["a"]
    rows = everything(
        store, Critic(target="a", labels=labels, oversample=False, keep_exact=["score"], rows="step != 3")
    )
    true, said, ids = rows["labels"].double().numpy(), rows["score"].numpy(), rows["episode"].numpy()
    each = [spearmanr(true[ids == id], said[ids == id]).statistic for id in range(6)]
    assert [own["rank_correlation"] for own in figures["episodes"]] == pytest.approx(each)
    assert figures["mean_rank_correlation"] == pytest.approx(np.mean(each))
    assert figures["mean_absolute_error"] == pytest.approx(metrics.mean_absolute_error(true, said))
    assert figures["root_mean_squared_error"] == pytest.approx(metrics.root_mean_squared_error(true, said))
    assert abs(figures["mistakes"][0]["score"] - figures["mistakes"][0]["label"]) == abs(true - said).max()


def test_figures_that_do_not_exist_are_null(worked, tmp_path):
    dataset = build(worked, tmp_path / "set", Critic(), val_episodes=1)
    splits = inspect(dataset, score="value")["score"]["splits"]
    assert splits["train"]["reward"]["average_precision"] == 1 and splits["train"]["reward"]["calibration"] is None
    assert splits["val"]["reward"]["average_precision"] is None
    assert "derive their sigmoid" in run("inspect", dataset, "--score", "value").output
    failed = build(worked, tmp_path / "progress", Critic(labels="progress", success="return > 0"))
    episodes = inspect(failed, score="value")["score"]["splits"]["train"]["progress"]["episodes"]
    assert episodes == [{"id": 0, "rank_correlation": 1}, {"id": 1, "rank_correlation": None}]
    assert "rank correlations of 1 episode" in run("inspect", failed, "--score", "value").output


def test_the_printed_command_draws_the_mistakes(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guessed = derive(store, "guessed", name="guess", function=lambda batch: batch["step"] % 4 / 4)
    compact = shard(build(guessed, "set", Critic(size=4), val=0.3), "compact", compact=True)
    commands = re.findall(r"rl-prep (preview .*--at.*)", run("inspect", compact, "--score", "guess").output)
    assert len(commands) == 2
    for command in commands:
        run(*shlex.split(command))
        places = [tuple(map(int, place.split(":"))) for place in command.split()[-1].split(",")]
        shown = open_samples(compact).at(places, 0).groups[""]
        assert [tuple(read_off(sample["pixel_values"])) for sample in shown] == places
    assert Image.open("mistakes.png").width > 128


def test_preview_and_verify_from_python(store, tmp_path):
    ready = shard(store, tmp_path / "ready", context=1, val=0.3)
    for folder in (store, ready):
        assert rl_prep.preview(str(folder), tmp_path / "a.png", at=[(5, 11), (0, 0)]) == tmp_path / "a.png"
        shown = open_samples(folder).at([(episode, 1) for episode in range(6)], 0).groups[""]
        assert [read_off(sample["pixel_values"][-1]) for sample in shown] == [[episode, 1] for episode in range(6)]
        with pytest.raises(RlPrepError, match="no sample at 5:12, 9:0"):
            rl_prep.preview(folder, tmp_path / "a.png", at="5:12,9:0,0:0")
    for at in ("5", "a:b", "", [5]):
        with pytest.raises(RlPrepError, match="such as 3:17"):
            rl_prep.preview(store, tmp_path / "a.png", at=at)
    assert rl_prep.verify(str(ready)) == 2
    (ready / "val/shard-00000.pt").write_bytes(b"")
    with pytest.raises(RlPrepError, match="1 damaged file"):
        rl_prep.verify(ready)


def test_a_score_that_does_not_fit(store, tmp_path):
    dataset = build(store, tmp_path / "set", Critic())
    for path, column, message in (
        (store, "reward", "is no critic set"),
        (dataset, "state", "needs 1 number a row"),
        (dataset, "absent", "Give --score one of"),
        (shard(dataset, tmp_path / "ready"), "reward", "only finished batches"),
    ):
        with refused(RlPrepError, message):
            inspect(path, score=column)
