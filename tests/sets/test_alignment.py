"""The alignment is checked against the data: the verdict is the truth or none, and follows actions that are moved."""

import json

import numpy as np
import pytest
from episodes import EXAMPLES, contents, everything, run
from hypothesis import given
from hypothesis import strategies as st
from writers import save_table

from rl_prep import RlPrepError, Transitions, fetch


def walk(seed=0, reacts=0.0, smooth=0.0, delay=0, steps=60, episodes=4, moved=False):
    """A point that its actions push. Row t has the action that followed, or with `moved` the one that led to it."""
    rng, rows = np.random.default_rng(seed), []
    for episode in range(episodes):
        state, actions = rng.normal(size=2), [np.zeros(2)] * 2
        for _ in range(steps):
            actions.append(smooth * actions[-1] - reacts * state + (1 - smooth) * rng.normal(size=2))
            rows.append({"episode": episode, "state": state.tolist(), "action": actions[-1 - moved].tolist()})
            state = state + 0.5 * actions[-1 - delay] + 0.05 * rng.normal(size=2)
    return rows


def account(store):
    spec = json.loads((store / "manifest.json").read_text())["store"]
    return spec["alignment"], spec["aligned_by"], spec.get("evidence")


def findings(store):
    return [finding["kind"] for finding in json.loads(run("inspect", store, "--json").stdout)["findings"]]


def test_evidence_decides_where_the_source_cannot_tell(tmp_path, said):
    store = fetch(save_table(tmp_path / "t.parquet", walk()), tmp_path / "store")
    assert account(store) == ("from", "evidence", "from") and "explains each change best" in said()
    batch = everything(store, Transitions())
    assert (batch["next_observations"] - batch["observations"] - 0.5 * batch["actions"]).abs().max() < 0.25
    assert "alignment" not in findings(store)


def test_the_user_and_the_format_stand_with_a_warning_and_a_finding(tmp_path, said):
    told = fetch(save_table(tmp_path / "t.parquet", walk()), tmp_path / "told", alignment="into")
    assert account(told) == ("into", "user", "from") and "say --alignment from" in said()
    rows = walk(moved=True, episodes=1, steps=200)
    np.savez(tmp_path / "e.npz", state=[row["state"] for row in rows], action=[row["action"] for row in rows[:-1]])
    stated = fetch(tmp_path / "e.npz", tmp_path / "stated")
    assert account(stated) == ("from", "format", "into")
    assert "alignment" in findings(told) and "alignment" in findings(stated)


@pytest.mark.parametrize("rows", [walk(steps=8), walk(delay=1)], ids=["few rows", "a slow motor"])
def test_without_clear_evidence_there_is_a_question(rows, tmp_path):
    with pytest.raises(RlPrepError, match=r"(?s)from: .*into: .*alignment.{1,2}from.*alignment.{1,2}into"):
        fetch(save_table(tmp_path / "t.parquet", rows), tmp_path / "store")


@given(
    seed=st.integers(0, 999),
    reacts=st.sampled_from([0, 0.3, 1]),
    smooth=st.sampled_from([0, 0.5, 0.95]),
    steps=st.sampled_from([15, 100]),
    moved=st.booleans(),
)
def test_a_verdict_is_never_wrong(seed, reacts, smooth, steps, moved, tmp_path_factory):
    folder = tmp_path_factory.mktemp("walk")
    source = save_table(folder / "t.parquet", walk(seed, reacts * (1 - smooth), smooth, steps=steps, moved=moved))
    assert account(fetch(source, folder / "store", alignment="from"))[2] in (None, "into" if moved else "from")


@pytest.mark.parametrize("moved", [False, True])
def test_pictures_alone_tell_and_the_workers_do_not_matter(moved, tmp_path):
    for number, file in enumerate(sorted((EXAMPLES / "crafter").iterdir())[:4]):
        arrays = np.load(file)
        frames = arrays["image"][:-1] if moved else arrays["image"][1:]
        np.savez(tmp_path / f"episode_{number}.npz", image=frames, action=arrays["action"][1:])
    stores = [fetch(tmp_path, tmp_path / f"store-{workers}", workers=workers) for workers in (1, 3)]
    assert account(stores[0]) == (("from", "evidence", "from") if moved else ("into", "evidence", "into"))
    assert contents(stores[0]) == contents(stores[1])
