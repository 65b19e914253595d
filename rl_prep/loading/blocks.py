"""The order "blocks": a shuffle under which only a pool of frames has to be decoded at any time.

A block is a run of samples whose rows are cheap to decode at once. An epoch lays the blocks end to end, in random order
and each with its samples shuffled, and cuts that line into strands. A strand has one block open at a time. The global
batch is cut into lanes, each of which takes turns among strands of its own, so a rank needs only its own lanes' blocks:

    the line     A A A B B B C C | C D D D E E E F | F F G G G H H H | ...
                 strand 0  ----> | <----  strand 1 | strand 2  ----> |
                            lane 0                 |          lane 1

Every other strand runs backwards. The two that share a block, such as C or F, then have it open at the same time.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.draws import Draws, Permutation, bits, key, shuffled
from rl_prep.core.episodes import Episodes
from rl_prep.core.errors import OptionError
from rl_prep.core.messages import count, size_option, size_text
from rl_prep.core.ranges import firsts_of
from rl_prep.disk.camera import Camera
from rl_prep.disk.manifest import array_digest, digest
from rl_prep.loading.order import Shares
from rl_prep.recipes.samples import Samples

# These decide the order, so a change refuses the states that users have saved.
_FEWEST_ROWS = 32  # of a block, against the cost of a seek
_ROWS_A_SHARED_ROW = 16  # the rows that samples on both sides of a cut observe are decoded twice
_SPARE_SHARE, _FEWEST_SPARE = 4, 2  # a quarter of the pool is for the blocks that are decoded ahead

_CHUNK, _MOST_AHEAD = 1 << 20, 32


def _cuts(episodes: Episodes, video: Camera | None, length: int) -> Array:
    """The first row where decoding can begin, in each `length` rows of each episode."""
    cuts = []
    for places, rows in episodes.rows().chunks(_CHUNK):
        cheap = video.cheap_starts(rows) if video else slice(None)
        places, rows = places[cheap], rows[cheap]
        stretches = rows - (rows - episodes.starts.take(places)) % length
        cuts.append(rows[np.diff(stretches, prepend=-1) != 0])
    return np.concatenate(cuts)


def _first_samples(samples: Samples, rows: Array) -> Array:
    """The first sample at or after each row."""
    low, high = np.zeros_like(rows), np.full_like(rows, len(samples))
    for _ in range(len(samples).bit_length()):
        middle = (low + high) // 2
        is_before = (middle < high) & (samples.locate(np.minimum(middle, len(samples) - 1))[1] < rows)
        low, high = np.where(is_before, middle + 1, low), np.where(is_before, high, middle)
    return low


def _lane_counts(global_batch: int) -> list[int]:
    """Each divides the next, and the powers of two come first, since the number of ranks most often is one."""
    counts, factor = [1], 2
    while counts[-1] < global_batch:
        if global_batch // counts[-1] % factor:
            factor += 1
        else:
            counts.append(counts[-1] * factor)
    return counts


class Blocks:
    """One split's samples as blocks, and how many of them `pool` bytes hold. With `shares`, none spans two groups."""

    def __init__(self, samples: Samples, pool: int, shares: Shares | None) -> None:
        reach, episodes = samples.reach, samples.episodes
        if reach.elsewhere:
            raise OptionError(
                f'order="blocks" has only nearby rows at hand, so it cannot serve {reach.elsewhere}, or use '
                'order="global".'
            )
        length = max(_ROWS_A_SHARED_ROW * (reach.length - 1), _FEWEST_ROWS)
        videos = [camera for name in samples.cameras if "video" in (camera := samples.set.cameras[name]).kinds]
        cuts = min([_cuts(episodes, video, length) for video in videos] or [_cuts(episodes, None, length)], key=len)
        places = episodes.holding(cuts)
        # It is the first sample's context that begins at the key frame. Otherwise it would need the group before.
        later = np.minimum(cuts + reach.before, episodes.stops.take(places))
        cuts = np.where(cuts == episodes.starts.take(places), cuts, later)
        firsts = _first_samples(samples, np.append(cuts, episodes.starts) if shares else cuts)
        self.bounds = np.unique(np.concatenate([[0], firsts, [len(samples)]]))
        self.counts, self.pool, self.shares = np.diff(self.bounds), pool, shares
        self.groups = shares.groups.take(samples.locate(self.bounds[:-1])[0]) if shares else None
        rows = samples.span(self.bounds[1:] - 1)[1] - samples.span(self.bounds[:-1])[0]
        rows = np.minimum(rows, self.counts * reach.length)
        streams = [samples.set.streams[name] for name in samples.cameras or samples.observed]
        row_bytes = sum(stream.row_bytes for stream in streams)
        self._sample_bytes = row_bytes * reach.rows
        self._held = np.cumsum(np.sort(rows)[::-1]) * row_bytes  # by the largest one, the largest two, and so on
        fitting = int(self._held.searchsorted(pool, side="right"))
        self._spare = max(fitting // _SPARE_SHARE, _FEWEST_SPARE)
        self.strands = fitting if fitting == len(self.counts) else fitting - self._spare
        self.size = min(pool, int(self._held[-1]))
        self.identity = digest([array_digest(self.bounds), self.strands])

    def _pool_for(self, strands: int) -> int:
        spare = max((strands - 1) // (_SPARE_SHARE - 1), _FEWEST_SPARE)
        return int(self._held[min(strands + spare, len(self._held)) - 1])

    def check(self, global_batch: int) -> None:
        needed = max(self._pool_for(1), min(global_batch * self._sample_bytes, int(self._held[-1])))
        if self.pool < needed:
            raise OptionError(
                f"A pool of {size_text(self.pool)} is too small. It must hold the frames of a batch of "
                f"{count(global_batch, 'sample')}, and three blocks, which take up to {size_text(int(self._held[0]))} "
                f'each. Give at least pool="{size_option(needed)}", or resize the frames.'
            )

    def ahead(self, world_size: int) -> int:
        """The blocks that a rank may decode before they are needed."""
        return min(max(self._spare // world_size, _FEWEST_SPARE), _MOST_AHEAD)

    def lanes(self, global_batch: int) -> int:
        return max(lanes for lanes in _lane_counts(global_batch) if lanes <= self.strands)

    def pool_for_own_lanes(self, global_batch: int, world_size: int) -> int | None:
        """The pool with which no two ranks would share a lane, where they do and a larger pool would help."""
        lanes = next(lanes for lanes in _lane_counts(global_batch) if not lanes % world_size)
        return self._pool_for(lanes) if self.strands < lanes <= len(self.counts) else None

    def _drawn(self, blocks: Array, shares: Shares, groups: Array, stream: int) -> tuple[Array, Array]:
        """Each group gives its share of an epoch: all its blocks as often as they go into that, and a stretch of them
        for the rest. So a block is decoded for all its samples, however small or large the share is."""
        blocks = blocks[np.argsort(groups.take(blocks), kind="stable")]
        groups, counts, size = groups.take(blocks), self.counts.take(blocks), int(self.bounds[-1])
        sizes = np.bincount(groups, counts, len(shares.shares)).astype(np.int64)
        chances = Draws(stream, 0, np.arange(len(sizes)))
        sums = np.cumsum(shares.shares)
        quotas = np.diff(np.minimum(sums / sums[-1] * size + chances.uniform("rest")[0], size).astype(int), prepend=0)
        laps, rest = (part.take(groups) for part in np.divmod(quotas, np.maximum(sizes, 1)))
        firsts = firsts_of(counts) - firsts_of(sizes).take(groups)
        start = chances.below(sizes, "start").take(groups) - firsts  # the stretch goes round the group's end
        extra = (start + rest).clip(0, counts) - start.clip(0, counts)
        extra += (start + rest - sizes.take(groups)).clip(0, counts)
        return np.append(blocks.repeat(laps), blocks[extra > 0]), np.append(counts.repeat(laps), extra[extra > 0])

    def line(self, seed: int, epoch: int) -> tuple[Array, Array]:
        """An epoch's blocks, and how many samples each gives."""
        blocks = Permutation(len(self.counts), key(seed, epoch, "blocks"))[np.arange(len(self.counts))]
        if self.shares is None or self.groups is None:
            return blocks, self.counts.take(blocks)
        blocks, counts = self._drawn(blocks, self.shares, self.groups, key(seed, epoch, "block shares"))
        order = Permutation(len(blocks), key(seed, epoch, "drawn blocks"))[np.arange(len(blocks))]
        return blocks.take(order), counts.take(order)


@dataclass(frozen=True)
class Found:
    """For each of some positions."""

    strands: Array
    blocks: Array
    turns: Array  # where the block stands in the line
    places: Array  # how far into it the position is


class BlockOrder:
    """The same for every rank. Unless it shuffles, the samples come in order, as one strand."""

    weights = None

    def __init__(self, blocks: Blocks, global_batch: int, shuffle: bool) -> None:
        self.blocks, self._global_batch, self._shuffle = blocks, global_batch, shuffle
        self._size, lanes = int(blocks.bounds[-1]), blocks.lanes(global_batch)
        self._width = global_batch // lanes
        self._firsts = np.arange(lanes + 1) * blocks.strands // lanes  # each lane's first strand
        self._counts = np.diff(self._firsts)
        full, rest = divmod(self._size, global_batch)
        lengths = full * self._width + (rest - np.arange(lanes) * self._width).clip(0, self._width)
        lane = np.arange(lanes).repeat(self._counts)
        turn = np.arange(blocks.strands) - self._firsts.take(lane)
        lengths = -(-(lengths.take(lane) - turn) // self._counts.take(lane))
        self._stops = np.cumsum(lengths)
        self._starts = self._stops - lengths
        self._line = lru_cache(2)(lambda seed, epoch: _with_bounds(*blocks.line(seed, epoch)))

    def wrapped(self, positions: Array) -> Array:
        """A repeat is taken from its own lane, whose blocks are still open."""
        earlier = positions - self._global_batch if self._size >= self._global_batch else positions % self._size
        return np.where(positions < self._size, positions, earlier)

    def find(self, seed: int, epoch: int, positions: Array) -> Found:
        if not self._shuffle:
            blocks = self.blocks.bounds.searchsorted(positions, side="right") - 1
            return Found(np.zeros_like(blocks), blocks, blocks, positions - self.blocks.bounds.take(blocks))
        batches, slots = np.divmod(positions, self._global_batch)
        lanes, slots = np.divmod(slots, self._width)
        steps, strands = np.divmod(batches * self._width + slots, self._counts.take(lanes))
        strands += self._firsts.take(lanes)
        along = np.where(strands % 2, self._stops.take(strands) - 1 - steps, self._starts.take(strands) + steps)
        blocks, bounds = self._line(seed, epoch)
        turns = bounds.searchsorted(along, side="right") - 1
        return Found(strands, blocks.take(turns), turns, along - bounds.take(turns))

    def samples(self, draws: Draws) -> Array:
        if not self._shuffle:
            return draws.positions
        found = self.find(draws.seed, draws.epoch, draws.positions)
        streams = bits(key(draws.seed, draws.epoch, "within blocks"), found.turns)
        places = shuffled(found.places, self.blocks.counts.take(found.blocks), streams)
        return np.asarray(self.blocks.bounds.take(found.blocks) + places)


def _with_bounds(blocks: Array, counts: Array) -> tuple[Array, Array]:
    return blocks, np.append(0, np.cumsum(counts))
