"""Goals from outside the episodes: a fixed pool of named arrays, or the user's sampler."""

from collections.abc import Mapping

import numpy as np

from rl_prep.core import names
from rl_prep.core.arrays import Array
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.errors import OptionError
from rl_prep.core.messages import listing, shape_text

_GOAL_NAMES = ("achieved_goal", "desired_goal", "goal", "goals")


def _is_picture(array: Array) -> bool:
    return array.dtype == np.uint8 and array.ndim in (3, 4)


def _entry(pool: Mapping[str, Array], name: str, episodes: EpisodeSet, wanted: list[str], key: list[str]) -> str | None:
    """The pool's name for a stream. A lone picture serves a lone camera, and a usual goal name the goal key."""
    if found := names.match(name, pool):
        return found
    if name not in episodes.cameras:
        return names.first_of(_GOAL_NAMES, pool) if [name] == key else None
    pictures = [other for other, array in pool.items() if _is_picture(array)]
    return pictures[0] if len(pictures) == 1 == sum(other in episodes.cameras for other in wanted) else None


def fit_pool(
    pool: Mapping[str, Array], episodes: EpisodeSet, wanted: list[str], key: list[str], what: str
) -> dict[str, Array]:
    """The arrays for the `wanted` streams, under the store's names. Pictures are uint8 [N, H, W, C]."""
    if not isinstance(pool, Mapping):
        raise OptionError(f"{what} must give a dict of arrays with the names {listing(wanted)}.")
    pool = {name: np.asarray(array) for name, array in pool.items()}
    fitted = {}
    for name in wanted:
        entry = _entry(pool, name, episodes, wanted, key)
        if entry is None:
            raise OptionError(
                f"{what} cannot supply {name!r}: it has {listing(pool)}. Add that array, or change --goal-obs or "
                "--goal-key."
            )
        array = pool[entry]
        if name in episodes.cameras:
            array = array[..., None] if array.ndim == 3 else array
            expected = f"uint8 of shape N x height x width x {episodes.cameras[name].channels}"
            fits = _is_picture(array) and array.shape[3] == episodes.cameras[name].channels
        else:
            shape = episodes.columns[name].shape
            expected = f"finite numbers of shape {'x'.join(['N', *map(str, shape)])}"
            fits = (
                array.ndim > 0
                and array.shape[1:] == shape
                and array.dtype.kind in "biuf"
                and bool(np.isfinite(array).all())
            )
        if not fits:
            raise OptionError(
                f"{what} has {entry!r} as {array.dtype} of shape {shape_text(array.shape)}, but it must be {expected}."
            )
        fitted[name] = array
    lengths = {len(array) for array in fitted.values()}
    if len(lengths) > 1 or 0 in lengths:
        raise OptionError(f"{what} must have arrays of one length, at least 1, not {listing(sorted(lengths))}.")
    return fitted
