"""Record Gymnasium episodes as .npz files that `rl-prep fetch` reads with no options.

    python examples/record_gymnasium.py OUT --env CartPole-v1 --episodes 20

An episode has one more observation than actions, which is how fetch knows that each action followed its observation.
"""

import argparse
from pathlib import Path

import gymnasium
import numpy as np


def play(env, seed, hold, frames):
    steps, observations, images = [], [env.reset(seed=seed)[0]], [env.render()] if frames else []
    while not steps or not any(steps[-1][2:]):
        if len(steps) % hold == 0:
            action = env.action_space.sample()  # your policy goes here
        observation, reward, terminated, truncated, _ = env.step(action)
        steps.append((action, reward, terminated, truncated))
        observations.append(observation)
        if frames:
            images.append(env.render())
    arrays = dict(zip(("actions", "rewards", "terminations", "truncations"), zip(*steps, strict=True), strict=True))
    return arrays | {"observations": observations} | ({"image": images} if frames else {})


def main(out, env, episodes, hold, frames):
    env = gymnasium.make(env, render_mode="rgb_array" if frames else None)
    env.action_space.seed(0)
    out.mkdir(parents=True, exist_ok=True)
    for episode in range(episodes):
        np.savez_compressed(out / f"episode_{episode}.npz", **play(env, episode, hold, frames))
    print(f"Recorded {episodes} episodes. Next: rl-prep fetch {out} -o STORE")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("out", type=Path)
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument("--hold", type=int, default=1, help="steps for which each random action is held")
    parser.add_argument("--frames", action="store_true", help="also record what env.render() shows")
    main(**vars(parser.parse_args()))
