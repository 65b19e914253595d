"""The examples that are quick enough. `make examples` runs all of them in full."""

import json
import re
import runpy
import signal
import socket
import subprocess
import sys

import pytest
import torch
from episodes import ROOT, everything

from rl_prep import Goals, Transitions, build, shard


def python(*arguments):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, check=True, timeout=300
    ).stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def torchrun(*arguments):
    meeting = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return python("-m", "torch.distributed.run", "--nproc-per-node", 2, *meeting, *arguments)


# Like torchrun, for several runs of one script, but it forks its two ranks, and so imports torch only once.
FORKING_TORCHRUN = """
import json, os, runpy, sys, torch, torch._dynamo, rl_prep.loading.loader

def start(rank, port, *arguments):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    sys.argv = list(arguments)
    runpy.run_path(arguments[0], run_name="__main__")

for run in json.loads(sys.argv[1]):
    torch.multiprocessing.start_processes(start, tuple(run), nprocs=2, start_method="fork")
"""


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cartpole")
    python(ROOT / "examples/record_gymnasium.py", folder / "store", "--episodes", 30)
    return folder / "store"


def test_recorded_actions_line_up_with_their_effects(cartpole):
    batch = everything(cartpole, Transitions())
    pushed_right = batch["next_observations"][:, 1] > batch["observations"][:, 1]
    assert torch.equal(pushed_right, batch["actions"] == 1) and batch["terminals"].sum() == 30


def test_training_that_is_stopped_and_resumed_ends_the_same(cartpole, tmp_path):
    dataset = build(cartpole, tmp_path / "goals", Goals())

    runs = [
        [free_port(), ROOT / "examples/goals.py", dataset, tmp_path / checkpoint, "--stop-at", stop]
        for checkpoint, stop in (("unbroken", 12), ("resumed", 5), ("resumed", 12))
    ]
    assert "resumed at step 5" in python("-c", FORKING_TORCHRUN, json.dumps([list(map(str, run)) for run in runs]))
    unbroken, resumed = (torch.load(tmp_path / name, weights_only=True) for name in ("unbroken", "resumed"))
    torch.testing.assert_close(unbroken["model"], resumed["model"], rtol=0, atol=0)


def test_the_manuals_plain_loop_runs_under_torchrun(doom, tmp_path, monkeypatch):
    shard(doom, tmp_path / "data/compact", compact=True, context=0, resize=8)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.DOTALL)
    (tmp_path / "train.py").write_text(blocks[0] + blocks[1] + "print(f'<{len(loader)} {loader.epoch}>')")
    monkeypatch.chdir(tmp_path)
    assert re.findall("<(.*?)>", torchrun("train.py")) == ["3 2", "3 2"]


def test_a_chunked_policy_acts_much_better_than_chance(tmp_path, capsys):
    runpy.run_path(str(ROOT / "examples/policy.py"))["main"](tmp_path, episodes=100, steps=1500, trials=10)
    printed = capsys.readouterr().out
    returns = {name: int(value) for name, value in re.findall(r"^(\w+)[ \w]*: (-\d+) \+-", printed, re.MULTILINE)}
    assert returns["learned"] > (3 * returns["demonstrator"] + returns["random"]) / 4 > returns["random"]


def test_a_policy_gains_from_the_rows_that_the_critic_likes(tmp_path, capsys):
    runpy.run_path(str(ROOT / "examples/better_policy.py"))["main"](tmp_path, 300, steps=1000, trials=10, seeds=1)
    returns = {name: int(value) for name, value in re.findall(r"^(.*): (-\d+)", capsys.readouterr().out, re.MULTILINE)}
    assert returns["the better rows"] > max(returns["all rows"], returns["the recordings"]) + 15


def test_collecting_and_training_goes_on_after_a_kill(tmp_path):
    command = [sys.executable, ROOT / "examples/collect_and_train.py", tmp_path, "--rounds", "6", "--steps", "500"]
    killed = subprocess.run([*command, "--kill-in", "3"], capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL
    printed = python(*command[1:])
    assert f"Resumed after round 2, {killed.stdout.partition(', ')[2]}" in printed
    before, after = map(int, re.findall(r"(\d+)% (?:before|after)", printed))
    assert after > before + 5
