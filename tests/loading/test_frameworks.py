"""A plain loop, and the real Lightning, accelerate and HF Trainer, each with several processes on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from itertools import islice, product
from pathlib import Path

import pytest

from rl_prep import EpisodeDataset, Goals, Loader, WeightedSampler, Windows, build, shard


def launch(framework, store, work):
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    command = [sys.executable, Path(__file__).with_name("framework_runs.py"), framework, store, work]
    with open(work / "log.txt", "w") as log:
        process = subprocess.Popen(
            command, cwd=work, env=os.environ | meeting, stdout=log, stderr=log, start_new_session=True
        )
        try:
            assert process.wait(400) == 0, (work / "log.txt").read_text()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def check_validation(store, tmp_path):
    """Writes folders whose 21 validation samples end in a batch that is short, or reaches only one rank."""
    dataset = build(store, tmp_path / "set", Windows(context=0, obs="state"), val=0.5, seed=2)
    layouts = {"compact-32": True, "compact-5": True, "ready-5": False}
    for name, compact in layouts.items():
        shard(dataset, tmp_path / f"val-{name}", compact=compact, batch_size=int(name.rpartition("-")[2]))

    def check(framework, ranks):
        for name, rank in product(layouts, range(ranks)):
            counted = json.loads((tmp_path / f"{framework}-val-{name}.{rank}.json").read_text())
            assert counted == pytest.approx({"count": 21, "mean": 10}), (name, rank)

    return check


def seen(work, run, rank):
    return [json.loads(line) for line in (work / f"{run}.{rank}.jsonl").read_text().splitlines()]


def samples(batches):
    return [index for batch in batches for index in batch["index"]]


def without_repeats(batches):
    repeats = [repeat for batch in batches for repeat in batch["repeat"]]
    return sorted(index for index, repeat in zip(samples(batches), repeats, strict=True) if not repeat)


def check(store, work, prefix, resumed_at):
    unbroken = [seen(work, f"{prefix}0", rank) for rank in range(2)]
    epochs = [unbroken[0][start : start + 5] + unbroken[1][start : start + 5] for start in (0, 5, 10)]
    assert all(without_repeats(epoch) == list(range(27)) for epoch in epochs)
    assert len({tuple(samples(epoch)) for epoch in epochs}) == 3
    for rank in range(2):
        bare = Loader(EpisodeDataset(store, Goals(obs="state")), 3, rank=rank, world_size=2, infinite=True)
        assert unbroken[rank] == [{key: batch[key].tolist() for key in unbroken[0][0]} for batch in islice(bare, 15)]
        for step in resumed_at:
            assert seen(work, f"{prefix}{step}", rank) == unbroken[rank][step:], f"resumed at step {step}"


def test_a_plain_loop_on_four_ranks(check_validation, store, tmp_path):
    shard(store, tmp_path / "train-compact", compact=True, shard_size="11kB")
    shard(store, tmp_path / "train-ready", batch_size=4, dtype="uint8", shard_size="140kB")
    launch("plain", store, tmp_path)
    check_validation("plain", 4)
    for run in ("train-compact", "train-ready"):
        ranks = [seen(tmp_path, run, rank) for rank in range(4)]
        assert [len(batches) for batches in ranks] == [3] * 4
        assert without_repeats([batch for batches in ranks for batch in batches]) == list(range(33))


def test_lightning(store, tmp_path):
    launch("ddp", store, tmp_path)
    check(store, tmp_path, "", (7, 5, 10))
    for rank in range(2):
        bare = WeightedSampler([1] * 27, 30, rank=rank, world_size=2)
        assert samples(seen(tmp_path, "sampler", rank)) == [*bare, *bare, *bare]


def test_lightning_with_spawned_and_forked_ranks(check_validation, store, tmp_path):
    launch("ddp_spawn", store, tmp_path)
    check(store, tmp_path, "", (7, 5, 10))
    check_validation("lightning", 4)


def test_accelerate_and_the_hf_trainer(check_validation, store, tmp_path):
    launch("accelerate", store, tmp_path)
    check_validation("accelerate", 2)
    check_validation("trainer", 2)
    for prefix in ("", "trainer-"):
        check(store, tmp_path, prefix, (7, 5))
    assert "world_size=1" in (tmp_path / "refusal.txt").read_text()
    both = samples(seen(tmp_path, "prepared", 0) + seen(tmp_path, "prepared", 1))
    assert sorted(both) == sorted(WeightedSampler([1] * 27, 30))
