"""An edited store as an episode set: its own episodes and columns, and its parent's other streams at other rows."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.core.episode_set import EpisodeSet
from rl_prep.core.streams import PADDING, Addresses, Stream
from rl_prep.disk.episode_table import EPISODES_FILE, episodes_of
from rl_prep.disk.folder import ListedFiles
from rl_prep.disk.runs import Runs
from rl_prep.disk.specs import EditSpec, StoreSpec

ROWS_FILE = "rows.npy"


class _AtRows(Stream):
    """A column that is too large to have been copied."""

    def __init__(self, name: str, column: Stream, runs: Runs) -> None:
        self._column, self._runs = column, runs
        self.describe_as(column, name)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._column.shape

    @cached_property
    def padding(self) -> Array:
        return self._column.padding

    def _rows(self, rows: Array) -> Array:
        return np.where(rows < 0, PADDING, self._runs.numbers(np.maximum(rows, 0)))

    def take(self, rows: Array) -> Array:
        return self._column.take(self._rows(rows))

    def read(self, rows: Array, out: Array) -> None:
        self._column.read(self._rows(rows), out)

    def locate(self, rows: Array) -> Addresses | None:
        return self._column.locate(self._rows(rows))

    def read_ahead(self, rows: Array) -> None:
        self._column.read_ahead(self._rows(rows))

    def reserve(self, rows: Array) -> object:
        return self._column.reserve(self._rows(rows))


def edited_set(
    files: ListedFiles, spec: StoreSpec, edit: EditSpec, parent: EpisodeSet, own: Mapping[str, Stream]
) -> EpisodeSet:
    episodes, runs = episodes_of(files.array(EPISODES_FILE), spec.alignment), Runs.of(files.array(ROWS_FILE))
    columns, cameras = {}, {}
    for name, theirs in edit.streams.items():
        if theirs is None:
            columns[name] = own[name]
        elif theirs in parent.cameras:
            cameras[name] = parent.cameras[theirs].edited(name, runs, episodes, edit.regions.get(name))
        else:
            columns[name] = _AtRows(name, parent.columns[theirs], runs)
    return EpisodeSet(episodes, spec.rows, columns, cameras, spec.roles, spec.fps, spec.state, spec.padded)
