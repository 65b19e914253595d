"""`derive --advantage`."""

import numpy as np
from episodes import everything, refused, run
from hypothesis import given, settings
from hypothesis import strategies as st
from writers import save_table

from rl_prep import RlPrepError, Windows, build, derive, fetch

STEPS = st.lists(st.tuples(st.integers(-9, 9), st.integers(-3, 3)), min_size=2, max_size=7)


def column(store, name="advantage"):
    return everything(store, Windows(0, keep=[name]))[name][:, 0].tolist()


@settings(max_examples=20)
@given(st.lists(STEPS, min_size=1, max_size=3), st.integers(1, 8), st.booleans(), st.sampled_from(["into", "from"]))
def test_advantages_match_the_loop(tmp_path_factory, episodes, horizon, with_rewards, alignment):
    folder, expected = tmp_path_factory.mktemp("advantage"), []
    rows = [
        {"episode": id, "state": float(step), "action": 1, "reward": float(reward), "v": float(value)}
        for id, steps in enumerate(episodes)
        for step, (value, reward) in enumerate(steps)
    ]
    store = fetch(save_table(folder / "t.parquet", rows), folder / "store", alignment=alignment, set="bounds=marked")
    for steps in episodes:
        for now in range(len(steps)):
            later = min(now + horizon, len(steps) - 1)
            earned = sum(steps[step + (alignment == "into")][1] for step in range(now, later))
            expected.append(steps[later][0] - steps[now][0] + with_rewards * earned)
    assert column(derive(store, folder / "out", advantage="v", horizon=horizon, with_rewards=with_rewards)) == expected


def test_the_worked_example(worked, tmp_path, monkeypatch):
    monkeypatch.setattr("rl_prep.deriving.values._FILE_BYTES", 24)
    run("derive", worked, "-o", tmp_path / "plain", "--advantage", "value", "--horizon", 2)
    assert column(tmp_path / "plain") == [3, 5, 3, 0, -1, -1, 0]
    flags = "--advantage", "value", "--horizon", 2, "--with-rewards", "--name", "gain", "--dtype", "float16"
    for _ in range(2):
        run("derive", worked, "-o", tmp_path / "rewards", *flags)
    assert column(tmp_path / "rewards", "gain")[:4] == [8, 11, 4, 0]
    second = build(worked, tmp_path / "second", Windows(), episodes=1)
    assert column(derive(second, tmp_path / "narrow", advantage="value")) == [0, -1, 0]


def test_a_filler_is_no_value(crafter, tmp_path):
    batch = everything(derive(crafter, tmp_path / "out", advantage="ainventory_health"), Windows(0, keep=["advantage"]))
    assert batch["advantage_valid"][:, 0].tolist() == (batch["step"] > 0).tolist() and batch["advantage"].max() == 1


def test_bad_input_writes_nothing(worked, store, tmp_path):
    broken = fetch([{"state": [0.0, 1], "action": [1], "v": [0, np.nan]}], tmp_path / "broken")
    for source, options, message in (
        (worked, {"advantage": "absent"}, "Give --advantage one of"),
        (store, {"advantage": "state"}, "one number a row"),
        (worked, {"advantage": "reward"}, "belongs to a step"),
        (worked, {"advantage": "value", "context": 1}, "--context does not apply to an advantage"),
        (worked, {"function": len, "with_rewards": True}, "--with-rewards does not apply to a function"),
        (broken, {"advantage": "v", "with_rewards": True}, "needs rewards"),
        (broken, {"advantage": "v"}, "NaN or infinite at episode 0, step 1"),
    ):
        with refused(RlPrepError, message):
            derive(source, tmp_path / "out", **options)
        assert not (tmp_path / "out").exists()
