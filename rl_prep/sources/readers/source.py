"""What every format's reader provides: units of work, and for each its rows and its frames."""

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rl_prep.core.arrays import Array
from rl_prep.disk.images import BadFrame
from rl_prep.sources.files.limits import MOST_ROW_BYTES
from rl_prep.sources.places.base import Files
from rl_prep.sources.places.root import Root
from rl_prep.sources.readers.layout import Layout

SAMPLE_ROWS = 16


@dataclass(frozen=True)
class Unit:
    """A file, or some of the episodes in one."""

    name: str
    episodes: tuple[tuple[int, str], ...] = ()  # each one's id and its place in the file, where the reader knows them
    continues: bool = False  # whether it is the next part of the same table as the unit before


@dataclass(frozen=True)
class Block:
    """Consecutive rows of a unit, without their frames."""

    rows: int
    columns: Mapping[str, Array]  # integers with nulls are masked arrays; text is an array of objects
    episode: int | Array | None = None  # the id of all the rows, or of each
    starts: Array | None = None  # rows that the reader knows to begin an episode
    no_action: Array | None = None  # rows that have no action
    padded: frozenset[str] = frozenset()  # columns that have nothing on those rows


@dataclass(frozen=True)
class Reader(ABC):
    """Small enough to send along with each task."""

    root: Root
    layout: Layout

    @abstractmethod
    def blocks(self, unit: Unit) -> Iterator[Block]: ...

    @abstractmethod
    def frames(self, unit: Unit, column: str) -> Iterator[Any]:
        """One value for each row of `blocks`, in any spelling that `as_frame` takes."""

    def picture_names(self, unit: Unit, path: str) -> list[str]:
        """Where a frame's path may point: beside its table, else from the top of the data set."""
        path = path.replace("\\", "/")
        beside = self.root.name(path if "://" in path else posixpath.join(posixpath.dirname(unit.name), path))
        return [beside] if path.startswith("..") else [beside, self.root.name(path)]

    def read_picture(self, unit: Unit, path: str) -> bytes:
        for file in map(self.root.path, self.picture_names(unit, path)):
            if file.is_file():
                if file.stat().st_size > MOST_ROW_BYTES:
                    raise BadFrame(f"its file {path} is beyond the limit of 256 MiB")
                return file.read_bytes()
        raise BadFrame(f"its file {path} is missing")


@dataclass(frozen=True)
class Clip:
    """An episode's stretch of a video file, in seconds; or, where the source gives no times, from a frame number."""

    file: str
    start: float | None = None
    stop: float | None = None
    first_frame: int = 0
    whole_file: bool = False


@dataclass(frozen=True)
class Source:
    files: Files
    reader: Reader
    units: Sequence[Unit]
    pictures: Sequence[str] = ()  # image files that the rows point to
    lengths: Mapping[int, int] | None = None  # the episodes to keep, where the source states them, with their rows
    metadata: str = "the metadata"  # where it states them and the clips, for messages
    clips: Mapping[str, Mapping[int, Clip]] = field(default_factory=dict)  # by camera and episode
    last_states: frozenset[int] = frozenset()  # the episodes whose videos have a frame after the last row
    texts: Mapping[str, Sequence[str]] = field(default_factory=dict)  # what a column's numbers stand for
    fps: float | None = None
    dimensions: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the names of a column's components
    selected: bool = False  # whether the units were already chosen by --episodes and --max-episodes

    @property
    def videos(self) -> list[str]:
        return list(dict.fromkeys(clip.file for clips in self.clips.values() for clip in clips.values()))
