"""The formats, by the names that a mapping gives them. The first that recognises a source reads it."""

import re
from typing import Protocol

from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.messages import listing
from rl_prep.sources.episodes import Source
from rl_prep.sources.formats import arrays, donkey_tubs, groups, lerobot, minari, rlds, tables, zarr_buffers
from rl_prep.sources.formats.contents import Contents
from rl_prep.sources.formats.footage import recordings
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.places.base import Files
from rl_prep.sources.questions import OWN_EPISODES


class Format(Protocol):
    """A module of this package. It imports a slow library only inside the functions that need it."""

    def open_source(self, contents: Contents) -> Source | None:
        """None where the source is not of this format."""


# Those that have files of their own come before those that take any file of their kind.
FORMATS: dict[str, Format] = {
    "lerobot": lerobot,
    "rlds": rlds,
    "zarr": zarr_buffers,
    "minari": minari,
    "donkey": donkey_tubs,
    "footage": recordings,
    "groups": groups,
    "arrays": arrays,
    "tables": tables,
}

_OWN_CODE = "Read it with your own code, and give rl_prep.fetch the episodes, like this:"
_NEVER_READ = {
    r"\.memmap$": "a TensorDict's memory-mapped files",
    r"(^|/)ep_start_end_ids\.npy$": "CALVIN's layout, with a file for each step",
}
_NOT_READ = {
    r"\.tfrecord": "has TFRecord files, but not the features.json that describes an RLDS set. Put that beside them.",
    r"\.(pkl|pickle|pt|pth|joblib)$": f"holds pickles, which rl-prep never loads. Do you trust them? {_OWN_CODE}",
    r"\.py$": "has only a loading script, which rl-prep never runs. Try --revision refs/convert/parquet.",
    r"\.(zip|7z|rar)$": "is packed in an archive. Unpack it, and fetch the folder.",
}


def _refusal(files: Files, problem: str) -> DataError:
    return DataError(f"{files.label} {problem}", *(OWN_EPISODES if problem.endswith(_OWN_CODE) else ()))


def _has(files: Files, pattern: str) -> bool:
    return any(map(re.compile(pattern).search, files.sizes))


def open_source(files: Files, options: FetchOptions) -> Source:
    contents, asked = Contents(files, options), options.entries.get("format")
    for pattern, what in _NEVER_READ.items():
        if not asked and _has(files, pattern):
            raise _refusal(files, f"has {what}, which rl-prep does not read. {_OWN_CODE}")
    for name in [asked] if asked else FORMATS:
        if source := FORMATS[name].open_source(contents):
            if options.fill_missing and name != "zarr":
                raise OptionError(f"--fill-missing is for zarr buffers, but this is {source.title}. Leave it out.")
            source.mapping.offer({"format": name}, "format", source.title)
            return source
    if asked:
        raise OptionError(f"{options.where('format')}: {files.label} has no files of the format {asked!r}.")
    unknown = (
        f"has no episodes in a format that rl-prep recognises (its files: {listing(files.sizes, 5)}). It reads "
        f"Parquet, Arrow, CSV, JSON Lines, .npz, .npy, HDF5, zarr, RLDS, WebDataset, LeRobot, Minari, videos and "
        f"numbered pictures. {_OWN_CODE}"
    )
    raise _refusal(files, next((problem for pattern, problem in _NOT_READ.items() if _has(files, pattern)), unknown))
