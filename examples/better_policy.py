"""Close the loop: a critic learns from successes and failures, and chooses the rows that a policy learns from.

python examples/better_policy.py WORK_FOLDER
"""

import argparse
from itertools import islice
from pathlib import Path

import gymnasium
import numpy as np
import torch
from torch import nn

import rl_prep

ENV = "MountainCar-v0"  # each step costs 1, and the car has 200 of them to reach the flag
LEFT, RIGHT = 0, 2
SCALE = {"state": "standard"}


def driver(random):
    """Every ten steps it chooses a habit: to swing, which works, or to head straight for the flag, which does not."""
    skill, steps, swings = random.uniform(0, 0.9), 0, False

    def act(state):
        nonlocal steps, swings
        swings, steps = random.random() < skill if steps % 10 == 0 else swings, steps + 1
        return LEFT if swings and state[1] < 0 else RIGHT

    return act


def play(env, policy, seed):
    states, actions, rewards, terminated, truncated = [env.reset(seed=seed)[0]], [], [], False, False
    while not (terminated or truncated):
        actions.append(policy(states[-1]))
        state, reward, terminated, truncated, _ = env.step(actions[-1])
        states.append(state)
        rewards.append(reward)
    return {"state": states, "action": actions, "reward": rewards, "terminated": terminated}


def train(dataset, outputs, loss, steps, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, outputs))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for batch in islice(rl_prep.Loader(dataset, 256, seed=seed, infinite=True), steps):
        optimizer.zero_grad()
        loss(model(batch["observations"]), batch).backward()
        optimizer.step()
        schedule.step()
    return model


def with_advantages(store, work, steps):
    recipe = rl_prep.Critic(labels="progress", success="terminal == true", redraw=True, scale=SCALE)
    labelled = rl_prep.build(store, work / "car-critic", recipe, val=0.1, overwrite=True)
    critic = train(labelled, 1, lambda said, batch: (said[:, 0] - batch["labels"]).square().mean(), steps)
    scaling = rl_prep.Scaling.load(labelled)

    def progress(batch):  # derive's batches are windows of one frame, and are not scaled
        return critic(scaling.apply("state", batch["observations"][:, 0]))[:, 0]

    scored = rl_prep.derive(labelled, work / "car-scored", name="v", function=progress, batch_size=4096, overwrite=True)
    judged = rl_prep.build(scored, work / "car-judged", recipe, overwrite=True)  # it keeps the split
    figures = rl_prep.inspect(judged, score="v")["score"]["splits"]["val"]["progress"]
    print(f"The critic's mean error on held-out episodes is {figures['mean_absolute_error']:.2f}.")
    return rl_prep.derive(scored, work / "car-advantages", advantage="v", horizon=10, overwrite=True)


def cloned(dataset, steps, seed):
    model = train(dataset, 3, lambda said, batch: nn.functional.cross_entropy(said, batch["actions"]), steps, seed)
    return torch.no_grad()(lambda state: int(model(dataset.scaling.apply("state", torch.from_numpy(state))).argmax()))


def main(work, episodes, steps, trials, seeds):
    torch.set_num_threads(1)  # the networks are too small to gain from more
    env, random = gymnasium.make(ENV), np.random.default_rng(0)
    recorded = [play(env, driver(random), seed) for seed in range(episodes)]
    print(f"Recorded {episodes} episodes, of which {sum(episode['terminated'] for episode in recorded)} succeed.")
    store = with_advantages(rl_prep.fetch(recorded, work / "car-drives", overwrite=True), work, steps)
    everything = rl_prep.EpisodeDataset(store, rl_prep.Transitions(scale=SCALE))
    bar = np.quantile(everything.table("advantage")["advantage"], 0.7)
    better = rl_prep.EpisodeDataset(store, rl_prep.Transitions(scale=SCALE), rows=f"advantage > {bar}")
    print(f"Mean return in {ENV}, from {trials} unseen starts for each of {seeds} training seeds:")
    print(f"the recordings: {np.mean([sum(episode['reward']) for episode in recorded]):.0f}")
    for name, dataset in (("all rows", everything), ("the better rows", better)):
        policies = [cloned(dataset, steps, seed) for seed in range(seeds)]
        returns = [np.mean([sum(play(env, own, episodes + at)["reward"]) for at in range(trials)]) for own in policies]
        print(f"{name}: {np.mean(returns):.0f} (from {min(returns):.0f} to {max(returns):.0f}; {len(dataset):,} rows)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("work", type=Path)
    parser.add_argument("--episodes", type=int, default=600)
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--trials", type=int, default=50)
    parser.add_argument("--seeds", type=int, default=3)
    main(**vars(parser.parse_args()))
