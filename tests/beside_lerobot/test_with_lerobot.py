"""Exports and links in LeRobot's own dataset, training and evaluation. `make test-lerobot` runs these."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from episodes import ROOT, everything, frame, make_episodes, run
from writers import write_lerobot
from writers_rlds import write_rlds
from writers_video import COUNT, record, save_rows
from writers_zarr import write_zarr

from rl_prep import Chunks, Windows, build, derive, edit, export, fetch, push, shard
from rl_prep.disk.manifest import read_manifest

pytest.importorskip("lerobot")

from lerobot.datasets.dataset_tools import delete_episodes
from lerobot.datasets.language import language_feature_info
from lerobot.datasets.language_render import active_at
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from safetensors.torch import load_file

import rl_prep.lerobot  # noqa: F401

CONVERSION_ERROR = 3  # levels of 255, by which two conversions of one video frame to RGB may differ
QUIET = ["--trackio.enable=false", "--policy.device=cpu", "--policy.pretrained_backbone_weights=null", "--log_freq=1"]
SMALL = {
    "act": ["--policy.dim_model=32", "--policy.dim_feedforward=64", "--policy.n_encoder_layers=1"],
    "diffusion": ["--policy.down_dims=[32,64]", "--policy.num_inference_steps=2"],
}


def opened(root, **options):
    return LeRobotDataset("local/test", root=root, return_uint8=True, **options)


def whole(data):
    return torch.utils.data.default_collate(data.__getitems__(range(len(data))))


def assert_gives_our_tensors(store, out, backend):
    manifest, ours = read_manifest(out), everything(store, Chunks(horizon=3, history=2, keys="lerobot"))
    names = {field.name: field.stream for field in manifest.fields if field.stream in ours}
    names = {name: own for name, own in names.items() if name.startswith("observation")}
    times = {name: [-1 / manifest.fps, 0] for name in names} | {"action": [step / manifest.fps for step in range(3)]}
    theirs = whole(opened(out, delta_timestamps=times, video_backend=backend))
    stated = max(map(int, re.findall(r"at most (\d+)", " ".join(manifest.changes))), default=0)
    for name, own in (names | {"action": "action", "action_is_pad": "action_is_pad"}).items():
        errors = theirs[name].double() - ours[own].double().reshape(theirs[name].shape)
        assert errors.abs().max() <= (stated + CONVERSION_ERROR if "image" in name else 0), name
    assert any("image" in name for name in names) and theirs["task"] == ours.get("task", [""] * len(ours["action"]))


@pytest.mark.parametrize("backend", ["torchcodec", "pyav"])
@pytest.mark.parametrize("source", ["rlds", "zarr", "edited", "b-frames"])
def test_lerobot_opens_an_export_and_gives_our_tensors(source, backend, tmp_path):
    folder, episodes = tmp_path / "source", make_episodes((7, 9, 6, 11))
    spans = {"episode": [3, 0, 2], "start": [5, 1, 0], "stop": [9, 6, 3]}
    if source == "edited":
        store = fetch(write_lerobot(folder, episodes, codec="av1"), tmp_path / "raw")
        store = edit(store, tmp_path / "store", spans=spans, tasks={"episode": [0], "task": ["wave"]})
    elif source == "b-frames":
        save_rows(folder / "run_0.csv", [{"action": step / 7, "state": step} for step in range(COUNT)])
        store = fetch(record(folder / "run_0.mp4", source).parent, tmp_path / "raw", alignment="from")
        store = edit(store, tmp_path / "store", spans={"episode": [0, 0], "start": [3, 33], "stop": [24, 58]})
    else:
        store = fetch((write_rlds if source == "rlds" else write_zarr)(folder, episodes), tmp_path / "store", fps=10)
    out = export(store, tmp_path / "out", format="lerobot")
    assert ("Copied" in " ".join(read_manifest(out).changes)) == (source in ("edited", "b-frames"))
    assert_gives_our_tensors(store, out, backend)


def demonstrations(count=4):
    """With the streams of gym-pusht, so that a policy can act there."""
    rng = np.random.default_rng(0)
    return [
        {
            "observation.image": np.stack([frame(id, step, (96, 96)) for step in range(21)]),
            "state": rng.uniform(0, 512, (21, 2)),
            "action": rng.uniform(0, 512, (20, 2)),
            "reward": rng.random(20),
            "task": ["push", "pull"][id % 2],
        }
        for id in range(count)
    ]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """An export, and a link to compact shards of just its frames."""
    folder = tmp_path_factory.mktemp("pair")
    out = export(fetch(demonstrations(), folder / "store", fps=10), folder / "out", format="lerobot", codec="png")
    compact = shard(folder / "store", folder / "compact", compact=True)
    return out, export(compact, folder / "linked", format="lerobot", link=True)


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    """With depth, a matrix, texts and subtasks."""
    folder, rng = tmp_path_factory.mktemp("varied"), np.random.default_rng(1)
    more = {"depth": rng.integers(0, 3000, (21, 96, 96)).astype(np.uint16), "subtask": ["reach"] * 8 + ["lift"] * 13}
    store = fetch([episode | more for episode in demonstrations()], folder / "raw", fps=10)
    store = derive(
        store, folder / "store", name="z", function=lambda batch: batch["step"][:, None, None] + torch.eye(2)
    )
    return [export(store, folder / f"{link}", format="lerobot", link=link) for link in (False, True)]


def mirrored(frames):
    return frames.flip(-1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"episodes": [3, 1], "depth_output_unit": "m", "image_transforms": mirrored},
        {"delta_timestamps": {"observation.image": [0], "observation.images.depth": [0], "next.reward": [-0.1, 9]}},
        {"delta_timestamps": {"observation.image": [-0.3, 0, 0.1], "action": [0.1 * step for step in range(30)]}},
    ],
)
def test_our_reader_gives_what_lerobots_own_does(varied, options):
    own, ours = (opened(root, **options) for root in varied)
    assert (len(ours), ours.num_episodes) == (len(own), own.num_episodes)
    assert ours.absolute_to_relative_idx == own.absolute_to_relative_idx
    for at in (0, 7, 8, 19, 20, len(own) - 1):
        item, expected = ours[at], own[at]
        assert item.keys() == expected.keys()
        for key, value in expected.items():
            if torch.is_tensor(value):
                torch.testing.assert_close(
                    item[key], value, rtol=0, atol=8 if key == "observation.image" else 0, msg=key
                )
            else:
                assert item[key] == value
        active = active_at(float(item["timestamp"]), persistent=item["language_persistent"], style="subtask")
        assert active["content"] == item["subtask"] == ("reach" if at % 20 < 8 else "lift")


def test_subtasks_in_lerobots_own_types_are_read(varied, tmp_path):
    import datasets
    from lerobot.datasets.feature_utils import get_hf_features_from_features

    data = opened(varied[0])
    assert data.meta.features["language_persistent"] == language_feature_info()["language_persistent"]
    root = export(fetch(varied[0], tmp_path / "raw"), tmp_path / "source", format="lerobot")
    (file,) = root.glob("data/*/*.parquet")
    features = get_hf_features_from_features(opened(root).meta.features)
    datasets.Dataset.from_parquet(str(file), features=features).remove_columns("subtask").to_parquet(file)
    rows = opened(export(fetch(root, tmp_path / "store"), tmp_path / "out", format="lerobot"))
    assert [rows[at]["subtask"] for at in (0, 7, 8, 20)] == ["reach", "reach", "lift", "reach"]


def test_lerobots_tools_keep_the_statistics_of_what_they_cut(pair, tmp_path):
    cut = delete_episodes(opened(pair[0]), [0, 1], tmp_path / "cut", "local/cut")
    np.testing.assert_allclose(cut.meta.stats["action"]["mean"], whole(cut)["action"].mean(0), rtol=1e-5)


def test_validation_and_pushed_folders_open(pair, hub, buckets, tmp_path):
    dataset = build(pair[0].with_name("store"), tmp_path / "set", Windows(), val_episodes=2)
    out, linked = (export(dataset, tmp_path / f"{link}", format="lerobot", link=link) for link in (False, True))
    push(out, "hf://datasets/lab/set"), push(linked, "s3://lab/linked")
    assert len(LeRobotDataset("lab/set", root=tmp_path / "downloaded")) == len(opened("s3://lab/linked")) == 60
    expected = everything(dataset, Chunks(horizon=1), split="val")["actions"][:, 0]
    for root in (out / "val", linked / "val", "s3://lab/linked/val"):
        assert torch.equal(whole(opened(root))["action"], expected)


def lerobot(program, *words, cwd=None):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "SDL_VIDEODRIVER": "dummy"}
    command = [Path(sys.executable).with_name(program), *map(str, words)]
    done = subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout + done.stderr


def training(root, policy, out, steps=3):
    flags = [f"--dataset.root={root}", f"--policy.type={policy}", f"--output_dir={out}", f"--steps={steps}"]
    flags += ["--dataset.discover_packages_path=rl_prep.lerobot"] * (root.name == "linked")
    usual = ["--dataset.repo_id=local/test", "--policy.push_to_hub=false", "--batch_size=4", "--num_workers=2"]
    return [*flags, *usual, *QUIET, *SMALL[policy]]


def weights(out):
    return load_file(out / "checkpoints/last/pretrained_model/model.safetensors")


@pytest.mark.parametrize("policy", SMALL)
def test_training_through_our_reader_gives_the_same_losses_and_a_policy_that_acts(policy, pair, tmp_path):
    outs = [tmp_path / root.name for root in pair]
    more = ["--dataset.episodes=[0,1,3]"] if policy == "act" else ["--dataset.eval_split=0.5"]
    logs = [lerobot("lerobot-train", *training(root, policy, out), *more) for root, out in zip(pair, outs, strict=True)]
    own, ours = (re.findall(r"\bloss:(\S+)", log) for log in logs)
    assert ours == own and len(set(own)) == 3
    torch.testing.assert_close(*map(weights, outs), rtol=0, atol=0)
    played = lerobot(
        "lerobot-eval",
        f"--policy.path={outs[1]}/checkpoints/last/pretrained_model",
        *("--env.type=pusht", "--env.episode_length=5", "--eval.n_episodes=1", "--eval.batch_size=1"),
        *("--eval.use_async_envs=false", "--policy.device=cpu", f"--output_dir={tmp_path}/eval"),
    )
    assert "avg_sum_reward" in played


def test_two_processes_train_alike(pair, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "1")
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", "-m", "lerobot.scripts.lerobot_train"]
    for root in pair:
        log = lerobot("torchrun", *launch, *training(root, "act", tmp_path / root.name, 2), "--num_workers=0")
        assert "4 x 2" in log
    torch.testing.assert_close(*(weights(tmp_path / root.name) for root in pair), rtol=0, atol=0)


def test_the_manuals_page(hub, tmp_path, monkeypatch):
    """Each training is cut to one step of a small policy."""
    hub.publish(
        "lerobot/pusht", export(fetch(demonstrations(), tmp_path / "a", fps=10), tmp_path / "b", format="lerobot")
    )
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```(?:bash|sh)\n(.*?)^```", (ROOT / "docs/lerobot.md").read_text(), re.MULTILINE | re.DOTALL)
    commands = [shlex.split(line) for block in blocks for line in block.replace("\\\n", "").splitlines()]
    for number, (program, *words) in enumerate(commands):
        if program == "rl-prep":
            run(*words)
        elif program == "lerobot-train":
            lerobot(
                program, *words, *QUIET, *SMALL["act"], "--steps=1", "--num_workers=0", f"--output_dir=run-{number}"
            )
    assert len(list(tmp_path.glob("run-*/checkpoints/last"))) == 2
