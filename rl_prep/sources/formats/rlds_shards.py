"""Where the episodes of an RLDS set are: its folder, its splits, their shards, and the records in those."""

import posixpath
import re
from collections.abc import Collection, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from rl_prep.core.arrays import Json
from rl_prep.core.errors import DataError, OptionError
from rl_prep.core.ids import ids_text
from rl_prep.core.messages import count, listing, natural
from rl_prep.core.progress import note
from rl_prep.sources.account import is_left_out, leave_out
from rl_prep.sources.episodes import Part
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.kinds import kind_of_content, kind_of_name
from rl_prep.sources.files.tfds.tfrecord import record_offsets
from rl_prep.sources.formats.contents import nested_sets
from rl_prep.sources.options import FetchOptions
from rl_prep.sources.places.base import Files

FEATURES, INFO = "features.json", "dataset_info.json"

_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_SHARD = re.compile(r"[^/-]+-(?P<split>[^/]+)\.tfrecord-(?P<index>\d+)(-of-(?P<total>\d+))?")
_RECORDS = re.compile(r"\.tfrecord|\.(array_record|riegeli|parquet)-\d{5}")
_VERSION = re.compile(r"(^|/)\d+\.\d+\.\d+/$")
_VALIDATION = ("val", "validation", "valid", "dev")

Shards = dict[str, int | None]  # each file of a split, with the number of episodes that it is stated to hold


def set_folders(names: Collection[str]) -> list[str]:
    """The folders that TFDS wrote, each as a prefix. Other tools also write files of these two names."""

    def is_set(folder: str) -> bool:
        inside = [name for name in names if name.startswith(folder) and not name.endswith(".json")]
        described = folder + INFO in names and not any(map(kind_of_name, inside)) and bool(_VERSION.search(folder))
        return described or any(map(_RECORDS.search, inside))

    return list(filter(is_set, (name.removesuffix(FEATURES) for name in names if posixpath.basename(name) == FEATURES)))


def choose_folder(files: Files, options: FetchOptions) -> str:
    """Folders are NAME/VERSION or NAME/CONFIG/VERSION. Of several versions the newest is read, as TFDS does."""
    every = folders = set_folders(files.sizes)
    if options.config:
        configs = {folder: posixpath.basename(_VERSION.sub("", folder).rstrip("/")) for folder in every}
        folders = [folder for folder in every if configs[folder] == options.config]
        if not folders and (options.config != "default" or len(every) > 1):
            known = listing(sorted(set(configs.values()) - {""}), 40)
            raise OptionError(f"{files.label} has no configuration {options.config!r}. It has: {known}.")
        folders = folders or every
    if len({_VERSION.sub("", folder) for folder in folders}) > 1:
        raise nested_sets(files, [folder.rstrip("/") or "." for folder in folders], "RLDS data set")
    chosen = max(folders, key=natural)
    others = tuple(folder for folder in every if folder and folder != chosen)
    unread = (name for name in files.sizes if name.startswith(others))
    leave_out("file", unread, f"{chosen} is read instead, and --subdir can change that", warning=False)
    return chosen


def _named_shards(files: Files, folder: str) -> list[re.Match[str]]:
    return [found for name in files.sizes if name.startswith(folder) and (found := _SHARD.fullmatch(name, len(folder)))]


def _stated_shards(files: Files, folder: str, info: Json, split: Json) -> Shards:
    """A shard is also found without its -of-, and where the set was renamed."""
    lengths = [int(length) for length in split["shardLengths"]]
    if not all(0 <= length < 2**31 for length in lengths):
        raise ValueError("shardLengths is out of range")
    digits, shards = max(5, len(str(len(lengths)))), Shards()
    present = {
        int(found["index"]): found.string
        for found in _named_shards(files, folder)
        if found["split"] == split["name"] and int(found["total"] or len(lengths)) == len(lengths)
    }
    for index, length in enumerate(lengths):
        name = (split.get("filepathTemplate") or _TEMPLATE).replace("{SHARD_X_OF_Y}", "{SHARD_INDEX}-of-{NUM_SHARDS}")
        fields = {"DATASET": info.get("name", ""), "SPLIT": split["name"], "FILEFORMAT": "tfrecord"}
        fields |= {"SHARD_INDEX": f"{index:0{digits}}", "NUM_SHARDS": f"{len(lengths):0{digits}}"}
        for field, value in fields.items():
            name = name.replace(f"{{{field}}}", value)
        name = files.root.name(posixpath.join(folder, name))
        shards[name if files.has(name) else present.get(index, name)] = length
    if len(shards) < len(lengths):
        raise ValueError("filepathTemplate gives several shards one name")
    return shards


def _splits(files: Files, folder: str) -> dict[str, Shards]:
    """Splits that dataset_info.json does not describe are known by their files' names."""
    splits: dict[str, Shards] = {}
    for found in _named_shards(files, folder):
        splits.setdefault(found["split"], {})[found.string] = None
    if (name := folder + INFO) in files.sizes:
        info = files.json(name)
        with reading(name):
            if (stored := info.get("fileFormat") or "tfrecord") != "tfrecord" and not splits:
                raise DataError(
                    f"{name} says that the episodes are in {stored} files, and RLDS is read only from TFRecord files. "
                    "Convert them with `tfds convert_format --out_file_format=tfrecord`."
                )
            stated = (split for split in info.get("splits", ()) if split.get("shardLengths"))
            splits |= {split["name"]: _stated_shards(files, folder, info, split) for split in stated}
    if not splits:
        raise DataError(
            f"{files.label} has no file like NAME-SPLIT.tfrecord-00000, and no shards in {name}. Restore it."
        )
    return splits


def choose_split(files: Files, folder: str, options: FetchOptions) -> Shards:
    splits = _splits(files, folder)
    asked = options.split or ("train" if len(splits) > 1 else next(iter(splits)))
    split = next((name for name in (asked, *(_VALIDATION if asked in _VALIDATION else ())) if name in splits), None)
    if split is None:
        raise OptionError(f"{files.label} has no split {asked!r}. Give --split one of: {listing(splits, 40)}.")
    if split != (options.split or "train"):
        note(f"Reading the split {split!r}.")
    others = (name for own, shards in splits.items() if own != split for name in shards if name in files.sizes)
    leave_out("file", others, f"in another split than {split!r}", warning=False)
    return splits[split]


def _offsets(path: Path, name: str, most: int | None = None) -> list[int]:
    with reading(name):
        kind_of_content(path)  # names a Git LFS pointer
        return list(islice(record_offsets(path, name), most))


def list_records(files: Files, shards: Shards, options: FetchOptions) -> list[Part]:
    """An episode's id is its place in the split. Its part's place is its number in its shard, and the shard's length.

    A shard whose length is not stated is counted, as long as more episodes are wanted.
    """
    lengths: dict[str, int] = {}
    for name, stated in shards.items():
        if stated is None and options.episodes is None and sum(lengths.values()) >= (options.max_episodes or np.inf):
            break
        lengths[name] = len(_offsets(files.path(name), name)) if stated is None else stated
    if (total := sum(lengths.values())) > max(sum(files.sizes.values()) // 16, 1 << 20):
        raise DataError(f"{INFO} states {total:,} episodes, more than the files can hold. Correct shardLengths.")
    places = enumerate((name, (number, length)) for name, length in lengths.items() for number in range(length))
    parts = [Part(name, place, id) for id, (name, place) in places if not is_left_out("file", name)]
    chosen = (parts[at].file for at in options.choose([part.id or 0 for part in parts]))
    if lost := list(dict.fromkeys(name for name in chosen if name not in files.sizes)):
        present = ids_text(part.id or 0 for part in parts if part.file in files.sizes)
        other = f"fetch the episodes that are there with --episodes {present}" if present else "choose another --split"
        raise DataError(
            f"{files.label} lacks {count(len(lost), 'shard')} that {INFO} lists: {listing(lost, 3)}. Restore the "
            f"files, or {other}."
        )
    return parts


def offsets_of(path: Path, parts: Sequence[Part]) -> list[int]:
    """Where some records of one shard start. The headers are read only as far as the last of them."""
    name, (last, stated) = parts[-1].file, parts[-1].place
    offsets = _offsets(path, name, last + 1 if last + 1 < stated else None)
    if len(offsets) != last + 1:
        raise DataError(
            f"{name} has {count(len(offsets), 'record')}, but {INFO} states {stated:,}, so it is truncated or of "
            "another version. Get the file again, or correct shardLengths."
        )
    return [offsets[part.place[0]] for part in parts]
