"""Where a process is in its run: its rank, the positions in its batches, how far it has come, and the saved state."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from rl_prep.core.arrays import Array
from rl_prep.core.errors import OptionError
from rl_prep.core.options import whole
from rl_prep.loading.order import Weights

_VERSION = 1  # of a saved state
_MOST_LOOKS = 8  # more iterations of one batch in a row are the run's own steps


def has_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _found() -> tuple[int, int] | None:
    if has_process_group():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(world_size)) if rank.isdecimal() and world_size.isdecimal() else None


def local_ranks() -> int:
    """The ranks that share this machine. Where the launcher does not say, each GPU is taken to have one."""
    for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"):
        if (stated := os.environ.get(name, "")).isdecimal():
            return max(int(stated), 1)
    world_size = (_found() or (0, 1))[1]
    return 1 if world_size <= 1 else min(world_size, torch.cuda.device_count() or world_size)


def _checked(rank: int, world_size: int) -> tuple[int, int]:
    if rank >= world_size:
        raise OptionError(f"rank must be below world_size, which is {world_size}, not {rank}.")
    return rank, world_size


@dataclass(frozen=True)
class Ranks:
    """What the user gave. The rest comes from torch.distributed, else from RANK and WORLD_SIZE. Frameworks start their
    process group late, so it is looked up on each use."""

    rank: int | None
    world_size: int | None

    @classmethod
    def of(cls, rank: int | None, world_size: int | None) -> "Ranks":
        rank = None if rank is None else whole("rank", rank)
        world_size = None if world_size is None else whole("world_size", world_size, 1)
        if rank is not None and world_size is not None:
            _checked(rank, world_size)
        return cls(rank, world_size)

    @property
    def are_known(self) -> bool:
        """Whether a process group that starts later could not change their number."""
        return self.world_size is not None or _found() is not None

    @property
    def count(self) -> int:
        return self.world_size or (_found() or (0, 1))[1]

    @property
    def own(self) -> int:
        """This process's rank as far as it is known, else the first."""
        return min(self.rank if self.rank is not None else (_found() or (0, 1))[0], self.count - 1)

    def now(self) -> tuple[int, int]:
        """(rank, world size)"""
        if self.rank is not None or self.count == 1:
            return _checked(self.rank or 0, self.count)
        if (found := _found()) is None:
            raise OptionError(f"With world_size={self.count}, give rank too, or initialize torch.distributed first.")
        return _checked(found[0], self.count)


@dataclass(frozen=True)
class Schedule:
    """An epoch of `size` positions is cut into global batches, of which each rank takes a slice of `batch_size`.

    The rest is dropped, or filled up with repeats, or shared out evenly. A rank that it does not reach saves a sample
    from its batch before, so that all ranks take as many steps, unless batches have one sample. With 9 positions, 2
    ranks and batches of 2:

        fills          rank 0: [0 1] [4 5] [8 9]    rank 1: [2 3] [6 7] [10 11]
        otherwise      rank 0: [0 1] [4 5] [8]      rank 1: [2 3] [6] [7]
    """

    size: int
    batch_size: int
    seed: int
    drop_last: bool = False
    rank: int = 0
    world_size: int = 1
    fills: bool = False

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.world_size

    @cached_property
    def _own(self) -> int:
        """How many positions this rank has."""
        full, rest = divmod(self.size, self.global_batch)
        if self.drop_last or not rest:
            return full * self.batch_size
        return full * self.batch_size + (
            self.batch_size if self.fills else len(range(self.rank, rest, self.world_size))
        )

    @cached_property
    def batches(self) -> int:
        return self.size // self.global_batch if self.drop_last else min(-(-self.size // self.global_batch), self._own)

    @property
    def marks_repeats(self) -> bool:
        return self.world_size > 1 and not self.drop_last

    def before(self, number: int) -> int:
        """How many positions this rank has in its batches before this one."""
        return min(number * self.batch_size, self._own - max(self.batches - number, 0))

    def positions(self, first: int, count: int) -> Array:
        """This rank's positions in `count` batches. Those from `size` on are repeats."""
        numbers, slots = np.divmod(np.arange(self.before(first), self.before(first + count)), self.batch_size)
        full, rest = divmod(self.size, self.global_batch)
        share, more = divmod(self.global_batch if self.fills else rest, self.world_size)
        starts = np.where(numbers < full, self.rank * self.batch_size, self.rank * share + min(self.rank, more))
        positions: Array = numbers * self.global_batch + starts + slots
        return positions

    def stay_in_place(self, positions: Array) -> Array:
        """Whether each stands in the same place of this rank's batch as the position one global batch before it."""
        last = self.positions(self.batches - 1, 1)
        moved = last[last % self.global_batch != self.rank * self.batch_size + np.arange(len(last))]
        return np.asarray((positions >= self.global_batch) & (positions < self.size) & ~np.isin(positions, moved))

    def group(self, first: int, most: int) -> int:
        """How many batches from `first` on to make at once, up to a multiple of `most`. Only the last is short."""
        last = self.batches - 1
        has_saved = self.before(last) < last * self.batch_size
        return min(first - first % most + most, last if has_saved and first < last else self.batches) - first


@dataclass
class Place:
    """A loader's place, and the rules by which iterating, `set_epoch` and a loaded state move it.

    After a state was loaded, an iteration that is left after one batch only looked, and the next takes it back.
    """

    epoch: int = 0
    batch: int = 0  # how many of the epoch's batches have been handed over
    continues: bool = True  # whether a new iteration goes on from here, or starts the next epoch
    restored: int | None = None  # the global batch size of a loaded state, until the run moves on from it
    jumps: int = 0  # counts the changes after which the batches that were made ahead are of no use
    before_look: "Place | None" = None  # where the latest iteration began, while it may still be only a look
    looks: int = 0
    renewals: int = 0  # counts the changes of the data, after which an iteration is set up again
    handed: int = 0  # batches since the latest refresh
    pace: int | None = None  # and between that and the one before

    def jump(self, epoch: int, batch: int) -> None:
        self.epoch, self.batch, self.continues, self.before_look = epoch, batch, True, None
        self.jumps += 1

    def _take_back_look(self) -> None:
        if before := self.before_look:
            self.jump(before.epoch, before.batch)
            self.continues, self.restored, self.looks = before.continues, before.restored, self.looks + 1

    def current_epoch(self, batches: int) -> int:
        place = self.before_look or self
        return place.epoch + (place.batch >= batches)

    def set_epoch(self, epoch: int) -> None:
        self._take_back_look()
        self.jump(epoch, self.batch if self.restored and epoch == self.epoch else 0)

    def begin_anew(self) -> None:
        """Go to the start of an epoch that has given no batch yet."""
        self._take_back_look()
        self.jump(self.epoch + (self.batch > 0), 0)
        self.pace, self.handed = self.handed if self.pace is not None else sys.maxsize, 0

    def restore(self, epoch: int, batch: int, batches: int, global_batch: int) -> None:
        self.jump(epoch, batch)
        self.continues, self.restored, self.looks = batch < batches, global_batch, 0

    def begin(self) -> None:
        self._take_back_look()
        before = replace(self) if self.restored and self.looks < _MOST_LOOKS else None
        if not self.continues:
            self.jump(self.epoch + 1, 0)
        self.before_look = before

    def hand_over(self, epoch: int, number: int) -> None:
        if not self.restored:
            self.before_look = None
        self.epoch, self.batch, self.continues, self.restored = epoch, number + 1, False, None
        self.handed += 1

    def end(self) -> None:
        self.continues, self.before_look = False, None


def make_state(settings: Mapping[str, Any], weights: Weights | None, **place: int) -> dict[str, Any]:
    """For a loader or a sampler: plain numbers, strings and at most one tensor."""
    return {"version": _VERSION, **settings, **place, "weights": torch.tensor(weights.values) if weights else None}


def check_setting(name: str, saved: Any, value: Any) -> None:
    if saved != value and name == "blocks":
        raise OptionError(
            "The state was saved over other blocks, which follow the frames' size and a video's key frames. Open the "
            "folder that it was saved with, at the same size."
        )
    if saved != value:
        hint = " (batch size x ranks)" if name == "global_batch" else ""
        raise OptionError(f"The state was saved with {name}={saved!r}{hint}, not {value!r}. Use the same to resume.")


def check_state(state: Mapping[str, Any], settings: Mapping[str, Any], place: Sequence[str], weighted: bool) -> None:
    """Refuse a state from which the run would not go on exactly."""
    if isinstance(state, Mapping) and "global_batch" in state:
        check_setting("order", state.get("order", "global"), settings.get("order", "global"))
    if not isinstance(state, Mapping) or any(name not in state for name in ("version", "weights", *settings, *place)):
        raise OptionError("This is not a state of this kind of object. Pass what its state_dict() returned.")
    if state["version"] != _VERSION:
        raise OptionError(f"The state has version {state['version']}, which this rl-prep cannot read. Upgrade rl-prep.")
    if state["data"] != settings["data"]:
        raise OptionError(
            "The state comes from other data: another store, recipe, split or length. Open the data that it was saved "
            "with, or start without the state."
        )
    for name, value in settings.items():
        check_setting(name, state[name], value)
    if weighted and state["weights"] is None:
        raise OptionError("The state was saved without weights. Leave them out to resume.")
    for name in place:
        whole(f"The state's {name}", state[name])


# Loaders and samplers that release 0.2 pickled name these modules.
sys.modules["rl_prep.loading.ranks"] = sys.modules["rl_prep.loading.place"] = sys.modules[__name__]
