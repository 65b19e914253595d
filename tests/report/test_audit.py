"""What inspect finds in numbers, in choices and in merges, and how it reads."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from episodes import make_episodes, run
from writers import write_into_table, write_lerobot, write_npz

from rl_prep import Transitions, build, fetch, inspect, merge


def found(summary):
    return {finding["kind"]: finding for finding in summary["findings"]}


@pytest.fixture
def faulty(tmp_path):
    """Episodes 1 and 4 have a NaN, 2 has a wild value, 3 stands still, and 6 repeats 5."""
    random = np.random.default_rng(0)
    states, actions = random.normal(size=(8, 41, 3)), random.normal(size=(8, 40, 4)) * [1, 100, 0, 1e-9] + [0, 0, 0, 1]
    states = states.cumsum(1)
    states[1, 7, 0] = states[4, 2, 1] = np.nan
    states[2, 9, 2] = 1e5
    states[3] = states[3, 0] + 1e-4 * states[3]
    states[6], actions[6] = states[5], actions[5]
    (source := tmp_path / "source").mkdir()
    for id in range(8):
        np.savez(source / f"episode_{id}.npz", state=states[id], action=actions[id], reward=np.full(40, id / 4))
    return fetch(source, tmp_path / "store"), actions.reshape(-1, 4)


def test_the_report_ends_with_the_exclude_that_cures_it(faulty, tmp_path):
    store, _ = faulty
    findings = found(summary := inspect(store))
    assert summary == json.loads(run("inspect", store, "--json").stdout)
    expected = {"nan": [1, 4], "outlier": [2], "still": [3], "duplicate": [5, 6], "constant_dimensions": []}
    assert {kind: finding["episodes"] for kind, finding in findings.items()} == expected
    assert findings["constant_dimensions"]["dimensions"] == ["2", "3"]
    assert run("inspect", store).stdout.splitlines()[-1] == "  --exclude 1-4,6"
    cured = inspect(build(store, tmp_path / "set", Transitions(), exclude=summary["exclude"]))
    assert (list(found(cured)), cured["episodes"], cured["rows"]) == (["constant_dimensions"], 3, 123)
    assert cured["episode_table"] == [
        {"id": id, "length": 41, "return": 10.0 * id, "end": "timeout", "task": None, "split": "train"}
        for id in (0, 5, 7)
    ]


def test_each_dimension_has_its_own_quantiles_and_histogram(faulty):
    store, actions = faulty
    summary = inspect(store)
    np.testing.assert_allclose(summary["columns"]["action"]["q90"], np.quantile(actions, 0.9, axis=0), rtol=1e-6)
    for at in (0, 1):
        counts = [entry["count"] for entry in summary["histograms"]["actions"] if entry["dimension"] == str(at)]
        assert counts == np.histogram(actions[:, at], 10)[0].tolist()


def test_a_copy_is_found_in_a_source_of_another_alignment(tmp_path):
    episodes = make_episodes((6, 7, 8))
    first = fetch(write_npz(tmp_path / "npz", episodes[:2]), tmp_path / "first")
    second = fetch(write_into_table(tmp_path, episodes[1:]), tmp_path / "second", alignment="into")
    summary = inspect(merge([first, second], tmp_path / "both"))
    places = {line["id"]: (line["source"], line["source_episode"]) for line in summary["episode_table"]}
    assert [places[id] for id in found(summary)["duplicate"]["episodes"]] == [("first", 1), ("second", 1)]


def test_a_copy_is_found_behind_another_codec(tmp_path):
    episodes = make_episodes((6, 7, 8))
    copy = {name: getattr(episodes[1], name) for name in ("steps", "states", "frames", "actions", "rewards", "flags")}
    parts = {"video": (episodes[:2], "h264"), "images": ([SimpleNamespace(id=0, **copy), episodes[2]], None)}
    stores = [
        fetch(write_lerobot(tmp_path / f"{name}-source", own, codec=codec), tmp_path / name)
        for name, (own, codec) in parts.items()
    ]
    assert found(inspect(merge(stores, tmp_path / "both")))["duplicate"]["episodes"] == [1, 2]


def test_an_episode_whose_camera_moves_is_not_still(tmp_path):
    (source := tmp_path / "source").mkdir()
    random = np.random.default_rng(0)
    for id, (state_moves, camera_moves) in enumerate([(1, 1), (0, 1), (0, 0)]):
        frames = random.integers(0, 256, (9, 16, 16, 3), np.uint8)[np.arange(9) * camera_moves]
        states = state_moves * random.normal(size=(9, 2))
        np.savez(source / f"episode_{id}.npz", image=frames, state=states, action=random.normal(size=(8, 2)))
    assert found(inspect(fetch(source, tmp_path / "store")))["still"]["episodes"] == [2]


def test_forty_columns_fit_eighty_characters(crafter, monkeypatch):
    monkeypatch.setattr("rl_prep.cli.terminal.out.size", (80, 25))
    lines = run("inspect", crafter).stdout.splitlines()
    assert max(len(line) for line in lines if "/" not in line) <= 80 and len(lines) < 80
