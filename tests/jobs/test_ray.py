"""Real Ray, on loopback. conftest.py and `private_instance_settings` keep it from calling anyone."""

import json
import subprocess
import sys
import tempfile

import psutil
import pytest
from episodes import contents, encode, frame, make_episodes, run
from writers import save_table, write_gamengen, write_lerobot

CLUSTER = """
import json, sys
from rl_prep.jobs.ray_engine import private_instance_settings
with private_instance_settings():
    from ray.cluster_utils import Cluster
    node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
    cluster.add_node(**node)
    print(json.dumps(cluster.address), flush=True)
    sys.stdin.read()
    cluster.shutdown()
"""

# The first command connects for itself. The others share the program's connection, and with it their workers.
COMMANDS = """
import json, sys, ray
from typer.testing import CliRunner
from rl_prep.cli.app import app

address, results = sys.argv[1], []
for words in json.loads(sys.argv[2]):
    result = CliRunner().invoke(app, [*words, "--engine", "ray", "--ray-address", address], catch_exceptions=False)
    results.append([result.exit_code, result.output])
    ray.init(address, ignore_reinit_error=True, log_to_driver=False)
print(json.dumps(results))
"""

DYING = """
import os, pathlib, signal, time, psutil

def brightest(batch):
    folder = pathlib.Path({folder!r})
    if psutil.Process().name().startswith("ray::"):
        (folder / f"node.{{os.getppid()}}").touch()
        deadline = time.monotonic() + 120
        while len(list(folder.glob("node.*"))) < 2 and time.monotonic() < deadline:  # until both nodes have a task
            time.sleep(0.01)
        if (int(batch["episode"]), int(batch["step"])) == (5, 6) and not (folder / "killed").exists():
            (folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
    return batch["pixel_values"].amax((1, 2, 3))
"""

# The harder case: Ray has read its settings before rl-prep could give them.
PRIVATE = """
import functools, huggingface_hub, ray
from ray._private import ray_constants, services
from rl_prep.jobs.ray_engine import Ray

def refuse(*_):
    raise SystemExit("Ray looked for this machine's outer address")

class Token:  # a worker reads it while it unpickles its task, which is also when it loads a model
    def __reduce__(self):
        return huggingface_hub.get_token, ()

services.node_ip_address_from_perspective = refuse
ray_constants.ENABLE_RAY_CLUSTER = True  # what an import leaves on Linux
engine = Ray(None, 1)
try:
    tokens = engine.map([(functools.partial(str, Token()), 1)], lambda _: None)
    print(tokens, [node["NodeManagerAddress"] for node in ray.nodes()])
finally:
    engine.close()
print(ray_constants.ENABLE_RAY_CLUSTER)
"""


@pytest.fixture
def cluster(monkeypatch):
    """Two nodes with a core each. The folder is short, because Ray puts sockets in it."""
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        for name, value in {"RAY_TMPDIR": folder, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "a" * 64}.items():
            monkeypatch.setenv(name, value)
        process = subprocess.Popen(
            [sys.executable, "-c", CLUSTER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        try:
            yield json.loads(process.stdout.readline()), psutil.Process(process.pid)
        finally:
            process.communicate(timeout=120)


def test_two_nodes_give_the_local_bytes_although_a_worker_is_killed(cluster, buckets, store, tmp_path):
    address, processes = cluster
    assert address.startswith("127.0.0.1:")
    save_table(tmp_path / "bad.parquet", {"episode": [3, 3], "image": [encode(frame(0, 0)), None]})
    (tmp_path / "dying.py").write_text(DYING.format(folder=str(tmp_path)))
    commands = {
        "bad": ["fetch", tmp_path / "bad.parquet"],
        "store": ["fetch", write_gamengen(tmp_path / "source", make_episodes())],
        "derived": ["derive", store, "--name", "z", "--function", f"{tmp_path}/dying.py:brightest", "--batch-size", 1],
        "ready": ["shard", tmp_path / "ray-store", "--resize", 24, "--batch-size", 2, "--shard-size", "400kB"],
        "compact": ["shard", tmp_path / "ray-store", "--compact", "--resize", "frame=8"],
        "lerobot": ["export", tmp_path / "ray-store", "--format", "lerobot", "--fps", 5, "--exclude", 1],
        "parquet": ["export", tmp_path / "ray-store", "--format", "parquet"],
    }
    words = [[*map(str, command), "-o", f"{tmp_path}/ray-{name}"] for name, command in commands.items()]
    buckets.publish(write_lerobot(tmp_path / "videos", make_episodes()), "videos")
    words += [["fetch", "s3://lab/videos", "--link", "-o", f"{tmp_path}/linked"]]
    words += [["shard", f"{tmp_path}/linked", "--compact", "--shard-size", "100kB", "-o", "s3://lab/compact"]]
    printed = subprocess.check_output([sys.executable, "-c", COMMANDS, address, json.dumps(words)], timeout=400)
    (code, refusal), *results, linked, uploaded = json.loads(printed.splitlines()[-1])
    assert code == 1 and "episode 3, step 1" in refusal and "Traceback" not in refusal
    for (name, command), (code, output) in zip(list(commands.items())[1:], results, strict=True):
        run(*command, "-o", tmp_path / name)
        assert code == 0 and contents(tmp_path / f"ray-{name}") == contents(tmp_path / name), output
    assert linked[0] == uploaded[0] == 0, (linked, uploaded)
    run("shard", tmp_path / "linked", "--compact", "--shard-size", "100kB", "-o", tmp_path / "here")
    assert buckets.files("compact") == contents(tmp_path / "here")
    nodes = {int(path.suffix[1:]) for path in tmp_path.glob("node.*")}
    assert (tmp_path / "killed").exists() and len(nodes & {child.pid for child in processes.children()}) == 2


def test_a_private_instance_stays_on_loopback_and_its_tasks_have_the_users_home(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")  # rl-prep must see to that itself
    monkeypatch.delenv("HF_HOME")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    (token := tmp_path / ".cache/huggingface/token").parent.mkdir(parents=True)
    token.write_text("made-up")
    result = subprocess.run([sys.executable, "-c", PRIVATE], capture_output=True, text=True, timeout=200)
    assert result.stdout.splitlines()[-2:] == ["['made-up'] ['127.0.0.1']", "True"], result.stderr


def test_without_the_extra_the_error_says_how_to_install_it(store, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert 'pip install ".[ray]"' in run("shard", store, "-o", tmp_path / "out", "--engine", "ray", code=1).output


# Handing out tasks adds an episode, so the workers open a store that has grown since the command began.
GROWING = """
import numpy as np, rl_prep
from rl_prep.jobs.ray_engine import Ray

def add():
    with rl_prep.Writer("store") as writer:
        writer.add({"image": np.zeros((4, 8, 8, 3), np.uint8), "action": [1, 2, 3]})

run, Ray.map = Ray.map, lambda *own: (add(), run(*own))[1]
add()
for command, options in (("derive", {"name": "x", "function": lambda b: b["step"]}), ("shard", {"compact": True})):
    made = getattr(rl_prep, command)("store", command, engine="ray", workers=1, **options)
    print(len(rl_prep.EpisodeDataset(made)))
"""


def test_two_private_instances_in_turn_read_a_store_as_it_was(tmp_path):
    result = subprocess.run([sys.executable, "-c", GROWING], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert [line for line in result.stdout.splitlines() if line.isdigit()] == ["4", "8"], result.stderr
