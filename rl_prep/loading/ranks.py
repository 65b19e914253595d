"""Which of a run's processes this is. Frameworks start their process group late, so it is looked up on each use."""

import os
from dataclasses import dataclass

import torch

from rl_prep.core.errors import OptionError
from rl_prep.core.options import whole


def _found() -> tuple[int, int] | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(world_size)) if rank.isdecimal() and world_size.isdecimal() else None


def _checked(rank: int, world_size: int) -> tuple[int, int]:
    if rank >= world_size:
        raise OptionError(f"rank must be below world_size, which is {world_size}, not {rank}.")
    return rank, world_size


@dataclass(frozen=True)
class Ranks:
    """What the user gave. The rest comes from torch.distributed, else from RANK and WORLD_SIZE."""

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
