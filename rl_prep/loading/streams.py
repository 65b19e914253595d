"""The order "streams", for recurrent models: each place in the batch walks through episodes, a sample at a time.

An epoch lays the shuffled episodes end to end, and cuts that line into one strand for each place in the global batch:

    the line     B0 B1 B2 A0 | A1 C0 C1 C2        batches     [B0 A1] [B1 C0] [B2 C1] [A0 C2]
                 place 0     | place 1            continues    -  -    +  -    +  +    -  +
"""

from functools import lru_cache

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.draws import Draws, Permutation, key
from rl_prep.core.ranges import Ranges, firsts_of
from rl_prep.recipes.samples import Samples


class StreamOrder:
    """The same for every rank."""

    weights = None

    def __init__(self, samples: Samples, global_batch: int, shuffle: bool) -> None:
        self._counts, self._global_batch, self._shuffle = samples.sizes, global_batch, shuffle
        full, rest = divmod(len(samples), global_batch)
        self._starts = np.arange(global_batch) * full + np.minimum(np.arange(global_batch), rest)
        self._line = lru_cache(2)(self._shuffled)

    def _shuffled(self, seed: int, epoch: int) -> Ranges:
        order = np.arange(len(self._counts))
        order = Permutation(len(order), key(seed, epoch, "streams"))[order] if self._shuffle else order
        return Ranges(firsts_of(self._counts).take(order), self._counts.take(order))

    def samples(self, draws: Draws) -> Array:
        batches, places = np.divmod(draws.positions, self._global_batch)
        return self._line(draws.seed, draws.epoch).locate(self._starts.take(places) + batches)[1]
