"""The classes of a critic's labels, and evening them out. A class is an array of places among the labels.

Labels fall into bands: negative and positive, or low, middle and high. With several targets, the lowest band has the
rows that are in it for all of them, and each other band has a class for each target.
"""

from collections.abc import Sequence

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.counts import ClassCounts
from rl_prep.core.draws import Permutation, key
from rl_prep.core.errors import DataError, OptionError

Classes = dict[str, Array]
Bands = dict[str, Classes]

BINARY, UNBOUNDED = ("binary", "outcome"), ("return", "value")  # kinds of label

_LOW, _HIGH = np.float32(0.3), np.float32(0.7)  # as the labels are, so that 3/10 is low and 7/10 is high
_REMEDIES = {
    "binary": "a higher --threshold, or --when increase",
    "outcome": "another --success",
    "ramp": "--labels binary, a rarer event, or a --ramp of 4 or more",
    "discounted": "--labels binary, or a --gamma such as 0.8",
    "progress": "longer episodes",
}


def bands(labels: Array, kind: str, targets: Sequence[str]) -> Bands:
    """Returns and values have no fixed range to divide, and so no bands."""
    if kind in UNBOUNDED:
        return {}
    if kind in BINARY:
        masks = {"negative": labels == 0, "positive": labels == 1}
    else:
        low, high = labels <= _LOW, labels >= _HIGH
        masks = {"low": low, "middle": ~low & ~high, "high": high}
    if labels.ndim == 1:
        return {band: {band: np.flatnonzero(mask)} for band, mask in masks.items()}
    lowest, *others = masks
    found = {lowest: {"no event" if kind in BINARY else lowest: np.flatnonzero(masks[lowest].all(1))}}
    for band in others:
        names = targets if kind in BINARY else [f"{target} {band}" for target in targets]
        found[band] = dict(zip(names, map(np.flatnonzero, masks[band].T), strict=True))
    return found


def classes_of(found: Bands) -> Classes:
    return {name: places for classes in found.values() for name, places in classes.items()}


def evened(before: Bands, kind: str, size: int, seed: int, *turn: int) -> Classes:
    """Bands of one length, with at most `size` places in all. A band's classes that have rows share it equally."""
    for band, classes in before.items():
        if not any(map(len, classes.values())):
            raise DataError(f"No training row is in the class {band!r}. Try {_REMEDIES[kind]}, or --no-oversample.")
    each = min(sum(map(len, before["negative"].values())), size // 2) if kind in BINARY else size // 3
    after = {}
    for classes in before.values():
        present = [name for name, places in classes.items() if len(places)]
        if each < len(present):
            raise OptionError(
                f"There is room for {each} samples of each band, and {len(present)} targets have events. Raise --size, "
                "or add --no-oversample."
            )
        for number, name in enumerate(present):
            places, share = classes[name], len(range(number, each, len(present)))
            order = Permutation(len(places), key(seed, "oversample", name, *turn))
            after[name] = places[order[np.arange(share) % len(places)]]
    return after


def class_counts(before: Classes, after: Classes, rows: int) -> dict[str, ClassCounts]:
    counts = {}
    for name, places in before.items():
        drawn = len(after.get(name, ()))
        distinct = min(len(places), drawn)
        counts[name] = ClassCounts(len(places), len(places) / rows, drawn, distinct, drawn / max(distinct, 1))
    return counts
