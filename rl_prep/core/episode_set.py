"""An episode set: episodes, and streams with a value for each of their rows.

Choosing episodes, resizing and swapping a stream each give another set, and copy no frame.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from rl_prep.core import names
from rl_prep.core.arrays import Array, Sizes
from rl_prep.core.episodes import Episodes
from rl_prep.core.errors import OptionError
from rl_prep.core.messages import listing
from rl_prep.core.mixes import Narrowed, Own
from rl_prep.core.streams import PADDING, Stream

if TYPE_CHECKING:
    from rl_prep.disk.camera import Camera

_CHUNK_VALUES = 1 << 18


@dataclass(frozen=True)
class EpisodeSet:
    episodes: Episodes
    rows: int  # those of the streams, which also counts the rows of episodes that were left out
    columns: Mapping[str, Stream]
    cameras: Mapping[str, "Camera"]
    roles: Mapping[str, str]  # the columns of `action` and `reward`, and of `terminal` if episodes go on after one
    fps: float | None = None
    named_state: str | None = None  # as in `StoreSpec.state`
    padded: Mapping[str, Sequence[Own]] = field(default_factory=dict)  # in a padded mix, each source's part of a stream

    @cached_property
    def state(self) -> str | None:
        """The main state's column."""
        numbers = [name for name, column in self.columns.items() if not column.texts]
        if self.named_state is None:
            return names.main_state(numbers)
        return self.named_state if self.named_state in numbers else None

    @cached_property
    def task(self) -> Stream | None:
        """The column that stands for the task's text."""
        return self._text_among("task_index", "task")

    @cached_property
    def subtask(self) -> Stream | None:
        """And the one for the part of the task that a row belongs to."""
        return self._text_among("subtask", "subtask_index")

    def _text_among(self, *usual: str) -> Stream | None:
        named = map(self.columns.get, usual)
        return next((column for column in named if column and column.texts and column.shape in ((), (1,))), None)

    @cached_property
    def streams(self) -> dict[str, Stream]:
        return {**self.cameras, **self.columns}

    def where(self, chosen: Array) -> "EpisodeSet":
        return replace(self, episodes=self.episodes.where(chosen))

    @cached_property
    def colour_cameras(self) -> dict[str, "Camera"]:
        return {name: camera for name, camera in self.cameras.items() if not camera.is_depth}

    @cached_property
    def sources(self) -> Array:
        """For each episode of a padded mix, the number of its source."""
        return self.columns[names.SOURCE].take(self.episodes.starts)

    def by_source(self) -> dict[str, "EpisodeSet"]:
        """The sources of a padded mix that have episodes here, each with only its own cameras and widths."""
        found = {}
        for source in np.unique(self.sources).tolist():
            owns = {name: own[source] for name, own in self.padded.items()}
            narrowed = {name: Narrowed(self.columns[name], own) for name, own in owns.items() if name in self.columns}
            lacking = {name for name, own in owns.items() if not own.width}
            found[self.columns[names.SOURCE].texts[source]] = replace(
                self.where(self.sources == source),
                columns={name: own for name, own in {**self.columns, **narrowed}.items() if name not in lacking},
                cameras={name: camera for name, camera in self.cameras.items() if name not in lacking},
                padded={},
            )
        return found

    def robots(self) -> dict[str, "EpisodeSet"]:
        """The parts whose numbers mean the same throughout: the sources of a padded mix, or else itself, under ""."""
        return self.by_source() if self.padded else {"": self}

    def resized(self, size: Sizes | None, fit: str) -> "EpisodeSet":
        given, sizes = size if isinstance(size, dict) else {"": size}, {}
        for name in filter(None, given):
            if not (camera := names.match(name, self.cameras)):
                raise OptionError(f"There is no camera {name!r}. Give --resize one of: {listing(self.cameras, 30)}.")
            sizes[camera] = given[name]
        cameras = self.cameras.items()
        return self.with_cameras({name: own.at_size(sizes.get(name, given.get("")), fit) for name, own in cameras})

    def with_cameras(self, cameras: Mapping[str, "Camera"]) -> "EpisodeSet":
        return replace(self, cameras={**self.cameras, **cameras})

    def arrives_with_step(self, name: str) -> bool:
        """Whether a column is stored beside its step's action, and arrives with the frame that the step leads to."""
        return name == self.roles.get("reward") or bool(names.without_next(name))

    def value_rows(self, name: str, episodes: Episodes, places: Array, rows: Array, side: str) -> Array:
        """Where a column has its value for these rows, or PADDING. A step's is that `into` a row, or `from` it."""
        if name in self.roles.values() or self.arrives_with_step(name):
            return episodes.action_rows(places, rows, side)
        return np.where(episodes.has_action(rows), rows, PADDING) if self.columns[name].filler else rows

    def find(self, name: str, option: str, cameras: bool = False) -> str:
        """The set's own name for what the user called `name`."""
        if name in self.roles and self.columns[self.roles[name]].derived:
            return self.roles[name]  # also where the source's own column has the role's name
        known = [*(self.cameras if cameras else ()), *self.columns]
        found = name if name in known else self.roles.get(name.removesuffix("s")) or names.match(name, known)
        if found:
            return found
        if (camera := names.match(name, self.cameras)) and not cameras:
            raw = " For its raw numbers as a column, fetch with --column depth=none." * self.cameras[camera].is_depth
            raise OptionError(f"{option} takes a column, but {name!r} is a camera. Cameras go in --obs.{raw}")
        raise OptionError(f"There is no column {name!r}. Give {option} one of: {listing(known, 100)}.")


def column_chunks(chosen: EpisodeSet, name: str) -> Iterator[tuple[Array, Array]]:
    """Every row once, without fillers, and their values as [rows, size]."""
    column = chosen.columns[name]
    size = prod(column.shape)
    for _, rows in chosen.episodes.rows(fillers=not column.filler).chunks(max(_CHUNK_VALUES // max(size, 1), 1)):
        yield rows, column.take(rows).reshape(len(rows), size)
