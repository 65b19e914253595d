"""Episodes for a writer. Like those of `episodes`, they identify themselves."""

import numpy as np
from episodes import Episode

from rl_prep import Writer


def numbered(id):
    return Episode(id, [float((id + step) % 3 == 2) for step in range(2 + id * 7 % 5)], id % 2 == 0)


def arrays(episode, frames=True):
    own = {"state": episode.states, "actions": np.array(episode.actions), "rewards": np.array(episode.rewards)}
    flags = {"terminations": episode.flags(True), "truncations": episode.flags(False)}
    return {"image": episode.frames} | own | flags if frames else own | flags


def record(path, ids, frames=True):
    with Writer(path) as writer:
        for id in ids:
            assert writer.add(arrays(numbered(id), frames)) == id
    return path
