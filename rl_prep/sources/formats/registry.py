"""The formats, in the order in which they are asked. The first that recognises a source reads it."""

import re
from typing import Protocol

from rl_prep.core.errors import DataError
from rl_prep.core.messages import listing
from rl_prep.sources.formats import (
    aloha,
    bounded_arrays,
    d4rl,
    donkey_tubs,
    dreamer,
    episode_tables,
    lerobot,
    maniskill,
    minari,
    ogbench,
    picture_folders,
    plain_arrays,
    plain_groups,
    rlds,
    robomimic,
    step_tables,
    video_episodes,
    webdataset,
    zarr_buffers,
)
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.places.base import Files
from rl_prep.sources.readers.source import Source
from rl_prep.sources.readers.survey import Survey


class Format(Protocol):
    """A module of this package. It imports a slow library only inside the functions that need it."""

    def recognises(self, survey: Survey) -> bool: ...

    def open_source(self, survey: Survey) -> Source: ...


# A format that is known by its file names goes above `robomimic`: from there on, the survey picks one kind of file and
# reports the others as left out. A special case goes above the general one.
FORMATS: tuple[Format, ...] = (
    lerobot,
    rlds,
    zarr_buffers,
    minari,
    donkey_tubs,
    video_episodes,
    robomimic,
    maniskill,
    plain_groups,
    dreamer,
    bounded_arrays,
    aloha,
    ogbench,
    d4rl,
    plain_arrays,
    webdataset,
    picture_folders,
    episode_tables,
    step_tables,
)

_NOT_READ = {
    r"\.tfrecord": "has TFRecord files, but not the features.json that describes an RLDS set. Put that beside them",
    r"\.py$": "has only a loading script, which rl-prep never runs. Try --revision refs/convert/parquet",
    r"\.(pkl|pickle|pt|pth)$": "holds pickles, which rl-prep never loads. If you trust them, save them as .npz",
    r"\.(zip|7z|rar)$": "is packed in an archive. Unpack it, and fetch the folder",
}


def _unrecognised(files: Files) -> DataError:
    for pattern, problem in _NOT_READ.items():
        if any(re.search(pattern, name) for name in files.sizes):
            return DataError(f"{files.label} {problem}.")
    return DataError(
        f"{files.label} has no episodes in a format that rl-prep recognises (its files: {listing(files.sizes, 5)}). "
        "It reads Parquet, Arrow, CSV, JSON Lines, .npz, HDF5, zarr, RLDS, WebDataset, LeRobot, Minari, videos and "
        "numbered pictures."
    )


def read_source(files: Files, options: FetchOptions) -> Source:
    survey = Survey(files, options)
    for format in FORMATS:
        if format.recognises(survey):
            return format.open_source(survey)
    raise _unrecognised(files)
