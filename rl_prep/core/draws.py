"""Random numbers as pure functions of (seed, epoch, position, purpose).

Nothing here uses NumPy's generators, whose streams may change between releases: a saved loader state or split
must mean the same for ever.
"""

from dataclasses import dataclass

import numpy as np
import xxhash

from rl_prep.core.arrays import Array

_SORTED_UP_TO = 4096


def key(*parts: int | str) -> int:
    return xxhash.xxh3_64_intdigest("/".join(map(str, parts)).encode())


def bits(stream: int | Array, positions: Array) -> Array:
    """The SplitMix64 generator's outputs at the given positions."""
    mixed = positions.astype(np.uint64)
    mixed *= np.uint64(0x9E3779B97F4A7C15)
    mixed += np.asarray(stream, np.uint64)
    mixed ^= mixed >> np.uint64(30)
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> np.uint64(27)
    mixed *= np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return mixed


@dataclass(frozen=True)
class Draws:
    """The randomness of some positions in an epoch. `block` is the size of a global batch."""

    seed: int
    epoch: int
    positions: Array
    block: int = 1

    def uniform(self, purpose: str) -> Array:
        """A float64 in [0, 1) for each position."""
        top = bits(key(self.seed, self.epoch, purpose), self.positions) >> np.uint64(11)
        return top.view(np.int64) * 2.0**-53

    def below(self, limit: Array | int, purpose: str) -> Array:
        return (self.uniform(purpose) * limit).astype(np.int64)


class Permutation:
    """A shuffle of range(size) that can be read at any position, in O(sqrt(size)) time and memory to set up.

    Large sizes use a Feistel network over a rectangle that just covers the range, with random tables as its round
    functions. The few results outside the range go through it again.
    """

    def __init__(self, size: int, stream: int) -> None:
        self._size = size
        if size <= _SORTED_UP_TO:
            self._table = np.argsort(bits(stream, np.arange(size)), kind="stable")
            return
        self._shift = size.bit_length() // 2
        width = 1 << self._shift
        self._height = -(-size // width)
        self._rounds = [
            (
                self._random(key(stream, turn, "high"), width, self._height),
                self._random(key(stream, turn), self._height, width),
            )
            for turn in range(3)
        ]

    @staticmethod
    def _random(stream: int, count: int, limit: int) -> Array:
        return (bits(stream, np.arange(count)) % np.uint64(limit)).astype(np.int64)

    def __getitem__(self, positions: Array) -> Array:
        if self._size <= _SORTED_UP_TO:
            return self._table[positions]
        high, low = positions >> self._shift, positions & ((1 << self._shift) - 1)
        for add, flip in self._rounds:
            high += add.take(low)
            high -= self._height * (high >= self._height)
            low ^= flip.take(high)
        result: Array = high << self._shift | low
        outside = np.flatnonzero(result >= self._size)
        if len(outside):
            result[outside] = self[result[outside]]
        return result


def shuffled(places: Array, sizes: Array, streams: Array) -> Array:
    """Where each place goes in a shuffle of its own range(size), which its uint64 stream decides.

    It is the network of `Permutation` with hashes for tables, so that many small shuffles can be read in one call.
    """

    def below(limits: Array, streams: Array, numbers: Array) -> Array:
        return (bits(streams, numbers) % limits.astype(np.uint64)).astype(np.int64)

    widths = np.ceil(np.sqrt(sizes)).astype(np.int64)
    result, outside = places.copy(), np.arange(len(places))
    while len(outside):
        width, stream = widths[outside], streams[outside]
        height, (high, low) = -(-sizes[outside] // width), np.divmod(result[outside], width)
        for turn in (1, 3):
            high = (high + below(height, stream, low * 4 + turn)) % height
            low = (low + below(width, stream, high * 4 + turn + 1)) % width
        result[outside] = high * width + low
        outside = outside[result[outside] >= sizes[outside]]
    return np.asarray((result + below(sizes, streams, np.zeros_like(places))) % sizes)  # makes each result as likely
