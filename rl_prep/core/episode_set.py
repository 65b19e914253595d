"""An episode set: episodes, and streams with a value for each of their rows.

Choosing episodes, resizing and swapping a stream each give another set, and copy no frame.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING

from rl_prep.core import names
from rl_prep.core.arrays import Array, Size
from rl_prep.core.episodes import Episodes
from rl_prep.core.errors import OptionError
from rl_prep.core.messages import listing
from rl_prep.core.streams import Stream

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
        named = (self.columns.get(name) for name in ("task_index", "task"))
        return next((column for column in named if column and column.texts and column.shape in ((), (1,))), None)

    @cached_property
    def streams(self) -> dict[str, Stream]:
        return {**self.cameras, **self.columns}

    def where(self, chosen: Array) -> "EpisodeSet":
        return replace(self, episodes=self.episodes.where(chosen))

    def resized(self, size: Size | None, fit: str) -> "EpisodeSet":
        return self.with_cameras({name: camera.at_size(size, fit) for name, camera in self.cameras.items()})

    def with_cameras(self, cameras: Mapping[str, "Camera"]) -> "EpisodeSet":
        return replace(self, cameras={**self.cameras, **cameras})

    def arrives_with_step(self, name: str) -> bool:
        """Whether a column is stored beside its step's action, and arrives with the frame that the step leads to."""
        return name == self.roles.get("reward") or bool(names.without_next(name))

    def find(self, name: str, option: str, cameras: bool = False) -> str:
        """The set's own name for what the user called `name`."""
        if name in self.roles and self.columns[self.roles[name]].derived:
            return self.roles[name]  # also where the source's own column has the role's name
        known = [*(self.cameras if cameras else ()), *self.columns]
        found = name if name in known else self.roles.get(name.removesuffix("s")) or names.match(name, known)
        if found:
            return found
        if names.match(name, self.cameras) and not cameras:
            raise OptionError(f"{option} takes a column, but {name!r} is a camera. Cameras go in --obs.")
        raise OptionError(f"There is no column {name!r}. Give {option} one of: {listing(known, 100)}.")


def column_chunks(chosen: EpisodeSet, name: str) -> Iterator[tuple[Array, Array]]:
    """Every row once, without fillers, and their values as [rows, size]."""
    column = chosen.columns[name]
    size = prod(column.shape)
    for _, rows in chosen.episodes.rows(fillers=not column.filler).chunks(max(_CHUNK_VALUES // max(size, 1), 1)):
        yield rows, column.take(rows).reshape(len(rows), size)
