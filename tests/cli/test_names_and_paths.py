import os
import pickle
import shlex
import subprocess

import numpy as np
import pytest
import torch
from episodes import run

from rl_prep import EpisodeDataset, Loader, RlPrepError, Windows, build, fetch, shard
from rl_prep.core.messages import shell_word


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in ("home", "here"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "here")
    return tmp_path / "home"


@pytest.mark.parametrize("name", ["wood $(echo hi)", "it's", "a\nb", "é\x1b[2J'\\n!7", "caf\udce9", "", "*"])
def test_a_shell_gives_a_quoted_name_back(name):
    word = shell_word(name)
    assert word.isprintable()
    assert subprocess.check_output(["bash", "-c", f"printf '<%s>' {word}"]) == os.fsencode(f"<{name}>")


@pytest.mark.parametrize("name", ["./-dash", "./~", "a b $(echo hi)"])
def test_the_suggested_command_runs(store, home, name):
    output = run("build-windows", store, "-o", name).output
    run(*shlex.split(output.split("Next: rl-prep ")[1]))
    assert sorted(os.listdir()) == [name.removeprefix("./"), name.removeprefix("./") + "-shards"]
    assert not os.listdir(home)


def test_a_newline_in_a_name_forges_no_line(store, home):
    name = "a\nError: forged"
    outputs = [run("verify", name, code=1), run("build-windows", store, "-o", name), run("inspect", name)]
    for result in outputs:
        assert "a\\nError: forged" in result.output and "\nError: forged" not in result.output


def test_an_error_keeps_its_own_lines_through_pickling():
    assert str(pickle.loads(pickle.dumps(RlPrepError("a\nb", "c")))) == "a\\nb\nc"


def test_a_tilde_is_the_home_folder(store, home):
    assert build(store, "~/a", Windows(context=1)) == home / "a"
    assert shard("~/a", "~/b") == home / "b"
    assert len(Loader("~/b")) == len(Loader("~/a")) == -(-len(EpisodeDataset("~/a")) // 32)
    run("build-windows", "~/a", "-o", "~/c")
    run("shard", "~/c", "--out=~/d", "--compact")
    run("preview", "~/d", "-o", "~/e.png")
    run("inspect", "~/d")
    run("verify", "~/d")
    assert sorted(os.listdir(home)) == ["a", "b", "c", "d", "e.png"] and not os.listdir()


def test_a_dot_keeps_a_sources_tilde_from_being_a_home_folder(home):
    np.savez("~steps.npz", observations=np.arange(8.0).reshape(4, 2), actions=np.ones((3, 1)))
    assert len(EpisodeDataset(fetch("./~steps.npz", "store"), Windows(context=0))) == 4


@pytest.mark.parametrize("value", [np.zeros((3, 2)), ["a", "b"], None])
def test_what_is_no_path_is_refused_by_its_keyword(store, tmp_path, value):
    calls = [
        ("path", lambda: EpisodeDataset(value)),
        ("data", lambda: Loader(value)),
        ("store", lambda: build(value, tmp_path, Windows())),
        ("out", lambda: build(store, value, Windows())),
        ("path", lambda: shard(value, tmp_path)),
        ("out", lambda: shard(store, value)),
    ]
    for keyword, call in calls:
        with pytest.raises(RlPrepError, match=f"^{keyword}.* must be one path.*{type(value).__name__}"):
            call()


@pytest.mark.parametrize(
    ("dtype", "expected"), [(np.uint8, torch.uint8), (np.float16, torch.float16), (np.dtype("f4"), torch.float32)]
)
def test_numpy_types_serve_as_dtype(store, tmp_path, dtype, expected):
    shards = shard(store, tmp_path / "shards", dtype=dtype, max_samples=2)
    batches = EpisodeDataset(store, dtype=dtype)[:2], *(next(iter(Loader(at, dtype=dtype))) for at in (store, shards))
    assert [batch["pixel_values"].dtype for batch in batches] == [expected] * 3
