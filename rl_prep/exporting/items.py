"""The samples of a linked export, as LeRobot's own reader would give them. It needs no LeRobot."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rl_prep.batches.executor import Executor
from rl_prep.core.arrays import Array
from rl_prep.core.errors import FolderError, OptionError
from rl_prep.core.messages import listing
from rl_prep.core.plans import Plan, Read, around
from rl_prep.core.ranges import Ranges
from rl_prep.disk.folder import Folder
from rl_prep.disk.manifest import MANIFEST, ExportManifest
from rl_prep.disk.specs import Field
from rl_prep.exporting.fields import is_picture
from rl_prep.exporting.pictures import with_channels
from rl_prep.exporting.table import Table, one_robot
from rl_prep.remote.address import Place
from rl_prep.remote.connect import read_small
from rl_prep.sets.dataset import split_of
from rl_prep.sets.split import Selection
from rl_prep.sets.store import open_parent, opened


def open_link(root: Place) -> tuple[Folder, ExportManifest, str]:
    """The export that LeRobot's `root` is, or lies in, and the split."""
    root, split = root.resolve() if isinstance(root, Path) else root, "train"
    if root.name == "val" and read_small(root / MANIFEST) is None:
        root, split = root.parent, "val"
    folder = Folder(root)
    if not (isinstance(manifest := folder.manifest, ExportManifest) and manifest.parents):
        raise FolderError(f"{root} is not what `rl-prep export --format lerobot --link` writes. Give that folder.")
    return folder, manifest, split


class Items:
    """Each process that unpickles it opens the files for itself."""

    def __init__(
        self,
        root: Place,
        episodes: Sequence[int] | None = None,
        offsets: Mapping[str, Sequence[int]] | None = None,
        as_uint8: bool = False,
        depth_unit: str = "mm",
    ) -> None:
        """`offsets` are the steps that each key has, counted from the sample's own."""
        folder, manifest, self._split = open_link(root)
        self._root, self._checksum, self._fields = folder.path, manifest.checksum, manifest.fields
        self._offsets = {name: np.array(own, np.int64) for name, own in (offsets or {}).items()}
        self._as_uint8, self._depth_scale = as_uint8, {"m": 1, "mm": 1000}[depth_unit]
        if unknown := self._offsets.keys() - (known := {field.name for field in self._fields}):
            raise OptionError(
                f"{root} has no {listing(sorted(unknown))}. Give delta_timestamps some of: {listing(known, 40)}."
            )
        chosen = slice(None) if episodes is None else np.unique(np.array(episodes, np.int64))
        self.index = Ranges(self._table.starts[chosen], self._table.lengths[chosen])  # LeRobot's, of each sample

    @cached_property
    def _table(self) -> Table:
        folder, manifest, _ = open_link(self._root)
        if manifest.checksum != self._checksum:
            raise FolderError(f"{self._root} was exported again after it was opened. Start the training anew.")
        store, selection = opened(open_parent(folder.path, manifest, manifest.parents[0])), Selection.of(folder)
        chosen = one_robot(store.with_selection(selection).chosen)
        sizes = {field.stream: (field.shape[0], field.shape[1]) for field in self._fields if is_picture(field)}
        return Table(split_of(chosen.resized(sizes, manifest.fit), selection.val, self._split), int(manifest.fps or 0))

    @cached_property
    def _executor(self) -> Executor:
        return Executor({})

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_table", "_executor")}

    def __len__(self) -> int:
        return len(self.index)

    def _pictures(self, field: Field, index: Array) -> torch.Tensor:
        camera, executor = self._table.set.cameras[field.stream], self._executor
        frames = executor.fill(executor.prepare(Plan({"": Read(camera, self._table.rows(index))})))[""]
        pictures = torch.from_numpy(with_channels(frames, field, -3))
        if field.dtype == "video" and index.shape[1:] == (1,):  # LeRobot drops a time axis of one, from video alone
            pictures = pictures[:, 0]
        if camera.is_depth:
            return pictures * self._depth_scale
        return pictures if self._as_uint8 else pictures / 255

    def _values(self, field: Field, index: Array) -> Sequence[Any]:
        table = self._table
        if field.dtype == "language":
            return [table.language(field, episode) for episode in table.ranges.locate(index)[0].tolist()]
        if is_picture(field):
            return self._pictures(field, index).unbind()
        values = table.values(field, index)
        if field.dtype == "string":
            return list(values.tolist())
        return torch.from_numpy(
            values.astype({"f": np.float32, "b": np.bool_}.get(values.dtype.kind, np.int64))
        ).unbind()

    def take(self, samples: Sequence[int]) -> list[dict[str, Any]]:
        """Without `task`, which LeRobot has the texts for."""
        wanted, table = np.array(samples, np.int64), self._table
        if len(wanted) and not -len(self) <= wanted.min() <= wanted.max() < len(self):
            raise IndexError(f"There are {len(self):,} samples, so there is none at {max(samples, key=abs)}.")
        index = self.index.locate(wanted % max(len(self), 1))[1]
        episodes, columns = table.ranges.locate(index)[0], dict[str, Sequence[Any]]()
        for field in self._fields if len(index) else ():
            own = index
            if (offsets := self._offsets.get(field.name)) is not None:
                own, valid = around(index, offsets, table.starts[episodes], table.stops[episodes], repeat=True)
                columns[f"{field.name}_is_pad"] = torch.from_numpy(~valid).unbind()
            columns[field.name] = self._values(field, own)
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
