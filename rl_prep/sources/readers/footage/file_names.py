"""What the names of footage and of its tables say about episodes and cameras."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

# Parts of regular expressions.
EPISODE_WORDS = "ep|eps|episode|traj|trajectory|demo|rollout"
LENS_WORDS = "cam|camera|view"
VIEW_WORDS = "left|right|front|back|rear|top|side|center|centre|overhead|head|hand|wrist|gripper|ego|main"

Cameras = dict[str, str]  # the video of each camera

CAMERA = "video"  # the name of a video's camera, where nothing gives one
SEPARATORS = "-_. "


def path_parts(name: str) -> list[str]:
    """The folders, and last the file's name without its suffix and that of its compression."""
    return re.sub(r"(?i)\.\w+(\.(gz|bz2|zst|lz4))?$", "", name).split("/")


def family(name: str) -> str:
    """What the names that differ only in their numbers have in common."""
    return re.sub(r"\d+", "0", name)


def families(files: Iterable[str]) -> list[tuple[str, ...]]:
    found = defaultdict(list)
    for name in files:
        found[family(name)].append(name)
    return [tuple(alike) for alike in found.values()]


def last_number(text: str) -> int | None:
    found = re.search(r"(?<!\d)(\d{1,18})\D*$", text)
    return int(found[1]) if found else None


def as_ids(numbers: Sequence[int | None]) -> list[int] | None:
    """The episodes' numbers, if each has one of its own."""
    ids = [number for number in numbers if number is not None]
    return ids if len(set(ids)) == len(numbers) else None


def own_numbers(labels: Iterable[str]) -> list[int] | None:
    return as_ids([last_number(label) for label in labels])
