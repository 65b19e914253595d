"""The compiled loops over a tree of sums. Node 1 is the root, and the second half of the array has the leaves."""

from rl_prep.core.arrays import Array
from rl_prep.core.compiled import compiled


@compiled
def set_leaves(sums: Array, leaves: Array, values: Array) -> None:
    for place in range(len(leaves)):
        node = len(sums) // 2 + leaves[place]
        sums[node] = values[place]
        while node > 1:
            node //= 2
            sums[node] = sums[2 * node] + sums[2 * node + 1]


@compiled
def find_leaves(sums: Array, chances: Array, out: Array) -> None:
    """The leaf at which the running sum passes each share of the whole. Rounding never leads to a leaf of zero.

    All go down a level together, so that their waits for memory overlap.
    """
    rest, width = chances * sums[1], 1
    out[:] = 1
    while width < len(sums) // 2:
        for place in range(len(out)):
            left = 2 * out[place]
            is_right = (rest[place] >= sums[left]) & (sums[left + 1] > 0)
            rest[place] -= sums[left] * is_right
            out[place] = left + is_right
        width *= 2
    out -= width
