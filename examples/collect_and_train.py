"""Collect, train on hindsight goals, and collect again. Kill it at any moment, and the same command goes on.

    python examples/collect_and_train.py WORK_FOLDER

The car learns to come to a halt at a given place on either slope. Whatever state it happened to reach is a goal that
its actions were right for.
"""

import argparse
import os
import signal
from itertools import islice
from pathlib import Path

import gymnasium
import numpy as np
import torch
from torch import nn

import rl_prep

ENV, CARS = "MountainCar-v0", 16
CENTER, SPREAD = torch.tensor([-0.5, 0.0]), torch.tensor([0.4, 0.03])  # of a position and a speed
NEAR = np.array([0.03, 0.003])
RECIPE = rl_prep.Goals(mix={"geometric": 1}, gamma=0.97)


def logits(model, states, goals):
    return model(torch.cat([(states - CENTER) / SPREAD, (goals - CENTER) / SPREAD], 1))


@torch.no_grad()
def drive(cars, model, seed, explore):
    """One episode's time for each car, each with a goal of its own. Gives the share that reach theirs."""
    random, (states, _) = np.random.default_rng(seed), cars.reset(seed=seed)
    goals, reached = np.zeros_like(states), np.zeros(cars.num_envs, bool)
    goals[:, 0] = -0.5 + random.choice([-0.6, 0.9], cars.num_envs) * random.uniform(0.3, 1, cars.num_envs)
    for step in range(200):
        if step % 10 == 0:  # a random action has to be held for a while to get a car anywhere
            explores, held = random.random(cars.num_envs) < explore, random.integers(3, size=cars.num_envs)
        best = logits(model, torch.from_numpy(states), torch.from_numpy(goals)).argmax(1).numpy()
        states, *_ = cars.step(np.where(explores, held, best))
        reached |= (np.abs(states - goals) < NEAR).all(1)
    return reached.mean()


def train(model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits(model, batch["observations"], batch["goals"]), batch["actions"]).backward()
        optimizer.step()


def save(checkpoint, state):
    torch.save(state, unfinished := checkpoint.with_suffix(".tmp"))
    unfinished.replace(checkpoint)


def main(work, rounds, steps, kill_in):
    torch.set_num_threads(1)  # the network is too small to gain from more
    torch.manual_seed(0)
    store, checkpoint = work / "car-recordings", work / "car-recordings.ckpt"
    model = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 3))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    cars, trials = rl_prep.Record(gymnasium.make_vec(ENV, CARS), store), gymnasium.make_vec(ENV, 100)
    if not len(cars.writer):
        drive(cars, model, 0, explore=1)
    loader = rl_prep.Loader(rl_prep.EpisodeDataset(store, RECIPE), 256, infinite=True, drop_last=True, recent=40_000)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    progress = {"done": 0, "before": float(drive(trials, model, 10**6, explore=0))}
    if checkpoint.exists():
        progress = (saved := torch.load(checkpoint, weights_only=True))["progress"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        print(f"Resumed after round {progress['done']}, with {len(cars.writer)} episodes in the store.")
    batches = iter(loader)
    for turn in range(progress["done"] + 1, rounds + 1):
        train(model, optimizer, islice(batches, steps))
        reached = drive(cars, model, turn * CARS, explore=0.4)
        if turn == kill_in:
            print(f"Killed in round {turn}, with {len(cars.writer)} episodes in the store.", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        loader.refresh()
        progress["done"] = turn
        save(checkpoint, {"progress": progress, **{name: part.state_dict() for name, part in parts.items()}})
        if turn % 10 == 0:
            print(f"round {turn}: {len(cars.writer)} episodes; {reached:.0%} succeed while exploring", flush=True)
    cars.close()
    after = drive(trials, model, 10**6, explore=0)
    print(f"Success on 100 unseen goals: {progress['before']:.0%} before, {after:.0%} after.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("work", type=Path)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--steps", type=int, default=400, help="of training, in each round")
    parser.add_argument("--kill-in", type=int, help="the round in which it kills itself, to show that it resumes")
    main(**vars(parser.parse_args()))
