"""The arrays of an HDF5 file. HDF5 has three ways to read from another file, and all are refused."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py

from rl_prep.core.arrays import Array
from rl_prep.core.errors import DataError
from rl_prep.sources.files.limits import check_array
from rl_prep.sources.files.npz import SINGLE_VALUE

_DEEPEST, _MOST_ARRAYS = 8, 1 << 17


def open_hdf5(path: Path) -> h5py.File:
    """Without a lock, which some file systems lack."""
    try:
        return h5py.File(path, "r", locking=False)
    except OSError as error:
        if "locking" not in str(error):
            raise
    return h5py.File(path, "r")  # this process has it open already, and HDF5 shares it only on the same terms


def _outside(group: h5py.Group, name: str) -> DataError:
    return DataError(
        f"{Path(group.file.filename).name}: {name!r} is an external link, which may lead outside the data set. "
        "Copy the data into the file, for example with `h5repack --merge`."
    )


def member(group: h5py.Group, path: str, depth: int = 0) -> h5py.HLObject:
    """Follow a path one link at a time, so that HDF5 never opens another file for us."""
    if depth > _DEEPEST:
        raise ValueError("its links go round in a circle")
    item = group.file if path.startswith("/") else group
    for name in filter(None, path.split("/")):
        link = item.get(name, getlink=True)
        if isinstance(link, h5py.ExternalLink):
            raise _outside(group, name)
        item = member(item, link.path, depth + 1) if isinstance(link, h5py.SoftLink) else item[name]
    if isinstance(item, h5py.Dataset) and (item.is_virtual or item.external):
        raise _outside(group, path)
    return item


class Hdf5Array:
    def __init__(self, dataset: h5py.Dataset, stored: int) -> None:
        self._dataset = dataset
        self._rows: int = dataset.shape[0]
        # Images of varying length have only a pointer in each row, so take them as large.
        self.nbytes: int = self._rows << 18 if dataset.dtype.hasobject else dataset.nbytes
        what = f"{dataset.name!r} in {Path(dataset.file.filename).name}"
        check_array(what, dataset.shape, dataset.dtype.itemsize, stored)

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, rows: slice) -> Array:
        string = h5py.check_string_dtype(self._dataset.dtype)
        is_text = string and string.encoding == "utf-8"
        values: Array = (self._dataset.asstr(errors="replace") if is_text else self._dataset)[rows]
        return values


def _walk(group: h5py.Group, prefix: str, depth: int) -> Iterator[tuple[str, h5py.HLObject]]:
    for name in group:
        item = member(group, name)
        yield prefix + name, item
        if isinstance(item, h5py.Group) and depth < _DEEPEST:
            yield from _walk(item, f"{prefix}{name}/", depth + 1)


def link_names(group: h5py.Group) -> list[str]:
    """The paths of all that is below a group. This is quick, since it opens no array and follows no link."""
    found: list[bytes] = []
    group.id.links.visit(found.append)
    return [name.decode(errors="replace") for name in found]


def is_group(file: h5py.File, name: str) -> bool:
    """Without following a link."""
    return isinstance(file.get(name, getlink=True), h5py.HardLink) and file.get(name, getclass=True) is h5py.Group


def arrays_at(file: h5py.File, path: str) -> list[str]:
    """The paths of the arrays and links at or below a member."""
    below = [f"{path}/{name}" for name in link_names(file[path])] if is_group(file, path) else [path]
    return [name for name in below if not is_group(file, name)]


def single_value(file: h5py.File, key: str) -> Any:
    """The value of an array without rows, or else of an attribute at the top of a file."""
    item = member(file, key) if key.partition("/")[0] in list(file) else None
    return item[()] if isinstance(item, h5py.Dataset) and item.shape == () else file.attrs.get(key)


def names_in(file: h5py.File, group: str) -> list[str] | None:
    """The members of a group at the top of a file. None where there is no such group."""
    found = member(file, group) if group in list(file) else None
    return list(found) if isinstance(found, h5py.Group) else None


def group_arrays(group: h5py.Group) -> tuple[dict[str, Hdf5Array], dict[str, str]]:
    """Every array with rows below a group, named by its path, and for each other why it is not read."""
    arrays, unread, stored = {}, {}, group.file.id.get_filesize()
    for seen, (name, item) in enumerate(_walk(group, "", 0)):
        if seen == _MOST_ARRAYS:
            raise DataError(
                f"{Path(group.file.filename).name}: {group.name} holds more than {_MOST_ARRAYS} arrays and groups. "
                "If the groups are episodes, name them episode_0, episode_1 and so on."
            )
        if isinstance(item, h5py.Dataset):
            if item.shape:
                arrays[name] = Hdf5Array(item, stored)
            else:
                unread[name] = SINGLE_VALUE
        elif name.count("/") == _DEEPEST:
            unread[name] = "nested too deeply"
    return arrays, unread
