"""Steps at an episode's edge whose first or last state was not recorded, and the rewards that go with them."""

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.episode_set import EpisodeSet, column_chunks
from rl_prep.core.episodes import Episodes


def lacks_first_state(episodes: Episodes) -> Array:
    return np.asarray(episodes.action_starts - episodes.action_shifts < episodes.starts)


def lacks_last_state(episodes: Episodes) -> Array:
    return np.asarray(episodes.action_stops - episodes.action_shifts >= episodes.stops)


def hold_most_rewards(episodes: EpisodeSet, rows: Array) -> bool:
    """Whether over half of the rewards are on these rows. Far smaller ones, such as a step's cost, do not count."""
    if not (name := episodes.roles.get("reward")):
        return False
    sizes = np.abs(episodes.columns[name].take(rows).astype(np.float64))
    if not sizes.any():
        return False
    least, total = np.median(sizes[sizes != 0]) / 10, 0
    held = np.count_nonzero(sizes > least)
    for _, rewards in column_chunks(episodes, name):
        total += int(np.count_nonzero(np.abs(rewards) > least))
        if total >= 2 * held:
            return False
    return True
