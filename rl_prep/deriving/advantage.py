"""`--advantage V`: by how much a column of values has risen some steps later."""

from dataclasses import replace
from functools import partial
from math import prod

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.episodes import Episodes
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.ranges import Ranges
from rl_prep.core.streams import PADDING, Stream
from rl_prep.deriving.options import DeriveOptions
from rl_prep.deriving.values import Chunks, Kept, Values, from_chunks

_CHUNK_ROWS = 1 << 18


def _finite(column: Stream, rows: Array, episodes: Episodes) -> Array:
    """0 at PADDING."""
    values = np.where(rows >= 0, column.take(rows).reshape(-1), 0).astype(np.float64)
    for row in rows[~np.isfinite(values)][:1]:
        raise DataError(
            f"{column.name!r} is NaN or infinite at {episodes.place(row)}. Derive from a dataset that leaves that "
            "episode out."
        )
    return values


def _advantages(chosen: EpisodeSet, column: Stream, options: DeriveOptions, span: range) -> Chunks:
    """V(min(t + N, T)) - V(t). Each reward is added in its turn, so a sum never depends on the rows around it."""
    episodes = chosen.episodes.without_fillers() if column.filler else chosen.episodes
    starts, stops = (bounds.clip(span.start, span.stop) for bounds in (episodes.starts, episodes.stops))
    for own, rows in Ranges(starts, stops - starts).chunks(_CHUNK_ROWS):
        steps = np.minimum(episodes.stops.take(own) - 1 - rows, min(options.horizon, chosen.rows))
        gains = _finite(column, rows + steps, episodes) - _finite(column, rows, episodes)
        for ahead in range(int(steps.max()) if options.with_rewards else 0):
            earned = episodes.action_rows(own, np.where(ahead < steps, rows + ahead, PADDING), "from")
            gains += _finite(chosen.columns[chosen.roles["reward"]], earned, episodes)
        yield rows, [gains if options.dtype or column.dtype == np.float64 else gains.astype(np.float32)]


def advantage(chosen: EpisodeSet, options: DeriveOptions, kept: Kept) -> Values:
    column = chosen.columns[chosen.find(str(options.advantage), "--advantage")]
    if prod(column.shape) != 1 or column.texts:
        raise OptionError(f"--advantage needs one number a row, which {column.name!r} does not have.")
    if chosen.arrives_with_step(column.name):
        raise OptionError(
            f"--advantage needs a value for each state, such as a critic's, but {column.name!r} belongs to a step. "
            "Derive the values first. --with-rewards adds the rewards."
        )
    if options.with_rewards and "reward" not in chosen.roles:
        raise OptionError("--with-rewards needs rewards, and the store has none. Leave it out.")
    values = from_chunks(
        chosen, options.name or "advantage", partial(_advantages, chosen, column, options), 8, options.dtype, kept
    )
    return replace(values, filler=column.filler)
