"""Release 0.1 is the judge: the same calls must give the same keys, order, draws, tensor bytes and states.

release_1.json was recorded from commit a3d0e2f, by running this file as a script with tests/ and that commit's
package on the path. A new case is recorded in the same way, never from later code.
"""

import base64
import hashlib
import json
import pickle
import sys
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from episodes import encode, make_episodes
from torch.utils.data import DataLoader
from writers import gym_arrays

import rl_prep
from rl_prep import Critic, EpisodeDataset, Goals, Loader, Transitions, Windows, build, fetch, shard

RECORD = Path(__file__).with_name("release_1.json")
EPISODES = make_episodes((6, 1, 2, 3, 4, 11, 9))


def speckled(episode, step):
    """A frame in which neighbouring pixels and channels all differ. Together the frames use every level."""
    return ((np.arange(6 * 10 * 3) * 37 + 101 * episode + 13 * step) % 256).astype(np.uint8).reshape(6, 10, 3)


def write_stores(work):
    """Raw frames with `from` alignment and last states, and encoded ones with `into` and no first states."""
    (work / "arrays").mkdir()
    lines = []
    for episode in EPISODES:
        frames = np.stack([speckled(episode.id, step) for step in range(episode.steps + 1)])
        np.savez(
            work / f"arrays/episode_{episode.id}.npz",
            image=frames,
            wrist_image=255 - frames,
            state=episode.states,
            desired_goal=np.full_like(episode.states, 2),
            **gym_arrays(episode),
        )
        for step in range(episode.steps):
            row = {"episode": episode.id, "frame": base64.b64encode(encode(frames[step + 1], "BMP")).decode()}
            row |= {"state": episode.states[step + 1].tolist(), "action": [episode.actions[step] / 4, -0.5]}
            lines.append(row | {"reward": episode.rewards[step], "done": bool(episode.flags(True)[step])})
    (work / "table.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    pictures = np.stack([speckled(9, step) for step in range(3)])
    np.savez(work / "pool.npz", image=pictures, frame=pictures, state=np.arange(6.0).reshape(3, 2))
    return {
        "arrays": fetch(work / "arrays", work / "arrays-store"),
        "table": fetch(work / "table.jsonl", work / "table-store", alignment="into"),
    }


def recipes(work, camera):
    every_kind = "next=0.1,future=0.2,final=0.1,current=0.1,geometric=0.2,random=0.1,pool=0.2"
    return {
        "windows": Windows(context=3, keep="state", keep_with_action="reward"),
        "strided windows": Windows(context=2, stride=2, actions="from", pad_action=-1, obs=[camera, "state"]),
        "full windows": Windows(context=1, pad=False, obs="state"),
        "binary critic": Critic(size=20, keep_with_action="action"),
        "ramp critic": Critic(labels="ramp", ramp=4, size=30),
        "discounted critic": Critic(labels="discounted", gamma=0.5, oversample=False, obs="state"),
        "transitions": Transitions(keep="state"),
        "three steps": Transitions(n_step=3, gamma=0.5, obs="state"),
        "her goals": Goals(obs="state", tolerance=1),
        "ogbench goals": Goals(convention="ogbench", gamma=0.5),
        "pooled goals": Goals(every_kind, goal_key="state", goal_obs=[camera, "state"], goal_pool=work / "pool.npz"),
    }


def digest(batches, skipped=()):
    """`action_valid` is a later key."""
    state = hashlib.sha256()
    for batch in batches:
        for name, tensor in ((name, batch[name]) for name in batch if name not in ("action_valid", *skipped)):
            state.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            state.update(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes())
    return state.hexdigest()[:16]


def resumed(make, digest):
    """A state from inside the second epoch, and what a new loader gives from it."""
    loader, other = make(), make()
    list(islice(loader, len(loader) + 1))
    other.load_state_dict(state := loader.state_dict())
    return [{**state, "weights": state["weights"] is not None}, digest(islice(other, 2 * len(other)))]


def job(folder):
    """What lets the same command find a folder finished."""
    return json.loads((folder / "manifest.json").read_text())["job"]


def through_everything(store, recipe, work, digest):
    dataset = build(store, work / "set", recipe, val=0.3, seed=1)
    compact = shard(dataset, work / "compact", compact=True, batch_size=4, shard_size="1kB", normalize="unit")
    ready = shard(dataset, work / "ready", batch_size=4, seed=2, shard_size="30kB")
    data = EpisodeDataset(dataset, seed=3)
    data.set_epoch(2)
    return {
        "dataset": digest([data[:], data[1], EpisodeDataset(dataset, split="val")[:]]),
        "DataLoader": digest(DataLoader(data, 5)),
        "loader": resumed(lambda: Loader(dataset, 5, seed=4, infinite=True), digest),
        "second rank": resumed(lambda: Loader(compact, 3, rank=1, world_size=2, infinite=True, dtype="uint8"), digest),
        "weights": resumed(lambda: Loader(compact, weights=range(len(data)), infinite=True), digest),
        "by episode": digest(Loader(compact, sample_by="episode", drop_last=True)),
        "saved": digest(batch for file in sorted(ready.rglob("*.pt")) for batch in torch.load(file)),
        "ready-made": digest(Loader(ready, seed=5, rank=0, world_size=2)),
    }


def pixels(store):
    return {
        f"{normalize} {dtype}": digest([EpisodeDataset(store, Windows(context=1), normalize=normalize, dtype=dtype)[:]])
        for normalize in ("symmetric", "unit", "imagenet", "none")
        for dtype in ("float32", "float16", "bfloat16", "uint8")
    }


def callbacks(store):
    def sampler(count, rng):
        return {"state": np.arange(2.0 * count).reshape(count, 2)}

    def reward_fn(achieved, goal, batch):
        return (goal - achieved).sum(1) + batch["step"], (goal == achieved).all(1)

    def transform(batch, generator):
        return batch | {"seed": torch.tensor(generator.initial_seed() >> 1)}

    recipe = Goals("pool=0.5,future=0.5", "ogbench", "state", goal_sampler=sampler, reward_fn=reward_fn)
    return digest(Loader(EpisodeDataset(store, recipe), 4, rank=1, world_size=2, transform=transform))


def samplers():
    streams = rl_prep.InfiniteSampler(5000, seed=1, rank=1, world_size=3), rl_prep.WeightedSampler(range(9), 20)
    return [[list(islice(sampler, 12)), {**sampler.state_dict(), "weights": None}] for sampler in streams]


def observe(work):
    found = {"samplers": samplers()}
    for source, store in write_stores(work).items():
        found |= {f"{source}: pixels": pixels(store), f"{source}: callbacks": callbacks(store)}
        for name, recipe in recipes(work, {"arrays": "image", "table": "frame"}[source]).items():
            # With a stride, that release gave one step's reward in place of their sum.
            own = partial(digest, skipped=["rewards"] * (name == "strided windows"))
            found[f"{source}: {name}"] = through_everything(store, recipe, work / source / name, own)
    found["fetch job"] = job(work / "table-store")
    return found


PICKLED = [Windows(context=2), Critic(labels="ramp"), Transitions(n_step=3), Goals(mix="future=1")]
RECORDED = json.loads(RECORD.read_text()) if __name__ != "__main__" else {"observed": {}}


@pytest.fixture(scope="module")
def observed(tmp_path_factory):
    return observe(tmp_path_factory.mktemp("release-1"))


def test_batches_draws_and_states_are_those_of_release_1(observed):
    assert list(observed) == list(RECORDED["observed"])
    for case, expected in RECORDED["observed"].items():
        assert observed[case] == expected, case


def test_recipes_that_release_1_pickled_still_load():
    assert pickle.loads(base64.b64decode(RECORDED["pickled"])) == PICKLED


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record = {"observed": observe(Path(folder)), "pickled": base64.b64encode(pickle.dumps(PICKLED)).decode()}
    RECORD.write_text(json.dumps(record, indent=1) + "\n")
    print(f"Recorded from {rl_prep.__file__}", file=sys.stderr)
