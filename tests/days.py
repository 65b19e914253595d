"""Small stores whose episodes tell the day on which they were recorded: a state is (day, episode, step)."""

import numpy as np

from rl_prep import EpisodeDataset, RlPrepError, Windows, fetch


def record(folder, day, episodes, steps=2, **arrays):
    """The source of one day. An array that is None is left out."""
    (source := folder / f"source-{day}").mkdir(parents=True, exist_ok=True)
    for episode in range(episodes):
        states = np.array([[day, episode, step] for step in range(steps + 1)], np.float32)
        own = {"state": states, "actions": np.ones((steps, 2), np.float32), "rewards": np.ones(steps, np.float32)}
        np.savez(source / f"episode_{episode}.npz", **{k: v for k, v in (own | arrays).items() if v is not None})
    return source


def day_store(folder, day, episodes=2, fps=None, **arrays):
    return fetch(record(folder, day, episodes, **arrays), folder / f"day-{day}", fps=fps)


def side(path, split):
    """The (day, episode) of each episode in a split."""
    try:
        states = EpisodeDataset(path, Windows(context=0, obs="state"), split=split)[:]["observations"]
    except RlPrepError as error:
        if "has no val split" not in str(error):
            raise
        return set()
    return set(map(tuple, states[:, 0, :2].int().tolist()))


def sides(path):
    return side(path, "train"), side(path, "val")
