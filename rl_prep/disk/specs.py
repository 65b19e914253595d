"""What a manifest says about a store's contents. docs/files.md describes the files that these name.

A field with a default is left out of the JSON while it has that value. A store's fingerprint is a hash of this JSON,
so a new field needs a default that stands for what was written before it.
"""

from typing import Annotated, Any, Literal

import msgspec

from rl_prep.core.arrays import Size
from rl_prep.core.mixes import Own


class Spec(msgspec.Struct, omit_defaults=True, kw_only=True):
    pass


class Origin(Spec, kw_only=True):
    """Where the episodes came from. The revision, the commit and the subdir are for the Hub."""

    name: str
    format: str
    fingerprint: str
    revision: str | None = None
    commit: str | None = None
    subdir: str | None = None
    license: str | None = None  # as the source's card names it
    robot_type: str | None = None  # as LeRobot's info.json names it


class LeftOut(Spec, kw_only=True):
    kind: Literal["file", "array"]
    names: list[str]
    reason: str


class ColumnFile(Spec, kw_only=True):
    file: str
    count: int
    offset: int | None = None  # where its rows begin, unless they end with the file, as those of a .npy do


class ColumnSpec(Spec, kw_only=True):
    name: str
    dtype: str
    shape: tuple[int, ...]
    filler: bool  # whether it holds a filler where the action does
    texts: tuple[str, ...] = ()  # what its numbers stand for, if they stand for text
    dimensions: tuple[str, ...] = ()  # the source's names for the components of a vector
    parts: dict[str, tuple[int, int]] = {}  # and for slices of them
    derived: bool = False
    padding: str | None = None  # a file with the one row that stands for padding, where that is not zeros
    files: list[ColumnFile]


class DepthCode(msgspec.Struct, frozen=True, omit_defaults=True):
    """A stored number q stands for q * scale + offset metres, or with a `shift` for exp of that, less the shift."""

    scale: float
    offset: float = 0.0
    shift: float | None = None


Region = tuple[int, int, int, int]  # top, bottom, left and right


class _FrameFile(Spec, kw_only=True, tag_field="kind"):
    file: str
    count: int
    source: str | None = None  # the source's file that the frames came from
    flipped: bool = False  # whether its frames are turned upside down when they are decoded
    bgr: bool = False  # and whether their red and blue are swapped
    depth: DepthCode | None = None


class ArrayFile(_FrameFile, kw_only=True, tag="array"):
    """Bare frames of one `shape` [C, H, W], from the byte `offset` on. They are uint8, or float32 metres of depth."""

    offset: int
    shape: tuple[int, int, int]


class ImagesFile(_FrameFile, kw_only=True, tag="images"):
    pass


class VideoFile(_FrameFile, kw_only=True, tag="video"):
    index: str
    extents: str | None = None  # the file that says which bytes each frame needs, for reading ahead
    orientation: Annotated[int, msgspec.Meta(ge=1, le=8)] = 1  # as in EXIF; 1 shows the frames as they are stored


EXTENTS_SUFFIX = ".extents.npy"

FrameFile = ArrayFile | ImagesFile | VideoFile


def _without_extents(file: FrameFile) -> FrameFile:
    return msgspec.structs.replace(file, extents=None) if isinstance(file, VideoFile) else file


class CameraSpec(Spec, kw_only=True):
    name: str
    channels: int
    sizes: list[Size]
    resized: bool = False
    rows: str  # the file that leads from rows to frames, which a store of only recorded episodes lacks
    files: list[FrameFile]


class Field(Spec, kw_only=True):
    """A column of an export. Without a `stream`, its name says how it is computed."""

    name: str
    dtype: str  # NumPy's name, or string, language, image or video
    shape: tuple[int, ...] = ()  # of a picture, [H, W, C]
    stream: str = ""
    with_action: bool = False  # whether the store keeps it beside the action, and not beside the observation
    channels: tuple[int, int] | None = None  # of a camera, the start and the stop of those that the picture shows


class Counts(Spec, kw_only=True):
    episodes: int
    rows: int
    alignment: str
    num_actions: int | None
    fingerprint: str = ""  # identifies the episodes; compact shards keep that of their store


class Earlier(Counts, kw_only=True):
    """What a merged store was before it grew, when it had only its first `parents`."""

    parents: int


class MergeSpec(Spec, kw_only=True):
    """Format version 2 has only the first three, and there each parent is a source."""

    sources: list[str]  # the names of the stores that first held the episodes
    # These have an entry for each parent.
    id_shifts: list[int]
    streams: dict[str, list[str | None]]  # the parents' own names for each stream; None where one lacks it
    episodes: list[int] = []
    places: dict[str, list[tuple[int, ...]]] = {}
    widths: dict[str, int] = {}  # of the vectors that are filled with zeros
    # These let a later merge add to it without opening the parents.
    dimensions: dict[str, tuple[str, ...]] = {}
    rates: list[float] = []
    earlier: list[Earlier] = []

    @property
    def is_flat(self) -> bool:
        return bool(self.episodes)

    def first(self, parents: int) -> "MergeSpec":
        """How the first parents are joined."""
        return MergeSpec(
            sources=self.sources,
            id_shifts=self.id_shifts[:parents],
            streams={name: own[:parents] for name, own in self.streams.items()},
            episodes=self.episodes[:parents],
            places={name: own[:parents] for name, own in self.places.items()},
            dimensions=self.dimensions,
            widths=self.widths,
        )


class EditSpec(Spec, kw_only=True):
    sources: list[str]  # the names of the stores that first held the episodes
    streams: dict[str, str | None]  # the parent's name for each, or None for a column that the store holds itself
    regions: dict[str, Region] = {}


class StoreSpec(Counts, kw_only=True):
    roles: dict[str, str]  # the columns of `action` and `reward`, where there are any
    state: str | None = None  # the main state, or "" for none, where that is not the column with the usual name
    columns: list[ColumnSpec]
    cameras: list[CameraSpec]
    padded: dict[str, list[Own]] = {}  # in a padded mix, what each source has of each vector and camera
    # These, a column's `dimensions` and `parts`, and a video's `extents` only describe: the fingerprint has none.
    fps: float | None = None
    aligned_by: Literal["format", "user", "evidence", "default"] | None = None
    evidence: str | None = None  # the alignment that the data clearly shows, if it does

    @property
    def names(self) -> list[str]:
        """Those of the columns, and then of the cameras."""
        return [column.name for column in self.columns] + [camera.name for camera in self.cameras]

    @property
    def counts(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Counts.__struct_fields__}

    def with_counts(self, other: Counts) -> "StoreSpec":
        return msgspec.structs.replace(self, **{name: getattr(other, name) for name in Counts.__struct_fields__})

    def without_descriptions(self) -> "StoreSpec":
        columns = [msgspec.structs.replace(column, dimensions=(), parts={}) for column in self.columns]
        cameras = [
            msgspec.structs.replace(camera, files=list(map(_without_extents, camera.files))) for camera in self.cameras
        ]
        return msgspec.structs.replace(self, columns=columns, cameras=cameras, fps=None, aligned_by=None, evidence=None)

    @property
    def format_version(self) -> int:
        """The oldest version whose readers get it right."""
        files = [file for camera in self.cameras for file in camera.files]
        if self.state is not None or self.padded or any(file.flipped or file.bgr or file.depth for file in files):
            return 3
        is_turned = any(isinstance(file, VideoFile) and file.orientation != 1 for file in files)
        is_new = "terminal" in self.roles or any(column.derived for column in self.columns)
        return 2 if is_turned or is_new or self.alignment not in ("into", "from") else 1
