"""The mapping as a user meets it: printed, edited, given back, kept in the manifest, and asked about."""

import json
import os
import subprocess
import sys
import tomllib

import numpy as np
import pytest
from episodes import assert_same, contents, everything, make_episodes, run
from walks import end_to_end, make_walks, with_late_resets
from writers import save_arrays, save_table, step_rows, write_into_table, write_lerobot, write_npz
from writers_pictures import write_pictures

from rl_prep import RlPrepError, Transitions, Windows, fetch


@pytest.fixture
def mapped(tmp_path):
    def mapped(source, text, **options):
        (tmp_path / "mapping.toml").write_text(text)
        return fetch(source, tmp_path / "mapped", mapping=tmp_path / "mapping.toml", overwrite=True, **options)

    return mapped


def mapping_of(store):
    return json.loads((store / "manifest.json").read_text())["mapping"]


def test_a_plan_gives_each_basis_and_writes_nothing(tmp_path, mapped):
    source = save_arrays(tmp_path / "source/log.npz", end_to_end(with_late_resets(make_walks())))
    plan = run("fetch", source, "--plan", "--fps", "20", "-o", tmp_path / "store").stdout
    bases = {line.split()[0]: line.partition("# ")[2].split(":")[0] for line in plan.splitlines() if " = " in line}
    assert [bases[key] for key in ("fps", "format", "autoreset", "action")] == ["you", "format", "data", "name"]
    assert list(contents(tmp_path)) == ["source/log.npz"]
    kept = mapping_of(store := fetch(source, tmp_path / "store"))
    assert (kept["autoreset"], kept["basis"]["autoreset"], kept["columns"]["state"]) == ("next-step", "data", ["obs"])
    assert_same(everything(again := mapped(source, plan), Transitions()), everything(store, Transitions()))
    assert mapping_of(again)["basis"]["autoreset"] == "you"


def test_an_open_question_stays_open_in_a_plan(tmp_path, mapped):
    plan = fetch(source := write_into_table(tmp_path, make_episodes()), plan=True)
    assert "alignment" not in tomllib.loads(plan) and "# Open question:" in plan and "--alignment into" in plan
    with pytest.raises(RlPrepError, match="follow its observation"):
        mapped(source, plan)
    assert mapping_of(mapped(source, 'alignment = "from"\n' + plan, alignment="into"))["alignment"] == "into"


def test_a_plan_downloads_only_what_it_looks_at(tmp_path, hub):
    hub.publish("lab/set", write_lerobot(tmp_path / "source", make_episodes(), "v2.1"))
    assert tomllib.loads(fetch("lab/set", plan=True))["format"] == "lerobot"
    assert [name for name in hub.downloads if not name.startswith("meta/")] == ["data/chunk-000/episode_000000.parquet"]


def test_the_state_and_the_time_are_roles(tmp_path):
    rows = {"state": [9.0] * 6, "x": [0.0, 1, 2, 3, 4, 5], "y": [6.0] * 6, "zeit": [0, 1, 2, 50, 51, 52]}
    store = fetch(save_table(tmp_path / "t.parquet", rows), tmp_path / "store", column=["state=x,y", "time=zeit"])
    batch = everything(store, Windows(0))
    assert batch["observations"][:, 0].tolist() == [[x, 6] for x in range(6)]
    assert batch["episode"].tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('fps = 3\nalignmnet = "from"', r"line 2: there is no entry 'alignmnet'.*alignment"),
        (
            '[columns]\nreward = "reward"\nacton = "action"',
            r"line 3: there is no entry 'columns.acton'.*columns.action",
        ),
        ('# mine\n[columns]\naction = "acton"', r"line 3: the source has no 'acton'.*action"),
        ('\n[columns]\nframes = "imgae"', r"line 3: the source has no 'imgae'.*image"),
        ('alignment = "form"', r"line 1: alignment cannot be 'form'.*into, from"),
        ('[frame_files]\nimage = "episode_{episode}/{step}.jpg"', r"line 2: .* matches no file.*episode_0/0\.png"),
        ('step_files = "episode_{episode}/step.csv"', r"line 1: .* matches no file.*episode_0/steps\.csv"),
        ('[frame_files]\nimage = "../outside/{step}.png"', r"line 2: .* matches no file"),
        ('[frame_files]\nimage = "{step.__class__}.png"', r"line 2: .* matches no file"),
        ('encoding = "rot13"', r"line 1: .*encoding"),
        ('format = "zarr"', r"line 1: .* has no files of the format 'zarr'"),
        ("alignment = from", r"is not TOML.*line 1"),
    ],
)
def test_a_bad_mapping_names_its_line_and_what_is_near(text, message, tmp_path, mapped):
    write_pictures(tmp_path / "outside", make_episodes([2]), "{t}.png", None)
    with pytest.raises(RlPrepError, match=message):
        mapped(write_pictures(tmp_path / "source", make_episodes([2, 3])), text)
    assert not (tmp_path / "mapped").exists()


def test_templates_overrule_what_the_names_suggest(tmp_path, mapped):
    source = write_pictures(tmp_path / "source", make_episodes([2, 2]), "take{e}/{t}.png", None)
    assert everything(fetch(source, tmp_path / "store"), Windows(0))["episode"].unique().tolist() == [0, 1]
    store = mapped(source, '[frame_files]\nviews = "{camera}/{step}.png"')
    assert everything(store, Windows(0, obs="take1"))["step"].tolist() == [0, 1, 2]


def test_a_question_keeps_downloads_and_finished_work(tmp_path, hub, monkeypatch):
    hub.publish("lab/set", write_into_table(tmp_path / "source", make_episodes()).parent)
    assert "--alignment into" in run("fetch", "lab/set", "-o", tmp_path / "store", code=1).output
    for reader in ("blocks", "frames"):
        monkeypatch.setattr(f"rl_prep.ingest.blocks.{reader}", None)
    run("fetch", "lab/set", "-o", tmp_path / "store", "--alignment", "into")
    assert hub.downloads == ["steps.parquet"]
    monkeypatch.undo()
    fresh = fetch(tmp_path / "source", tmp_path / "fresh", alignment="into")
    assert_same(everything(tmp_path / "store", Transitions()), everything(fresh, Transitions()))


@pytest.mark.parametrize(("typed", "alignment"), [(b"7\n2\n", "into"), (b"\n", None)])
def test_a_terminal_is_asked(typed, alignment, tmp_path):
    source, (ours, theirs) = write_into_table(tmp_path, make_episodes()), pytest.importorskip("pty").openpty()
    command = [
        sys.executable,
        "-c",
        "from rl_prep.cli.app import main; main()",
        "fetch",
        source,
        "-o",
        tmp_path / "store",
    ]
    with (
        subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process,
        open(ours, "r+b", 0) as terminal,
    ):
        os.close(theirs)
        terminal.write(typed)
        shown = b""
        while process.poll() is None:
            try:
                shown += terminal.read(4096)
            except OSError:  # the other end is closed
                break
    assert b"Type 1 or 2" in shown and process.returncode == (alignment is None)
    assert alignment is None or mapping_of(tmp_path / "store")["alignment"] == alignment


def test_dicts_from_python_may_hold_tensors_lists_and_single_values(tmp_path):
    import torch

    episodes = make_episodes()
    own = (
        {
            "obs": {"image": list(torch.from_numpy(episode.frames)), "state": episode.states.tolist()},
            "actions": torch.tensor(episode.actions),
            "rewards": episode.rewards,
            "terminated": episode.terminal,
            "task": f"task {episode.id % 2}",
        }
        for episode in episodes
    )
    store, saved = (
        fetch(own, tmp_path / "new/store"),
        fetch(write_npz(tmp_path / "source", episodes), tmp_path / "saved"),
    )
    assert_same(everything(store, Transitions()), everything(saved, Transitions()))
    assert everything(store, Windows(0, keep="task"))["task"].unique().tolist() == [0, 1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new", "saved", "source"]


def test_a_question_about_dicts_gives_the_python_call(tmp_path):
    rows = step_rows(make_episodes([3]), frames=False)
    episodes = [{name: [row[name] for row in rows] for name in ("state", "action")}]
    with pytest.raises(RlPrepError, match=r"rl_prep\.fetch\(episodes, .*alignment='into'\)"):
        fetch(episodes, tmp_path / "store")
    assert len(everything(fetch(episodes, tmp_path / "store", alignment="into"), Transitions())["actions"]) == 2


def test_the_lines_that_a_refusal_shows_work(tmp_path, monkeypatch):
    import pickle

    monkeypatch.chdir(tmp_path)
    episode = {"obs": np.arange(3.0), "act": [1, 2], "rew": [0, 1], "won": True}
    (tmp_path / "episodes.pkl").write_bytes(pickle.dumps([episode]))
    with pytest.raises(RlPrepError, match="never loads") as refused:
        fetch(tmp_path / "episodes.pkl", tmp_path.with_name("unused"))
    exec(str(refused.value).partition("\n")[2], {})
    assert everything(tmp_path / "data/store", Transitions())["terminals"].tolist() == [False, True]
