"""Holding out whole episodes for validation, and handing that on with the choice of episodes."""

from dataclasses import dataclass, field

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.draws import Draws, bits, key
from rl_prep.core.errors import OptionError
from rl_prep.core.ids import Ids, parse_optional_ids
from rl_prep.core.options import Options, option
from rl_prep.core.ranges import firsts_of
from rl_prep.disk.folder import Folder
from rl_prep.disk.manifest import array_digest
from rl_prep.disk.workspace import Workspace
from rl_prep.sets.origins import FIRST_RECORDED, are_recorded, episode_keys

KEPT_FILE, VAL_FILE = "samples/episodes.npy", "samples/val-episodes.npy"


@dataclass(frozen=True, kw_only=True)
class Holdout(Options):
    """A new split. With neither option, the input's own stands."""

    val: float | None = option(
        None, "The share of episodes to hold out. Default: the input's split, else 0.", float, low=0, high=1
    )
    val_episodes: Ids | None = option(
        None, "The ids to hold out, such as 3,17-19.", parse=parse_optional_ids, metavar="IDS", since=3
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.val == 1:
            raise OptionError("--val is the share of episodes to hold out, so it must be below 1.")
        if self.val is not None and self.val_episodes is not None:
            raise OptionError("--val and --val-episodes each make a split. Give one of them.")

    @property
    def flag(self) -> str | None:
        """The one that was given."""
        return "--val" if self.val is not None else None if self.val_episodes is None else "--val-episodes"


@dataclass(frozen=True)
class Selection:
    """The ids that a folder keeps, or None for all, and those of them that it holds out."""

    kept: Array | None = None
    val: Array = field(default_factory=lambda: np.empty(0, np.int64))

    @staticmethod
    def of(folder: Folder) -> "Selection":
        kept, val = (np.array(folder.array(name)) if name in folder.manifest.files else None for name in _FILES)
        return Selection(kept) if val is None else Selection(kept, val)

    def within(self, ids: Array) -> "Selection":
        return Selection(
            None if self.kept is None else self.kept[np.isin(self.kept, ids)], np.intersect1d(self.val, ids)
        )

    def _arrays(self) -> dict[str, Array]:
        arrays = zip(_FILES, (self.kept, self.val), strict=True)
        return {name: ids for name, ids in arrays if ids is not None and len(ids)}

    @property
    def key(self) -> list[object]:
        """For a job's key. It is empty where there is nothing to hand on."""
        return [[name, array_digest(ids)] for name, ids in self._arrays().items()]

    def save(self, space: Workspace) -> None:
        for name, ids in self._arrays().items():
            space.save(name, ids)


_FILES = (KEPT_FILE, VAL_FILE)


def _whole_keys(origins: Array) -> Array:
    """The same for the pieces of one episode."""
    return np.asarray(bits(0, origins["part_episode"]) ^ origins["part"] ^ origins["recording"])


def with_other_pieces(origins: Array, ids: Array) -> Array:
    keys = _whole_keys(origins)
    return np.sort(origins["id"][np.isin(keys, keys[np.isin(origins["id"], ids)])])


def held_out(origins: Array, share: float, seed: int) -> Array:
    """The sorted ids of the validation episodes, among those of this table of origins."""
    if len(whole := origins[np.sort(np.unique(_whole_keys(origins), return_index=True)[1])]) < len(origins):
        return with_other_pieces(origins, held_out(whole, share, seed))
    if len(origins) < 2:
        raise OptionError("--val needs at least two episodes, and the store has one. Use --val 0, or fetch more.")
    is_recorded = are_recorded(origins)
    fetched, recorded = origins[~is_recorded], origins[is_recorded]
    ids = recorded["id"][_of_recorded(recorded["part_episode"] - FIRST_RECORDED, share, seed)]
    return np.sort(np.append(ids, _of_fetched(fetched, share, seed)) if len(fetched) > 1 else ids)


def _of_recorded(numbers: Array, share: float, seed: int) -> Array:
    """One in each stretch of 1 / share, whatever comes later. The first is one of the first two episodes."""
    stretches = np.floor(numbers * share).astype(np.int64)
    starts, stops = (_first_in(stretch, share) for stretch in (stretches, stretches + 1))
    chosen = Draws(seed, 0, stretches).below(np.where(stretches, stops - starts, 2), "recorded split")
    return np.asarray(numbers == starts + chosen)


def _first_in(stretches: Array, share: float) -> Array:
    """The least number whose product with `share` reaches each, also where division rounds the other way."""
    numbers = np.ceil(stretches / share)
    numbers -= (numbers - 1) * share >= stretches
    return np.asarray(numbers + (numbers * share < stretches))


def _of_fetched(origins: Array, share: float, seed: int) -> Array:
    """Each part holds out what it would alone, so more parts never take an episode from training. One that is too small
    for the share does so only by luck, and the luckiest does where none would.
    """
    _, parts, sizes = np.unique(origins["part"], return_inverse=True, return_counts=True)
    ranked = origins[np.lexsort((bits(key(seed, "split"), origins["part_episode"]), parts))]
    firsts, due = firsts_of(sizes), share * sizes
    luck = Draws(seed, 0, episode_keys(ranked[firsts], "recording")).uniform("small part") / due
    wanted = np.where(due < 1, luck < 1, np.minimum(np.floor(due + 0.5), sizes - 1))
    if not wanted.any():
        wanted[luck.argmin()] = 1
    return np.asarray(ranked["id"][np.arange(len(ranked)) < np.repeat(firsts + wanted, sizes)])
