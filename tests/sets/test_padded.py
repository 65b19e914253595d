"""Three unlike robots in one mix."""

import numpy as np
import pytest
import torch
from episodes import (
    as_lists,
    assert_resumes_on_other_ranks,
    assert_same,
    everything,
    frame,
    make_episodes,
    read_off,
    refused,
    run,
)
from writers import write_lerobot

from rl_prep import (
    Chunks,
    Critic,
    EpisodeDataset,
    Goals,
    Loader,
    Pairs,
    RlPrepError,
    Scaling,
    Transitions,
    Windows,
    build,
    derive,
    edit,
    fetch,
    inspect,
    merge,
    push,
)

# Each one's size of the action and of the state, its unit, and its cameras.
ROBOTS = {"arm": (3, 4, 1, ("front", "wrist")), "hand": (5, 2, 1000, ("front",)), "cart": (2, 3, 0.01, ())}
SCALE = {"action": "standard", "state": "standard"}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("robots"), np.random.default_rng(0)

    def episode(id, actions, states, unit, cameras):
        frames = {name: np.stack([frame(id, step) for step in range(9)]) for name in cameras}
        numbers = {"state": rng.normal(5, 1, (9, states)) * unit, "action": rng.normal(3, 1, (8, actions)) * unit}
        return frames | numbers | {"reward": rng.random(8) < 0.3, "terminated": True}

    return [
        fetch([episode(4 * number + at, *robot) for at in range(4)], folder / name)
        for number, (name, robot) in enumerate(ROBOTS.items())
    ]


@pytest.fixture(scope="module")
def mix(stores):
    run("merge", *stores, "-o", out := stores[0].with_name("mix"), "--pad")
    return out


def test_masks_zeros_and_black_stand_ins(stores, mix):
    batch = everything(mix, Transitions(obs=["state", "front", "wrist"]))
    assert batch["source"].tolist() == [0] * 32 + [1] * 32 + [2] * 32
    for number, (store, (actions, states, _, cameras)) in enumerate(zip(stores, ROBOTS.values(), strict=True)):
        own = {key: part[batch["source"] == number] for key, part in batch.items()}
        alone = everything(store, Transitions(obs="state"))
        assert torch.equal(own["actions"], torch.nn.functional.pad(alone["actions"], (0, 5 - actions)))
        assert torch.equal(own["observations.state"], torch.nn.functional.pad(alone["observations"], (0, 4 - states)))
        assert own["action_mask"].unique(dim=0).tolist() == [[at < actions for at in range(5)]]
        assert own["observation_mask"].unique(dim=0).tolist() == [[at < states for at in range(4)]]
        for name in ("front", "wrist"):
            shown = [[4 * number + at // 8, at % 8] if name in cameras else [-1, -1] for at in range(32)]
            assert read_off(own[f"observations.{name}"]) == shown
            assert own[f"camera_valid.{name}"].tolist() == [name in cameras] * 32
    assert everything(mix, Windows(obs="wrist"))["camera_valid"].sum() == 36


def test_each_source_is_scaled_by_itself_and_comes_back(stores, mix, tmp_path):
    dataset = build(mix, tmp_path / "set", Transitions(obs="state", scale=SCALE))
    batch, scaling = everything(dataset), Scaling.load(dataset)
    assert not batch["actions"][~batch["action_mask"]].any()
    for number, (name, store) in enumerate(zip(ROBOTS, stores, strict=True)):
        own, alone = batch["actions"][batch["source"] == number], everything(store, Transitions(obs="state"))["actions"]
        real = own[:, : alone.shape[1]]
        assert real.mean(0).abs().max() < 1e-5 and (real.std(0, correction=0) - 1).abs().max() < 1e-5
        for source in (name, number):
            torch.testing.assert_close(scaling.undo("action", own, source=source), alone, rtol=1e-6, atol=0)
        torch.testing.assert_close(scaling.apply("action", alone, source=name), own)
    with refused(RlPrepError, "'arm', 'hand', 'cart'"):
        scaling.undo("action", batch["actions"])
    assert_same(
        everything(build(mix, tmp_path / "again", Transitions(obs="state"), scaling=dataset / "scaling.json")), batch
    )


def test_relative_actions_for_each_source(stores, mix, tmp_path):
    flags = "--horizon", 2, "--obs", "state", "--relative", "arm:0-2,hand:0-1", "--scale", "action=standard"
    run("build-chunks", mix, "-o", tmp_path / "set", *flags)
    batch = everything(tmp_path / "set")
    for number, (store, relative) in enumerate(zip(stores, ("0-2", "0-1", None), strict=True)):
        alone = everything(store, Chunks(horizon=2, obs="state", relative=relative, scale={"action": "standard"}))[
            "actions"
        ]
        torch.testing.assert_close(batch["actions"][batch["source"] == number][..., : alone.shape[-1]], alone)


@pytest.mark.parametrize(
    "kind",
    [
        Windows,
        Critic,
        lambda **own: Pairs(length=2, size=20, **own),
        Transitions,
        Goals,
        Chunks,
        lambda **own: Chunks(keys="lerobot", **own),
    ],
)
def test_every_recipe_and_both_kinds_of_shard(kind, mix, tmp_path):
    dataset = build(mix, tmp_path / "set", kind(obs=["wrist", "state"], scale=SCALE), val=0.25)
    run("shard", dataset, "-o", tmp_path / "compact", "--compact", "--dtype", "uint8")
    run("shard", dataset, "-o", tmp_path / "ready", "--dtype", "uint8")
    whole = EpisodeDataset(dataset, dtype="uint8")[:]
    tensors = [key for key, part in whole.items() if torch.is_tensor(part)]
    assert_same(*({key: own[key] for key in tensors} for own in (everything(tmp_path / "compact"), whole)))
    for batch in (whole, *Loader(tmp_path / "ready")):
        assert torch.equal(batch["camera_valid"], batch["source"] == 0)
        assert torch.equal(batch["action_mask"].sum(-1), torch.tensor([3, 5, 2])[batch["source"]])
    for folder in (dataset, tmp_path / "compact", tmp_path / "ready"):
        run("verify", folder), run("inspect", folder)
        run("preview", folder, "-o", tmp_path / "sheet.png"), run("preview", folder, "-o", tmp_path / "film.gif")


def test_a_random_goal_is_of_the_same_robot(mix):
    batch = everything(mix, Goals(obs="state", mix={"random": 1}))
    assert torch.equal(batch["goals"] != 0, batch["observation_mask"])


def test_it_resumes_on_other_ranks(mix):
    assert_resumes_on_other_ranks(EpisodeDataset(mix, Transitions(obs="state", scale=SCALE)), sample_by="source")


def test_a_mix_can_be_edited_and_padded_again(stores, mix, tmp_path):
    two = edit(merge(stores[:2], tmp_path / "two", pad=True), tmp_path / "edited", rename={"reward": "reward"})
    recipe = Transitions(obs=["state", "wrist"], scale=SCALE)
    assert_same(everything(merge([two, stores[2]], tmp_path / "three", pad=True), recipe), everything(mix, recipe))


def test_pad_to(stores, tmp_path):
    batch = everything(merge(stores, tmp_path / "wide", pad=True, pad_to=8), Transitions(obs="state"))
    assert {batch[key].shape for key in ("actions", "observations", "action_mask", "observation_mask")} == {(96, 8)}
    with refused(RlPrepError, "--pad-to 4 is below the 5 values of 'action' in .*hand"):
        merge(stores, tmp_path / "narrow", pad=True, pad_to=4)
    with refused(RlPrepError, "--pad"):
        merge(stores, tmp_path / "plain")


def test_inspect_looks_at_each_robot_by_itself(mix):
    report = inspect(mix)
    assert [(own["kind"], own["source"], own["episodes"]) for own in report["findings"]] == [("blank", "arm", [0])] * 2
    assert "actions" not in report["histograms"]
    found = {name: (own["columns"]["action"]["shape"], own["cameras"]) for name, own in report["sources"].items()}
    assert found == {name: ([robot[0]], list(robot[3])) for name, robot in ROBOTS.items()}
    assert "Dimensions of action in hand" in run("inspect", mix).output


@pytest.fixture(scope="module")
def filmed_mix(tmp_path_factory):
    """Edited video with a region, beside depth and beside no camera at all."""
    folder, episodes = tmp_path_factory.mktemp("filmed"), make_episodes((9, 12, 7))
    video = fetch(write_lerobot(folder / "source", episodes), folder / "video")
    video = edit(video, folder / "edited", fps=15, cut="1:4:6", region="front=0:32,:")
    deep = {"front": episodes[0].frames, "depth": np.arange(2.0, 12)[:, None, None] * np.ones((16, 32))}
    numbers = {"state": np.ones((10, 5)), "action": np.arange(9), "reward": np.ones(9)}
    others = [
        fetch([own], folder / name, fps=15)
        for name, own in (("deep", deep | numbers), ("blind", numbers | {"action": np.ones(9, int)}))
    ]
    return merge([video, *others], folder / "mix", pad=True)


def by_index(loader):
    return {
        index: [batch[key][at] for key in batch]
        for batch in as_lists(loader)
        for at, index in enumerate(batch["index"])
    }


@pytest.mark.parametrize("options", [{"cache": 0}, {}, {"order": "blocks", "pool": "20kB"}])
def test_every_way_to_load_gives_the_same_from_disk_and_from_a_bucket(options, filmed_mix, buckets):
    dataset = EpisodeDataset(filmed_mix, resize=(4, 8), dtype="uint8")
    expected = by_index([dataset[:]])
    for path in (filmed_mix, push(filmed_mix, "s3://lab/mix")):
        assert by_index(Loader(path, 5, resize=(4, 8), dtype="uint8", **options)) == expected


def test_a_function_can_derive_from_a_mix(filmed_mix, tmp_path):
    def farthest(batch):
        return batch["depth"].amax((1, 2, 3, 4))

    derived = derive(filmed_mix, tmp_path / "derived", name="far", function=farthest, resize=(4, 8))
    batch = everything(derived, Windows(0, obs="far"))
    assert batch["observations"].flatten()[batch["source"] == 1].tolist() == list(range(2, 12))
    assert not batch["observations"][batch["source"] != 1].any() and "observation_mask" in batch
