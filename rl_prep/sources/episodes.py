"""The one form in which every format gives its episodes: it lists parts, and reads each as named arrays."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np

from rl_prep.core.arrays import Array
from rl_prep.disk.specs import DepthCode
from rl_prep.sources.files.arrays import Arrays, Unread
from rl_prep.sources.mapping import Mapping
from rl_prep.sources.offsets import Bounds
from rl_prep.sources.places.base import Files
from rl_prep.sources.places.root import Root
from rl_prep.sources.questions import Question

TASK = "task_index"
EPISODE_NUMBER = re.compile(r"(?i)(?<![a-z])(?:ep|eps|episode|traj|trajectory|demo|rollout)[-_ =]?(\d{1,9})(?!\d)")
LENS_NUMBER = re.compile(r"(?i)(?<![a-z])(cam|camera|view)[-_ ]?\d+")


@dataclass(frozen=True, eq=False)
class Part:
    """A file, or something in one, such as a group or a record."""

    file: str
    place: Any = None  # where in the file, in the reader's own terms
    id: int | None = None  # the episode's, should the part be one
    continues: bool = False  # whether it is the next piece of the same table as the part before


@dataclass(frozen=True)
class Clip:
    """An array that is a stretch of a video. A row is the video's number in `Source.videos`, and the frame's."""

    video: int
    first: int
    frames: int

    def __len__(self) -> int:
        return self.frames

    def __getitem__(self, rows: slice) -> Array:
        frames = self.first + np.arange(*rows.indices(self.frames))
        return np.stack([np.full(len(frames), self.video), frames], 1)


@dataclass(frozen=True)
class Steps:
    """Named arrays of T rows, of which the observations may have T + 1. `shaping` says which episodes they hold."""

    part: Part
    arrays: Arrays
    values: dict[str, Array] = field(default_factory=dict)  # arrays with a row for each episode
    unread: Unread = field(default_factory=dict)
    rows: int | None = None  # T, where all arrays have it. Those that were not asked for may then be absent.
    bounds: Bounds | None = None  # where the reader knows these to be several episodes end to end
    opens: bool = True  # False for a table's rows, which may go on with an episode
    is_file: bool = False  # whether these are a file's arrays as they lie, which may have more axes, or offsets
    lacks_first: bool = False  # whether arrays of T rows lack the first observation's row, and not the last one's
    after_gap: bool = False  # whether rows or frames were lost between the steps before and these


@dataclass(frozen=True)
class Reader(ABC):
    """Small enough to send along with each task."""

    root: Root

    @abstractmethod
    def read(self, parts: Sequence[Part], wanted: Collection[str] | None) -> Iterator[Steps]:
        """The steps of some parts of one file. Arrays that are not `wanted` may be left out."""


@dataclass(frozen=True)
class TimedClip:
    """An episode's stretch of a video file, in seconds; or, where the source gives no times, from a frame number."""

    file: str
    start: float | None = None
    stop: float | None = None
    first_frame: int = 0
    whole_file: bool = False


@dataclass(frozen=True, kw_only=True)
class Source:
    title: str
    files: Files
    reader: Reader
    parts: Sequence[Part]
    mapping: Mapping  # what the format states, and what was drafted in order to list the parts
    questions: Sequence[Question] = ()
    listed: bool = False  # whether each part is an episode, whatever its columns say
    per_unit: int = 128  # the most parts that one task reads
    look: Callable[[Part], Iterator[Steps]] | None = None  # for the survey, where that costs less than reading
    listing: Callable[[Part], Collection[str]] = lambda _: ()  # a quick look: the same for parts with the same columns
    tables: Callable[[Part], Collection[str]] = lambda part: [part.file]  # the files that a part's columns are in
    # Further files that reading these arrays of these parts takes. Pictures are not among them.
    needs: Callable[[Sequence[Part], Collection[str]], Collection[str]] = lambda *_: ()
    videos: Sequence[str] = ()
    all_files: Collection[str] = ()  # the footage of every part, chosen or not
    # For tables whose episodes are listed elsewhere: the chosen ids with their rows, and each camera's clips by id.
    lengths: dict[int, int] | None = None
    omits_episodes: bool = False  # whether the tables may hold others too
    clips: Callable[[str], dict[int, TimedClip]] | None = None
    filmed: Sequence[str] = ()  # the cameras that have such clips
    texts: dict[str, Sequence[str]] = field(default_factory=dict)  # what a column's numbers stand for
    dimensions: dict[str, Sequence[str]] = field(default_factory=dict)  # the names of a column's components
    parts_of: dict[str, dict[str, tuple[int, int]]] = field(default_factory=dict)  # and of slices of them
    depths: dict[str, DepthCode | None] = field(default_factory=dict)  # its depth cameras, with the unit if it says
    robot_type: str | None = None
    extras: str | None = None  # a pattern for the files that the format writes beside its episodes


@dataclass(frozen=True)
class Unit:
    """The parts that are read together."""

    file: str
    parts: tuple[Part, ...]


def units_of(parts: Sequence[Part], most: int) -> list[Unit]:
    files = ((file, tuple(own)) for file, own in groupby(parts, lambda part: part.file))
    return [Unit(file, own[start : start + most]) for file, own in files for start in range(0, len(own), most)]


def own_number(name: str) -> int | None:
    if called := EPISODE_NUMBER.findall(name):
        return int(called[-1])
    numbered = (re.findall(r"\d+", LENS_NUMBER.sub("", part)) for part in reversed(name.split("/")))
    numbers = next(filter(None, numbered), [])
    return int(numbers[0]) if len(numbers) == 1 and len(numbers[0]) <= 9 else None


def ids_of(names: Sequence[str]) -> list[int]:
    """The one rule for ids from the names of files, folders and groups, which come here without their suffixes.

    A name's number is the one that it calls the episode's, as in `run2_episode_7`, else the only one in its last part
    that has any. Unless each name has a number of its own, the ids are running numbers.
    """
    numbers = [number for name in names if (number := own_number(name)) is not None]
    return numbers if len(set(numbers)) == len(names) else list(range(len(names)))


def without_suffix(name: str) -> str:
    return re.sub(r"(?i)\.\w+(\.(gz|bz2|zst|lz4))?$", "", name)


def file_parts(files: Sequence[str]) -> list[Part]:
    ids = ids_of(list(map(without_suffix, files)))
    return [Part(name, id=id) for name, id in zip(files, ids, strict=True)]
