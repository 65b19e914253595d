"""Record Gymnasium episodes straight into a store. Run it again to add more.

python examples/record_gymnasium.py STORE --env CartPole-v1 --episodes 20
"""

import argparse
from pathlib import Path

import gymnasium

import rl_prep


def main(store, env, episodes, hold, frames):
    env = gymnasium.make(env, render_mode="rgb_array" if frames else None)
    with rl_prep.Record(env, store, render=frames) as env:
        env.action_space.seed(first := len(env.writer))
        for seed in range(first, first + episodes):
            env.reset(seed=seed)
            steps, ended = 0, False
            while not ended:
                if steps % hold == 0:
                    action = env.action_space.sample()  # your policy goes here
                steps, ended = steps + 1, any(env.step(action)[2:4])
        print(f"{store} has {len(env.writer)} episodes. Next: rl-prep inspect {store}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("store", type=Path)
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument("--hold", type=int, default=1, help="steps for which each random action is held")
    parser.add_argument("--frames", action="store_true", help="also record what env.render() shows")
    main(**vars(parser.parse_args()))
