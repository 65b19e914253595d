"""`--keys lerobot` beside LeRobot's own dataset and policy. `make test-lerobot` runs these."""

import numpy as np
import pytest
import torch

from rl_prep import Chunks, EpisodeDataset, Loader, fetch

pytest.importorskip("lerobot")

from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.act.modeling_act import ACTPolicy
from lerobot.policies.diffusion.configuration_diffusion import DiffusionConfig

CAMERAS = ("observation.images.front", "observation.images.mirror")
STATE = "observation.state"
CODEC_ERROR = 3  # levels of 255, by which two conversions of one video frame to RGB may differ


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """From LeRobot's writer. Any two frames of an episode differ by far more than the codec's error."""
    root, rng = tmp_path_factory.mktemp("lerobot") / "source", np.random.default_rng(0)
    video = {"dtype": "video", "shape": (64, 96, 3), "names": ["height", "width", "channels"]}
    vector = {"dtype": "float32", "shape": (3,), "names": ["x", "y", "z"]}
    features = {name: dict(video) for name in CAMERAS} | {STATE: vector, "action": vector}
    writer = LeRobotDataset.create("local/test", 10, features=features, root=root)
    for episode, length in enumerate((19, 2, 7)):
        for step in range(length):
            colour = np.array([20 + 11 * step, 40 + 70 * episode, 200 - 9 * step], np.uint8)
            frames = {name: np.tile(np.roll(colour, at), (64, 96, 1)) for at, name in enumerate(CAMERAS)}
            vectors = {name: rng.normal(size=3).astype(np.float32) for name in (STATE, "action")}
            writer.add_frame(frames | vectors | {"task": ["pick the cube", "open the door"][episode % 2]})
        writer.save_episode(parallel_encoding=False)
    writer.finalize()
    return root


@pytest.fixture(scope="module")
def robot(source):
    return fetch(source, source.with_name("store"))


def act():
    config = ACTConfig(device="cpu")
    return config, Chunks(horizon=config.chunk_size, keys="lerobot")


def diffusion():
    config = DiffusionConfig(device="cpu")
    return config, Chunks(horizon=config.horizon, history=2, start=-1, keys="lerobot")


def pixel_errors(source, store, config, recipe):
    """Asserts that all but the frames are equal, and gives those frames' differences in levels."""
    ours = EpisodeDataset(store, recipe)
    offsets = {"action": config.action_delta_indices}
    if config.observation_delta_indices:
        offsets |= dict.fromkeys([*CAMERAS, STATE], config.observation_delta_indices)
    times = {name: [offset / ours.fps for offset in steps] for name, steps in offsets.items()}
    theirs = LeRobotDataset("local/test", root=source, delta_timestamps=times, video_backend="pyav")
    got, expected = ours[:], torch.utils.data.default_collate([theirs[at] for at in range(len(theirs))])
    assert got.keys() - expected.keys() == {"episode", "step", "sample_index"}
    assert expected.keys() - got.keys() <= {"timestamp", "next.reward", "next.done"}
    assert got["task"] == expected["task"]
    for key in got.keys() - {"episode", "step", "sample_index", "task"}:
        torch.testing.assert_close(got[key], expected[key], rtol=0, atol=1 if key in CAMERAS else 0, msg=key)
    return torch.stack([(got[name] - expected[name]).abs() * 255 for name in CAMERAS])


@pytest.mark.parametrize("policy", [act, diffusion])
def test_batches_equal_those_of_lerobot(source, robot, policy):
    assert pixel_errors(source, robot, *policy()).max().round() <= CODEC_ERROR


def test_act_takes_a_training_step(robot):
    torch.manual_seed(0)
    cameras = {name: PolicyFeature(FeatureType.VISUAL, (3, 64, 96)) for name in CAMERAS}
    config = ACTConfig(
        input_features=cameras | {STATE: PolicyFeature(FeatureType.STATE, (3,))},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (3,))},
        pretrained_backbone_weights=None,
        device="cpu",
        chunk_size=8,
        n_action_steps=8,
        dim_model=32,
        dim_feedforward=64,
        n_encoder_layers=1,
        n_vae_encoder_layers=1,
    )
    policy = ACTPolicy(config).train()
    batch = next(iter(Loader(EpisodeDataset(robot, Chunks(horizon=8, keys="lerobot")), 4)))

    def loss():
        torch.manual_seed(1)  # the same dropout and latent each time
        return policy(batch)[0]

    before = loss()
    before.backward()
    assert any(weights.grad.any() for weights in policy.model.backbone.parameters())
    torch.optim.SGD(policy.parameters(), 1e-5).step()
    assert loss() < before
