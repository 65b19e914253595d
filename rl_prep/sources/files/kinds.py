"""Telling kinds of data files apart: by their first bytes where they are at hand, else by their names."""

import re
from pathlib import Path

from rl_prep.core.errors import DataError

_SUFFIXES = {
    "parquet": "parquet|parq|pq",
    "arrow": "arrow|feather|ipc",
    "hdf5": "hdf5|h5|hdf",
    "npz": "npz",
    "tar": r"tar|tar\.gz|tgz",
    "text": r"(csv|tsv|jsonl|ndjson|json)(\.(gz|bz2|zst|lz4))?",
}
ARRAY_KINDS = ("hdf5", "npz")
TABLE_KINDS = ("parquet", "arrow", "text")
KEY_PREFIX, KEY_NUMBER = "key.prefix", "key.number"  # the two parts of a sample's key in a tar, as columns
_MAGIC = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow", b"\x89HDF\r\n\x1a\n": "hdf5"}
_METADATA = re.compile(
    r"(^|/)(dataset_infos?|dataset_dict|state|config|stats|info|metadata|croissant)\.json$|(^|/)cache-\w+\.arrow$"
)


def kind_of_name(name: str) -> str | None:
    return next((kind for kind, suffixes in _SUFFIXES.items() if re.search(rf"\.({suffixes})$", name.lower())), None)


def is_metadata(name: str) -> bool:
    return bool(_METADATA.search(name))


def kind_of_content(path: Path) -> str | None:
    with open(path, "rb") as file:
        head = file.read(256)
    if head.startswith(b"version https://git-lfs"):
        raise DataError(
            f"{path.name} is a Git LFS pointer, not the data. Run `git lfs pull`, or fetch the Hub id instead."
        )
    if head.startswith(b"PK\x03\x04") and b".npy" in head:
        return "npz"
    return next((kind for magic, kind in _MAGIC.items() if head.startswith(magic)), None)
