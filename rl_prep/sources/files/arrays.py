"""Named arrays that are read only as far as they are sliced, and the files that hold them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.sources.files.kinds import kind_of_content, kind_of_name
from rl_prep.sources.files.npz import npz_names, open_npz


class LazyArray(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> Array: ...


Arrays = Mapping[str, LazyArray]
Unread = Mapping[str, str]  # what a file holds beside its arrays, each with the reason why it is not read


def as_rate(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float | np.number) and 0 < value < np.inf else None


@dataclass(frozen=True)
class ArrayFile:
    arrays: Arrays
    unread: Unread
    single: Callable[[str], Any]  # gives a member that is a single value, or else an attribute, or None

    def value(self, name: str) -> Array:
        return np.array([self.single(name)])

    @property
    def fps(self) -> float | None:
        return as_rate(self.single("fps"))


def _is_hdf5(path: Path, name: str) -> bool:
    return (kind_of_content(path) or kind_of_name(name)) == "hdf5"


@contextmanager
def open_arrays(path: Path, name: str) -> Iterator[ArrayFile]:
    """The contents of an .npz, .npy or HDF5 file."""
    if _is_hdf5(path, name):
        from rl_prep.sources.files.hdf5 import group_arrays, open_hdf5, single_value

        with open_hdf5(path) as file:
            yield ArrayFile(*group_arrays(file), lambda key: single_value(file, key))
    else:
        with open_npz(path, name) as (arrays, unread, singles):
            yield ArrayFile(arrays, unread, lambda key: singles[key].item() if key in singles else None)


def member_names(path: Path, name: str) -> list[str]:
    """A quick listing, by which to see whether a file holds anything that others do not."""
    if not _is_hdf5(path, name):
        return npz_names(path)
    from rl_prep.sources.files.hdf5 import link_names, open_hdf5

    with open_hdf5(path) as file:
        return link_names(file)
